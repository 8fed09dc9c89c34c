"""Fuses a matmul into the all-reduce that follows it, where one kernel does both faster."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from jax import Array

from jax_ext._all_reduce.product import is_fused
from jax_ext._rewrite.analysis.patterns import PLACEMENTS, is_reshape
from jax_ext._rewrite.ir.graph import Graph, Node, Sharding, Value, crossings, replace
from jax_ext._rewrite.ir.notes import leave
from jax_ext._rewrite.ir.op import PerRank, ShardMap
from jax_ext._rewrite.ir.sharding import sharding_of, unsharded
from jax_ext._rewrite.ops.all_reduce import AllReduce, all_reduce_of
from jax_ext._rewrite.ops.partials import LocalMatmul, PsumOperand
from jax_ext._rewrite.target import Target
from jax_ext._setup.workspace import Workspace


class Factors(NamedTuple):
    """The last `depth` dimensions of x are contracted with the first of w, which has one more."""

    x: tuple[Value, Sharding]
    w: tuple[Value, Sharding]
    depth: int


def fuse_matmuls(target: Target, program: Graph) -> None:
    group = target.ws._group
    if group is None or target.transformed:  # A derivative takes the two apart again.
        return
    stored = _stored(program, set(program.inputs))
    for graph, node in program.walk():
        if not isinstance(node.op, AllReduce) or node.op.scatter_dim is not None:
            continue
        if not (factors := _factors(target, node)):
            continue
        (x, _), (w, _), depth = factors
        own_x, own_w = (target.local_shape(node.origin, v.shape, d) for v, d in factors[:2])
        sizes = math.prod(own_x[:-depth]), math.prod(own_w[:-1]), own_w[-1]
        if x.dtype != node.op.sent_dtype or not is_fused(group, *sizes, x.dtype):
            continue
        if w in stored:
            _take_in(target, graph, node, factors)
        else:
            leave(node, "its matmul", "our kernel would need a copy of its weights")


def _stored(graph: Graph, arguments: set[Value]) -> set[Value]:
    """The values that lie in memory as these arguments do. A scan's slice of one does not."""
    stored = set(arguments)
    for node in graph.nodes():
        if node.name in PLACEMENTS | {"pvary"} or is_reshape(node):
            stored |= {node.output} if node.inputs[0] in stored else set()
        for body in node.bodies:
            pairs = [(source, to) for source, to in crossings(node) if source.size == to.size]
            if isinstance(node.op, ShardMap):
                pairs = list(zip(node.inputs, body.inputs, strict=True))
            stored |= _stored(body, {to for source, to in pairs if source in stored})
    return stored


def _factors(target: Target, all_reduce: Node) -> Factors | None:
    partials = all_reduce.inputs[0]
    if not (node := partials.node) or not partials.only_user:
        return None
    shards = node.placement.inputs if node.placement else ()
    if node.op == PsumOperand(()):  # Of the user's own psum.
        (part,) = node.inputs
        if not part.node or not part.only_user or any(map(any, map(sharding_of, [part, partials]))):
            return None
        if not target.mesh_at(all_reduce.origin).are_all_axes_manual:
            return None
        node, shards = part.node, tuple(unsharded(len(v.shape)) for v in part.node.inputs)
    if node.name not in ("LocalMatmul", "dot_general"):
        return None
    params = vars(node.op) if isinstance(node.op, LocalMatmul) else node.params
    (x, w), ((left, right), (batch, _)) = node.inputs, params["dimension_numbers"]
    depth, ndim = len(left), len(x.shape)
    pairs = [(ndim - depth + i, i) for i in range(len(w.shape) - 1)]
    in_order = sorted(zip(left, right, strict=True)) == pairs
    if len(batch) or not depth or not in_order or not x.dtype == w.dtype == partials.dtype:
        return None
    return Factors((x, shards[0]), (w, shards[1]), depth)


def _take_in(target: Target, graph: Graph, node: Node, factors: Factors) -> None:
    assert node.placement and node.inputs[0].node
    op = MatmulAllReduce(all_reduce_of(node), factors.depth)
    inputs = [factors.w, factors.x, *zip(node.inputs[1:], node.placement.inputs[1:], strict=True)]
    outputs = [(value.aval, op.all_reduce.sharding) for value in node.outputs]
    both = target.per_rank(graph, node.origin, op, inputs, outputs)
    both.notes = node.notes + node.inputs[0].node.notes
    for old, new in zip(node.outputs, both.outputs, strict=True):
        replace(old, new)


@dataclass(frozen=True)
class MatmulAllReduce(PerRank):
    """Its inputs are the weights, and then the all-reduce's with the activations for `x`."""

    is_kernel = True

    all_reduce: AllReduce
    depth: int

    def describe(self) -> str:
        return f"matmul_{self.all_reduce.describe()}"

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        w, given = shards[0], self.all_reduce.named(shards[1:])
        given = given._replace(x=given.x.reshape(*given.x.shape[: -self.depth], -1))
        return self.all_reduce.lower_sum(ws, given, w.reshape(-1, w.shape[-1]))
