"""Fuses each mixture of experts with its all-reduce, residual and norm."""

import contextlib
from dataclasses import dataclass

from jax import Array

from jax_ext._rewrite.analysis.dense import Declined
from jax_ext._rewrite.analysis.expert_sums import can_sum, experts_behind
from jax_ext._rewrite.analysis.weights import Memory
from jax_ext._rewrite.edits.experts import ExpertsBuilder
from jax_ext._rewrite.edits.summing_stage import put_with_all_reduce
from jax_ext._rewrite.ir.graph import Graph, Node
from jax_ext._rewrite.ir.op import PerRank
from jax_ext._rewrite.ops.all_reduce import AllReduce
from jax_ext._rewrite.ops.experts import LocalExperts
from jax_ext._rewrite.target import Target
from jax_ext._setup.workspace import Workspace
from jax_ext._spec.unreduced import own_shard


def fuse_experts(target: Target, program: Graph) -> None:
    memory = Memory(program)
    for graph, node in program.walk():
        if node.name not in ("AllReduce", "ReduceScatter"):
            continue
        if not (experts := experts_behind(node.inputs[0])):
            continue
        if not isinstance(node.op, AllReduce):
            _scatter(experts, node)
        elif can_sum(experts, node):
            with contextlib.suppress(Declined):
                builder, stage = ExpertsBuilder.again(target, memory, graph, experts)
                put_with_all_reduce(builder, node, stage, experts, "an Experts stage with ")


def _scatter(experts: Node, node: Node) -> None:
    """The stage's own all-reduce leaves a `psum_scatter` nothing to send."""
    assert isinstance(experts.op, LocalExperts)
    experts.op = experts.op.chain
    node.op = OwnShard(vars(node.op)["axis"])


@dataclass(frozen=True)
class OwnShard(PerRank):
    axis: int

    def describe(self) -> str:
        return "the all-reduce of an Experts stage"

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        return [own_shard(shards[0], ws._axes, self.axis)]
