"""Moves a scan's slice of stacked weights, or a cast of weights, into the shard_map that uses it.

A matmul in there can then read the weights where they are stored.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.sharding import PartitionSpec as P

from jax_ext import _compat_jaxpr as compat
from jax_ext._primitive.region import dimensions, spec_of
from jax_ext._rewrite.analysis.views import keeps_order
from jax_ext._rewrite.analysis.weights import Memory
from jax_ext._rewrite.edits.stacks import as_constant, layer_index
from jax_ext._rewrite.ir.graph import (
    Graph,
    Node,
    Value,
    replace,
)
from jax_ext._rewrite.ir.op import ShardMap
from jax_ext._rewrite.ir.read import Reader
from jax_ext._rewrite.ir.sharding import (
    from_spec,
    retyped,
)
from jax_ext._rewrite.target import Target


def sink_weights(target: Target, program: Graph) -> None:
    if target.transformed:
        return
    memory = Memory(program)
    for _, node in program.walk():
        if isinstance(node.op, ShardMap):
            for i, inner in enumerate(node.bodies[0].inputs.copy()):
                if len(inner.shape) > 1 and _is_multiplied(inner):
                    _sink(target, memory, node, i)


def _is_multiplied(value: Value) -> bool:
    while (user := value.only_user) and (keeps_order(user) or user.name == "transpose"):
        value = user.output
    return any(user.name == "dot_general" for user in value.users)


def _sink(target: Target, memory: Memory, node: Node, i: int) -> None:
    (body,), op, value = node.bodies, node.op, node.inputs[i]
    assert isinstance(op, ShardMap)
    found, old, casts = memory.stored(value), body.inputs[i], list[Any]()
    while value.node and value.node.name in ("convert_element_type", "sharding_constraint"):
        casts.insert(0, value.dtype)
        value = value.node.inputs[0]
    scan, outer = memory.stack_of(value) or (None, value)
    if not found or value.node or not (scan or value.dtype != old.dtype):
        return
    spec = op.in_specs[i]
    spec = spec_of([(), *dimensions(spec, 0)]) if scan else spec
    # Weights that XLA has to move between ranks are better moved a layer at a time.
    if found.source is not outer or found.sharding != from_spec(spec, op.mesh, len(outer.shape)):
        return
    aval: Any = old.aval.update(dtype=value.dtype)
    aval = core.unmapped_aval(outer.shape[0], 0, aval) if scan else aval
    body.inputs[i] = Value(aval, differs=old.differs)
    inputs, specs = [body.inputs[i]], [*op.in_specs[:i], spec, *op.in_specs[i + 1 :]]
    node.set_input(i, as_constant(scan, outer) if scan else outer)
    if scan:
        node.insert_input(len(specs), layer_index(scan))
        same = aval.manual_axis_type.update(varying=frozenset())
        scalar = retyped(aval, (), (), dtype=jnp.dtype("int32"), manual_axis_type=same)
        body.inputs.append(Value(scalar, differs=frozenset()))
        inputs, specs = [*inputs, body.inputs[-1]], [*specs, P()]
    node.op = dataclasses.replace(op, in_specs=tuple(specs))

    def weights(array: Array, *layer: Array) -> Array:
        array = lax.dynamic_index_in_dim(array, layer[0], keepdims=False) if layer else array
        return functools.reduce(lax.convert_element_type, casts, array)

    origin = min((user.origin for user in old.users), key=lambda origin: origin.order)
    with compat.inside_shard_map(op.mesh, op.check_vma):
        replace(old, Reader(transformed=False).traced(origin, weights, *inputs))
