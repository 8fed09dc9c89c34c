"""Finds where a sharded array has to be replicated, and has `all_gather` do that."""

from typing import Any

from jax.sharding import PartitionSpec as P

from jax_ext._primitive.region import dimensions
from jax_ext._rewrite.analysis.matmuls import classify
from jax_ext._rewrite.edits.all_gather import gather_objection, gather_of, gathered, put_all_gather
from jax_ext._rewrite.ir.graph import Graph, Node, Value, replace
from jax_ext._rewrite.ir.notes import leave
from jax_ext._rewrite.ir.op import Result, ShardMap
from jax_ext._rewrite.ir.sharding import (
    axes_in,
    conformed,
    constraint_of,
    from_spec,
    is_ordinary,
    sharding_of,
    varying,
)
from jax_ext._rewrite.target import Target


def insert_gathers(target: Target, program: Graph) -> None:
    done: dict[Value, Value] = {}
    for graph, node in [*program.walk(), (program, program.result)]:
        if node.is_dead:
            continue
        if node.name in ("all_gather", "all_gather_invariant"):
            _manual(target, graph, node)
        for i in {*node.replicated, *_replicated_inputs(target, node)}:
            value = node.inputs[i]
            if not is_ordinary(value) or not target.is_sharded(value):
                continue
            if len(target.axes) > 1 and not set(target.axes) <= set(axes_in(sharding_of(value))):
                continue  # Only some of these axes shard it, so it is another workspace's.
            if replicated := done.get(value) or gathered(target, graph, node, value):
                done[value] = replicated
                node.set_input(i, replicated)


def _replicated_inputs(target: Target, node: Node) -> list[int]:
    op, wanted = node.op, list[Any]()
    if node.name == "dot_general":
        return classify(target, node).gathered if node.output.size else []
    if isinstance(op, ShardMap) and set(target.axes) <= set(op.axis_names):
        wanted = [(spec, op.mesh) for spec in op.in_specs]
    elif isinstance(op, Result):
        wanted = [s and (s.spec, s.mesh) for s in op.shardings]
    elif (to := constraint_of(node)) and set(target.axes) <= set(to.mesh.auto_axes):
        wanted = [(to.spec, to.mesh)]
    elif node.name == "reshard" and is_ordinary(node.output):
        typed = node.output.aval.sharding
        if set(target.axes) <= set(typed.mesh.explicit_axes):
            wanted = [(typed.spec, typed.mesh)]

    def replicates(value: Value, spec: P, mesh: Any) -> bool:
        ndim = len(value.shape)
        dims = [dimensions(spec, ndim)[i] for i in target.sharded_dims(sharding_of(value))]
        return P.UNCONSTRAINED not in dims and not target.sharded_dims(from_spec(spec, mesh, ndim))

    return [i for i, where in enumerate(wanted) if where and replicates(node.inputs[i], *where)]


def _manual(target: Target, graph: Graph, node: Node) -> None:
    (x,), named, origin = node.inputs, node.params["axis_name"], node.origin
    named = named if isinstance(named, tuple) else (named,)
    if not set(named) & set(target.axes):
        return
    dims, dim = sharding_of(x), node.params["all_gather_dimension"]
    if tuple(named) not in (target.axes, target.all_axes) or node.params.get("axis_index_groups"):
        return leave(node, gather_of(node.output), f"it is not over all of {target.axes}, in order")
    if not is_ordinary(x) or any(dims):
        return leave(node, gather_of(node.output), "it is sharded over other axes too")
    if reason := gather_objection(target, origin, x, dims):
        return leave(node, gather_of(node.output), reason)
    if not node.params["tiled"]:
        aval = x.aval.update(
            shape=(*x.shape[:dim], 1, *x.shape[dim:]), sharding=node.output.aval.sharding
        )
        x, dims = conformed(origin, x, aval), (*dims, ())
    kind = node.output.aval.manual_axis_type
    aval = node.output.aval.update(manual_axis_type=kind.update(varying=varying(x.aval) - {*named}))
    replicated = put_all_gather(target, graph, origin, [(x, dims, dim, aval)]).output
    replace(node.output, conformed(origin, replicated, node.output.aval))
