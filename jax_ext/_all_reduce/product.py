"""The primitives that fuse a product with its all-reduce, their rules, and when they are used."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad

from jax_ext._all_reduce import fused
from jax_ext._primitive.batching import register_batching
from jax_ext._primitive.call import CallParams, Named
from jax_ext._primitive.op import Op
from jax_ext._primitive.shots import rows_fit, shots_for
from jax_ext._primitive.sum import add_up
from jax_ext._runtime import AllReduce, JaxDevice, machine_of, ordinal_of
from jax_ext._setup.group import Group
from jax_ext._spec.modes import default_modes

_HOPPER = 90
# By columns: the nanoseconds that we lose to XLA for each row of weights. docs/matmul.md has the
# measurements.
_LOSSES = {0: 1.75, 1024: 1.16, 2048: 0.70, 4096: 0.26, 8192: 0}
_SAVED_NANOSECONDS = 2000


def _has_kernel(device: JaxDevice) -> bool:
    """A Hopper can also run a build for an older GPU, which lacks it."""
    if not (machine := machine_of(device)):
        return True
    return machine.capability(ordinal_of(device)) == _HOPPER and _HOPPER in machine.architectures()


def _is_faster(depth: int, columns: int) -> bool:
    """One SM reads a whole tile, so a deep and narrow product leaves the GPU idle."""
    loss = float(np.interp(columns, list(_LOSSES), list(_LOSSES.values())))
    return depth * loss < _SAVED_NANOSECONDS


def is_fused(group: Group, rows: int, depth: int, columns: int, dtype: Any) -> bool:
    """Whether our kernel takes a rank's `[rows, depth] @ [depth, columns]`, and not XLA's."""
    if group.hosts or not all(map(_has_kernel, group.members.ranks)):
        return False
    if jnp.dtype(dtype).itemsize != 2 or depth % 8 or columns % 8:
        return False
    if not (
        0 < rows <= AllReduce.MOST_PRODUCT_ROWS
        and depth
        and 0 < columns <= AllReduce.MOST_PRODUCT_COLUMNS
    ):
        return False
    # In pieces, it would read the weights again for each.
    shots, rooms = shots_for(group, 2 * rows * columns), 2 * rows if group.size == 2 else rows
    return rows_fit(group, shots, 2 * columns, rooms) and _is_faster(depth, columns)


def call(group: Group | None, operands: Named, settings: dict[str, Any]) -> Named:
    """With a `weight` among the operands, it normalises."""
    assert group is not None
    x, w = operands["x"], operands["w"]
    rows = math.prod(x.shape[:-1])
    if not is_fused(group, rows, len(w), w.shape[1], x.dtype):
        return _apart(group, operands, settings)
    shots = shots_for(group, rows * w.shape[1] * x.dtype.itemsize)
    return (_NORM if "weight" in operands else _SUM)(group, operands, **settings | {"shots": shots})


def _apart(group: Group | None, operands: Named, settings: dict[str, Any]) -> Named:
    others = dict(operands)
    part = others.pop("x") @ others.pop("w")
    if "weight" not in operands:
        return {"sum": add_up(part, group)}
    return fused.bind(fused.NORM, group, others | {"x": part}, settings)


def _sum_results(operands: Named, **settings: Any) -> Named:
    return {"sum": (*operands["x"].shape[:-1], operands["w"].shape[1])}


_SUM = Op("matmul_all_reduce", _sum_results, sharded={"x", "w"})
_NORM = Op("matmul_all_reduce_norm", fused.results, sharded={"x", "w"})


def _flat_apart(static: CallParams, *flat: Array) -> list[Array]:
    return jax.tree.leaves(_apart(static.group, static.named(flat), static.settings))


@default_modes()
def _jvp(flat: Sequence[Array], tangents: Sequence[Any], *, static: CallParams) -> Any:
    """What is differentiated is XLA's product, followed by our all-reduce."""
    moving = {i: x for i, x in enumerate(flat) if type(tangents[i]) is not ad.Zero}

    def at(points: dict[int, Array]) -> list[Array]:
        return _flat_apart(static, *(points.get(i, x) for i, x in enumerate(flat)))

    return jax.jvp(at, (moving,), ({i: tangents[i] for i in moving},))


def _batch(flat: Sequence[Array], dims: Sequence[Any], *, static: CallParams) -> Any:
    """The mapped axis becomes more rows, if all of them have the same parameters."""
    operands = static.named(flat)
    mapped = {name for name, dim in static.named(dims).items() if dim is not None}
    if not mapped <= {"x", "residual"}:
        return jax.vmap(functools.partial(_flat_apart, static), tuple(dims))(*flat)
    for name in {"x", "residual"} - mapped:
        if (x := operands.get(name)) is not None:
            operands[name] = jnp.broadcast_to(x, (len(flat[dims.index(0)]), *x.shape))
    return jax.tree.leaves(call(static.group, operands, static.settings))


for _op in (_SUM, _NORM):
    ad.primitive_jvps[_op.primitive] = _jvp
    register_batching(_op.primitive, _batch)
