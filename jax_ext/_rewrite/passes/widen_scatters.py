"""Makes a psum of a `psum_scatter` along the hidden axis that a norm follows.

The norm needs whole rows, so one fused all-reduce replaces a reduce-scatter and an all-gather.
"""

import dataclasses
import functools

from jax import lax

from jax_ext import _compat_jaxpr as compat
from jax_ext._primitive.region import dimensions, spec_of
from jax_ext._rewrite.analysis.dataflow import named_axes
from jax_ext._rewrite.analysis.epilogues import epilogues
from jax_ext._rewrite.analysis.norms import find_norm
from jax_ext._rewrite.analysis.patterns import (
    is_same,
    last_copy,
)
from jax_ext._rewrite.edits.all_reduce import sum_objection
from jax_ext._rewrite.ir.graph import (
    Graph,
    Node,
    Value,
    replace,
)
from jax_ext._rewrite.ir.op import Result, ShardMap
from jax_ext._rewrite.ir.read import Reader
from jax_ext._rewrite.ir.sharding import (
    conformed,
    sharding_of,
)
from jax_ext._rewrite.target import Target


def widen_scatters(target: Target, program: Graph) -> None:
    for _, node in program.walk():
        if isinstance(node.op, ShardMap):
            for i, total in enumerate(node.outputs):
                scatter = _scatter_for(target, node, i)
                if scatter and _meets_a_norm(target, total):
                    _widen(target, node, i, scatter)


def _scatter_for(target: Target, node: Node, i: int) -> Node | None:
    """The psum_scatter whose shards the shard_map puts together again as its result `i`."""
    assert isinstance(node.op, ShardMap)
    value, total = node.bodies[0].result.inputs[i], node.outputs[i]
    while value.only_user and value.node and is_same(value.node, target.axes):
        value = value.node.inputs[0]
    if not (scatter := value.node) or scatter.name != "reduce_scatter" or not value.only_user:
        return None
    params, last = scatter.params, len(total.shape) - 1
    if params["scatter_dimension"] != last or not params["tiled"] or params["axis_index_groups"]:
        return None
    named, dims = named_axes(scatter), dimensions(node.op.out_specs[i], last + 1)
    if tuple(a for a in named if node.op.mesh.shape[a] > 1) != target.axes or dims[-1] != named:
        return None
    (x,) = scatter.inputs
    if total.dtype != x.dtype or sum_objection(
        target, scatter.origin, x.dtype, [(x, sharding_of(x))]
    ):
        return None
    return scatter


def _meets_a_norm(target: Target, total: Value) -> bool:
    """At the end of a scan's body, the norm is in the next iteration."""
    for epilogue in epilogues(total, target.axes):
        user = last_copy(epilogue.end, target.axes).only_user
        is_last = epilogue.residual and user and isinstance(user.op, Result)
        if is_last or find_norm(epilogue.end, target.axes):
            return True
    return False


def _widen(target: Target, node: Node, i: int, scatter: Node) -> None:
    op, old = node.op, node.outputs[i]
    assert isinstance(op, ShardMap)
    psum = functools.partial(lax.psum, axis_name=named_axes(scatter))
    with compat.inside_shard_map(op.mesh, op.check_vma):
        total = Reader(transformed=target.transformed).traced(scatter.origin, psum, *scatter.inputs)
    node.bodies[0].result.set_input(i, total)
    spec = spec_of([*dimensions(op.out_specs[i], len(old.shape))[:-1], ()])
    node.op = dataclasses.replace(op, out_specs=(*op.out_specs[:i], spec, *op.out_specs[i + 1 :]))
    node.outputs[i] = Value(target.replicated_type(old), node, differs=old.differs)
    replace(old, conformed(node.origin, node.outputs[i], old.aval))
