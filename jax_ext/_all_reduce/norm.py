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
from jax_ext._spec.epilogue import quantise
from jax_ext._spec.experts import combine_experts
from jax_ext._spec.modes import default_modes
from jax_ext._spec.results import Normed, Quantised


def _summed_by_host(x: Array, group: Group | None, axes: Axes) -> tuple[Array, Axes]:
    """The array, and the axes that the reference has yet to sum it over."""
    return (add_up(x, group), ()) if group else (x, axes)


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
) -> Normed:
    """Sums `x` over the group, adds `bias` and `residual`, and normalises, in one kernel.

    It is differentiable, and a row's result does not depend on the batch around it.

    Args:
      x: `[..., hidden]` in float32, bfloat16 or float16. Only this may differ between ranks.
        Under plain `jit` it must be typed as unreduced over the workspace's axes.
      weight: `[hidden]`, in x's dtype or float32. The gain is `weight_offset + weight`.
      residual: like `x`, or in float32. It is then returned, and normalised, in float32.
      bias: like `weight`, added to the sum.
      norm: "rms" or "layer".
      norm_bias: like `weight`, added after the gain.
      post_weight: like `weight`. `sum + bias` is itself normalised with this gain, and rounded,
        before the residual is added. It shares `norm`, `eps` and `weight_offset`.

    Returns:
      `(normed, residual)`, like `x` and `residual`. The new residual is `sum + bias + residual`.

    Example:
      y, residual = jx.all_reduce_norm(x @ w_shard, gain, ws, residual=residual)
    """
    group, axes = resolve("all_reduce_norm", ws, by_host=True)
    x = check.rows_of(x, axes)
    e = check.epilogue(x, weight, residual, bias, eps, norm, weight_offset, norm_bias, post_weight)
    if group is None or group.hosts:
        x, axes = _summed_by_host(x, group, axes)
        return reference.all_reduce_norm(x, axis_name=axes, **e._asdict())
    out = fused.call(fused.NORM, group, e, {"x": x})
    return Normed(out["normed"], fused.new_residual(out))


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
    residual: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-6,
    norm: str = "rms",
    weight_offset: float = 0.0,
    norm_bias: ArrayLike | None = None,
    post_weight: ArrayLike | None = None,
) -> Quantised:
    """`all_reduce_norm`, whose keywords it takes, and then quantisation. Not differentiable.

    Args:
      format: "fp8" (e4m3fn) or "int8", with float32 scales; "mxfp8", with an e8m0 scale per 32;
        or "nvfp4" (e2m1), with an e4m3fn scale per 16.
      scale: for fp8 and int8 the one scale to use, and for nvfp4 a factor of every group's.
      group_size: for fp8 and int8 with no `scale`, the elements that share one. A row by default.
      keep_normed: whether to return the rows before quantisation too.

    Returns:
      `(values, scales, residual, normed)`, where `scales` is `[..., hidden / group]`.

    Example:
      values, scales, residual, _ = jx.all_reduce_norm_quant(
          x @ w_shard, gain, ws, residual=residual, format="fp8"
      )
    """
    group, axes = resolve("all_reduce_norm_quant", ws, by_host=True)
    x = check.rows_of(x, axes)
    e = check.epilogue(x, weight, residual, bias, eps, norm, weight_offset, norm_bias, post_weight)
    q = check.quantiser(x, format, scale, group_size)
    if group is None or group.hosts:
        x, axes = _summed_by_host(x, group, axes)
        normed, total = reference.all_reduce_norm(x, axis_name=axes, **e._asdict())
        return Quantised(*quantise(normed, q), total, normed if keep_normed else None)
    settings = {"format": format, "group_size": q.group_size, "keep_normed": bool(keep_normed)}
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
      y, residual = jx.moe_all_reduce_norm(expert_out, rows, gates, gain, ws, residual=residual)
    """
    group, axes = resolve("moe_all_reduce_norm", ws, by_host=True)
    if group is None or group.hosts:
        part = combine_experts(expert_out, rows, gates, shared, axes)
        e = check.epilogue(
            part, weight, residual, bias, eps, norm, weight_offset, norm_bias, post_weight
        )
        return all_reduce_norm(part, ws=ws, **e._asdict())
    *arrays, x = check.experts(expert_out, rows, gates, shared, axes)
    e = check.epilogue(x, weight, residual, bias, eps, norm, weight_offset, norm_bias, post_weight)
    operands = dict(zip(("x", "rows", "gates", "shared"), arrays, strict=True))
    out = fused.call(fused.EXPERTS, group, e, operands)
    return Normed(out["normed"], fused.new_residual(out))
