"""The reduce-scatter: function, primitive and rules."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad
from jax.typing import ArrayLike

from jax_ext import reference
from jax_ext._all_gather import gather_rows
from jax_ext._all_reduce.global_arrays import by_shards
from jax_ext._primitive.axes import varying_axes
from jax_ext._primitive.batching import register_batching
from jax_ext._primitive.call import CallParams, Named
from jax_ext._primitive.global_arrays import on_global_arrays
from jax_ext._primitive.op import Op
from jax_ext._primitive.sum import add_up
from jax_ext._primitive.workspace import resolve
from jax_ext._setup.group import Group
from jax_ext._setup.workspace import Workspace
from jax_ext._spec import all_reduce_arguments as check
from jax_ext._spec.modes import default_modes
from jax_ext._spec.unreduced import own_shard, partial_sum
from jax_ext._spec.values import floats


@default_modes()
@on_global_arrays(by_shards)
def reduce_scatter(x: ArrayLike, ws: Workspace, *, axis: int = 0) -> Array:
    """This rank's 1/W of the sum along `axis`, like a tiled `lax.psum_scatter`.

    It has the bits of the matching shard of `all_reduce`, and is differentiable.

    Args:
      x: in float32, bfloat16 or float16. W must divide the length of `axis`.

    Example:
      rows = jx.reduce_scatter(x @ w_shard, ws)  # [tokens, hidden] -> [tokens / W, hidden]
    """
    group, axes = resolve("reduce_scatter", ws, by_host=True)
    if group is None:
        return reference.reduce_scatter(x, axes, axis=axis)
    x = partial_sum("x", floats("x", x), axes)
    axis = check.axis_of(x, axis)
    length = check.shard_length(x.shape, axis, group.size)
    if group.hosts:
        return own_shard(add_up(x, group), axes, axis)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    shards = jnp.moveaxis(x.reshape(*before, group.size, length, *after), axis, 0)
    return sum_own_rows(shards, group).reshape(*before, length, *after)


def _results(operands: Named, *, ranks: int) -> Named:
    length, *others = operands["x"].shape
    return {"sum": (length // ranks, *others)}


_op = Op("reduce_scatter", _results, sharded={"x"}, scattered={"sum"})


def sum_own_rows(x: Array, group: Group | None) -> Array:
    """`reduce_scatter` along the first axis."""
    assert group is not None
    # Each rank's copy of an x that they share counts, in the gradient too.
    same = varying_axes(lax.axis_index(group.axes)) - varying_axes(x)
    x = lax.pcast(x, tuple(axis for axis in group.axes if axis in same), to="varying")
    shard: Array = _op(group, {"x": x}, ranks=group.size)["sum"]
    return shard


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], *, static: CallParams) -> Any:
    return [sum_own_rows(primals[0], static.group)], [sum_own_rows(tangents[0], static.group)]


@default_modes()
def _transpose(cotangents: Sequence[Any], x: Any, *, static: CallParams) -> list[Array]:
    whole = gather_rows(ad.instantiate_zeros(cotangents[0]), static.group)
    more = tuple(x.aval.manual_axis_type.varying - varying_axes(whole))
    return [lax.pcast(whole, more, to="varying")]


def _batch(operands: Sequence[Array], dims: Sequence[Any], *, static: CallParams) -> Any:
    return [sum_own_rows(operands[0].swapaxes(0, 1), static.group).swapaxes(0, 1)]


ad.primitive_jvps[_op.primitive] = _jvp
ad.primitive_transposes[_op.primitive] = _transpose
register_batching(_op.primitive, _batch)
