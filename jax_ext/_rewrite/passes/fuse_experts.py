"""Fuses each mixture of experts with its all-reduce, residual and norm."""

import contextlib

from jax_ext._rewrite.analysis.dense import Declined
from jax_ext._rewrite.analysis.expert_sums import can_sum, experts_behind
from jax_ext._rewrite.analysis.weights import Memory
from jax_ext._rewrite.edits.experts import ExpertsBuilder
from jax_ext._rewrite.edits.summing_stage import put_with_all_reduce
from jax_ext._rewrite.ir.graph import Graph
from jax_ext._rewrite.ops.all_reduce import AllReduce
from jax_ext._rewrite.target import Target


def fuse_experts(target: Target, program: Graph) -> None:
    memory = Memory(program)
    for graph, node in program.walk():
        experts = isinstance(node.op, AllReduce) and experts_behind(node.inputs[0])
        if experts and can_sum(experts, node):
            with contextlib.suppress(Declined):
                builder, stage = ExpertsBuilder.again(target, memory, graph, experts)
                put_with_all_reduce(builder, node, stage, experts, "an Experts stage with ")
