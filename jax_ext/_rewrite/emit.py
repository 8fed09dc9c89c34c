"""From a graph back to a traced program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jax_ext import _compat_jaxpr as compat
from jax_ext._rewrite.graph import Graph, Node, Value

Mark = Callable[[Value, Any], Any]
"""Is shown each array as it is made, and gives the one to go on with."""


def _unmarked(value: Value, x: Any) -> Any:
    return x


def emit(graph: Graph, *args: Any, mark: Mark = _unmarked) -> tuple[Any, ...]:
    return evaluate(graph.nodes(), graph.inputs, graph.result.inputs, *args, mark=mark)


def evaluate(
    nodes: Sequence[Node],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    *args: Any,
    mark: Mark = _unmarked,
) -> tuple[Any, ...]:
    env = {value: mark(value, x) for value, x in zip(inputs, args, strict=True)}

    def read(value: Value) -> Any:
        return env[value] if value.constant is None else value.constant

    for node in nodes:
        with compat.context_of(node.origin.eqn, node.origin.names):
            results = _run(node, list(map(read, node.inputs)), mark)
            for value, x in zip(node.outputs, results, strict=True):
                env[value] = mark(value, x)
    return tuple(map(read, outputs))


def _run(node: Node, args: list[Any], mark: Mark) -> Sequence[Any]:
    if node.run:
        return node.run(*args)
    bodies = [functools.partial(emit, body, mark=mark) for body in node.bodies]
    if node.name == "scan":
        return _scan(bodies[0], args, **node.params)
    if node.name == "shard_map":
        results: Sequence[Any] = jax.shard_map(bodies[0], **node.params)(*args)
        return results
    return compat.bind(node.origin.eqn, args, bodies)


def _scan(
    body: Callable[..., tuple[Any, ...]], args: list[Any], consts: int, carries: int, **options: Any
) -> Sequence[Any]:
    def turn(carry: tuple[Any, ...], xs: list[Any]) -> tuple[Any, Any]:
        results = body(*args[:consts], *carry, *xs)
        return results[:carries], results[carries:]

    first_x = consts + carries
    carry, ys = lax.scan(turn, tuple(args[consts:first_x]), args[first_x:], **options)
    return [*carry, *ys]
