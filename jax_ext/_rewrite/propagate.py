"""Learns how Auto axes split the values that matter, from Shardy's own propagation.

The program is lowered once with a tag on each such value, and is not compiled. Only speed depends
on the answer: a shard_map is right whatever the layout of what it is given.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ext import _compat_jaxpr as compat
from jax_ext._primitive.region import dimensions, spec_of
from jax_ext._rewrite.emit import emit
from jax_ext._rewrite.graph import Graph, Layout, Node, Value
from jax_ext._rewrite.patterns import is_float, unwidened, vector_in, with_offset
from jax_ext._rewrite.placement import is_ordinary, layout_of, typed_layout, without
from jax_ext._rewrite.target import Target

UNMATCHED = ("reduce_max", "reduce_min", "reduce_prod", "argmin", "sort", "cumsum", "approx_top_k")
"""Primitives that exchange along a split dimension, and for which we have no op."""

_WITH_RESULTS = ("dot_general", "gather", "dynamic_slice", "psum", "psum_invariant")
_WITH_INPUTS = (*UNMATCHED, "reduce_sum", "argmax", "top_k", "all_gather", "all_gather_invariant")
_PLACING = ("sharding_constraint", "shard_map")


def propagate(
    target: Target, program: Graph, shardings: Sequence[Any], hidden: Sequence[Value]
) -> list[Value]:
    """Sets the layouts. Returns those `hidden` arguments that are whole if they are free to be."""
    watched: dict[Value, bool] = dict.fromkeys(hidden, False)
    for _, node in program.walk():
        if _has_auto_axes(target, node):
            for value in _of_interest(target, node):
                watched[value] = watched.get(value, False) or node.name in _PLACING
    for value, sharding in zip(
        program.result.inputs, program.result.params["shardings"], strict=True
    ):
        if sharding and sharding.mesh.auto_axes:
            watched.setdefault(value, False)
    numbers = {value: i for i, value in enumerate(filter(_can_be_tagged, watched))}
    if not numbers:
        return []

    def mark(value: Value, x: Any) -> Any:
        if value in numbers:
            x = compat.tag(x, numbers[value])
        # A constraint settles the layout of the op before it, so that must be a spare one.
        return compat.tag(x, -1) if value in numbers and watched[value] else x

    structs = [
        _struct(value, _whole(target, sharding) if value in hidden else sharding)
        for value, sharding in zip(program.inputs, shardings, strict=True)
    ]
    found = compat.propagated(
        jax.jit(lambda *args: emit(program, *args, mark=mark)).lower(*structs)
    )
    whole = [value for value in hidden if not target.split_dims(found.get(numbers[value], ()))]
    for value, number in numbers.items():
        if value.layout is None and number in found:
            value.layout = _settled(target, value, found[number])
    return whole


def _has_auto_axes(target: Target, node: Node) -> bool:
    if node.name not in (*_WITH_RESULTS, *_WITH_INPUTS, *_PLACING, "add", "add_any", "mul", "scan"):
        return False
    mesh = target.mesh_at(node.origin)
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def _of_interest(target: Target, node: Node) -> Iterator[Value]:
    if node.name in _WITH_RESULTS:
        yield from node.outputs
    if node.name == "scan":
        yield from node.inputs[node.params["consts"] :][: node.params["carries"]]
    elif node.name not in ("add", "add_any", "mul"):
        yield from node.inputs
    elif is_float(node.output):  # What may turn out to be a residual, a bias or a gain.
        for value in node.inputs:
            if vector := vector_in(value):
                yield from (vector, with_offset(vector)[0])
            elif node.name != "mul":
                yield unwidened(value, target.axes)


def _can_be_tagged(value: Value) -> bool:
    if not is_ordinary(value) or value.constant is not None or value.size <= 1:
        return False
    return bool(jnp.issubdtype(value.dtype, jnp.number))


def _whole(target: Target, sharding: NamedSharding) -> NamedSharding:
    return sharding.update(spec=spec_of(target.whole(tuple(dimensions(sharding.spec, 0)))))


def _struct(value: Value, sharding: Any) -> Any:
    if not is_ordinary(value):
        return value.aval
    if sharding is None and value.aval.sharding.mesh.explicit_axes:
        sharding = value.aval.sharding
    weak = value.aval.weak_type
    return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding, weak_type=weak)


def _settled(target: Target, value: Value, found: Layout) -> Layout:
    """A tag is also split by its users. Where the value's own node decides, that counts."""
    node, ndim = value.node, len(value.shape)
    mesh = target.mesh_at(node.origin) if node else target.mesh
    unused = [axis for axis, size in mesh.shape.items() if size == 1]
    auto = without(found[:ndim], [*unused, *value.aval.sharding.mesh.explicit_axes])
    if node and node.name == "sharding_constraint" and hasattr(node.params["sharding"], "spec"):
        spec, mesh = node.params["sharding"].spec, node.params["sharding"].mesh
        both = zip(dimensions(spec, ndim), layout_of(spec, mesh, ndim), auto, strict=True)
        auto = tuple(free if entry is P.UNCONSTRAINED else fixed for entry, fixed, free in both)
    if node and node.name == "shard_map":
        spec = node.params["out_specs"][node.outputs.index(value)]
        if not target.split_dims(layout_of(spec, node.params["mesh"], ndim)):
            auto = without(auto, set(target.axes) & node.params["axis_names"])
    return tuple(a + b for a, b in zip(typed_layout(value), auto, strict=True))
