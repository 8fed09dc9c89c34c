"""Gives column-parallel matmuls to our GEMM: gate and up with their activation, or q, k and v."""

import contextlib
import dataclasses
import itertools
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

_MATMULS = ("dot_general", "LocalMatmul")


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
    for members, candidates in _possible_mlps(group):
        with contextlib.suppress(Declined):
            if _gate(target, memory, graph, candidates, has_siblings=len(members) < len(group)):
                group = [dense for dense in group if all(dense is not m for m in members)]
                break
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


def _possible_mlps(group: list[Dense]) -> Iterator[tuple[list[Dense], list[Dense]]]:
    """One or two of the group, each time with the gate and up that they would be.

    In a parallel block they have the same input as q, k and v.
    """
    yield from ((list(pair), list(pair)) for pair in itertools.pairwise(group))
    for dense in group:
        if 1 <= len(parts := parts_of(dense)) <= 2:
            yield [dense], parts
        yield [dense], [dense]


def _gate(
    target: Target, memory: Memory, graph: Graph, matmuls: list[Dense], *, has_siblings: bool
) -> bool:
    first = matmuls[0]
    layouts = {
        (d.weight_first, d.n_shape, *(d.weight_sharding[i] for i in d.free)) for d in matmuls
    }
    found = len(layouts) == 1 and find_activation([d.result for d in matmuls], first.x.dtype)
    if not found:
        return False
    # Parting it from its siblings costs a launch, which the down projection then shares.
    if has_siblings and not any(u.name in _MATMULS for u in found.result.users):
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
