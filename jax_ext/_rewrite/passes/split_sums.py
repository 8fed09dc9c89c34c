"""Splits each sum over the workspace's axes into the ranks' partial sums and an all-reduce.

Such a sum is a row-parallel matmul, a reduction, an embedding lookup, a psum, or the reshard of an
unreduced array.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jax_ext._primitive.region import dimensions, spec_of
from jax_ext._rewrite.analysis.matmuls import classify
from jax_ext._rewrite.analysis.patterns import ELEMENTWISE, PLACEMENTS, is_row_sum
from jax_ext._rewrite.edits.all_reduce import put_all_reduce, sum_objection
from jax_ext._rewrite.ir.graph import Graph, Node, Sharding, Value, add
from jax_ext._rewrite.ir.notes import leave
from jax_ext._rewrite.ir.op import Global, PerRank, Scan
from jax_ext._rewrite.ir.sharding import axes_in, sharding_of, without
from jax_ext._rewrite.ops.all_reduce import AllReduce, Operands
from jax_ext._rewrite.ops.lookup import LocalLookup, as_lookup, indexed_dims
from jax_ext._rewrite.ops.partials import LocalMatmul, LocalSum, PsumOperand, UnreducedOperand
from jax_ext._rewrite.target import Target

_LINKS = ELEMENTWISE | PLACEMENTS


class _Left(Exception):
    """Why a sum is left to XLA."""


def split_sums_early(target: Target, program: Graph) -> None:
    """Leaves the sums that fusing a norm may remove.

    Those are the steps of a norm, and matmuls that are sums only because a norm's result is
    sharded. A fused norm's result is replicated.
    """
    sums: set[Value] = set()  # Results of all-reduces, or carries, and what follows elementwise.
    for _, node in program.walk():
        if isinstance(node.op, Scan):
            sums.update(node.op.carries_in(node.bodies[0].inputs))
    for graph, node in program.walk():
        if node.name in _LINKS and not sums.isdisjoint(node.inputs):
            sums.add(node.output)
        if is_row_sum(node):
            continue
        if node.name == "dot_general" and sums >= set(filter(target.is_sharded, node.inputs)):
            continue
        with contextlib.suppress(_Left):
            if all_reduce := _split(target, graph, node):
                sums.update([all_reduce.output, *_conformed(all_reduce.output)])


def _conformed(value: Value) -> list[Value]:
    return [user.output for user in value.users if user.name == "Conform"]


def split_sums(target: Target, program: Graph) -> None:
    for graph, node in program.walk():
        try:
            _split(target, graph, node)
        except _Left as reason:
            leave(node, _FINDERS[node.name][0], str(reason))


def _split(target: Target, graph: Graph, node: Node) -> Node | None:
    if node.name not in _FINDERS or not node.output.size:
        return None
    return _FINDERS[node.name][1](target, graph, node)


def _commit(
    target: Target,
    graph: Graph,
    node: Node,
    dims: Sharding,
    op: PerRank | Global,
    inputs: Sequence[tuple[Value, Sharding]] = (),
    dtype: Any = None,
) -> Node:
    """`op` gives the partial sums: from the shards of `inputs`, or else from the node's input."""
    total, origin = node.output, node.origin
    dtype = total.dtype if dtype is None else dtype
    if reason := sum_objection(target, origin, dtype, [*inputs, (total, dims)]):
        raise _Left(reason)
    aval, stacked = target.stacked_type(origin, total, dims, dtype)
    if isinstance(op, PerRank):
        partials = target.per_rank(graph, origin, op, inputs, [(aval, stacked)]).output
    else:
        partials = add(op, origin, node.inputs, [aval]).output
        partials.sharding = stacked
    all_reduce = AllReduce(_FINDERS[node.name][0], dims)
    return put_all_reduce(target, graph, origin, all_reduce, Operands(partials), [total])


def _require_our_axes(target: Target, axes: Sequence[Any]) -> None:
    if sorted(axes, key=str) != sorted(target.axes, key=str):
        raise _Left(f"it sums over {tuple(axes)}, and the workspace's axes are {target.axes}")


