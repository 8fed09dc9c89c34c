"""Fuses each row-parallel matmul with its all-reduce, residual and norm.

Where the kernel cannot do that all-reduce, it may still do the matmul, and give the partial sums.
"""

import contextlib
import dataclasses
import math

from jax_ext._matmul.choice import why_not_alone
from jax_ext._rewrite.analysis.dense import Declined, Dense, find_dense
from jax_ext._rewrite.analysis.row_matmuls import (
    Path,
    find_row_parallel,
    is_summed,
    path_to,
    sends_16_bits,
)
from jax_ext._rewrite.analysis.soundness import FLOAT32
from jax_ext._rewrite.analysis.views import same_elements
from jax_ext._rewrite.analysis.weights import Memory
from jax_ext._rewrite.edits.chain import StageBuilder, weight_bytes
from jax_ext._rewrite.ir.graph import Graph, Node, Value, replace
from jax_ext._rewrite.ir.notes import Became, LeftLocal, leave
from jax_ext._rewrite.ir.sharding import axes_in
from jax_ext._rewrite.ops.all_reduce import AllReduce, all_reduce_of
from jax_ext._rewrite.ops.chain import Chain, Input
from jax_ext._rewrite.target import Target
from jax_ext._spec import chain_arguments as check
from jax_ext._spec.stages import ColumnParallel, Norm, RowParallel


def fuse_row_matmuls(target: Target, program: Graph) -> None:
    if target.transformed:
        return
    memory = Memory(program)
    for graph, node in program.walk():
        if isinstance(node.op, AllReduce) and (path := path_to(node.inputs[0])):
            with contextlib.suppress(Declined):
                _with_all_reduce(target, memory, graph, node, path)
    for graph, node in program.walk():
        if node.name == "LocalMatmul" or (node.name == "dot_general" and is_summed(node)):
            try:
                _alone(target, memory, graph, node)
            except Declined as reason:
                leave(node, "its matmul", str(reason), LeftLocal)


def _with_all_reduce(target: Target, memory: Memory, graph: Graph, node: Node, path: Path) -> None:
    op = all_reduce_of(node)
    dense, given = find_row_parallel(target, memory, op, path), op.named(node.inputs)
    if not sends_16_bits(op, path, node.outputs[1] if op.norm else None, dense.x.dtype):
        raise Declined("its sum is float32")
    builder = StageBuilder(target, memory, graph, dense)
    weight, hidden = builder.weight(dense), math.prod(dense.n_shape)
    if not builder.has_rows_of(node.output.shape, op.sharding):
        raise Declined("its rows are sharded in another way than the sum's")
    if given.bias:
        bias = builder.vector(given.bias, ((),), (hidden,), dense.weight.layer)
        n_shape = check.n_shape(weight)
        weight = dataclasses.replace(
            weight, bias=dataclasses.replace(bias, shape=(*bias.shape[:-1], *n_shape))
        )
    residual = None
    if given.residual:
        is_narrow = given.residual.dtype == op.sum_dtype == dense.x.dtype
        dtype = dense.x.dtype if is_narrow else FLOAT32
        residual = builder.operand(given.residual, op.sharding, (builder.rows, hidden), dtype)
    stage = RowParallel(weight, norm=_norm(builder, op, node.inputs, hidden))
    builder.accept(stage)
    outputs = [(i, v.aval, op.sharding) for i, v in zip((None, 0), node.outputs, strict=False)]
    chain = builder.put(stage, outputs, residual)
    role = f"matmul_{op.describe()}"
    chain.notes = [
        dataclasses.replace(note, role=role) if isinstance(note, Became) else note
        for note in node.notes + path.matmul.notes
    ]
    for old, new in reversed(list(zip(node.outputs, chain.outputs, strict=True))):
        new.sharding = old.sharding
        replace(old, new)


def _norm(builder: StageBuilder, op: AllReduce, inputs: list[Value], hidden: int) -> Norm | None:
    if not op.norm:
        return None
    given, offset = op.named(inputs), op.norm.offset
    if op.post_norm and not given.post_weight:
        raise Declined("its post-norm has no weight")
    layer = given.weight and builder.layer_of(given.weight)

    def vector(value: Value | None, plus: float = 0.0) -> Input | None:
        return builder.vector(value, ((),), (hidden,), layer, plus) if value else None

    arrays = {"weight": vector(given.weight), "norm_bias": vector(given.norm_bias)}
    if op.post_norm:
        arrays["post_weight"] = vector(given.post_weight, op.post_norm.offset - offset)
    is_stacked = any(ref and len(ref.shape) == 2 for ref in arrays.values())
    return Norm(
        **arrays,
        eps=op.norm.variance.eps,
        norm="layer" if op.norm.variance.centred else "rms",
        weight_offset=offset,
        layer=builder.layer(layer) if is_stacked else None,
    )


def _alone(target: Target, memory: Memory, graph: Graph, node: Node) -> None:
    dense = find_dense(target, memory, node)
    if not node.placement and axes_in([*dense.x_sharding, *dense.weight_sharding]):
        raise Declined("XLA shards it over other axes")
    if dense.weight_first:
        raise Declined("its result is transposed before the sum")
    builder = StageBuilder(target, memory, graph, dense)
    stage = ColumnParallel(builder.weight(dense), dtype=node.output.dtype)
    builder.accept(stage)
    _require_gain(builder, dense, stage)
    dims = node.placement.outputs[0] if node.placement else ((),) * len(node.output.shape)
    chain = builder.put(stage, [(0, node.output.aval, dims)])
    chain.notes = [*node.notes, Became(node.origin, "its matmul", "a row-parallel matmul")]
    replace(node.output, chain.output)


def _require_gain(builder: StageBuilder, dense: Dense, stage: ColumnParallel) -> None:
    producer = same_elements(dense.x).node
    is_alone = not (producer and isinstance(producer.op, Chain))
    if is_alone and (reason := why_not_alone(builder.rows, weight_bytes(stage.weights[0]))):
        raise Declined(reason)
