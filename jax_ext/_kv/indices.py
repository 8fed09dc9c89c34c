"""Page lists and request ids as int32, without a wider number wrapping round to a valid one."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._runtime import Kv
from jax_ext._spec.modes import default_modes
from jax_ext._spec.unreduced import require_summed

_LARGEST = np.iinfo(np.int32).max
_INVALID = -2


def page_list(op: str, name: str, pages: Any) -> Any:
    return _int32(op, name, pages, 1, "a one-dimensional array of integers")


def never_empty(pages: Any) -> Any:
    """The kernels need a list of at least one entry."""
    return pages if len(pages) else np.full(1, -1, np.int32)


def request_id(op: str, request: Any) -> Any:
    if isinstance(request, int | np.integer) and request > _LARGEST:
        raise ValueError(f"{op}: request is {request}. Pass an id below 2**31.")
    return _int32(op, "request", request, 0, "one integer")


def checked_wait(op: str, wait: bool) -> bool:
    if not isinstance(wait, bool):
        raise TypeError(f"{op}: wait is {wait!r}. Pass True or False: it cannot be traced.")
    return wait


def _int32(op: str, name: str, value: Any, ndim: int, wanted: str) -> Any:
    """What is on the host stays there."""
    array = _array(f"{op}: {name}", value)
    if array.ndim != ndim or not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"{op}: {name} has dtype {array.dtype} and shape {array.shape}. Pass {wanted}."
        )
    return array


def _array(name: str, value: Any) -> Any:
    """Integers are narrowed one by one, before a list's common type can drop their high bits."""
    if isinstance(value, jax.Array):
        require_summed(name, jax.typeof(value))
        if value.dtype == np.int32 and not value.weak_type:
            return value
        with default_modes():
            return _narrowed(value)
    if type(value) is int:
        return np.array(_held(value), np.int32)
    if not isinstance(value, list | tuple | range):
        return _narrowed(np.asarray(value))
    if all(kind is int or issubclass(kind, np.integer) for kind in set(map(type, value))):
        return np.array([_held(int(x)) for x in value], np.int32)
    entries = [_array(name, x) for x in value]
    with default_modes():
        return (jnp if any(isinstance(x, jax.Array) for x in entries) else np).stack(entries)


def _held(number: int) -> int:
    return number if abs(number) <= _LARGEST else _INVALID


def _narrowed(array: Any) -> Any:
    if array.dtype == np.int32 and isinstance(array, np.ndarray):
        return array
    if not jnp.issubdtype(array.dtype, jnp.integer):
        return array
    narrow = array.astype(np.int32)
    fits = (narrow.astype(array.dtype) == array) & ((narrow < 0) == (array < 0))
    return (jnp if isinstance(array, jax.Array) else np).where(fits, narrow, np.int32(_INVALID))


def scratch(*, listed: int, pieces: int) -> dict[str, tuple[int, ...]]:
    """The shapes of the results that a kernel which reads lists of pages needs."""
    return {"status": (), "work": Kv.work_shape(pieces), "set": (Kv.set_size(listed),)}
