"""Makes one call of an `AllReduce` and the stage that gives its partial sums."""

import dataclasses

from jax_ext._rewrite.analysis.dense import Declined
from jax_ext._rewrite.analysis.soundness import FLOAT32
from jax_ext._rewrite.edits.chain import StageBuilder
from jax_ext._rewrite.ir.graph import Node, Value, replace
from jax_ext._rewrite.ir.notes import Became
from jax_ext._rewrite.ops.all_reduce import AllReduce, all_reduce_of
from jax_ext._rewrite.ops.chain import Input
from jax_ext._spec.stages import Norm, Summing


def put_with_all_reduce(
    builder: StageBuilder, node: Node, stage: Summing, source: Node, prefix: str
) -> None:
    """The stage gains the residual and the norm of `node`, and replaces that node and `source`.

    `explain` calls it by the all-reduce's name after `prefix`.
    """
    op, hidden, residual = all_reduce_of(node), node.output.shape[-1], None
    if not builder.has_rows_of(node.output.shape, op.sharding):
        raise Declined("its rows are sharded in another way than the sum's")
    if given := op.named(node.inputs).residual:
        dtype = builder.dtype if given.dtype == op.sum_dtype == builder.dtype else FLOAT32
        residual = builder.operand(given, op.sharding, (builder.rows, hidden), dtype)
    stage = dataclasses.replace(stage, norm=_norm(builder, op, node.inputs, hidden))
    builder.accept(stage)
    outputs = [(i, v.aval, op.sharding) for i, v in zip((None, 0), node.outputs, strict=False)]
    chain, role = builder.put(stage, outputs, residual), f"{prefix}{op.describe()}"
    notes = node.notes + source.notes
    named = (dataclasses.replace(n, role=role) if isinstance(n, Became) else n for n in notes)
    chain.notes = list(dict.fromkeys(named))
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
