"""What a `dot_general` needs from other ranks."""

from typing import NamedTuple

from jax_ext._rewrite.analysis.patterns import PLACEMENTS, is_same
from jax_ext._rewrite.ir.graph import Node, Sharding, Value
from jax_ext._rewrite.ir.sharding import sharding_of
from jax_ext._rewrite.ops.all_reduce import AllReduce
from jax_ext._rewrite.target import Target


class Matmul(NamedTuple):
    shardings: list[Sharding]  # Of its two operands.
    summed: list[list[int]]  # Each operand's contracted dimensions that the workspace shards.
    is_row_parallel: bool  # The workspace shards only those, so the result is a sum over ranks.
    gathered: list[int]  # The operands that have to be replicated first.


def classify(target: Target, node: Node) -> Matmul:
    contracted, batch = node.params["dimension_numbers"]
    # An all-reduce's result is replicated, even where its Explicit type says otherwise.
    copies = [replicated_copy(target, value) for value in node.inputs]
    fused = {i: c for i, c in enumerate(copies) if c and c.node and type(c.node.op) is AllReduce}
    sides = [sharding_of(fused.get(i, value)) for i, value in enumerate(node.inputs)]
    sharded = [target.sharded_dims(dims) for dims in sides]
    gathered = [
        i
        for i in fused
        if set(target.sharded_dims(sharding_of(node.inputs[i]))) <= {*contracted[i]}
        or set(sharded[1 - i]) - {*contracted[1 - i], *batch[1 - i]}
    ]
    summed = [[i for i in s if i in c] for s, c in zip(sharded, contracted, strict=True)]
    if all(sharded) and not any(summed):  # Of two operands that clash, the result follows one.
        rank = len(sides[0]) - len(contracted[0])
        follows = target.sharded_dims(sharding_of(node.output))
        if follows and not any(set(s) & set(b) for s, b in zip(sharded, batch, strict=True)):
            gathered = [int(follows[0] < rank)]
    if not any(summed) or node.output.aval.sharding.spec.unreduced:
        return Matmul(sides, [[], []], False, gathered)
    if summed != sharded:  # The result is sharded too, so one operand is gathered instead.
        gathered = [i for i in (0, 1) if summed[i] and summed[i] == sharded[i]]
    return Matmul(sides, summed, summed == sharded, gathered)


def replicated_copy(target: Target, value: Value) -> Value | None:
    """The value from before it was sharded, if nothing else has been done to it since."""
    while target.is_sharded(value):
        node = value.node
        if not node or node.name not in PLACEMENTS or not is_same(node, target.axes):
            return None
        if node.inputs[0].dtype != value.dtype:
            return None
        value = node.inputs[0]
        if value.sharding is None and target.mesh_at(node.origin).auto_axes:
            return None
    return value
