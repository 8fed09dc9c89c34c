"""Moves an all-reduce out of the user's shard_map, or out of `auto_axes`, to meet its norm."""

import dataclasses
from dataclasses import dataclass

import jax
from jax import Array
from jax.sharding import NamedSharding

from jax_ext._primitive.region import dimensions, spec_of
from jax_ext._rewrite.analysis.epilogues import linear_steps
from jax_ext._rewrite.analysis.patterns import (
    position_in,
)
from jax_ext._rewrite.edits.all_reduce import put_all_reduce
from jax_ext._rewrite.edits.linear_steps import sharding_after, stepped_partials
from jax_ext._rewrite.ir.graph import (
    Graph,
    Node,
    Value,
    add,
)
from jax_ext._rewrite.ir.op import Global, ShardMap
from jax_ext._rewrite.ir.sharding import (
    axes_in,
    from_spec,
    is_ordinary,
    sharding_of,
)
from jax_ext._rewrite.ops.all_reduce import AllReduce, Operands, all_reduce_of, is_plain
from jax_ext._rewrite.target import Target


def lift_sums(target: Target, program: Graph) -> None:
    for graph, node in program.walk():
        if isinstance(node.op, ShardMap) and set(target.all_axes) <= set(node.op.axis_names):
            for inner in filter(is_plain, node.bodies[0].nodes()):
                _out_of_shard_map(target, graph, node, inner)
        elif node.name == "reshard":
            _out_of_auto_axes(target, graph, node)


def _out_of_shard_map(target: Target, graph: Graph, node: Node, inner: Node) -> None:
    """Has a shard_map that returns a sum return the partial sums, and adds them outside."""
    (body,), op = node.bodies, node.op
    assert isinstance(op, ShardMap)
    steps = linear_steps(inner.output, target.axes)
    i, dims = position_in(body.result, steps.end, target.axes), sharding_after(target, inner, steps)
    if i is None or dims is None or not (total := node.outputs[i]).users:
        return
    spec = op.out_specs[i]
    manual = dimensions(spec, len(dims))
    if set(axes_in(manual)) & set(target.all_axes) or spec.unreduced or spec.reduced:
        return
    dims = tuple(a + b for a, b in zip(from_spec(spec, op.mesh, len(dims)), dims, strict=True))
    if target.objection(node.origin, 0, (total.shape, dims)):
        return
    partials = stepped_partials(target, body, inner, steps)
    body.result.set_input(i, partials)
    specs = (*op.out_specs[:i], spec_of([target.all_axes, *manual]), *op.out_specs[i + 1 :])
    node.op = dataclasses.replace(op, out_specs=specs)
    aval, stacked = target.stacked_type(node.origin, total, dims, partials.dtype)
    node.outputs[i] = Value(aval, node, sharding=stacked)
    origin, outside = (
        inner.origin.moved_to(node.origin),
        AllReduce(all_reduce_of(inner).source, dims),
    )
    put_all_reduce(target, graph, origin, outside, Operands(node.outputs[i]), [total])


def _out_of_auto_axes(target: Target, graph: Graph, node: Node) -> None:
    """The same for the reshard that ends `auto_axes`, as `.at[ids].get(out_sharding=)` has."""
    (value,), total = node.inputs, node.output
    if not (inner := value.node) or not is_plain(inner) or value.only_user is not node:
        return
    origin = inner.origin.moved_to(node.origin)
    mesh, dims = total.aval.sharding.mesh, target.replicated(sharding_of(total))
    if not mesh.are_all_axes_explicit or mesh != target.mesh_at(origin) or not is_ordinary(total):
        return
    if target.objection(origin, 0, (total.shape, dims)):
        return
    aval, stacked = target.stacked_type(origin, total, dims, inner.inputs[0].dtype)
    partials = add(Reshard(aval.sharding), origin, inner.inputs, [aval]).output
    partials.sharding, outside = stacked, AllReduce(all_reduce_of(inner).source, dims)
    put_all_reduce(target, graph, origin, outside, Operands(partials), [total])


@dataclass(frozen=True)
class Reshard(Global):
    sharding: NamedSharding

    def lower(self, *args: Array) -> list[Array]:
        return [jax.reshard(args[0], self.sharding)]
