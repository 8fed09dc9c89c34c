"""Finds the sums over the workspace's axes, and makes each a rank's part and an exchange."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ext._all_reduce import reduce_scatter
from jax_ext._primitive.region import dimensions, spec_of
from jax_ext._rewrite.exchange import Plan, put_exchange
from jax_ext._rewrite.gathers import whole_copy
from jax_ext._rewrite.graph import Graph, Layout, Node, Origin, Value, add, replace
from jax_ext._rewrite.lookups import as_lookup, indexed_dims, own_rows
from jax_ext._rewrite.patterns import FLOATS
from jax_ext._rewrite.placement import axes_in, is_ordinary, layout, without
from jax_ext._rewrite.report import leave
from jax_ext._rewrite.target import Target
from jax_ext._setup.workspace import Workspace


class _Left(Exception):
    """Why a sum is left to XLA."""


def find_sum(target: Target, graph: Graph, node: Node) -> Node | None:
    """If the node is a sum that our ops can take, the exchange that now stands in its place."""
    if node.name not in _FINDERS or not node.output.size:
        return None
    what, finder = _FINDERS[node.name]
    try:
        return finder(target, graph, node)
    except _Left as reason:
        leave(node, what, str(reason))
        return None


def _commit(
    target: Target,
    graph: Graph,
    node: Node,
    dims: Layout,
    inputs: Sequence[tuple[Value, Layout]],
    part: Callable[..., Any],
    dtype: Any = None,
    **static: Any,
) -> Node | None:
    """`part` runs on the shards of `inputs`. With none, it makes the parts of a given type."""
    total, origin, what = node.output, node.origin, _FINDERS[node.name][0]
    dtype = total.dtype if dtype is None else dtype
    _require_sendable(target, origin, dtype, [*inputs, (total, dims)])
    stacked = target.stacked_type(origin, total, dims, dtype)
    if inputs:
        parts = target.per_rank(graph, origin, part, inputs, [stacked], **static).output
    else:
        parts = part(*stacked)
    return put_exchange(target, graph, origin, Plan(what, dims), {"x": parts}, [total])


def _require_sendable(
    target: Target, origin: Origin, dtype: Any, arrays: Sequence[tuple[Value, Layout]]
) -> None:
    """The last of the arrays has the message's shape."""
    if dtype not in FLOATS:
        raise _Left(f"it is in {dtype}, and our sums take only 16- and 32-bit floats")
    if not all(is_ordinary(value) for value, _ in arrays):
        raise _Left("it has an array that is typed as reduced or unreduced")
    shapes = [(value.shape, dims) for value, dims in arrays]
    nbytes = target.local_size(origin, *shapes[-1]) * dtype.itemsize
    if reason := target.objection(origin, nbytes, *shapes):
        raise _Left(reason)


def _require_our_axes(target: Target, axes: Sequence[Any]) -> None:
    if sorted(axes, key=str) != sorted(target.axes, key=str):
        raise _Left(f"it sums over {tuple(axes)}, and the workspace's axes are {target.axes}")


def _product(target: Target, graph: Graph, node: Node) -> Node | None:
    contracted, batch = (tuple(map(tuple, pair)) for pair in node.params["dimension_numbers"])
    # A fused call's result is whole, even where its Explicit type says otherwise.
    copies = [whole_copy(target, value) for value in node.inputs]
    fused = {i: c for i, c in enumerate(copies) if c and c.node and c.node.name == "exchange"}
    sides = [layout(fused.get(i, value)) for i, value in enumerate(node.inputs)]
    split = [target.split_dims(dims) for dims in sides]
    node.whole = [
        i
        for i in fused
        if set(target.split_dims(layout(node.inputs[i]))) <= {*contracted[i]}
        or set(split[1 - i]) - {*contracted[1 - i], *batch[1 - i]}
    ]
    summed = [[i for i in s if i in c] for s, c in zip(split, contracted, strict=True)]
    if all(split) and not any(summed):  # Of two operands that clash, the result follows one.
        rank = len(sides[0]) - len(contracted[0])
        follows = target.split_dims(layout(node.output))
        if follows and not set(split[0]) & set(batch[0]) and not set(split[1]) & set(batch[1]):
            node.whole = [int(follows[0] < rank)]
    if not any(summed) or node.output.aval.sharding.spec.unreduced:
        return None
    if summed != split:  # The result is split too, so one operand is gathered instead.
        node.whole = [i for i in (0, 1) if summed[i] and summed[i] == split[i]]
        if not node.whole:
            raise _Left("its operands are split two ways")
        return None

    pairs = [(sides[0][i], sides[1][j]) for i, j in zip(*contracted, strict=True)]
    along = [a if target.split_dims((a,)) else b for a, b in pairs]
    along = [tuple(a for a in axes if target.split_dims(((a,),))) for axes in along]
    others = [axis for a, b in pairs for axis in target.whole((a,))[0] if axis in b]
    _require_our_axes(target, [*axes_in(along), *others])

    dims = target.whole(layout(node.output))
    free, inputs = iter(dims[len(batch[0]) :]), []
    for value, summed_dims, batch_dims in zip(node.inputs, contracted, batch, strict=True):
        fixed = dict(zip(summed_dims, along, strict=True)) | dict(
            zip(batch_dims, dims, strict=False)
        )
        own = tuple(fixed[i] if i in fixed else next(free) for i in range(len(value.shape)))
        inputs.append((value, own))
    settings = {key: node.params[key] for key in ("precision", "preferred_element_type")}
    settings["dimension_numbers"] = contracted, batch
    return _commit(target, graph, node, dims, inputs, product, **settings)


