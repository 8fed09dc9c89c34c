"""The all-reduce ops in plain JAX. With `axis_name=()` they run on one device."""

from collections.abc import Hashable
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from jax_ext._spec import all_reduce_arguments as check
from jax_ext._spec.epilogue import accumulate, normalise, quantise, rounded, wide
from jax_ext._spec.experts import combine_experts
from jax_ext._spec.modes import default_modes
from jax_ext._spec.results import Normed, Quantised
from jax_ext._spec.unreduced import gathered, summed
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
    residual: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-6,
    norm: str = "rms",
    weight_offset: float = 0.0,
    norm_bias: ArrayLike | None = None,
) -> Quantised:
    """`jax_ext.all_reduce_norm_quant` over a named axis."""
    x = check.rows_of(x, axis_name)
    e = check.epilogue(x, weight, residual, bias, eps, norm, weight_offset, norm_bias)
    q = check.quantiser(x, format, scale, group_size)
    normed, h = all_reduce_norm(x, axis_name=axis_name, **e._asdict())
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
) -> Normed:
    """`jax_ext.moe_all_reduce_norm` over a named axis."""
    x = combine_experts(expert_out, rows, gates, shared, axis_name)
    e = check.epilogue(x, weight, residual, bias, eps, norm, weight_offset, norm_bias)
    return all_reduce_norm(x, axis_name=axis_name, **e._asdict())
