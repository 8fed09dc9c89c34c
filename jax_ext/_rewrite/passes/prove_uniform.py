"""Finds the manual axes along which each value may differ between ranks.

JAX's types are no proof: `check_vma=False` drops them, and a callback's result is typed as the same
on all ranks whatever it is. So this follows the data, and trusts only primitives that it knows.
"""

from collections import defaultdict
from typing import Any

from jax import lax
from jax.extend import core
from jax.sharding import PartitionSpec as P

from jax_ext._primitive.region import dimensions
from jax_ext._rewrite.analysis.dataflow import flows, named_axes
from jax_ext._rewrite.ir.graph import Graph, Node, Value
from jax_ext._rewrite.ir.op import Global, PerRank, Sealed, ShardMap, While
from jax_ext._rewrite.ir.sharding import axes_in
from jax_ext._rewrite.ops.all_gather import AllGather
from jax_ext._rewrite.ops.all_reduce import AllReduce
from jax_ext._rewrite.target import Target

_REDUCTIONS = ("psum", "psum_invariant", "pmax", "pmin", "all_gather", "all_gather_invariant")
_OUR_REDUCTIONS = ("jax_ext_all_reduce", "jax_ext_all_reduce_norm", "jax_ext_all_gather")
_PURE = (
    {p.name for p in vars(lax).values() if isinstance(p, core.Primitive)}
    | {"add_any", "name", "pvary", "reshard", "stop_gradient", "unstack"}
    | {f"random_{name}" for name in ("bits", "fold_in", "seed", "split", "unwrap", "wrap")}
) - {"rng_uniform", "custom_linear_solve"}


def prove_uniform(target: Target, program: Graph) -> None:
    onward: dict[Value, list[tuple[Value, frozenset[Any]]]] = defaultdict(list)
    seeds = dict.fromkeys(program.inputs, _manual_axes(target, program.result))
    for _, node in program.walk():
        seeds |= dict.fromkeys(node.outputs, _introduced(target, node))
        seeds |= {value: frozenset() for body in node.bodies for value in body.inputs}
        removed = dict.fromkeys(node.outputs, _removed(node))
        if isinstance(node.op, ShardMap):
            seeds |= zip(node.bodies[0].inputs, map(_axes_of, node.op.in_specs), strict=True)
            removed = dict(zip(node.outputs, map(_axes_of, node.op.out_specs), strict=True))
        for source, to in flows(node):
            onward[source].append((to, removed.get(to, frozenset())))
    pending = [value for value, axes in seeds.items() if axes]
    while pending:
        value = pending.pop()
        for to, gone in onward[value]:
            if new := seeds[value] - gone - seeds[to]:
                seeds[to] |= new
                pending.append(to)
    for value, axes in seeds.items():
        value.differs = axes
    _mark_divergence(program, frozenset())


def _mark_divergence(graph: Graph, axes: frozenset[Any]) -> None:
    graph.diverges = axes
    for node in graph.nodes():
        deciding = node.bodies[0].result.inputs if isinstance(node.op, While) else []
        deciding = node.inputs[:1] if node.name == "cond" else deciding
        for body in node.bodies:
            _mark_divergence(body, axes.union(*(value.differs or () for value in deciding)))


def _manual_axes(target: Target, node: Node) -> frozenset[Any]:
    return frozenset(target.mesh_at(node.origin).manual_axes)


def _axes_of(spec: P) -> frozenset[Any]:
    return frozenset([*axes_in(dimensions(spec, 0)), *spec.unreduced])


def _removed(node: Node) -> frozenset[Any]:
    """The axes along which the node's results are the same, whatever its inputs are."""
    if node.name in _REDUCTIONS and node.params.get("axis_index_groups") is None:
        return frozenset(named_axes(node))
    if node.name in _OUR_REDUCTIONS:
        return frozenset(node.params["static"].group.axes)
    if isinstance(node.op, Sealed) and node.placement:
        op = node.op.op
        if isinstance(op, AllGather) or (isinstance(op, AllReduce) and op.scatter_dim is None):
            return frozenset(node.placement.ws._axes)
    return frozenset()


def _introduced(target: Target, node: Node) -> frozenset[Any]:
    """The axes along which the node's results may differ though its inputs do not."""
    is_ours = isinstance(node.op, Global | PerRank) and not node.op.is_kernel
    if node.bodies or is_ours or _removed(node):
        return frozenset()
    if node.name in _PURE and not node.kept:
        return frozenset(named_axes(node))
    return _manual_axes(target, node)