def product(ws: Workspace, a: Array, b: Array, **settings: Any) -> list[Array]:
    return [lax.dot_general(a, b, **settings)[None]]


def _reduction(target: Target, graph: Graph, node: Node) -> Node | None:
    (x,), axes = node.inputs, tuple(node.params["axes"])
    own = layout(x)
    if not set(target.split_dims(own)) & set(axes):
        return None
    if node.output.aval.sharding.spec.unreduced:
        return None
    _require_our_axes(target, axes_in(own[i] for i in axes))
    dims = tuple(d for i, d in enumerate(own) if i not in axes)
    return _commit(target, graph, node, dims, [(x, own)], reduction, axes=axes)


def reduction(ws: Workspace, x: Array, *, axes: tuple[int, ...]) -> list[Array]:
    return [x.sum(axes)[None]]


def _lookup(target: Target, graph: Graph, node: Node) -> Node | None:
    own = layout(node.inputs[0])
    if not set(target.split_dims(own)) & set(indexed_dims(node)):
        return None
    if not (lookup := as_lookup(node)):
        raise _Left("it does not take whole rows by one index each")
    _require_our_axes(target, own[0])
    table, ids = node.inputs[:2]
    # The table stays where it is, so its columns' axes cannot split the ids.
    rows = without(layout(node.output)[: len(ids.shape[:-1])], axes_in(own))
    # Float32 holds these exactly.
    small = jnp.issubdtype(table.dtype, jnp.integer) and table.dtype.itemsize <= 2
    small |= jnp.issubdtype(table.dtype, jnp.floating) and table.dtype.itemsize == 1
    dtype = jnp.dtype(jnp.float32) if small else table.dtype
    inputs = [(table, own), (ids, (*rows, ())[: len(ids.shape)])]
    dims = rows + ((),) * lookup.keeps_axis + own[1:]
    settings = {"lookup": lookup, "axes": own[0], "sent": dtype}
    return _commit(target, graph, node, dims, inputs, own_rows, dtype, **settings)


def _psum(target: Target, graph: Graph, node: Node) -> Node | None:
    named, sizes = node.params["axes"], target.mesh_at(node.origin).shape
    if not set(named) & set(target.axes):
        return None
    if node.params.get("axis_index_groups") is not None or len(node.inputs) != 1:
        raise _Left("it is over groups of its own, or of several arrays")
    _require_our_axes(target, [axis for axis in named if sizes.get(axis) != 1])
    spare = tuple(axis for axis in named if axis not in target.all_axes)

    def part(aval: Any, dims: Layout) -> Value:
        def run(x: Array) -> list[Array]:
            return [(lax.psum(x, spare) if graph.check_vma else x)[None]]

        parts = add("part", node.origin, node.inputs, [aval], run, is_input=not spare).output
        parts.layout = dims
        return parts

    return _commit(target, graph, node, layout(node.output), [], part)


def find_scatter(target: Target, graph: Graph, node: Node) -> None:
    """For a `psum_scatter`."""
    (x,), named, params = node.inputs, node.params["axis_name"], node.params
    named = named if isinstance(named, tuple) else (named,)
    if not set(named) & set(target.axes):
        return
    try:
        if named not in (target.axes, target.all_axes) or params["axis_index_groups"]:
            raise _Left(f"it is not over all of {target.axes}, in order")
        if any(layout(x)):
            raise _Left("it is split over other axes too")
        _require_sendable(target, node.origin, x.dtype, [(x, layout(x))])
    except _Left as reason:
        leave(node, "a psum_scatter", str(reason))
        return
    inputs, outputs = [(x, layout(x))], [(node.output.aval, layout(node.output))]
    axis = params["scatter_dimension"]
    ours = target.per_rank(graph, node.origin, own_sum, inputs, outputs, axis=axis)
    ours.notes = [(node.origin, "a psum_scatter became reduce_scatter")]
    replace(node.output, ours.output)


def own_sum(ws: Workspace, x: Array, *, axis: int) -> list[Array]:
    return [reduce_scatter(x, ws, axis=axis)]


def _unreduced(target: Target, graph: Graph, node: Node) -> Node | None:
    """Under Explicit axes, resharding an unreduced array is what sums it."""
    sharding = node.inputs[0].aval.sharding
    axes = [axis for axis in sharding.spec.unreduced if sharding.mesh.shape[axis] > 1]
    if not set(axes) & set(target.axes) or node.output.aval.sharding.spec.unreduced:
        return None
    _require_our_axes(target, axes)
    if target.transformed or sharding.mesh.auto_axes or sharding.mesh.manual_axes:
        raise _Left("it is under a transformation, or not every axis is Explicit")

    def part(aval: Any, dims: Layout) -> Value:
        stacked = spec_of([tuple(target.axes), *dimensions(sharding.spec, len(node.output.shape))])
        specs = {"in_specs": sharding.spec, "out_specs": [stacked], "mesh": sharding.mesh}
        run = jax.shard_map(lambda x: [x[None]], check_vma=False, **specs)
        parts = add("part", node.origin, node.inputs, [aval], run).output
        parts.layout = dims
        return parts

    return _commit(target, graph, node, layout(node.inputs[0]), [], part)


_FINDERS = {
    "dot_general": ("a product", _product),
    "dynamic_slice": ("a lookup", _lookup),
    "gather": ("a lookup", _lookup),
    "psum": ("a psum", _psum),
    "psum_invariant": ("a psum", _psum),
    "reduce_sum": ("a sum", _reduction),
    "reshard": ("an unreduced array", _unreduced),
}