def _matmul(target: Target, graph: Graph, node: Node) -> Node | None:
    contracted, batch = (tuple(map(tuple, pair)) for pair in node.params["dimension_numbers"])
    sides, summed, is_row_parallel, gathered = classify(target, node)
    if not is_row_parallel:
        if any(summed) and not gathered:
            raise _Left("its operands are sharded two ways")
        return None

    pairs = [(sides[0][i], sides[1][j]) for i, j in zip(*contracted, strict=True)]
    along = [a if target.sharded_dims((a,)) else b for a, b in pairs]
    along = [tuple(a for a in axes if target.sharded_dims(((a,),))) for axes in along]
    others = [axis for a, b in pairs for axis in target.replicated((a,))[0] if axis in b]
    _require_our_axes(target, [*axes_in(along), *others])

    dims = target.replicated(sharding_of(node.output))
    free, inputs = iter(dims[len(batch[0]) :]), []
    for value, summed_dims, batch_dims in zip(node.inputs, contracted, batch, strict=True):
        fixed = dict(zip(summed_dims, along, strict=True)) | dict(
            zip(batch_dims, dims, strict=False)
        )
        own = tuple(fixed[i] if i in fixed else next(free) for i in range(len(value.shape)))
        inputs.append((value, own))
    precision, dtype = node.params["precision"], node.params["preferred_element_type"]
    op = LocalMatmul((contracted, batch), precision, dtype)
    return _commit(target, graph, node, dims, op, inputs)


def _reduction(target: Target, graph: Graph, node: Node) -> Node | None:
    (x,), axes = node.inputs, tuple(node.params["axes"])
    own = sharding_of(x)
    if not set(target.sharded_dims(own)) & set(axes):
        return None
    if node.output.aval.sharding.spec.unreduced:
        return None
    _require_our_axes(target, axes_in(own[i] for i in axes))
    dims = tuple(d for i, d in enumerate(own) if i not in axes)
    return _commit(target, graph, node, dims, LocalSum(axes), [(x, own)])


def _lookup(target: Target, graph: Graph, node: Node) -> Node | None:
    own = sharding_of(node.inputs[0])
    if not set(target.sharded_dims(own)) & set(indexed_dims(node)):
        return None
    if not (lookup := as_lookup(node)):
        raise _Left("it does not take whole rows by one index each")
    _require_our_axes(target, own[0])
    table, ids = node.inputs[:2]
    # The table stays where it is, so its columns' axes cannot shard the ids.
    rows = without(sharding_of(node.output)[: len(ids.shape[:-1])], axes_in(own))
    # Float32 holds these exactly.
    small = jnp.issubdtype(table.dtype, jnp.integer) and table.dtype.itemsize <= 2
    small |= jnp.issubdtype(table.dtype, jnp.floating) and table.dtype.itemsize == 1
    dtype = jnp.dtype(jnp.float32) if small else table.dtype
    inputs = [(table, own), (ids, (*rows, ())[: len(ids.shape)])]
    dims = rows + ((),) * lookup.keeps_axis + own[1:]
    return _commit(target, graph, node, dims, LocalLookup(lookup, own[0], dtype), inputs, dtype)


def _psum(target: Target, graph: Graph, node: Node) -> Node | None:
    named, sizes = node.params["axes"], target.mesh_at(node.origin).shape
    if not set(named) & set(target.axes) or not target.is_manual(node.origin):
        return None
    if node.params.get("axis_index_groups") is not None or len(node.inputs) != 1:
        raise _Left("it is over groups of its own, or of several arrays")
    _require_our_axes(target, [axis for axis in named if sizes.get(axis) != 1])
    spare = tuple(axis for axis in named if axis not in target.all_axes)
    op = PsumOperand(spare if graph.check_vma else ())
    return _commit(target, graph, node, sharding_of(node.output), op)


def _unreduced(target: Target, graph: Graph, node: Node) -> Node | None:
    """Under Explicit axes, resharding an unreduced array is what sums it."""
    sharding = node.inputs[0].aval.sharding
    axes = [axis for axis in sharding.spec.unreduced if sharding.mesh.shape[axis] > 1]
    if not set(axes) & set(target.axes) or node.output.aval.sharding.spec.unreduced:
        return None
    _require_our_axes(target, axes)
    if target.transformed or sharding.mesh.auto_axes or sharding.mesh.manual_axes:
        raise _Left("it is under a transformation, or not every axis is Explicit")
    stacked = spec_of([tuple(target.axes), *dimensions(sharding.spec, len(node.output.shape))])
    op = UnreducedOperand(sharding, stacked)
    return _commit(target, graph, node, sharding_of(node.inputs[0]), op)


_FINDERS = {
    "dot_general": ("a matmul", _matmul),
    "dynamic_slice": ("a lookup", _lookup),
    "gather": ("a lookup", _lookup),
    "psum": ("a psum", _psum),
    "psum_invariant": ("a psum", _psum),
    "reduce_sum": ("a sum", _reduction),
    "reshard": ("an unreduced array", _unreduced),
}
