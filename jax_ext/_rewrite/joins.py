"""Makes one exchange of sums that are only added to each other, as parallel blocks' are."""

import jax.numpy as jnp
from jax import Array

from jax_ext._rewrite.exchange import put_exchange
from jax_ext._rewrite.fuse import is_plain, options
from jax_ext._rewrite.graph import Graph, Node, Value, add, replace
from jax_ext._rewrite.patterns import PLACEMENTS, RESHAPES, is_same, last_copy
from jax_ext._rewrite.placement import layout
from jax_ext._rewrite.steps import layout_after, stepped_parts
from jax_ext._rewrite.sums import find_sum
from jax_ext._rewrite.tails import Tail
from jax_ext._rewrite.target import Target

_ADDS = ("add", "add_any")
_BETWEEN = PLACEMENTS | RESHAPES | {*_ADDS, "convert_element_type", "div", "mul", "transpose"}
_SUMS = ("dot_general", "gather", "psum", "psum_invariant")


def join(target: Target, graph: Graph, node: Node) -> Node:
    """The plain exchange that does this one's sum, and those that are added to it."""
    while joined := _with_another(target, graph, node):
        node = joined
    return node


def _with_another(target: Target, graph: Graph, node: Node) -> Node | None:
    if not (tail := _plain_tail(target, graph, node)):
        return None
    # An addend may be replaced on the way, so it goes by its place.
    places = [(user, user.inputs.index(v)) for v in tail.residuals if (user := v.only_user)]
    for meeting, i in places:
        for source in _sources(meeting.inputs[i]):
            other = source if is_plain(source) else find_sum(target, graph, source)
            if other and (joined := _joined(target, graph, node, tail, other, meeting, i)):
                return joined
    return None


def _plain_tail(target: Target, graph: Graph, node: Node) -> Tail | None:
    # In float16 a rank's two parts could overflow where the sums do not.
    if node.inputs[0].dtype == jnp.float16:
        return None
    return next((tail for tail, _ in options(target, graph, node) if not tail.post), None)


def _sources(addend: Value) -> list[Node]:
    """What may be sums, and have no other use than in the addend."""
    values = [addend]
    for value in values:
        if value.only_user and value.node and value.node.name in _BETWEEN:
            values += value.node.inputs
    nodes = [value.node for value in values if value.only_user and value.node]
    return [node for node in nodes if node.name in _SUMS or is_plain(node)]


def _is_term(target: Target, value: Value, total: Value) -> bool:
    while value is not total:
        user = value.only_user
        if not user or not (user.name in _ADDS or is_same(user, target.axes)):
            return False
        if user.output.shape != value.shape:
            return False
        value = user.output
    return True


def _scaled(node: Node, tail: Tail) -> Value:
    return tail.steps[-1][0].output if tail.steps else node.output


def _joined(
    target: Target, graph: Graph, node: Node, tail: Tail, other: Node, meeting: Node, i: int
) -> Node | None:
    """Turns `f(sum) + g(other)`, where f and g only add, into `f(g(both))`.

    g's result is input `i` of `meeting`, which is one of f's additions.
    """
    if not (others := _plain_tail(target, graph, other)):
        return None
    first, second = _scaled(node, tail), _scaled(other, others)
    start = last_copy(first, target.axes)
    if first.aval != second.aval or not _is_term(target, second, meeting.inputs[i]):
        return None
    if any(value.aval != start.aval for value in (*meeting.inputs, meeting.output)):
        return None
    dims = layout_after(target, node, tail)
    if dims is None or dims != layout_after(target, other, others):
        return None

    parts = stepped_parts(target, graph, node, tail), stepped_parts(target, graph, other, others)
    aval = max((part.aval for part in parts), key=lambda aval: aval.dtype.itemsize)

    def run(a: Array, b: Array) -> list[Array]:
        return [a.astype(aval.dtype) + b.astype(aval.dtype)]

    both = add("part", node.origin, parts, [aval], run)
    both.output.layout = layout(parts[0])
    both.notes = [(other.origin, f"{other.params['plan'].what} joined the sum that it is added to")]
    plan = node.params["plan"]._replace(dims=dims)
    joined = put_exchange(target, graph, node.origin, plan, {"x": both.output}, [second])
    replace(start, meeting.inputs[i])
    replace(meeting.output, meeting.inputs[1 - i])
    return joined
