"""The sum over a group, with its rules. Every family's gradients need it."""

import functools
from collections.abc import Sequence
from typing import Any

from jax import Array, lax
from jax.interpreters import ad, mlir

from jax_ext._primitive.across_hosts import sum_across_hosts
from jax_ext._primitive.attributes import BARRIER
from jax_ext._primitive.axes import varying_axes
from jax_ext._primitive.batching import register_batching
from jax_ext._primitive.call import CallParams, Named
from jax_ext._primitive.op import Op
from jax_ext._primitive.shots import shots_for
from jax_ext._runtime import PLATFORMS
from jax_ext._setup.group import Group
from jax_ext._spec.modes import default_modes


def _results(operands: Named, *, shots: int) -> Named:
    return {"sum": operands["x"].shape}


_op = Op("all_reduce", _results, sharded={"x"})
# It means the same to every transformation, and is taken apart only when it is lowered, into calls
# that choose their own shots.
_by_host = Op("all_reduce_by_host", _results, signature="all_reduce", sharded={"x"})


def add_up(x: Array, group: Group | None) -> Array:
    assert group is not None
    total: Array = _by_host(group, {"x": x}, shots=1)["sum"] if group.hosts else _kernel(group, x)
    return total


def barrier(x: Array, group: Group) -> Array:
    """A number that is there once every rank has its number `x`, or once the group has failed."""
    total: Array = _op(group, {"x": x}, shots=1, note=BARRIER)["sum"]
    return total


def _kernel(group: Group, x: Array) -> Array:
    total: Array = _op(group, {"x": x}, shots=shots_for(group, x.size * x.dtype.itemsize))["sum"]
    return total


@default_modes()
def _expand(x: Array, *, static: CallParams) -> list[Array]:
    group = static.group
    assert group is not None and group.hosts is not None
    in_host = functools.partial(_kernel, group)
    return [sum_across_hosts(x, group.axes, group.hosts, in_host) if x.size else x]


@default_modes()
def _transpose(cotangents: Sequence[Any], x: Any, *, static: CallParams) -> list[Array]:
    assert static.group is not None
    axes, cotangent = static.group.axes, ad.instantiate_zeros(cotangents[0])
    if not varying_axes(lax.axis_index(axes)):  # check_vma is off.
        return [add_up(cotangent, static.group)]
    # The cotangent is known to be the same on every rank. So was x along some axes, perhaps, and
    # there each rank's copy counted once.
    differing = x.aval.manual_axis_type.varying
    copies = lax.axis_size(tuple(axis for axis in axes if axis not in differing))
    return [lax.pcast(cotangent * copies, tuple(a for a in axes if a in differing), to="varying")]


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], *, static: CallParams) -> Any:
    return [add_up(primals[0], static.group)], [add_up(tangents[0], static.group)]


def _batch(operands: Sequence[Array], dims: Sequence[Any], *, static: CallParams) -> Any:
    return [add_up(operands[0], static.group)]


for _primitive in (_op.primitive, _by_host.primitive):
    ad.primitive_jvps[_primitive] = _jvp
    ad.primitive_transposes[_primitive] = _transpose
    register_batching(_primitive, _batch)
for _platform in PLATFORMS:
    mlir.register_lowering(_by_host.primitive, mlir.lower_fun(_expand), _platform)
