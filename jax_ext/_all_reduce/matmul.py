"""A row-parallel product with its all-reduce, as users call it."""

from jax import Array
from jax.typing import ArrayLike

from jax_ext import reference
from jax_ext._all_reduce import fused, product
from jax_ext._all_reduce.global_arrays import by_factors
from jax_ext._all_reduce.norm import sum_and_normalise
from jax_ext._primitive.global_arrays import on_global_arrays
from jax_ext._primitive.workspace import resolve
from jax_ext._setup.workspace import Workspace
from jax_ext._spec import all_reduce_arguments as check
from jax_ext._spec.modes import default_modes
from jax_ext._spec.results import Normed


@default_modes()
@on_global_arrays(by_factors)
def matmul_all_reduce(x: ArrayLike, w: ArrayLike, ws: Workspace) -> Array:
    """`all_reduce(x @ w)`, which for a few rows sends each tile of the product as it is finished.

    A rank's product is summed in float32, in an order that depends on the shapes, and rounded to
    x's dtype. The result has the same bits on every rank, and is differentiable.

    Args:
      x: this rank's `[..., K]`, in float32, bfloat16 or float16.
      w: this rank's `[K, N]`, in x's dtype. Under plain `jit` both are global, and W must divide K.
        XLA first copies a `w` that is a slice or a transpose of another array.

    Example:
      y = jx.matmul_all_reduce(x, w_shard, ws)
    """
    group, axes = resolve("matmul_all_reduce", ws, by_host=True)
    if group is None:
        return reference.matmul_all_reduce(x, w, axes)
    x, w, _ = check.factors(x, w)
    total: Array = product.call(group, {"x": x, "w": w}, {})["sum"]
    return total


@default_modes()
@on_global_arrays(by_factors)
def matmul_all_reduce_norm(
    x: ArrayLike,
    w: ArrayLike,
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
    """`all_reduce_norm`, whose keywords it takes, of a product as in `matmul_all_reduce`.

    Example:
      y, residual = jx.matmul_all_reduce_norm(x, w_shard, gain, ws, residual=residual)
    """
    group, axes = resolve("matmul_all_reduce_norm", ws, by_host=True)
    x, w, total = check.factors(x, w)
    own = check.own_rows(total, scatter_residual, ws.size)
    e = check.epilogue(
        own, weight, residual, bias, eps, norm, weight_offset, norm_bias, post_weight
    )
    if group is None:
        return reference.matmul_all_reduce_norm(
            x, w, axis_name=axes, scatter_residual=scatter_residual, **e._asdict()
        )
    if group.hosts or scatter_residual:
        return sum_and_normalise(x @ w, group, axes, e, scatter_residual)
    arrays, settings = fused.spelled_out(e)
    out = product.call(group, {"x": x, "w": w} | arrays, settings)
    return Normed(out["normed"], fused.new_residual(out))
