"""Finds where a split array is needed whole, and has `all_gather` make it so."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as P

from jax_ext._all_reduce import all_gather
from jax_ext._primitive.region import dimensions
from jax_ext._rewrite.graph import Graph, Layout, Node, Origin, Value, replace
from jax_ext._rewrite.patterns import FLOATS, PLACEMENTS, is_same
from jax_ext._rewrite.placement import conformed, is_ordinary, layout, layout_of, varying
from jax_ext._rewrite.report import leave
from jax_ext._rewrite.target import Target
from jax_ext._setup.workspace import Workspace

SMALL_BYTES = 1 << 20  # Of a rank's shard. XLA can hide a larger gather behind other work.


def whole_copy(target: Target, value: Value) -> Value | None:
    """The value from before it was only split, if there is one."""
    while target.is_split(value):
        node = value.node
        if not node or node.name not in PLACEMENTS or not is_same(node, target.axes):
            return None
        if node.inputs[0].dtype != value.dtype:
            return None
        value = node.inputs[0]
        if value.layout is None and target.mesh_at(node.origin).auto_axes:
            return None
    return value


def find_gathers(target: Target, graph: Graph, node: Node, done: dict[Value, Value]) -> None:
    """`done` has the values that were gathered before."""
    if node.name in ("all_gather", "all_gather_invariant"):
        return _manual(target, graph, node)
    for i in {*node.whole, *_unsplit_inputs(target, node)}:
        value = node.inputs[i]
        if is_ordinary(value) and target.is_split(value):
            whole = done.get(value) or gathered(target, graph, node, value)
            if whole:
                done[value] = whole
                node.set_input(i, whole)
    return None


def _unsplit_inputs(target: Target, node: Node) -> list[int]:
    if node.name == "shard_map" and set(target.axes) <= set(node.params["axis_names"]):
        wanted = [(spec, node.params["mesh"]) for spec in node.params["in_specs"]]
    elif node.name == "sharding_constraint" or (
        node.name == "reshard" and is_ordinary(node.output)
    ):
        sharding = node.params.get("sharding", node.output.aval.sharding)
        if not hasattr(sharding, "spec"):
            return []
        kind = sharding.mesh.explicit_axes if node.name == "reshard" else sharding.mesh.auto_axes
        wanted = [(sharding.spec, sharding.mesh)] if set(target.axes) <= set(kind) else []
    else:
        wanted = [
            s and (s.spec, s.mesh)
            for s in node.params.get("shardings", ())
            if node.name == "result"
        ]

    def unsplits(value: Value, spec: P, mesh: Any) -> bool:
        ndim = len(value.shape)
        dims = [dimensions(spec, ndim)[i] for i in target.split_dims(layout(value))]
        return P.UNCONSTRAINED not in dims and not target.split_dims(layout_of(spec, mesh, ndim))

    return [i for i, where in enumerate(wanted) if where and unsplits(node.inputs[i], *where)]


def gathered(target: Target, graph: Graph, user: Node, value: Value) -> Value | None:
    """The value whole, or None if that is left to XLA."""
    origin, aval = user.origin, target.whole_type(value)
    if copy := whole_copy(target, value):
        return copy if copy.aval == aval else conformed(origin, copy, aval)
    dims = layout(value)
    dim, *others = target.split_dims(dims)
    reason = _objection(target, origin, value, dims)
    if others or dims[dim][-len(target.axes) :] != target.axes:
        reason = f"its last axes along one dimension are not {target.axes}"
    if reason:
        leave(user, _what(value), reason)
        return None
    return put_gather(target, graph, origin, [(value, dims, dim, aval)]).output


def _what(value: Value) -> str:
    return f"a gather of {value.dtype}{list(value.shape)}"


def _objection(target: Target, origin: Origin, value: Value, dims: Layout) -> str | None:
    if not value.size or not (jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool):
        return "it has no numbers"
    if (
        target.transformed
        and value.dtype not in FLOATS
        and jnp.issubdtype(value.dtype, jnp.inexact)
    ):
        return f"all_gather has no derivative in {value.dtype}"
    nbytes = shard_bytes(target, origin, value, dims)
    large = f"a rank's {nbytes} bytes are not a small array" if nbytes > SMALL_BYTES else None
    return target.objection(origin, nbytes, (value.shape, dims)) or large


def shard_bytes(target: Target, origin: Origin, value: Value, dims: Layout) -> int:
    return int(target.local_size(origin, value.shape, dims) * value.dtype.itemsize)


def _manual(target: Target, graph: Graph, node: Node) -> None:
    (x,), named, origin = node.inputs, node.params["axis_name"], node.origin
    named = named if isinstance(named, tuple) else (named,)
    if not set(named) & set(target.axes):
        return
    dims, dim = layout(x), node.params["all_gather_dimension"]
    if tuple(named) not in (target.axes, target.all_axes) or node.params.get("axis_index_groups"):
        return leave(node, _what(node.output), f"it is not over all of {target.axes}, in order")
    if not is_ordinary(x) or any(dims):
        return leave(node, _what(node.output), "it is split over other axes too")
    if reason := _objection(target, origin, x, dims):
        return leave(node, _what(node.output), reason)
    if not node.params["tiled"]:
        aval = x.aval.update(
            shape=(*x.shape[:dim], 1, *x.shape[dim:]), sharding=node.output.aval.sharding
        )
        x, dims = conformed(origin, x, aval), (*dims, ())
    kind = node.output.aval.manual_axis_type
    aval = node.output.aval.update(manual_axis_type=kind.update(varying=varying(x.aval) - {*named}))
    whole = put_gather(target, graph, origin, [(x, dims, dim, aval)]).output
    replace(node.output, target.typed_like(origin, whole, node.output))


def put_gather(
    target: Target, graph: Graph, origin: Origin, arrays: Sequence[tuple[Value, Layout, int, Any]]
) -> Node:
    """One call for all `arrays`: each a value, its layout, its split dimension and its new type."""
    inputs = [(value, dims) for value, dims, _, _ in arrays]
    outputs = [(aval, target.whole(dims)) for _, dims, _, aval in arrays]
    along = tuple(dim for _, _, dim, _ in arrays)
    node = target.per_rank(graph, origin, gather_shards, inputs, outputs, along=along)
    node.notes = [(origin, f"{_what(node.output)} became all_gather")]
    return node


def gather_shards(ws: Workspace, *shards: Array, along: tuple[int, ...]) -> list[Array]:
    if len(shards) == 1:
        return [all_gather(shards[0], ws, axis=along[0])]
    packed = all_gather(jnp.concatenate([x.reshape(1, -1) for x in shards], axis=1), ws)
    results, start = [], 0
    for x, dim in zip(shards, along, strict=True):
        by_rank = packed[:, start : start + math.prod(x.shape)].reshape(ws.size, *x.shape)
        start += math.prod(x.shape)
        shape = (*x.shape[:dim], ws.size * x.shape[dim], *x.shape[dim + 1 :])
        results.append(jnp.moveaxis(by_rank, 0, dim).reshape(shape))
    return results
