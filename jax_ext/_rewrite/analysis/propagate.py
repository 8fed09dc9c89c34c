"""Learns how Auto axes shard the values that matter, from Shardy's own propagation.

The program is lowered once with a tag on each such value, and is not compiled. Only speed depends
on the answer: a shard_map is right whatever the sharding of what it is given.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ext import _compat_jaxpr as compat
from jax_ext._primitive.region import dimensions, spec_of
from jax_ext._rewrite.analysis.patterns import is_float, unwidened, vector_in, with_offset
from jax_ext._rewrite.ir.graph import Graph, Node, Sharding, Value
from jax_ext._rewrite.ir.op import Result, Scan, ShardMap
from jax_ext._rewrite.ir.sharding import (
    constraint_of,
    from_spec,
    is_ordinary,
    typed_sharding,
    without,
)
from jax_ext._rewrite.lower import Lowering
from jax_ext._rewrite.target import Target

UNMATCHED = ("reduce_max", "reduce_min", "reduce_prod", "argmin", "sort", "cumsum", "approx_top_k")
"""Primitives that need a collective along a sharded dimension, and for which we have no op."""

REDUCING = ("reduce_sum", "argmax", "top_k", *UNMATCHED)
UPDATES = ("dynamic_update_slice", "scatter")
_WITH_RESULTS = ("dot_general", "gather", "dynamic_slice", "psum", "psum_invariant")
_WITH_INPUTS = (*REDUCING, "all_gather", "all_gather_invariant", "ragged_dot_general")
_PLACING = ("sharding_constraint", "Constrain", "ShardMap")


def propagate(target: Target, program: Graph, hidden: Sequence[Value]) -> dict[Value, Sharding]:
    """The sharding of each value that matters, if the `hidden` arguments were replicated."""
    assert isinstance(program.result.op, Result)
    watched: dict[Value, bool] = dict.fromkeys(hidden, False)
    for _, node in program.walk():
        if _has_auto_axes(target, node):
            for value in _of_interest(target, node):
                watched[value] = watched.get(value, False) or node.name in _PLACING
    for value, sharding in zip(program.result.inputs, program.result.op.shardings, strict=True):
        is_integer = is_ordinary(value) and jnp.issubdtype(value.dtype, jnp.integer)
        if (sharding and sharding.mesh.auto_axes) or (is_integer and target.mesh.auto_axes):
            watched.setdefault(value, False)
    numbers = {value: i for i, value in enumerate(filter(_can_be_tagged, watched))}
    if not numbers:
        return {}

    def mark(value: Value, x: Any) -> Any:
        if value in numbers:
            x = compat.tag(x, numbers[value])
        # A constraint settles the sharding of the op before it, so that must be a spare one.
        return compat.tag(x, -1) if value in numbers and watched[value] else x

    structs = [
        _struct(value, _replicated(target, sharding) if value in hidden else sharding)
        for value, sharding in zip(program.inputs, program.arguments, strict=True)
    ]
    found = compat.propagated(
        jax.jit(lambda *args: Lowering(mark).graph(program, *args)).lower(*structs)
    )
    return {v: _settled(target, v, found[n]) for v, n in numbers.items() if n in found}


def _has_auto_axes(target: Target, node: Node) -> bool:
    names = (*_WITH_RESULTS, *_WITH_INPUTS, *_PLACING, *UPDATES, "add", "add_any", "mul", "Scan")
    if node.name not in names:
        return False
    mesh = target.mesh_at(node.origin)
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def _of_interest(target: Target, node: Node) -> Iterator[Value]:
    if node.name in _WITH_RESULTS:
        yield from node.outputs
    if node.name in UPDATES:  # What may turn out to be a KV cache.
        yield from (value for value in node.outputs if len(value.shape) >= 3)
    elif isinstance(node.op, Scan):
        yield from node.op.carries_in(node.inputs)
    elif node.name not in ("add", "add_any", "mul"):
        yield from node.inputs
    elif is_float(node.output):  # What may turn out to be a residual, a bias or a norm weight.
        for value in node.inputs:
            if vector := vector_in(value):
                yield from (vector, with_offset(vector)[0])
            elif node.name != "mul":
                yield unwidened(value, target.axes)


def _can_be_tagged(value: Value) -> bool:
    if not is_ordinary(value) or value.constant is not None or value.size <= 1:
        return False
    return bool(jnp.issubdtype(value.dtype, jnp.number))


def _replicated(target: Target, sharding: NamedSharding) -> NamedSharding:
    return sharding.update(spec=spec_of(target.replicated(tuple(dimensions(sharding.spec, 0)))))


def _struct(value: Value, sharding: Any) -> Any:
    if not is_ordinary(value):
        return value.aval
    if sharding is None and value.aval.sharding.mesh.explicit_axes:
        sharding = value.aval.sharding
    weak = value.aval.weak_type
    return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding, weak_type=weak)


def _settled(target: Target, value: Value, found: Sharding) -> Sharding:
    """A tag is also sharded by its users. Where the value's own node decides, that counts."""
    node, ndim = value.node, len(value.shape)
    mesh = target.mesh_at(node.origin) if node else target.mesh
    unused = [axis for axis, size in mesh.shape.items() if size == 1]
    auto = without(found[:ndim], [*unused, *value.aval.sharding.mesh.explicit_axes])
    if constraint := constraint_of(node):
        spec, mesh = constraint.spec, constraint.mesh
        both = zip(dimensions(spec, ndim), from_spec(spec, mesh, ndim), auto, strict=True)
        auto = tuple(free if entry is P.UNCONSTRAINED else fixed for entry, fixed, free in both)
    if node and isinstance(node.op, ShardMap):
        spec = node.op.out_specs[node.outputs.index(value)]
        if not target.sharded_dims(from_spec(spec, node.op.mesh, ndim)):
            auto = without(auto, set(target.axes) & node.op.axis_names)
    return tuple(a + b for a, b in zip(typed_sharding(value), auto, strict=True))
