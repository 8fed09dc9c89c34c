"""The arguments of the all-reduce ops, checked the same way for every transport."""

import numbers
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ext._spec.unreduced import partial_sum, whole
from jax_ext._spec.values import SMALLEST, as_array, as_int32, floats, static_float

Rows = Array | jax.ShapeDtypeStruct


class Format(NamedTuple):
    values: Any
    scales: Any
    largest: int  # The code of greatest magnitude.
    group_size: int | None  # Where the format fixes it.


FORMATS = {
    "fp8": Format(jnp.float8_e4m3fn, jnp.float32, 448, None),
    "int8": Format(jnp.int8, jnp.float32, 127, None),
    "mxfp8": Format(jnp.float8_e4m3fn, jnp.float8_e8m0fnu, 448, 32),
    "nvfp4": Format(jnp.float4_e2m1fn, jnp.float8_e4m3fn, 6, 16),
}


class Epilogue(NamedTuple):
    """All that follows the sum, up to the normalised rows."""

    weight: Array
    residual: Array | None
    bias: Array | None
    norm_bias: Array | None
    eps: float
    norm: str
    weight_offset: float
    post_weight: Array | None


class Quantiser(NamedTuple):
    format: str
    scale: Array | None  # Float32, of shape [1].
    group_size: int
    power_of_two: bool


def rows_of(x: ArrayLike, axis_name: Hashable) -> Array:
    x = partial_sum("x", floats("x", x), axis_name)
    if x.ndim == 0:
        raise ValueError("x has shape (): it must be [..., hidden]")
    return x


def shard_length(shape: tuple[int, ...], axis: int, ranks: int) -> int:
    if shape[axis] % ranks:
        raise ValueError(
            f"x has shape {shape}, and {ranks} ranks cannot share axis {axis} equally: pad it to a "
            f"multiple of {ranks}"
        )
    return shape[axis] // ranks


def own_rows(x: Rows, scatter_residual: bool, ranks: int) -> Rows:
    """The rows of `x` to which a rank adds a residual."""
    if not flag("scatter_residual", scatter_residual):
        return x
    if x.ndim < 2:
        raise ValueError(f"scatter_residual needs rows to share, and the sum has shape {x.shape}")
    return jax.ShapeDtypeStruct((shard_length(x.shape, 0, ranks), *x.shape[1:]), x.dtype)


def flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name}={value!r} must be True or False: under jit, mark it as static")
    return bool(value)


def like(
    name: str, value: ArrayLike, shape: tuple[int, ...], *dtypes: Any, summed_over: Hashable = ()
) -> Array:
    if value is None:
        raise TypeError(f"{name} is None: it must be an array of shape {shape}")
    array = partial_sum(name, as_array(name, value), summed_over)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}: it must be {shape}")
    if array.dtype not in dtypes:
        allowed = " or ".join(sorted({jnp.dtype(dtype).name for dtype in dtypes}))
        raise TypeError(f"{name} has dtype {array.dtype}: cast it to {allowed}")
    return array


def norm_settings(eps: float, norm: str, weight_offset: float) -> tuple[float, float]:
    if norm not in ("rms", "layer"):
        raise ValueError(f'norm={norm!r} must be "rms" or "layer"')
    if static_float("eps", eps) < 0:
        raise ValueError(f"eps={eps} must not be negative")
    if eps > 0 and np.float32(eps) == 0:
        raise ValueError(f"eps={eps} would be 0 in float32: pass a larger one")
    return float(eps), static_float("weight_offset", weight_offset)


def epilogue(
    x: Rows,
    weight: ArrayLike,
    residual: ArrayLike | None,
    bias: ArrayLike | None,
    eps: float,
    norm: str,
    weight_offset: float,
    norm_bias: ArrayLike | None,
    post_weight: ArrayLike | None,
) -> Epilogue:
    eps, weight_offset = norm_settings(eps, norm, weight_offset)
    parameter = x.shape[-1:], x.dtype, jnp.float32
    return Epilogue(
        like("weight", weight, *parameter),
        None if residual is None else like("residual", residual, x.shape, x.dtype, jnp.float32),
        None if bias is None else like("bias", bias, *parameter),
        None if norm_bias is None else like("norm_bias", norm_bias, *parameter),
        eps,
        norm,
        weight_offset,
        None if post_weight is None else like("post_weight", post_weight, *parameter),
    )


