"""A maximum over a sharded axis, as in a softmax, and the pick of one logit of each row.

Each rank's result is small, so the ranks gather those. `split_sums` has the sums of floats.
"""

import jax.numpy as jnp

from jax_ext._rewrite.analysis.rows import REDUCTIONS, picked_column
from jax_ext._rewrite.edits.all_gather import SMALL_BYTES
from jax_ext._rewrite.edits.shards import Shards, fill_of, is_vocab_sharded, sharded_input
from jax_ext._rewrite.ir.graph import Graph, Node, replace
from jax_ext._rewrite.ir.notes import Became, leave
from jax_ext._rewrite.ir.sharding import axes_in, conformed, is_ordinary, sharding_of
from jax_ext._rewrite.ops.rows import Reduce
from jax_ext._rewrite.target import Target


def reduce_shards(target: Target, program: Graph) -> None:
    if target.transformed:
        return
    for graph, node in program.walk():
        if node.name in REDUCTIONS or node.name in ("pmax", "pmin"):
            _reduce(target, graph, node)
        elif node.name == "gather":
            _pick(target, graph, node)


def _reduce(target: Target, graph: Graph, node: Node) -> None:
    x, origin, axes = node.inputs[0], node.origin, tuple(node.params["axes"])
    if len(node.inputs) > 1 or not x.size or not (is_ordinary(x) and is_ordinary(node.output)):
        return None
    if node.name == "reduce_sum" and jnp.issubdtype(x.dtype, jnp.inexact):
        return None
    own, op = sharding_of(x), Reduce(node.name, axes)
    if node.name in REDUCTIONS:
        over = axes_in(own[i] for i in axes)
    elif node.params.get("axis_index_groups") is None and set(axes) <= set(target.all_axes):
        over, op = [a for a in axes if a in target.axes], Reduce(f"reduce_{node.name[1:]}", ())
    else:
        return None
    if sorted(over, key=str) != sorted(target.axes, key=str):
        return None

    dims = tuple(d for i, d in enumerate(own) if i not in op.axes)
    nbytes = target.local_size(origin, node.output.shape, dims) * x.dtype.itemsize
    what = f"{node.name} over a sharded axis"
    if nbytes * target.size > SMALL_BYTES:
        return None
    if reason := target.objection(origin, nbytes, (x.shape, own)):
        return leave(node, what, reason)
    new = target.per_rank(
        graph, origin, op, [(x, own)], [(target.replicated_type(node.output), dims)]
    )
    new.notes = [Became(origin, what)]
    return replace(node.output, conformed(origin, new.output, node.output.aval))


def _pick(target: Target, graph: Graph, node: Node) -> None:
    x, shards = sharded_input(node), Shards(target, graph)
    if not is_vocab_sharded(target, x) or not (ids := picked_column(node)):
        return
    if not jnp.issubdtype(x.dtype, jnp.floating) or ids.dtype not in (jnp.int32, jnp.int64):
        return
    if not shards.objection(node.origin, x, sharding_of(x), x.dtype.itemsize):
        replace(node.output, shards.pick(node, x, ids, sharding_of(x), fill_of(node)))
