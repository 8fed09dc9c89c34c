"""Samples from the ranks' shards where a program replicates its logits first, as MaxText does."""

from jax_ext._rewrite.analysis.rows import REDUCTIONS, along_rows, picked_column
from jax_ext._rewrite.edits.shards import Shards, is_vocab_sharded
from jax_ext._rewrite.ir.graph import Graph, Node, Value
from jax_ext._rewrite.target import Target
from jax_ext._spec.logits_arguments import LONGEST_LIST

_SAMPLERS = ("argmax", "top_k")
# A softmax over shards is two collectives. On rows as short as a router's, one gather is quicker.
_LEAST_VOCABULARY = 1024


def shard_samplers(target: Target, program: Graph) -> None:
    if target.transformed:
        return
    readers: dict[Graph, list[Node]] = {}
    for graph, node in program.walk():
        if _reads_rows(node) and not is_vocab_sharded(target, node.inputs[0]):
            readers.setdefault(graph, []).append(node)
    for graph, nodes in readers.items():
        shards = Shards(target, graph)
        roots = {node: shards.roots(node.inputs[0]) for node in nodes}
        names: dict[Value, set[str]] = {}
        for node in nodes:
            for root in roots[node]:
                names.setdefault(root, set()).add(node.name)
        chosen = {root for root in names if _is_logits(root, names[root])}
        for node in nodes:
            x = node.inputs[0]
            if roots[node] & chosen and not shards.objection(node.origin, x, shards.dims_of(x), 8):
                sharded = shards.of(x)
                # JAX types these two only along an axis that no Explicit axis shards.
                if node.name in ("top_k", "gather"):
                    sharded = shards.unsharded(sharded, x, node.origin)
                node.set_input(0, sharded)


def _reads_rows(node: Node) -> bool:
    if node.name == "top_k" and node.params["k"] > LONGEST_LIST:
        return False
    if node.name in (*_SAMPLERS, *REDUCTIONS):
        return along_rows(node) and node.output.size > 0
    return picked_column(node) is not None


def _is_logits(root: Value, readers: set[str]) -> bool:
    if any(user.name == "Unsharded" for user in root.users):  # From `replace_sorts`.
        return True
    samples = [name in _SAMPLERS for name in readers]
    return all(samples) or (any(samples) and root.shape[-1] >= _LEAST_VOCABULARY)
