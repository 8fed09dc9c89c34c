"""Which values depend on which, through control flow too."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jax_ext._rewrite.ir.graph import Graph, Node, Value, crossings
from jax_ext._rewrite.ir.op import Scan, ShardMap, While


def flows(node: Node) -> Iterator[tuple[Value, Value]]:
    """The pairs of values of which the node makes the second depend on the first."""
    if not node.bodies:
        yield from ((source, to) for source in node.inputs for to in node.outputs)
    elif isinstance(node.op, ShardMap):
        yield from zip(node.inputs, node.bodies[0].inputs, strict=True)
        yield from zip(node.bodies[0].result.inputs, node.outputs, strict=True)
    else:
        yield from crossings(node)
        if isinstance(node.op, While):
            yield from ((node.bodies[0].result.inputs[0], to) for to in node.outputs)
            # The loop may not run at all, and its test sees every carry.
            yield from zip(node.inputs[::-1], node.outputs[::-1], strict=False)
            yield from zip(node.outputs[::-1], node.bodies[0].inputs[::-1], strict=False)
        elif isinstance(node.op, Scan):
            carries = node.op.carries_in(node.inputs)
            yield from zip(carries, node.outputs, strict=False)
        elif node.name == "cond":
            yield from ((node.inputs[0], to) for to in node.outputs)


def reached(
    program: Graph,
    sources: Iterable[Value],
    passes: Callable[[Node, Value], bool] = lambda node, to: True,
) -> set[Value]:
    """`sources` and all that depends on them, by way of the nodes and results that `passes`."""
    onward = defaultdict(list)
    for _, node in program.walk():
        for source, to in flows(node):
            if passes(node, to):
                onward[source].append(to)
    pending = list(sources)
    found = set(pending)
    while pending:
        for to in onward[pending.pop()]:
            if to not in found:
                found.add(to)
                pending.append(to)
    return found


def named_axes(node: Node) -> tuple[Any, ...]:
    """The mesh axes that one of JAX's collectives, or `axis_index`, names."""
    is_reduction = node.name in ("psum", "psum_invariant", "pmax", "pmin")
    named = node.params.get("axes" if is_reduction else "axis_name", ())
    return tuple(named) if isinstance(named, tuple | list) else (named,)
