"""Takes a product into the exchange that follows it, where one kernel does both faster."""

import math
from typing import Any, NamedTuple

from jax import Array

from jax_ext._all_reduce.product import is_fused
from jax_ext._rewrite.exchange import Plan, exchanged
from jax_ext._rewrite.graph import Graph, Layout, Node, Value, crossings, replace
from jax_ext._rewrite.patterns import PLACEMENTS, is_reshape
from jax_ext._rewrite.placement import layout, unsplit
from jax_ext._rewrite.target import Target
from jax_ext._setup.workspace import Workspace


class Factors(NamedTuple):
    """The last `depth` dimensions of x are contracted with the first of w, which has one more."""

    x: tuple[Value, Layout]
    w: tuple[Value, Layout]
    depth: int


def fuse_products(target: Target, program: Graph) -> None:
    group = target.ws._group
    if group is None or target.transformed:  # A derivative takes the two apart again.
        return
    stored = _stored(program, set(program.inputs))
    for graph, node in program.walk():
        if node.name != "exchange" or node.params["plan"].shared is not None:
            continue
        if not (factors := _factors(target, node)):
            continue
        (x, _), (w, _), depth = factors
        own_x, own_w = (_local_shape(target, node, *factor) for factor in (factors.x, factors.w))
        sizes = math.prod(own_x[:-depth]), math.prod(own_w[:-1]), own_w[-1]
        if x.dtype != node.params["dtypes"][0] or not is_fused(group, *sizes, x.dtype):
            continue
        if w in stored:
            _take_in(target, graph, node, factors)
        else:
            reason = "XLA keeps the product, since our kernel would need a copy of its weights"
            node.notes = [(origin, f"{text}. {reason}") for origin, text in node.notes]


def _stored(graph: Graph, arguments: set[Value]) -> set[Value]:
    """The values that lie in memory as these arguments do. A scan's slice of one does not."""
    stored = set(arguments)
    for node in graph.nodes():
        if node.name in PLACEMENTS | {"pvary"} or is_reshape(node):
            stored |= {node.output} if node.inputs[0] in stored else set()
        for body in node.bodies:
            pairs = [(source, to) for source, to in crossings(node) if source.size == to.size]
            if node.name == "shard_map":
                pairs = list(zip(node.inputs, body.inputs, strict=True))
            stored |= _stored(body, {to for source, to in pairs if source in stored})
    return stored


def _factors(target: Target, exchange: Node) -> Factors | None:
    parts = exchange.inputs[0]
    if not (node := parts.node) or not parts.only_user:
        return None
    shards = node.shards
    if node.name == "part" and node.params.get("is_input"):  # Of the user's own psum.
        (part,) = node.inputs
        if not part.node or not part.only_user or any(map(any, map(layout, [part, parts]))):
            return None
        if not target.mesh_at(exchange.origin).are_all_axes_manual:
            return None
        node, shards = part.node, [unsplit(len(value.shape)) for value in part.node.inputs]
    if node.name not in ("product", "dot_general"):
        return None
    (x, w), ((left, right), (batch, _)) = node.inputs, node.params["dimension_numbers"]
    depth, ndim = len(left), len(x.shape)
    pairs = [(ndim - depth + i, i) for i in range(len(w.shape) - 1)]
    in_order = sorted(zip(left, right, strict=True)) == pairs
    if len(batch) or not depth or not in_order or not x.dtype == w.dtype == parts.dtype:
        return None
    return Factors((x, shards[0]), (w, shards[1]), depth)


def _local_shape(target: Target, node: Node, value: Value, dims: Layout) -> list[int]:
    sizes = zip(value.shape, dims, strict=True)
    return [target.local_size(node.origin, [size], (axes,)) for size, axes in sizes]


def _take_in(target: Target, graph: Graph, node: Node, factors: Factors) -> None:
    inputs = [factors.x, factors.w, *zip(node.inputs[1:], node.shards[1:], strict=True)]
    outputs = [(value.aval, node.params["plan"].dims) for value in node.outputs]
    both = target.per_rank(
        graph, node.origin, multiply, inputs, outputs, depth=factors.depth, **node.params
    )
    both.notes = [
        (at, text.replace("became all_", "became matmul_all_")) for at, text in node.notes
    ]
    both.notes += node.inputs[0].node.notes if node.inputs[0].node else []
    for old, new in zip(node.outputs, both.outputs, strict=True):
        replace(old, new)


def multiply(
    ws: Workspace,
    x: Array,
    w: Array,
    *arrays: Array,
    depth: int,
    names: tuple[str, ...],
    plan: Plan,
    dtypes: tuple[Any, Any],
) -> list[Array]:
    given = {"x": x.reshape(*x.shape[:-depth], -1), "w": w.reshape(-1, w.shape[-1])}
    return exchanged(ws, given | dict(zip(names[1:], arrays, strict=True)), plan, dtypes[1])
