"""Moves a mixture of experts out of the user's shard_map, to meet its all-reduce there."""

import dataclasses
import math
from typing import Any

import jax

from jax_ext._primitive.region import dimensions, spec_of
from jax_ext._rewrite.analysis.expert_sums import experts_behind
from jax_ext._rewrite.analysis.patterns import is_reshape
from jax_ext._rewrite.ir.graph import Graph, Node, Sharding, Value, release, replace
from jax_ext._rewrite.ir.op import Global, ShardMap
from jax_ext._rewrite.ir.sharding import (
    axes_in,
    conformed,
    from_spec,
    retyped,
    sharding_of,
    unsharded,
    varying,
)
from jax_ext._rewrite.ops.experts import LocalExperts
from jax_ext._rewrite.target import Target


def lift_experts(target: Target, program: Graph) -> None:
    for graph, node in program.walk():
        if isinstance(node.op, ShardMap):
            for i in reversed(range(len(node.outputs))):
                if experts := experts_behind(node.bodies[0].result.inputs[i]):
                    _lift(target, graph, node, i, experts)


def _lift(target: Target, graph: Graph, node: Node, i: int, experts: Node) -> None:
    op, (body,), partials = node.op, node.bodies, node.outputs[i]
    assert isinstance(op, ShardMap) and isinstance(experts.op, LocalExperts)
    large = {axis for axis, size in op.mesh.shape.items() if size > 1}
    if target.mesh_at(node.origin).manual_axes or not large <= op.axis_names:
        return
    dims, inputs = sharding_of(partials), list(map(_source, experts.inputs))
    spreads = [_differs(value) for value in inputs]
    if not all(axes is not None and axes & large <= set(axes_in(dims)) for axes in spreads):
        return
    outside = [
        _outside(node, v, axes or set(), partials) for v, axes in zip(inputs, spreads, strict=True)
    ]
    chain = experts.op.chain
    shape = target.local_shape(node.origin, partials.shape, dims)
    outputs = (dataclasses.replace(chain.outputs[0], shape=shape),)
    lifted = LocalExperts(dataclasses.replace(chain, outputs=outputs))
    origin = experts.origin.moved_to(node.origin)
    new = target.per_rank(graph, origin, lifted, outside, [(partials.aval, dims)])
    new.notes = experts.notes
    replace(partials, new.output)
    op = node.op
    assert isinstance(op, ShardMap)
    node.op = dataclasses.replace(op, out_specs=op.out_specs[:i] + op.out_specs[i + 1 :])
    del node.outputs[i]
    dropped = body.result.inputs.pop(i)
    dropped.users.remove(body.result)
    release(dropped.node)


def _source(value: Value) -> Value:
    """The value from before any steps that change only its type. Its last axis stays."""
    while (node := value.node) and (node.name in ("pvary", "Conform") or is_reshape(node)):
        if node.inputs[0].dtype != value.dtype or node.inputs[0].shape[-1:] != value.shape[-1:]:
            break
        value = node.inputs[0]
    return value


def _differs(value: Value) -> frozenset[Any] | None:
    """The axes along which it may differ between ranks, or is typed as if it did."""
    axes = frozenset() if value.constant is not None else value.differs
    if axes is None and value.node and isinstance(value.node.op, Global):
        inputs = [_differs(each) for each in value.node.inputs]
        axes = None if None in inputs else frozenset().union(*filter(None, inputs))
    return None if axes is None else axes | varying(value.aval)


def _outside(node: Node, value: Value, axes: Any, like: Value) -> tuple[Value, Sharding]:
    """An array outside the shard_map, and the sharding with which each rank's shard is `value`."""
    op, (body,), ndim = node.op, node.bodies, len(value.shape)
    assert isinstance(op, ShardMap)
    if value.constant is not None:
        return Value(jax.typeof(value.constant), constant=value.constant), unsharded(ndim)
    if value in body.inputs:
        place = body.inputs.index(value)
        return node.inputs[place], from_spec(op.in_specs[place], op.mesh, ndim)
    if not value.shape:
        value = conformed(body.result.origin, value, retyped(value.aval, ((),), (1,)))
    # The ranks of one group come last, so the rows are in the order of the result's.
    order = [*axes_in(dimensions(op.out_specs[node.outputs.index(like)], 0)[::-1])]
    named = tuple(a for a in dict.fromkeys([*order, *op.mesh.axis_names]) if a in axes)
    spec, count = spec_of([named]), math.prod(op.mesh.shape[axis] for axis in named)
    shape = count * value.shape[0], *value.shape[1:]
    dims = from_spec(spec, op.mesh, len(shape))
    aval = retyped(like.aval, dims, shape, dtype=value.dtype, weak_type=value.aval.weak_type)
    body.result.insert_input(len(node.outputs), value)
    node.op = dataclasses.replace(op, out_specs=(*op.out_specs, spec))
    node.outputs.append(Value(aval, node, sharding=dims))
    return node.outputs[-1], dims
