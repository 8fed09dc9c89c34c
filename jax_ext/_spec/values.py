"""Arguments as arrays and numbers, with errors that name the argument."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext._spec.unreduced import whole

SMALLEST, LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
_FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)
_INT32 = np.iinfo(np.int32)


def as_array(name: str, value: Any, dtype: Any = None) -> Array:
    if value is None:
        raise TypeError(f"{name} is None: pass an array, or leave it out if it is optional")
    try:
        return jnp.asarray(value, dtype)
    except OverflowError:
        raise ValueError(f"{name} has a number that is too large for an array") from None
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} cannot be made an array: {error}") from None


def floats(name: str, value: Any) -> Array:
    array = as_array(name, value)
    require_floats(name, array)
    return array


def require_floats(name: str, array: Array) -> None:
    if array.dtype not in _FLOATS:
        raise TypeError(f"{name} has dtype {array.dtype}: cast it to float32, bfloat16 or float16")


def static_float(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name}={value!r} must be a Python number: under jit, mark it as static")
    if not abs(_exact(value)) <= LARGEST:
        raise ValueError(f"{name}={value} must be finite, in float32 too")
    return float(value)


def _exact(number: Any) -> Any:
    """NumPy would compare a narrow scalar with a bound in the scalar's own type."""
    return number.item() if isinstance(number, np.generic) else number


def as_float32(name: str, value: Any) -> Array:
    """Saturates, so that a wide number becomes neither zero nor infinite."""
    return whole(name, as_array(name, jax.tree.map(_within_float32, value), jnp.float32))


def _within_float32(value: Any) -> Any:
    if isinstance(value, int | float):  # np.float64 is one.
        size = abs(value)
        held = min(max(size, SMALLEST), LARGEST) if 0 < size < np.inf else size
        return -held if value < 0 else held
    if not isinstance(value, np.ndarray | Array) or value.dtype != np.float64:
        return value
    xp: Any = jnp if isinstance(value, Array) else np
    held = xp.copysign(xp.clip(abs(value), SMALLEST, LARGEST), value)
    return xp.where((value == 0) | xp.isinf(value), value, held)


def as_int32(name: str, value: Any) -> Array:
    """Saturates, so that a wide integer cannot wrap round into a valid index."""
    empty = isinstance(value, list | tuple | range) and not value
    narrow = jax.tree.map(functools.partial(_saturated, name), value)
    array = as_array(name, narrow, jnp.int32 if empty else None)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {array.dtype}: pass integers")
    return array


def _saturated(name: str, value: Any) -> Any:
    """It comes before `jnp.asarray`, which drops the high bits of 64-bit integers."""
    if isinstance(value, numbers.Integral):
        return np.int32(max(_INT32.min, min(int(value), _INT32.max)))
    if isinstance(value, range):
        return [_saturated(name, each) for each in value]
    value = whole(name, value) if isinstance(value, Array) else np.asarray(value)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        return value
    limits = np.iinfo(value.dtype)
    if limits.max > _INT32.max:
        value = value.clip(max(limits.min, _INT32.min), _INT32.max)
    return value.astype(np.int32)


def nan_where(bad: Array, value: Array) -> Array:
    """float32 `value`, or NaN. It makes no other NaN, which `jax.debug_nans` would report."""
    bits = jnp.where(bad, np.uint32(0x7FC00000), np.uint32(0))
    return jnp.where(bad, jax.lax.bitcast_convert_type(bits, jnp.float32), value)
