"""Gives column-parallel matmuls to our GEMM: gate and up with their activation, or q, k and v."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from jax_ext._rewrite.analysis.activations import find_activation
from jax_ext._rewrite.analysis.dense import (
    Declined,
    Dense,
    find_dense,
    parts_of,
    require_column_parallel,
    with_scale_and_bias,
)
from jax_ext._rewrite.analysis.row_matmuls import is_summed
from jax_ext._rewrite.analysis.views import same_elements
from jax_ext._rewrite.analysis.weights import Memory
from jax_ext._rewrite.edits.chain import MAX_SIBLINGS, StageBuilder
from jax_ext._rewrite.ir.graph import Graph, Node
from jax_ext._rewrite.ir.notes import Became, LeftLocal, leave
from jax_ext._rewrite.target import Target
from jax_ext._spec.stages import ColumnParallel, Gated, Stage


def fuse_column_matmuls(target: Target, program: Graph) -> None:
    if target.transformed:  # A derivative is XLA's matmuls again.
        return
    memory = Memory(program)
    siblings: dict[Any, list[Dense]] = defaultdict(list)
    for graph, node in program.walk():
        if node.name == "dot_general" and not is_summed(node) and not node.notes:
            with _declining([node]):
                dense = with_scale_and_bias(find_dense(target, memory, node))
                require_column_parallel(target, dense, graph.check_vma)
                layout = dense.x.shape, dense.x_contracted, dense.x_sharding
                siblings[graph, same_elements(dense.x), layout].append(dense)
    for (graph, *_), group in siblings.items():
        # The input may be the result of an earlier group, which is a stage's by now.
        with _declining([dense.node for dense in group]):
            now = [dataclasses.replace(d, x=find_dense(target, memory, d.node).x) for d in group]
            _fuse(target, memory, graph, now)


@contextlib.contextmanager
def _declining(nodes: Sequence[Node]) -> Iterator[None]:
    try:
        yield
    except Declined as reason:
        for node in nodes:
            leave(node, "a matmul", str(reason), LeftLocal)


def _fuse(target: Target, memory: Memory, graph: Graph, group: list[Dense]) -> None:
    for candidates in [parts_of(group[0]), group] if len(group) == 1 else [group]:
        with contextlib.suppress(Declined):
            if 1 <= len(candidates) <= 2 and _gate(target, memory, graph, candidates):
                return
    by_dtype: dict[Any, list[Dense]] = defaultdict(list)
    for dense in group:
        with _declining([dense.node]):
            builder = StageBuilder(target, memory, graph, dense)
            builder.accept(ColumnParallel(builder.weight(dense)))
            by_dtype[dense.result.dtype].append(dense)
    for dtype, alike in by_dtype.items():
        for first in range(0, len(alike), MAX_SIBLINGS):
            batch = alike[first : first + MAX_SIBLINGS]
            with _declining([dense.node for dense in batch]):
                _project(StageBuilder(target, memory, graph, batch[0]), batch, dtype)


def _gate(target: Target, memory: Memory, graph: Graph, matmuls: list[Dense]) -> bool:
    first = matmuls[0]
    layouts = {
        (d.weight_first, d.n_shape, *(d.weight_sharding[i] for i in d.free)) for d in matmuls
    }
    found = len(layouts) == 1 and find_activation([d.result for d in matmuls], first.x.dtype)
    if not found:
        return False
    builder = StageBuilder(target, memory, graph, first)
    *gate, up = (builder.weight(matmuls[i]) for i in found.order)
    stage = Gated(gate[0] if gate else None, up, activation=found.activation)
    builder.accept(stage)
    node = builder.put(stage, [(0, *builder.column_type(first, found.result))])
    _report(node, matmuls, f"{'a gate or' if gate else 'an'} up projection with {found.activation}")
    builder.replace_column(first, found.result, node.output)
    return True


def _project(builder: StageBuilder, matmuls: list[Dense], dtype: Any) -> None:
    stage: Stage = ColumnParallel(*map(builder.weight, matmuls), dtype=dtype)
    if reason := builder.why_not_worthwhile(stage):
        raise Declined(reason)
    outputs = [(i, *builder.column_type(d, d.result)) for i, d in enumerate(matmuls)]
    node = builder.put(stage, outputs)
    _report(node, matmuls, "a column-parallel matmul")
    for dense, new in zip(matmuls, node.outputs, strict=True):
        builder.replace_column(dense, dense.result, new)


def _report(node: Node, matmuls: list[Dense], role: str) -> None:
    origins = dict.fromkeys(dense.node.origin for dense in matmuls)
    node.notes = [Became(origin, "a matmul", role) for origin in origins]
