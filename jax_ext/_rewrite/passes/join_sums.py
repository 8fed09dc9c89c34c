"""Makes one all-reduce of sums that are only added to each other, as parallel blocks' are."""

import dataclasses
from dataclasses import dataclass

from jax import Array

from jax_ext._rewrite.analysis import soundness
from jax_ext._rewrite.analysis.epilogues import Epilogue
from jax_ext._rewrite.analysis.patterns import (
    PLACEMENTS,
    RESHAPES,
    is_same,
    last_copy,
)
from jax_ext._rewrite.edits.all_reduce import put_all_reduce
from jax_ext._rewrite.edits.epilogue import epilogue_operands, options
from jax_ext._rewrite.edits.linear_steps import sharding_after, stepped_partials
from jax_ext._rewrite.ir.graph import (
    Graph,
    Node,
    Value,
    add,
    replace,
)
from jax_ext._rewrite.ir.notes import Joined
from jax_ext._rewrite.ir.op import Global
from jax_ext._rewrite.ir.sharding import (
    sharding_of,
)
from jax_ext._rewrite.ops.all_reduce import Operands, all_reduce_of, is_plain
from jax_ext._rewrite.target import Target

_ADDS = ("add", "add_any")
_BETWEEN = PLACEMENTS | RESHAPES | {*_ADDS, "convert_element_type", "div", "mul", "transpose"}


def join_sums(target: Target, program: Graph) -> None:
    for graph, first in program.walk():
        node = first if is_plain(first) else None
        while node:
            node = _with_another(target, graph, node)


def finish_joins(target: Target, program: Graph) -> None:
    """Gives a joined all-reduce that met no norm its addends, which it adds in float32.

    Joining regrouped them, so in a 16-bit type they could now overflow or cancel.
    """
    for graph, node in program.walk():
        if is_plain(node) and node.inputs[0].dtype != node.output.dtype:
            for epilogue, op in options(target, graph, node):
                if epilogue.addends and not epilogue.post:
                    operands = epilogue_operands(target, graph, node, epilogue, op)
                    put_all_reduce(target, graph, node.origin, op, operands, [epilogue.end])


@dataclass(frozen=True)
class AddPartials(Global):
    """Adds two sums' partial sums."""

    def lower(self, *args: Array) -> list[Array]:
        return [args[0].astype(soundness.FLOAT32) + args[1].astype(soundness.FLOAT32)]


def _with_another(target: Target, graph: Graph, node: Node) -> Node | None:
    if not (epilogue := _plain_epilogue(target, graph, node)):
        return None
    # An addend may be replaced on the way, so it goes by its place.
    places = [(user, user.inputs.index(v)) for v in epilogue.addends if (user := v.only_user)]
    for meeting, i in places:
        for other in _sources(meeting.inputs[i]):
            if joined := _joined(target, graph, node, epilogue, other, meeting, i):
                return joined
    return None


def _plain_epilogue(target: Target, graph: Graph, node: Node) -> Epilogue | None:
    return next(
        (epilogue for epilogue, _ in options(target, graph, node) if not epilogue.post), None
    )


def _sources(addend: Value) -> list[Node]:
    """The plain all-reduces that have no other use than in the addend."""
    values = [addend]
    for value in values:
        if value.only_user and value.node and value.node.name in _BETWEEN:
            values += value.node.inputs
    nodes = [value.node for value in values if value.only_user and value.node]
    return [node for node in nodes if is_plain(node)]


def _is_term(target: Target, value: Value, total: Value) -> bool:
    while value is not total:
        user = value.only_user
        if not user or not (user.name in _ADDS or is_same(user, target.axes)):
            return False
        if user.output.shape != value.shape:
            return False
        value = user.output
    return True


def _scaled(node: Node, epilogue: Epilogue) -> Value:
    return epilogue.steps[-1][0].output if epilogue.steps else node.output


def _joined(
    target: Target, graph: Graph, node: Node, epilogue: Epilogue, other: Node, meeting: Node, i: int
) -> Node | None:
    """Turns `f(sum) + g(other)`, where f and g only add, into `f(g(both))`.

    g's result is input `i` of `meeting`, which is one of f's additions.
    """
    if not (others := _plain_epilogue(target, graph, other)):
        return None
    first, second = _scaled(node, epilogue), _scaled(other, others)
    start = last_copy(first, target.axes)
    if first.aval != second.aval or not _is_term(target, second, meeting.inputs[i]):
        return None
    if any(value.aval != start.aval for value in (*meeting.inputs, meeting.output)):
        return None
    dims = sharding_after(target, node, epilogue)
    if dims is None or dims != sharding_after(target, other, others):
        return None

    partials = (
        stepped_partials(target, graph, node, epilogue),
        stepped_partials(target, graph, other, others),
    )
    aval = partials[0].aval.update(dtype=soundness.FLOAT32)
    both = add(AddPartials(), node.origin, partials, [aval])
    both.output.sharding = sharding_of(partials[0])
    both.notes = [Joined(other.origin, all_reduce_of(other).source, "the sum that it is added to")]
    op = dataclasses.replace(all_reduce_of(node), sharding=dims)
    joined = put_all_reduce(target, graph, node.origin, op, Operands(both.output), [second])
    replace(start, meeting.inputs[i])
    replace(meeting.output, meeting.inputs[1 - i])
    return joined
