"""Fuses each row-parallel matmul with its all-reduce, residual and norm.

Where the kernel cannot do that all-reduce, it may still do the matmul, and give the partial sums.
"""

import contextlib
import dataclasses
import math
from collections import defaultdict
from typing import Any

from jax_ext._rewrite.analysis.dense import Declined, Dense, find_dense
from jax_ext._rewrite.analysis.row_matmuls import (
    Path,
    find_row_parallel,
    is_summed,
    path_to,
    sends_16_bits,
)
from jax_ext._rewrite.analysis.views import same_elements
from jax_ext._rewrite.analysis.weights import Memory
from jax_ext._rewrite.edits.chain import MAX_SIBLINGS, StageBuilder, transposed
from jax_ext._rewrite.edits.summing_stage import put_with_all_reduce
from jax_ext._rewrite.ir.graph import Graph, Node, replace
from jax_ext._rewrite.ir.notes import Became, LeftLocal, leave
from jax_ext._rewrite.ir.sharding import axes_in, conformed, retyped, unsharded
from jax_ext._rewrite.ops.all_reduce import AllReduce, all_reduce_of
from jax_ext._rewrite.target import Target
from jax_ext._spec import weight_arguments
from jax_ext._spec.stages import ColumnParallel, RowParallel

_LOCAL = "the matmul before an all-reduce"


def fuse_row_matmuls(target: Target, program: Graph) -> None:
    if target.transformed:
        return
    memory = Memory(program)
    for graph, node in program.walk():
        if isinstance(node.op, AllReduce) and (path := path_to(node.inputs[0])):
            with contextlib.suppress(Declined):
                _with_all_reduce(target, memory, graph, node, path)
    siblings: dict[Any, list[Dense]] = defaultdict(list)
    for graph, node in program.walk():
        if node.name == "LocalMatmul" or (node.name == "dot_general" and is_summed(node)):
            try:
                dense = _alone(target, memory, graph, node)
            except Declined as reason:
                leave(node, _LOCAL, str(reason), LeftLocal)
                continue
            layout = dense.x.shape, dense.x_contracted, dense.x_sharding, node.output.dtype
            siblings[graph, same_elements(dense.x), layout].append(dense)
    for (graph, *_), group in siblings.items():
        for first in range(0, len(group), MAX_SIBLINGS):
            _give_partials(target, memory, graph, group[first : first + MAX_SIBLINGS])


def _with_all_reduce(target: Target, memory: Memory, graph: Graph, node: Node, path: Path) -> None:
    op = all_reduce_of(node)
    dense, given = find_row_parallel(target, memory, op, path), op.named(node.inputs)
    if not sends_16_bits(op, path, node.outputs[1] if op.norm else None, dense.x.dtype):
        raise Declined("its sum is float32")
    builder = StageBuilder(target, memory, graph, dense)
    weight, hidden = builder.weight(dense), math.prod(dense.n_shape)
    if given.bias:
        bias = builder.vector(given.bias, ((),), (hidden,), dense.weight.layer)
        n_shape = weight_arguments.n_shape(weight)
        weight = dataclasses.replace(
            weight, bias=dataclasses.replace(bias, shape=(*bias.shape[:-1], *n_shape))
        )
    put_with_all_reduce(builder, node, RowParallel(weight), path.matmul, "matmul_")


def _alone(target: Target, memory: Memory, graph: Graph, node: Node) -> Dense:
    dense = find_dense(target, memory, node)
    if not node.placement and axes_in([*dense.x_sharding, *dense.weight_sharding]):
        raise Declined("XLA shards it over other axes")
    builder = StageBuilder(target, memory, graph, dense)
    builder.accept(ColumnParallel(builder.weight(dense), dtype=node.output.dtype))
    return dense


def _give_partials(target: Target, memory: Memory, graph: Graph, matmuls: list[Dense]) -> None:
    """One stage for matmuls of one input, whose partial sums go to an all-reduce of their own."""
    builder, nodes = StageBuilder(target, memory, graph, matmuls[0]), [d.node for d in matmuls]
    stage = ColumnParallel(*map(builder.weight, matmuls), dtype=nodes[0].output.dtype)
    if reason := builder.why_not_worthwhile(stage):
        for node in nodes:
            leave(node, _LOCAL, reason, LeftLocal)
        return
    orders, outputs = list(map(_rows_first, matmuls)), []
    for i, (node, order) in enumerate(zip(nodes, orders, strict=True)):
        own = node.placement.outputs[0] if node.placement else unsharded(len(order))
        dims, shape = tuple(own[j] for j in order), [node.output.shape[j] for j in order]
        outputs.append((i, retyped(node.output.aval, dims, shape), dims))
    chain = builder.put(stage, outputs)
    for node, order, new in zip(nodes, orders, chain.outputs, strict=True):
        chain.notes += [*node.notes, Became(node.origin, _LOCAL, "a stage")]
        back = transposed(node.origin, new, [order.index(j) for j in range(len(order))])
        replace(node.output, conformed(node.origin, back, node.output.aval))


def _rows_first(dense: Dense) -> list[int]:
    """The dimensions of the matmul's result, in the kernel's order."""
    ndim = len(dense.node.output.shape)
    ranks = ndim - len(dense.row_dims) - len(dense.free)  # An axis of them, or none.
    return sorted(range(ndim), key=lambda dim: dim - ranks in dense.n_dims)
