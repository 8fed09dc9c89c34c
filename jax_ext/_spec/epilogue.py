"""What follows an all-reduce on each rank: bias, residual, norm and quantisation."""

import itertools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_ext._spec.all_reduce_arguments import FORMATS, Epilogue, Quantiser
from jax_ext._spec.values import LARGEST, SMALLEST, nan_where


def wide(x: Array) -> Array:
    return x.astype(jnp.float32)


def rounded(x: Array, dtype: Any) -> Array:
    """A cast that XLA may not drop, as it otherwise does when the result is widened again."""
    result: Array = lax.optimization_barrier(x.astype(dtype))
    return result


def add_bias_and_residual(total: Array, bias: Array | None, residual: Array | None) -> Array:
    if bias is not None:
        total = rounded(wide(total) + wide(bias), total.dtype)
    return total if residual is None else rounded(wide(total) + wide(residual), residual.dtype)


def accumulate(total: Array, e: Epilogue) -> Array:
    """The new residual."""
    total = add_bias_and_residual(total, e.bias, None)
    if e.post_weight is not None:
        total = normalise(total, e._replace(weight=e.post_weight, norm_bias=None), total.dtype)
    return add_bias_and_residual(total, None, e.residual)


def normalise(h: Array, e: Epilogue, dtype: Any) -> Array:
    n = wide(h)
    if e.norm == "layer":
        n -= n.mean(-1, keepdims=True)
    n *= lax.rsqrt((n * n).mean(-1, keepdims=True) + e.eps)
    n *= e.weight_offset + wide(e.weight)
    return rounded(n if e.norm_bias is None else n + wide(e.norm_bias), dtype)


def _divide(x: Array, by: Array | int) -> Array:
    """XLA would multiply by the reciprocal of a constant or a broadcast, and round twice."""
    divisor: Array = lax.optimization_barrier(jnp.broadcast_to(jnp.float32(by), x.shape))
    return corrected(x / divisor, x, divisor)


def corrected(quotient: Array, x: Array, divisor: Array) -> Array:
    """The nearest float32 to `x / divisor`. XLA's quotient on a GPU can be two units from it."""

    def halves(value: Array) -> tuple[Array, Array]:
        """Of 12 bits each, so that their products are exact."""
        bits = lax.bitcast_convert_type(value, jnp.uint32) & jnp.uint32(0xFFFFF000)
        high = lax.bitcast_convert_type(bits, jnp.float32)
        return high, value - high

    rest = x
    for left, right in itertools.product(halves(quotient), halves(divisor)):
        rest -= left * right
    better = quotient + rest / divisor
    # Below this size a product might underflow.
    return jnp.where(jnp.isfinite(better) & (abs(x) > 2.0**-70), better, quotient)


def _scales(largest: Array, q: Quantiser) -> tuple[Array, Array]:
    """What each group is divided by, and what is stored for it."""
    kind = FORMATS[q.format]
    given = jnp.float32(1) if q.scale is None else q.scale
    given = nan_where(
        (given < SMALLEST) | (given > LARGEST) | jnp.isnan(given) | jnp.isnan(largest), given
    )
    scale = _divide(largest, kind.largest)
    if q.format == "nvfp4":
        stored = rounded(jnp.clip(_divide(scale, given), 2.0**-9, 448), kind.scales)
        return wide(stored) * given, stored
    scale = jnp.maximum(scale, SMALLEST) if q.scale is None else given
    if q.format != "mxfp8" and not q.power_of_two:
        return scale, scale
    bits = lax.bitcast_convert_type(scale, jnp.uint32) & 0x7FFFFFFF
    exponent = jnp.minimum((bits + 0x7FFFFF) >> 23, 255)
    power = lax.bitcast_convert_type(exponent << 23, jnp.float32)
    if q.power_of_two:
        power = jnp.where(exponent == 255, scale, power)
        return power, power
    power = nan_where(exponent == 255, power)
    return power, lax.bitcast_convert_type(exponent.astype(jnp.uint8), kind.scales)


def quantise(normed: Array, q: Quantiser) -> tuple[Array, Array]:
    kind, (*rows, hidden) = FORMATS[q.format], normed.shape
    groups = wide(normed).reshape(*rows, hidden // q.group_size, q.group_size)
    largest = nan_where(jnp.isnan(groups).any(-1), abs(groups).max(-1))
    divisors, scales = _scales(largest, q)
    values = jnp.clip(_divide(groups, divisors[..., None]), -kind.largest, kind.largest)
    values = jnp.round(values) if q.format == "int8" else values
    return values.astype(kind.values).reshape(normed.shape), scales
