"""The all-reduces that go on to normalise, as users call them."""

from jax import Array
from jax.typing import ArrayLike

from jax_ext import reference
from jax_ext._all_reduce import fused
from jax_ext._all_reduce.global_arrays import by_rows, by_tokens
from jax_ext._primitive.global_arrays import on_global_arrays
from jax_ext._primitive.sum import add_up
from jax_ext._primitive.workspace import resolve
from jax_ext._setup.group import Group
from jax_ext._setup.mesh import Axes
from jax_ext._setup.workspace import Workspace
from jax_ext._spec import all_reduce_arguments as check
from jax_ext._spec.all_reduce_arguments import Epilogue
from jax_ext._spec.epilogue import quantise
from jax_ext._spec.experts import combine_experts
from jax_ext._spec.modes import default_modes
from jax_ext._spec.results import Normed, Quantised
from jax_ext._spec.unreduced import own_shard


def sum_and_normalise(
    x: Array, group: Group | None, axes: Axes, e: Epilogue, scatter: bool
) -> Normed:
    """`all_reduce_norm` of arguments that have been checked, on any transport."""
    if group is None:
        return reference.all_reduce_norm(x, axis_name=axes, scatter_residual=scatter, **e._asdict())
    if group.hosts:
        if scatter and e.residual is not None:
            e = e._replace(residual=reference.all_gather(e.residual, axes))
        normed, h = reference.all_reduce_norm(add_up(x, group), axis_name=(), **e._asdict())
        return Normed(normed, own_shard(h, axes) if scatter else h)
    out = fused.call(fused.SCATTERED if scatter else fused.NORM, group, e, {"x": x})
    return Normed(out["normed"], fused.new_residual(out))


@default_modes()
@on_global_arrays(by_rows)
def all_reduce_norm(
    x: ArrayLike,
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
    """Sums `x` over the group, adds `bias` and `residual`, and normalises, in one kernel.

    It is differentiable, and a row's result does not depend on the batch around it.

    Args:
      x: `[..., hidden]` in float32, bfloat16 or float16. Only this may differ between ranks.
        Under plain `jit` it must be typed as unreduced over the workspace's axes.
      weight: `[hidden]`, in x's dtype or float32. The norm multiplies by `weight_offset + weight`.
      residual: like `x`, or in float32. It is then returned, and normalised, in float32.
      bias: like `weight`, added to the sum.
      norm: "rms" or "layer".
      norm_bias: like `weight`, added after that multiplication.
      post_weight: like `weight`. `sum + bias` is itself normalised with this weight, and rounded,
        before the residual is added. It shares `norm`, `eps` and `weight_offset`.
      scatter_residual: for sequence parallelism. `residual`, in and out, is this rank's 1/W of the
        first axis, and a rank normalises only those rows. `normed` is whole, with the same bits.

    Returns:
      `(normed, residual)`, like `x` and `residual`. The new residual is `sum + bias + residual`.

    Example:
      y, residual = jx.all_reduce_norm(x @ w_shard, weight, ws, residual=residual)
    """
    group, axes = resolve("all_reduce_norm", ws, by_host=True)
    x = check.rows_of(x, axes)
    own = check.own_rows(x, scatter_residual, ws.size)
    e = check.epilogue(
        own, weight, residual, bias, eps, norm, weight_offset, norm_bias, post_weight
    )
    return sum_and_normalise(x, group, axes, e, scatter_residual)


@default_modes()
@on_global_arrays(by_rows)
def all_reduce_norm_quant(
    x: ArrayLike,
    weight: ArrayLike,
    ws: Workspace,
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
    """`all_reduce_norm`, whose keywords it takes, and then quantisation. Not differentiable.

    Args:
      format: "fp8" (e4m3fn) or "int8", with float32 scales; "mxfp8", with an e8m0 scale per 32;
        or "nvfp4" (e2m1), with an e4m3fn scale per 16.
      scale: for fp8 and int8 the one scale to use, and for nvfp4 a factor of every group's.
      group_size: for fp8 and int8 with no `scale`, the elements that share one. A row by default.
      keep_normed: whether to return the rows before quantisation too.
      power_of_two: for fp8 and int8 with no `scale`, rounds each scale up to a power of two.

    Returns:
      `(values, scales, residual, normed)`, where `scales` is `[..., hidden / group]`.

    Example:
      values, scales, residual, _ = jx.all_reduce_norm_quant(
          x @ w_shard, weight, ws, residual=residual, format="fp8"
      )
    """
    group, axes = resolve("all_reduce_norm_quant", ws, by_host=True)
    x = check.rows_of(x, axes)
    own = check.own_rows(x, scatter_residual, ws.size)
    e = check.epilogue(
        own, weight, residual, bias, eps, norm, weight_offset, norm_bias, post_weight
    )
    q = check.quantiser(x, format, scale, group_size, power_of_two)
    if group is None or group.hosts or scatter_residual:
        normed, total = sum_and_normalise(x, group, axes, e, scatter_residual)
        return Quantised(*quantise(normed, q), total, normed if keep_normed else None)
    settings = {"format": format, "group_size": q.group_size, "keep_normed": bool(keep_normed)}
    settings["power_of_two"] = q.power_of_two or None
    out = fused.call(fused.QUANT, group, e, {"x": x, "scale": q.scale}, **settings)
    return Quantised(out["values"], out["scales"], fused.new_residual(out), out["normed"])


@default_modes()
@on_global_arrays(by_tokens)
def moe_all_reduce_norm(
    expert_out: ArrayLike,
    rows: ArrayLike,
    gates: ArrayLike,
    weight: ArrayLike,
    ws: Workspace,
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
    """`all_reduce_norm`, whose keywords it takes, of each rank's experts. Not differentiable.

    A rank's `x[t]` is `sum_k gates[t, k] * expert_out[rows[t, k]] + shared[t]`. All four may
    differ between ranks.

    Args:
      expert_out: `[n, hidden]`.
      rows: int32 `[..., k]`. -1 adds nothing, and any other index out of range makes the token NaN.
      gates: `[..., k]`, in expert_out's dtype or float32.
      shared: `[..., hidden]`, in expert_out's dtype.

    Example:
      y, residual = jx.moe_all_reduce_norm(expert_out, rows, gates, weight, ws, residual=residual)
    """
    group, axes = resolve("moe_all_reduce_norm", ws, by_host=True)
    *arrays, x = check.experts(expert_out, rows, gates, shared, axes)
    own = check.own_rows(x, scatter_residual, ws.size)
    e = check.epilogue(
        own, weight, residual, bias, eps, norm, weight_offset, norm_bias, post_weight
    )
    if group is None or group.hosts or scatter_residual:
        partial = combine_experts(expert_out, rows, gates, shared, axes)
        return sum_and_normalise(partial, group, axes, e, scatter_residual)
    operands = dict(zip(("x", "rows", "gates", "shared"), arrays, strict=True))
    out = fused.call(fused.EXPERTS, group, e, operands)
    return Normed(out["normed"], fused.new_residual(out))
