"""Makes one all-reduce of the row-parallel matmuls that share an operand, as q, k and v may."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_ext._all_reduce import all_reduce
from jax_ext._rewrite.analysis.patterns import PLACEMENTS, RESHAPES, SLICES
from jax_ext._rewrite.ir.graph import Graph, Node, Value, replace
from jax_ext._rewrite.ir.op import PerRank
from jax_ext._rewrite.ir.sharding import axes_in, sharding_of, varying
from jax_ext._rewrite.ops.all_reduce import all_reduce_of, is_plain
from jax_ext._rewrite.ops.partials import PsumOperand, Rearrange
from jax_ext._rewrite.target import Target
from jax_ext._setup.workspace import Workspace

_COPIES = PLACEMENTS | RESHAPES | SLICES | {"convert_element_type", "pvary"}


def batch_sums(target: Target, program: Graph) -> None:
    siblings: dict[Any, list[Node]] = defaultdict(list)
    for graph, node in program.walk():
        if is_plain(node) and all_reduce_of(node).scatter_dim is None and (x := _activations(node)):
            (partials,), others = node.inputs, frozenset(axes_in(all_reduce_of(node).sharding))
            kind = partials.dtype, varying(partials.aval), others, target.mesh_at(node.origin)
            siblings[graph, x, kind].append(node)
    for (graph, *_), nodes in siblings.items():
        if len(nodes) > 1 and sum(_nbytes(target, node) for node in nodes) <= target.max_bytes:
            inputs = [(node.inputs[0], sharding_of(node.inputs[0])) for node in nodes]
            outputs = [(node.output.aval, all_reduce_of(node).sharding) for node in nodes]
            op = AllReduceTogether(len(nodes))
            merged = target.per_rank(graph, nodes[0].origin, op, inputs, outputs)
            merged.notes = [note for node in nodes for note in node.notes]
            for node, total in zip(nodes, merged.outputs, strict=True):
                replace(node.output, total)


def _activations(total: Node) -> Value | None:
    """The operand that the sum's matmul multiplies by weights.

    Weights come straight from the graph's inputs, so no sibling depends on another's result.
    """
    node = total.inputs[0].node
    while node and isinstance(node.op, Rearrange | PsumOperand):
        node = node.inputs[0].node
    if not node or node.name not in ("LocalMatmul", "dot_general"):
        return None
    sources = list(map(_source, node.inputs))
    computed = [value for value in sources if value.node]
    return None if len(computed) == 2 else (computed or [min(sources, key=lambda v: v.size)])[0]


def _source(value: Value) -> Value:
    while value.node and value.node.name in _COPIES and len(value.node.inputs) == 1:
        value = value.node.inputs[0]
    return value


def _nbytes(target: Target, node: Node) -> int:
    size = target.local_size(node.origin, node.output.shape, all_reduce_of(node).sharding)
    return int(size * node.inputs[0].dtype.itemsize)


@dataclass(frozen=True)
class AllReduceTogether(PerRank):
    is_kernel = True

    count: int

    def describe(self) -> str:
        return f"all_reduce, in one call for {self.count} sums"

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        totals = lax.split(
            all_reduce(jnp.concatenate([x.ravel() for x in shards]), ws), [x.size for x in shards]
        )
        return [total.reshape(x.shape[1:]) for total, x in zip(totals, shards, strict=True)]
