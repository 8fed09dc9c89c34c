"""The matmul ops in plain JAX. With `axis_name=()` they run on one device."""

from collections.abc import Hashable, Sequence
from typing import Any

from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext._spec import chain_arguments as check
from jax_ext._spec.matmuls import Collectives, run_stages, shaped, unsummed
from jax_ext._spec.modes import default_modes
from jax_ext._spec.results import Normed
from jax_ext._spec.stages import RowParallel, Stage, Weight
from jax_ext.reference._all_reduce import all_reduce, all_reduce_norm


@default_modes()
def matmul_chain(
    x: ArrayLike, stages: Sequence[Stage], axis_name: Hashable, *, residual: ArrayLike | None = None
) -> tuple[Any, Array | None]:
    """`jax_ext.matmul_chain` over a named axis."""
    chain = check.chain(x, stages, residual)
    collectives = Collectives(
        lax.psum(1, axis_name),
        lambda part: all_reduce(part, axis_name),
        lambda part, epilogue: all_reduce_norm(part, axis_name=axis_name, **epilogue._asdict()),
    )
    return shaped(chain, run_stages(chain.x, chain.stages, chain.residual, collectives)[-1])


def matmul_all_reduce(x: ArrayLike, w: ArrayLike | Weight, axis_name: Hashable) -> Array:
    """`jax_ext.matmul_all_reduce` over a named axis."""
    total: Array = matmul_chain(x, [RowParallel(w)], axis_name)[0]
    return total


@default_modes()
def matmul_all_reduce_norm(
    x: ArrayLike,
    w: ArrayLike | Weight,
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
    """`jax_ext.matmul_all_reduce_norm` over a named axis."""
    part, bias = unsummed(x, w, bias)
    return all_reduce_norm(
        part,
        weight,
        axis_name,
        residual=residual,
        bias=bias,
        eps=eps,
        norm=norm,
        weight_offset=weight_offset,
        norm_bias=norm_bias,
        post_weight=post_weight,
        scatter_residual=scatter_residual,
    )
