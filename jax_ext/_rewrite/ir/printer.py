"""A graph as text, for dumps and tests."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

from jax_ext._rewrite.ir.graph import Graph, Node, Value
from jax_ext._rewrite.ir.op import Primitive
from jax_ext._rewrite.ir.sharding import sharding_of


def show(graph: Graph) -> str:
    """A line for each node. `float32[4, 32@tp]` has its last dimension sharded over "tp"."""
    numbers: dict[Value, int] = defaultdict(lambda: len(numbers))

    def use(value: Value) -> str:
        if value.constant is None:
            return f"%{numbers[value]}"
        return type_of(value) if value.number is None else f"{value.number:g}"

    def declare(values: list[Value]) -> str:
        return ", ".join(f"{use(value)}: {type_of(value)}" for value in values)

    def lines(graph: Graph, indent: str) -> Iterator[str]:
        yield f"{indent}graph({declare(graph.inputs)}):"
        for node in graph.nodes():
            call = f"{_op(node)}({', '.join(map(use, node.inputs))})"
            yield f"{indent}  {declare(node.outputs)} = {call}"
            for body in node.bodies:
                yield from lines(body, indent + "    ")
        yield f"{indent}  return {', '.join(map(use, graph.result.inputs))}"

    return "\n".join(lines(graph, ""))


def type_of(value: Value) -> str:
    dims = zip(value.shape, sharding_of(value), strict=False)
    sizes = ("@".join(map(str, (size, *axes))) for size, axes in dims)
    return f"{value.dtype}[{', '.join(sizes)}]"


def _op(node: Node) -> str:
    if isinstance(node.op, Primitive):
        return node.name
    shown = (f for f in dataclasses.fields(node.op) if f.repr)
    fields = ((f.name, getattr(node.op, f.name), f.default) for f in shown)
    text = ", ".join(f"{name}={x}" for name, x, default in fields if x is not default)
    return f"{node.name}{{{text}}}"
