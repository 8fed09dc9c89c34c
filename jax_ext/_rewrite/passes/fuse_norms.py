"""Fuses the bias, post-norm, residual add and norm that follow an all-reduce into it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from jax_ext._rewrite.analysis.norms import Norm
from jax_ext._rewrite.analysis.patterns import (
    is_reshape,
    is_same,
    last_copy,
)
from jax_ext._rewrite.edits.all_reduce import put_all_reduce
from jax_ext._rewrite.edits.epilogue import epilogue_operands, norm_after, options, partial_dtype
from jax_ext._rewrite.ir.graph import (
    Graph,
    Node,
    Origin,
    Value,
    replace,
)
from jax_ext._rewrite.ir.sharding import conformed, varying
from jax_ext._rewrite.ops.all_reduce import AllReduce, Operands, all_reduce_of, is_plain
from jax_ext._rewrite.target import Target


def fuse_norms(target: Target, program: Graph) -> None:
    for graph, node in program.walk():
        if isinstance(node.op, AllReduce) and not node.op.norm:
            _fuse(target, graph, node, may_wait=False)


def fuse_norms_early(target: Target, program: Graph) -> None:
    """Leaves a post-norm at the end of a body, which a scan might yet carry to the next norm."""
    for graph, node in program.walk():
        if is_plain(node):
            _fuse(target, graph, node, may_wait=True)


def _fuse(target: Target, graph: Graph, node: Node, *, may_wait: bool) -> None:
    if not is_plain(node):  # It has all of its epilogue but the norm.
        op = all_reduce_of(node)
        operands = op.named(node.inputs)
        if norm := norm_after(
            target, node, op, node.output, operands.x.dtype, bool(operands.residual)
        ):
            _with_norm(target, graph, node.origin, op, operands, node.output, norm)
        return
    for epilogue, op in options(target, graph, node):
        partial = partial_dtype(node, epilogue)
        if norm := norm_after(target, node, op, epilogue.end, partial, bool(epilogue.residual)):
            operands = epilogue_operands(target, graph, node, epilogue, op)
            _with_norm(target, graph, node.origin, op, operands, epilogue.end, norm)
            return
        is_last = last_copy(epilogue.end, target.axes).only_user is graph.result
        if may_wait and epilogue.post and is_last:
            return


def _with_norm(
    target: Target,
    graph: Graph,
    origin: Origin,
    op: AllReduce,
    operands: Operands[Value],
    total: Value,
    norm: Norm,
) -> None:
    operands = operands._replace(weight=norm.weight, norm_bias=norm.bias)
    op = dataclasses.replace(op, norm=norm.config)
    copies = list(_earlier_copies(norm.result, target.axes))
    node = put_all_reduce(target, graph, origin, op, operands, [total, norm.result])
    # XLA would compute the norm again for their other users, such as a router.
    for value in copies:
        if value.users:
            replace(value, conformed(origin, node.outputs[1], value.aval))


def _earlier_copies(value: Value, axes: Any) -> Iterator[Value]:
    while (node := value.node) and (is_reshape(node) or is_same(node, axes)):
        earlier = node.inputs[0]
        if earlier.dtype != value.dtype or varying(earlier.aval) != varying(value.aval):
            return
        yield (value := earlier)
