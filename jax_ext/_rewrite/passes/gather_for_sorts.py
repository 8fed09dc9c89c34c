"""Gathers the logits of a sampler whose sort has to stay, and tells the user what to call."""

from jax_ext._rewrite.analysis.patterns import is_float
from jax_ext._rewrite.analysis.rows import along_rows, downstream, is_narrow, is_sampled
from jax_ext._rewrite.edits.all_gather import gather_objection, put_all_gather
from jax_ext._rewrite.edits.shards import Shards, is_vocab_sharded
from jax_ext._rewrite.ir.graph import Graph, Node
from jax_ext._rewrite.ir.notes import leave
from jax_ext._rewrite.ir.sharding import sharding_of
from jax_ext._rewrite.target import Target
from jax_ext._spec.logits_arguments import LONGEST_LIST

_ADVICE = (
    "it draws in sorted order, or filters in a way that jx.jit does not know. "
    "`jx.sample(logits, keys, ws, temperature=t, top_k=k, top_p=p).token` needs no sort"
)


def gather_for_sorts(target: Target, program: Graph) -> None:
    for graph, node in program.walk():
        is_long = node.name == "top_k" and node.params["k"] > LONGEST_LIST
        if (is_long or node.name == "sort") and along_rows(node) and is_sampled(node):
            _gather(Shards(target, graph), node)


def _gather(shards: Shards, sort: Node) -> None:
    target, key, origin = shards.target, sort.inputs[0], sort.origin
    logits, steps = key, [sort]
    while logits.node and logits.node.name in ("neg", "rev"):
        steps.append(logits.node)
        logits = logits.node.inputs[0]
    is_sharded = is_vocab_sharded(target, key)
    if not is_float(logits) or not (is_sharded or shards.roots(logits)):
        return
    leave(sort, "a sampler's sort of the vocabulary", _ADVICE)
    dims = sharding_of(key)
    if not is_sharded or gather_objection(target, origin, logits, dims, any_size=True):
        return
    array = logits, dims, len(dims) - 1, target.replicated_type(logits)
    gathered = put_all_gather(target, shards.graph, origin, [array]).output

    # The rest of the sampler runs on whole rows, where it needs no more collectives.
    whole, steps = {gathered}, [*steps, *downstream(sort)]
    for node in sorted(steps, key=lambda node: node.origin.order):
        for i in [i for i, x in enumerate(node.inputs) if x is logits]:
            node.set_input(i, gathered)
        if not whole.isdisjoint(node.inputs) and not node.bodies and not node.placement:
            for value in [value for value in node.outputs if not is_narrow(value)]:
                whole.add(value)
                value.sharding = value.sharding and target.replicated(value.sharding)