def part_and_axis(value: ArrayLike, axis: int) -> tuple[Array, int]:
    """The arguments of `all_gather`, checked."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        held = jax.dtypes.canonicalize_dtype(value.dtype)
        if (value.astype(held) != value).any():
            raise ValueError(f"x has a number that {held} cannot hold: turn on jax_enable_x64")
    x = whole("x", as_array("x", value))
    return x, axis_of(x, axis)


def axis_of(x: Array, axis: int) -> int:
    if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
        raise TypeError(f"axis={axis!r} must be a Python int")
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis={axis} is not an axis of x, which has shape {x.shape}")
    return int(axis) % x.ndim


def quantiser(
    x: Array, format: str, scale: ArrayLike | None, group_size: int | None, power_of_two: bool
) -> Quantiser:
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"format={format!r} must be one of {list(FORMATS)}")
    hidden, fixed = x.shape[-1], FORMATS[format].group_size
    if group_size is not None and not isinstance(group_size, numbers.Integral):
        raise TypeError(f"group_size={group_size!r} must be a Python int")
    if fixed and group_size not in (None, fixed):
        raise ValueError(
            f"group_size={group_size}, but {format} has groups of {fixed}: leave it out"
        )
    group = (fixed or hidden) if group_size is None else int(group_size)
    if group <= 0 or hidden % group:
        raise ValueError(
            f"x has shape {x.shape} and {format} here has group_size={group}: the group must be "
            "positive and divide the last axis"
        )
    if flag("power_of_two", power_of_two) and (fixed or scale is not None):
        reason = f"{format} has scales of its own kind" if fixed else "scale is given"
        raise ValueError(
            f"power_of_two rounds the float32 scales that fp8 and int8 compute, but {reason}: "
            "leave it out"
        )
    if scale is None:
        return Quantiser(format, None, group, bool(power_of_two))

    if format == "mxfp8":
        raise ValueError(f"scale={scale}, but mxfp8 computes all its scales: leave it out")
    if not fixed and group_size is not None:
        raise ValueError(
            f"scale={scale} is one for all and group_size={group_size} asks for many: pass only one"
        )
    if isinstance(scale, numbers.Real) and static_float("scale", scale) < SMALLEST:
        raise ValueError(f"scale={scale} must be positive, and {SMALLEST:.3g} at the least")
    if jnp.size(scale) != 1:
        raise ValueError(f"scale has shape {jnp.shape(scale)}: it must be one number")
    return Quantiser(
        format, whole("scale", as_array("scale", scale, jnp.float32)).reshape(1), group, False
    )


def experts(
    expert_out: ArrayLike,
    rows: ArrayLike,
    gates: ArrayLike,
    shared: ArrayLike | None,
    axis_name: Hashable,
) -> tuple[Array, Array, Array, Array | None, jax.ShapeDtypeStruct]:
    """The four arguments, checked, and the shape of the rows that they make."""
    expert_out = partial_sum("expert_out", floats("expert_out", expert_out), axis_name)
    rows = as_int32("rows", rows)
    if expert_out.ndim != 2:
        raise ValueError(f"expert_out has shape {expert_out.shape}: it must be [rows, hidden]")
    if rows.ndim == 0:
        raise ValueError("rows has shape (): it must be [..., experts per token]")
    gates = like("gates", gates, rows.shape, expert_out.dtype, jnp.float32)
    x = jax.ShapeDtypeStruct((*rows.shape[:-1], expert_out.shape[1]), expert_out.dtype)
    if shared is not None:
        shared = like("shared", shared, x.shape, x.dtype, summed_over=axis_name)
    return expert_out, rows, gates, shared, x
