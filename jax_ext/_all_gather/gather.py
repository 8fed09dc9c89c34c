"""The all-gather: function, primitive and rules."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad
from jax.typing import ArrayLike

from jax_ext import reference
from jax_ext._primitive.axes import varying_axes
from jax_ext._primitive.call import CallParams, Named
from jax_ext._primitive.global_arrays import PerRank, on_global_arrays
from jax_ext._primitive.op import Op
from jax_ext._primitive.per_axis import along
from jax_ext._primitive.sum import add_up
from jax_ext._primitive.workspace import resolve
from jax_ext._setup.group import Group
from jax_ext._setup.workspace import Workspace
from jax_ext._spec.all_reduce_arguments import part_and_axis
from jax_ext._spec.modes import default_modes

_LONGEST_ROW_BYTES = 2**32 - 1  # The kernel counts a row's units in 32 bits.


def _partly_manual(op: PerRank, *, x: Any, ws: Workspace, axis: int) -> Any:
    x, axis = part_and_axis(x, axis)
    return along(op, x, ws, axis)


@default_modes()
@on_global_arrays(_partly_manual)
def all_gather(x: ArrayLike, ws: Workspace, *, axis: int = 0) -> Array:
    """Joins the ranks' `x` along `axis`, in rank order, like a tiled `lax.all_gather`.

    It takes any dtype and keeps every bit. The result is typed as replicated, and is
    differentiable in float32, bfloat16 and float16.

    Example:
      weight = jx.all_gather(weight_shard, ws)  # [hidden / W] -> [hidden]
    """
    group, axes = resolve("all_gather", ws)
    if group is None:
        return reference.all_gather(x, axes, axis=axis)
    x, axis = part_and_axis(x, axis)
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        words = all_gather(jax.random.key_data(x), ws, axis=axis)
        keys: Array = jax.random.wrap_key_data(words, impl=jax.random.key_impl(x))
        return keys
    rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
    if (nbytes := group.size * rows.shape[-1] * x.dtype.itemsize) > _LONGEST_ROW_BYTES:
        raise ValueError(
            f"x has shape {x.shape}, so from axis={axis} on the result has {nbytes} bytes. It must "
            "have under 4 GiB: gather it in parts"
        )
    whole = _bytes(rows, group) if x.dtype.itemsize == 1 else _kernel(rows, group)
    return whole.reshape(*x.shape[:axis], group.size * x.shape[axis], *x.shape[axis + 1 :])


def _results(operands: Named, *, ranks: int) -> Named:
    *rows, width = operands["x"].shape
    return {"whole": (*rows, ranks * width)}


_op = Op("all_gather", _results, sharded={"x"}, rows={"x"})


def _kernel(x: Array, group: Group | None) -> Array:
    assert group is not None
    whole: Array = _op(group, {"x": x}, ranks=group.size)["whole"]
    return whole


def gather_rows(x: Array, group: Group | None) -> Array:
    """`all_gather` of floats along the first axis."""
    assert group is not None
    return _kernel(x.ravel(), group).reshape(group.size * len(x), *x.shape[1:])


def _bytes(x: Array, group: Group) -> Array:
    """For elements of a byte or less. The kernel moves at least two bytes at a time."""
    *rows, width = x.shape
    floating = jnp.issubdtype(x.dtype, jnp.floating)
    codes = x.view(f"uint{jax.dtypes.itemsize_bits(x.dtype)}") if floating else x
    even = jnp.pad(codes.astype(jnp.uint8), [(0, 0)] * len(rows) + [(0, width % 2)])
    whole = _kernel(even, group).reshape(*rows, group.size, even.shape[-1])[..., :width]
    return whole.astype(codes.dtype).view(x.dtype)


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], *, static: CallParams) -> Any:
    return [_kernel(primals[0], static.group)], [_kernel(tangents[0], static.group)]


@default_modes()
def _transpose(cotangents: Sequence[Any], x: Any, *, static: CallParams) -> list[Array]:
    assert static.group is not None
    rank = lax.axis_index(static.group.axes)
    cotangent = ad.instantiate_zeros(cotangents[0])
    if not varying_axes(rank):  # check_vma is off, so each rank has a cotangent of its own.
        cotangent = add_up(cotangent, static.group)
    # The checkify of jax 0.10 cannot trace a dynamic_slice in a shard_map.
    mine = lax.select_n(rank, *jnp.split(cotangent, static.group.size, axis=-1))
    # Along these axes x was the same on every rank, and each copy counted.
    copies = tuple(varying_axes(mine) - x.aval.manual_axis_type.varying)
    if len(copies) == len(static.group.axes):
        return [add_up(mine, static.group)]
    return [lax.psum(mine, copies)]


ad.primitive_jvps[_op.primitive] = _jvp
ad.primitive_transposes[_op.primitive] = _transpose
