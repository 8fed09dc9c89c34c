"""The all-reduce ops in plain JAX. With `axis_name=()` they run on one device."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext.reference import _all_reduce_arguments as check
from jax_ext.reference._all_reduce_arguments import Normed, Quantised
from jax_ext.reference._epilogue import accumulate, normalise, quantise, rounded, wide
from jax_ext.reference._modes import default_modes
from jax_ext.reference._unreduced import gathered, summed
from jax_ext.reference._values import floats, nan_where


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
) -> Normed:
    """`jax_ext.all_reduce_norm` over a named axis."""
    x = check.rows_of(x, axis_name)
    e = check.epilogue(x, weight, residual, bias, eps, norm, weight_offset, norm_bias)
    h = accumulate(all_reduce(x, axis_name), e.bias, e.residual)
    return Normed(normalise(h, e), h)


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
    **options: Any,
) -> Quantised:
    """`jax_ext.all_reduce_norm_quant` over a named axis."""
    q = check.quantiser(check.rows_of(x, axis_name), format, scale, group_size)
    normed, h = all_reduce_norm(x, weight, axis_name, **options)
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
    **options: Any,
) -> Normed:
    """`jax_ext.moe_all_reduce_norm` over a named axis."""
    x = combine_experts(expert_out, rows, gates, shared, axis_name)
    return all_reduce_norm(x, weight, axis_name, **options)


def combine_experts(
    expert_out: ArrayLike,
    rows: ArrayLike,
    gates: ArrayLike,
    shared: ArrayLike | None,
    axis_name: Hashable,
) -> Array:
    """One rank's `x`."""
    expert_out, rows, gates, shared, x = check.experts(expert_out, rows, gates, shared, axis_name)
    count = len(expert_out)
    padded = jnp.pad(wide(expert_out), ((0, 1), (0, 0)))
    total = jnp.zeros(x.shape, jnp.float32)
    for k in range(rows.shape[-1]):
        row, gate = rows[..., k], wide(gates[..., k, None])
        known = (row >= 0) & (row < count)
        term = nan_where(
            (~known & (row != -1))[..., None], gate * padded[jnp.where(known, row, count)]
        )
        total += jnp.where(row[..., None] == -1, 0, term)
    total = total if shared is None else total + wide(shared)
    return rounded(total, x.dtype)
