"""A program as a graph that can be edited. After each edit it still computes the same results."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

Layout = tuple[tuple[str, ...], ...]
"""The mesh axes that split each dimension, without those that are manual or of size 1."""


@dataclass(eq=False, repr=False)
class Value:
    aval: Any
    node: "Node | None" = None  # None for a graph's input, and for a constant.
    constant: Any = None
    number: float | None = None  # What every element is, if that is known.
    layout: Layout | None = None  # None if it is not known.
    shared: int | None = (
        None  # The dimension that the model split, in a stream that was made whole.
    )
    users: list["Node"] = field(default_factory=list)  # Once for each use.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", None)

    @property
    def only_user(self) -> "Node | None":
        return self.users[0] if len(self.users) == 1 else None


@dataclass(frozen=True)
class Origin:
    """The place in the user's program that a node comes from."""

    eqn: Any
    shown: Any  # The equation whose file and line a report gives.
    names: Any  # JAX's name stack.
    order: int


@dataclass(eq=False, repr=False)
class Node:
    """An equation, under its primitive's name, or a function `run` that the rewrite put in."""

    name: str
    origin: Origin
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)
    bodies: list["Graph"] = field(default_factory=list)
    run: Callable[..., Sequence[Any]] | None = None
    kept: bool = False  # It has an effect, so it runs in its turn even if nothing uses it.
    after: "Node | None" = None  # The effect before its own.
    whole: Sequence[int] = ()  # The inputs that it needs in full on every rank.
    shards: Sequence[Layout] = ()  # Of its inputs, if it runs on each rank's.
    notes: list[tuple[Origin, str]] = field(default_factory=list)  # For `explain`.

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def is_dead(self) -> bool:
        return not self.kept and not any(value.users for value in self.outputs)

    def insert_input(self, index: int, value: Value) -> None:
        self.inputs.insert(index, value)
        value.users.append(self)

    def set_input(self, index: int, value: Value) -> None:
        old, self.inputs[index] = self.inputs[index], value
        value.users.append(self)
        old.users.remove(self)
        release(old.node)


@dataclass(eq=False, repr=False)
class Graph:
    inputs: list[Value]
    result: Node  # Its inputs are the graph's outputs.
    check_vma: bool = True
    effects: list[Node] = field(default_factory=list)

    def nodes(self) -> list[Node]:
        """Those that are needed, each after its inputs and otherwise in the program's order."""
        needed = upstream([*self.effects, *(v.node for v in self.result.inputs if v.node)])
        return upstream(sorted(needed, key=lambda node: node.origin.order))

    def walk(self) -> Iterator[tuple["Graph", Node]]:
        """The nodes at every depth, each after those of its bodies."""
        for node in self.nodes():
            for body in node.bodies:
                yield from body.walk()
            if not node.is_dead:
                yield self, node


def add(
    name: str,
    origin: Origin,
    inputs: Iterable[Value],
    avals: Iterable[Any],
    run: Callable[..., Sequence[Any]] | None = None,
    **params: Any,
) -> Node:
    """A new node, which becomes part of a graph when something there uses it."""
    node = Node(name, origin, list(inputs), params=params, run=run)
    node.outputs = [Value(aval, node) for aval in avals]
    for value in node.inputs:
        value.users.append(node)
    return node


def replace(old: Value, new: Value) -> None:
    """Gives `new` to all users of `old`, but for the node that makes `new`."""
    for user in dict.fromkeys(old.users):
        for i, value in enumerate(user.inputs):
            if value is old and user is not new.node:
                user.set_input(i, new)


def release(node: Node | None) -> None:
    """If a node is dead, it stops counting as a user, and so on upstream."""
    pending = [node]
    while pending:
        if (node := pending.pop()) and node.is_dead:
            for value in node.inputs:
                if node in value.users:
                    value.users.remove(node)
                    pending.append(value.node)


def upstream(nodes: Sequence[Node]) -> list[Node]:
    """`nodes` and all that they need, each after its inputs."""
    done: dict[Node, None] = {}
    pending = [(node, False) for node in reversed(nodes)]
    opened = set()
    while pending:
        node, ready = pending.pop()
        if ready:
            done[node] = None
        elif node not in opened:
            opened.add(node)
            pending.append((node, True))
            pending += [(v.node, False) for v in reversed(node.inputs) if v.node]
            pending += [(node.after, False)] if node.after else []
    return list(done)


def crossings(node: Node) -> Iterator[tuple[Value, Value]]:
    """The pairs of values that control flow passes into and out of its bodies: from, and to."""
    if not node.bodies or node.name == "shard_map":
        return
    if node.name == "while":
        (test, body), first = node.bodies, node.params["cond_consts"]
        carries = node.inputs[first + node.params["consts"] :]
        yield from zip(node.inputs[:first] + carries, test.inputs, strict=True)
        yield from zip(node.inputs[first:], body.inputs, strict=True)
        yield from zip(body.result.inputs, body.inputs[node.params["consts"] :], strict=True)
        yield from zip(body.result.inputs, node.outputs, strict=True)
        return
    for body in node.bodies:
        yield from zip(node.inputs[node.name == "cond" :], body.inputs, strict=True)
        yield from zip(body.result.inputs, node.outputs, strict=True)
        if node.name == "scan":
            carries = body.result.inputs[: node.params["carries"]]
            yield from zip(carries, body.inputs[node.params["consts"] :], strict=False)
