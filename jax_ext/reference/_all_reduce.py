"""The all-reduce ops in plain JAX. With `axis_name=()` they run on one device."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext._spec import all_reduce_arguments as check
from jax_ext._spec.epilogue import accumulate, normalise, quantise, rounded, wide
from jax_ext._spec.experts import combine_experts
from jax_ext._spec.modes import default_modes
from jax_ext._spec.results import Normed, Quantised
from jax_ext._spec.unreduced import gathered, own_shard, partial_sum, summed
from jax_ext._spec.values import floats


@default_modes()
def all_reduce(x: Any, axis_name: Hashable) -> Any:
    """`jax_ext.all_reduce` over a named axis. It gathers, because psum has no fixed order."""

    def add_up(leaf: Array) -> Array:
        if axis_name == ():
            return leaf
        first, *others = wide(gathered(leaf[None], axis_name, 0))
        return rounded(sum(others, first), leaf.dtype)

    return jax.tree.map(lambda leaf: summed(add_up, floats("x", leaf), axis_name), x)


@default_modes()
def all_gather(x: ArrayLike, axis_name: Hashable, *, axis: int = 0) -> Array:
    """`jax_ext.all_gather` over a named axis."""
    x, axis = check.part_and_axis(x, axis)
    if axis_name == ():
        return x

    def gather(x: Array) -> Array:
        if jax.typeof(lax.axis_index(axis_name)).manual_axis_type.varying:
            return gathered(x, axis_name, axis)
        # Without check_vma each rank has a cotangent of its own, which only this form adds up.
        whole: Array = lax.all_gather(x, axis_name, axis=axis, tiled=True)
        return whole

    if not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize > 2:
        return gather(x)

    # As integers, because XLA may widen a narrow float on the way and so change a NaN's bits.
    @jax.custom_jvp
    def gather_bits(x: Array) -> Array:
        bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{jax.dtypes.itemsize_bits(x.dtype)}"))
        return lax.bitcast_convert_type(gather(bits), x.dtype)

    gather_bits.defjvp(lambda primals, tangents: (gather_bits(*primals), gather(*tangents)))
    return gather_bits(x)


@default_modes()
def reduce_scatter(x: ArrayLike, axis_name: Hashable, *, axis: int = 0) -> Array:
    """`jax_ext.reduce_scatter` over a named axis."""
    x = partial_sum("x", floats("x", x), axis_name)
    axis = check.axis_of(x, axis)
    check.shard_length(x.shape, axis, lax.axis_size(axis_name))
    return own_shard(all_reduce(x, axis_name), axis_name, axis)


@default_modes()
def all_reduce_norm(
    x: ArrayLike,
    weight: ArrayLike,
    axis_name: Hashable,
    *,
    residual: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-6,
    norm: str = "rms",
    weight_offset: float = 0.0,
    norm_bias: ArrayLike | None = None,
    post_weight: ArrayLike | None = None,
    scatter_residual: bool = False,
) -> Normed:
    """`jax_ext.all_reduce_norm` over a named axis."""
    x = check.rows_of(x, axis_name)
    own = check.own_rows(x, scatter_residual, lax.axis_size(axis_name))
    e = check.epilogue(
        own, weight, residual, bias, eps, norm, weight_offset, norm_bias, post_weight
    )
    if scatter_residual and e.residual is not None:
        e = e._replace(residual=all_gather(e.residual, axis_name))
    h = accumulate(all_reduce(x, axis_name), e)
    return Normed(normalise(h, e, x.dtype), own_shard(h, axis_name) if scatter_residual else h)


@default_modes()
def all_reduce_norm_quant(
    x: ArrayLike,
    weight: ArrayLike,
    axis_name: Hashable,
    *,
    format: str,
    scale: ArrayLike | None = None,
    group_size: int | None = None,
    keep_normed: bool = False,
    power_of_two: bool = False,
    residual: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-6,
    norm: str = "rms",
    weight_offset: float = 0.0,
    norm_bias: ArrayLike | None = None,
    post_weight: ArrayLike | None = None,
    scatter_residual: bool = False,
) -> Quantised:
    """`jax_ext.all_reduce_norm_quant` over a named axis."""
    x = check.rows_of(x, axis_name)
    own = check.own_rows(x, scatter_residual, lax.axis_size(axis_name))
    e = check.epilogue(
        own, weight, residual, bias, eps, norm, weight_offset, norm_bias, post_weight
    )
    q = check.quantiser(x, format, scale, group_size, power_of_two)
    normed, h = all_reduce_norm(
        x, axis_name=axis_name, scatter_residual=scatter_residual, **e._asdict()
    )
    return Quantised(*quantise(normed, q), h, normed if keep_normed else None)


@default_modes()
def moe_all_reduce_norm(
    expert_out: ArrayLike,
    rows: ArrayLike,
    gates: ArrayLike,
    weight: ArrayLike,
    axis_name: Hashable,
    *,
    shared: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-6,
    norm: str = "rms",
    weight_offset: float = 0.0,
    norm_bias: ArrayLike | None = None,
    post_weight: ArrayLike | None = None,
    scatter_residual: bool = False,
) -> Normed:
    """`jax_ext.moe_all_reduce_norm` over a named axis."""
    x = combine_experts(expert_out, rows, gates, shared, axis_name)
    own = check.own_rows(x, scatter_residual, lax.axis_size(axis_name))
    e = check.epilogue(
        own, weight, residual, bias, eps, norm, weight_offset, norm_bias, post_weight
    )
    return all_reduce_norm(x, axis_name=axis_name, scatter_residual=scatter_residual, **e._asdict())
