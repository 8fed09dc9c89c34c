"""The matmul ops, as users call them."""

from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jax_ext import reference
from jax_ext._all_reduce import all_reduce_norm
from jax_ext._matmul.global_arrays import by_factors, by_stages
from jax_ext._matmul.primitive import run_chain
from jax_ext._primitive.global_arrays import on_global_arrays
from jax_ext._primitive.workspace import resolve
from jax_ext._setup.workspace import Workspace
from jax_ext._spec import chain_arguments as check
from jax_ext._spec.all_reduce_arguments import flag
from jax_ext._spec.matmuls import shaped, unsummed
from jax_ext._spec.modes import default_modes
from jax_ext._spec.results import Normed
from jax_ext._spec.stages import RowParallel, Stage, Weight


@default_modes()
@on_global_arrays(by_stages)
def matmul_chain(
    x: ArrayLike, stages: Sequence[Stage], ws: Workspace, *, residual: ArrayLike | None = None
) -> tuple[Any, Array | None]:
    """Runs matmuls one after another, with their all-reduces, norms and activations, in one kernel.

    Each matmul's weights load while the ranks wait for each other. Sums are in float32, and results
    have the same bits in every run. A stage that the kernel cannot take, as with more than 64 rows,
    is XLA's matmul and our all-reduce. So are the derivatives.

    Args:
      x: this rank's `[..., K]`, in float32, bfloat16 or float16. In place of K it may end with the
        axes that the first weight contracts.
      stages: `RowParallel`, `Gated`, `ColumnParallel` and `Experts`, in any order. Each takes the
        result of the one before it.
      residual: `[..., hidden]`, in x's dtype or float32. Every `RowParallel` or `Experts` stage
        adds to it. Without it, the first such stage's sum becomes the residual.

    Returns:
      The last stage's result, and the new residual or None. The result of a `ColumnParallel` stage
      is a tuple, with an array for each weight.

    Example:
      (q, k, v), residual = jx.matmul_chain(attended, [
          jx.RowParallel(w_out, norm=jx.Norm(mlp_norm)),
          jx.Gated(w_gate, w_up),
          jx.RowParallel(w_down, norm=jx.Norm(next_norm)),
          jx.ColumnParallel(w_q, w_k, w_v),
      ], ws, residual=residual)
    """
    return _chain("matmul_chain", x, stages, ws, residual)


def _chain(
    op: str, x: Any, stages: Sequence[Stage], ws: Workspace, residual: Any
) -> tuple[Any, Any]:
    group, axes = resolve(op, ws, by_host=True)
    if group is None:
        return reference.matmul_chain(x, stages, axes, residual=residual)
    chain = check.chain(x, stages, residual)
    return shaped(chain, run_chain(group, chain.x, chain.stages, chain.residual)[-1])


@default_modes()
@on_global_arrays(by_factors)
def matmul_all_reduce(x: ArrayLike, w: ArrayLike | Weight, ws: Workspace) -> Array:
    """`all_reduce(x @ w)`, which for a few rows sends each tile of the matmul as it is finished.

    A rank's matmul is summed in float32, in an order that depends on the shapes, and rounded to
    x's dtype. The result has the same bits on every rank, and is differentiable.

    Args:
      x: this rank's `[..., K]`, in float32, bfloat16 or float16.
      w: this rank's `[K, N]`, in x's dtype, or a `Weight`. Under plain `jit` both are global, and
        W must divide K. XLA copies a slice or a transpose first, unless a `Weight` describes it.

    Example:
      y = jx.matmul_all_reduce(x, w_shard, ws)
    """
    total: Array = _chain("matmul_all_reduce", x, [RowParallel(w)], ws, None)[0]
    return total


@default_modes()
@on_global_arrays(by_factors)
def matmul_all_reduce_norm(
    x: ArrayLike,
    w: ArrayLike | Weight,
    weight: ArrayLike,
    ws: Workspace,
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
    """`all_reduce_norm`, whose keywords it takes, of a matmul as in `matmul_all_reduce`.

    Example:
      y, residual = jx.matmul_all_reduce_norm(x, w_shard, weight, ws, residual=residual)
    """
    options: Any = {"eps": eps, "norm": norm, "weight_offset": weight_offset}
    options |= {"norm_bias": norm_bias, "post_weight": post_weight}
    if flag("scatter_residual", scatter_residual):
        resolve("matmul_all_reduce_norm", ws, by_host=True)
        part, bias = unsummed(x, w, bias)
        return all_reduce_norm(
            part, weight, ws, residual=residual, bias=bias, scatter_residual=True, **options
        )
    stage = RowParallel(check.biased(w, bias), norm=check.weighted_norm(weight, **options))
    return Normed(*_chain("matmul_all_reduce_norm", x, [stage], ws, residual))
