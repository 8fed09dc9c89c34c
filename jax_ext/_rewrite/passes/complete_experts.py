"""Gives a mixture of experts the constant factor and the shared expert that follow it."""

import contextlib
import dataclasses

from jax_ext._rewrite.analysis.dense import Declined
from jax_ext._rewrite.analysis.expert_sums import experts_behind
from jax_ext._rewrite.analysis.patterns import unwidened
from jax_ext._rewrite.analysis.weights import Memory
from jax_ext._rewrite.edits.experts import ExpertsBuilder
from jax_ext._rewrite.ir.graph import Graph, Node, Value, replace
from jax_ext._rewrite.ir.sharding import sharding_of
from jax_ext._rewrite.ops.experts import LocalExperts, Times, scaled
from jax_ext._rewrite.target import Target


def complete_experts(target: Target, program: Graph) -> None:
    memory = Memory(program)
    for graph, node in program.walk():
        if node.name in ("add", "AddPartials", "mul", "div", "Scale"):
            for own, other in node.inputs, node.inputs[::-1]:
                if not node.is_dead and (experts := experts_behind(own)):
                    with contextlib.suppress(Declined):
                        _take_in(target, memory, graph, experts, node, other)


def _take_in(
    target: Target, memory: Memory, graph: Graph, experts: Node, node: Node, other: Value
) -> None:
    builder, stage = ExpertsBuilder.again(target, memory, graph, experts)
    result, dims = node.output, sharding_of(node.output)
    rows = slice(not target.is_manual(node.origin), None)  # After the axis of ranks.
    if stage.shared or not builder.has_rows_of(result.shape[rows], dims[rows]):
        return
    if node.name in ("mul", "div", "Scale"):
        if not other.number or not stage.gates:
            return
        divides = getattr(node.op, "divide", node.name == "div")
        factor = 1 / other.number if divides else other.number
        stage = dataclasses.replace(stage, gates=scaled(stage.gates, Times((factor,))))
    else:
        shared = unwidened(other, ())
        if shared.dtype != builder.dtype or shared.shape != result.shape:
            return
        shape = builder.rows, experts.inputs[0].shape[-1]
        stage = dataclasses.replace(
            stage, shared=builder.operand(shared, dims, shape, shared.dtype)
        )
    new = builder.put(stage, [(0, result.aval, dims)], wrap=LocalExperts)
    new.notes = experts.notes + node.notes
    replace(result, new.output)
