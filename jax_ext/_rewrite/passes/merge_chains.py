"""Makes one call of stages that each take the result of the one before."""

import dataclasses
from typing import Any

import jax

from jax_ext._rewrite.analysis.views import same_elements
from jax_ext._rewrite.edits.chain import flat_sharding
from jax_ext._rewrite.ir.graph import Graph, Node, Value, replace, upstream
from jax_ext._rewrite.ops.chain import Chain, Input
from jax_ext._rewrite.target import Target
from jax_ext._runtime import Chain as Kernel
from jax_ext._spec.stages import ColumnParallel, Ragged, Summing


def merge_chains(target: Target, program: Graph) -> None:
    for graph, node in program.walk():
        if isinstance(node.op, Chain) and (first := _predecessor(node)):
            _merge(target, graph, first, node)


def _chain(node: Node) -> Chain:
    assert isinstance(node.op, Chain)
    return node.op


def _gives(first: Node, index: int | None, stage: int, second: Node, ref: Input) -> bool:
    """Whether that output of the first node is, on every rank, this input of the second."""
    value = same_elements(second.inputs[ref.position])
    if value.node is not first or not first.placement or not second.placement:
        return False
    place = first.outputs.index(value)
    output, given = _chain(first).outputs[place], second.inputs[ref.position]
    wanted = flat_sharding(given.shape, second.placement.inputs[ref.position])
    is_alike = flat_sharding(value.shape, first.placement.outputs[place]) == wanted
    # Without a norm, a row-parallel stage's result is its residual.
    own = _chain(first).stages[stage]
    is_both = isinstance(own, Summing) and own.norm is None
    return is_alike and output.stage == stage and (output.index == index or is_both)


def _predecessor(node: Node) -> Node | None:
    op, first = _chain(node), same_elements(node.inputs[0]).node
    if not first or not isinstance(before := first.op, Chain):
        return None
    last = before.stages[-1]
    if isinstance(last, ColumnParallel) and (len(last.weights) > 1 or last.dtype != op.x.dtype):
        return None
    if isinstance(last, Ragged) or before.x.shape[0] != op.x.shape[0]:
        return None
    # No more than one launch holds. Longer chains of different lengths would each be compiled.
    if len(before.stages) >= Kernel.MAX_STAGES:
        return None
    if before.x.dtype != op.x.dtype or not _gives(first, 0, len(before.stages) - 1, node, op.x):
        return None
    sums = [i for i, stage in enumerate(before.stages) if isinstance(stage, Summing)]
    if sums and isinstance(op.stages[0], Summing):  # The kernel hands the residual on.
        kept = before.residual.dtype if before.residual else before.x.dtype
        if (
            not op.residual
            or not op.residual.dtype == node.inputs[op.residual.position].dtype == kept
        ):
            return None
        if not _gives(first, None, sums[-1], node, op.residual):
            return None
    others = [node.inputs[ref.position].node for ref in jax.tree.leaves(_taken(op, bool(sums)))]
    return None if first in upstream([other for other in others if other]) else first


def _taken(op: Chain, has_residual: bool) -> tuple[Any, Input | None]:
    """What a chain that comes second still needs from outside."""
    return op.stages, None if has_residual else op.residual


def _merge(target: Target, graph: Graph, first: Node, second: Node) -> None:
    assert first.placement and second.placement
    before, op = _chain(first), _chain(second)
    inputs: list[tuple[Value, Any]] = list(zip(first.inputs, first.placement.inputs, strict=True))
    given = list(zip(second.inputs, second.placement.inputs, strict=True))

    def moved(ref: Input) -> Input:
        inputs.extend([given[ref.position]] * (given[ref.position] not in inputs))
        return dataclasses.replace(ref, position=inputs.index(given[ref.position]))

    has_sum = any(isinstance(stage, Summing) for stage in before.stages)
    stages, residual = jax.tree.map(moved, _taken(op, has_sum))
    later = (dataclasses.replace(o, stage=o.stage + len(before.stages)) for o in op.outputs)
    merged = Chain(
        before.x,
        before.stages + stages,
        before.residual or residual,
        (*before.outputs, *later),
    )
    old = [*first.outputs, *second.outputs]
    shardings = first.placement.outputs + second.placement.outputs
    types = [(value.aval, dims) for value, dims in zip(old, shardings, strict=True)]
    node = target.per_rank(graph, second.origin, merged, inputs, types)
    node.notes = first.notes + second.notes
    for value, new in reversed(list(zip(old, node.outputs, strict=True))):
        replace(value, new)
