"""A program as a graph that can be edited. After each edit it still computes the same results."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from jax_ext._rewrite.ir.op import Op, Primitive, Scan, ShardMap, While
from jax_ext._setup.workspace import Workspace

Sharding = tuple[tuple[str, ...], ...]
"""The mesh axes that shard each dimension, without those that are manual or of size 1."""

serials = itertools.count()
"""Numbers the nodes as they are made, which says what pass made each."""


@dataclass(eq=False, repr=False)
class Value:
    aval: Any
    node: "Node | None" = None  # None for a graph's input, and for a constant.
    constant: Any = None
    number: float | None = None  # What every element is, if that is known.
    sharding: Sharding | None = None  # None if it is not known.
    scatter_dim: int | None = None  # Along which the model shards a residual's rows.
    # The manual axes along which ranks may hold different numbers, or None if that is not known.
    differs: frozenset[Any] | None = None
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


@dataclass(frozen=True, eq=False)
class Origin:
    """The place in the user's program that a node comes from."""

    eqn: Any
    shown: Any  # The equation whose file and line a report gives.
    names: Any  # JAX's name stack.
    order: int
    aval: Any = None  # The type that a report gives.

    def moved_to(self, to: "Origin") -> "Origin":
        """For a node that runs at `to`, and is still reported here."""
        return Origin(to.eqn, self.shown, to.names, to.order, self.aval)


@dataclass(frozen=True)
class Note:
    """A line of `explain`. The kinds are in `notes.py`."""

    origin: Origin
    what: str  # The site, such as "a matmul".


@dataclass(frozen=True)
class Placement:
    """The shard_map that the lowering puts round a `PerRank` op."""

    ws: Workspace
    mesh: Any  # The abstract mesh at the node.
    devices: Any  # The same mesh, concrete if JAX needs that.
    check_vma: bool
    inputs: tuple[Sharding, ...]
    outputs: tuple[Sharding, ...]


@dataclass(eq=False, repr=False)
class Node:
    op: Op
    origin: Origin
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    bodies: list["Graph"] = field(default_factory=list)
    placement: Placement | None = None  # Of a `PerRank` op.
    kept: bool = False  # It has an effect, so it runs in order even if nothing uses it.
    after: "Node | None" = None  # The effect before its own.
    replicated: Sequence[int] = ()  # The inputs that are to be gathered if they are sharded.
    notes: list[Note] = field(default_factory=list)
    serial: int = field(default_factory=serials.__next__)

    @property
    def name(self) -> str:
        """The name of JAX's primitive, or else of the op's class."""
        return self.op.name

    @property
    def params(self) -> Mapping[str, Any]:
        """Those of JAX's primitive."""
        return self.op.params if isinstance(self.op, Primitive) else {}

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def is_dead(self) -> bool:
        if self.kept or (self.outputs and self.outputs[0].users):
            return False
        return not any(value.users for value in self.outputs)

    def insert_input(self, index: int, value: Value) -> None:
        Graph.edits += 1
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
    arguments: Sequence[Any] = ()  # For the whole program, each input's `jax.Sharding` or None.

    # The manual axes along which ranks may run it unequally often, or None if that is not known.
    diverges: frozenset[Any] | None = None
    edits: ClassVar[int] = 0  # How often any node has gained an input, or released one.
    _sorted: tuple[int, list[Node]] = (-1, [])  # The nodes, as of that count.

    def nodes(self) -> list[Node]:
        """Those that are needed, each after its inputs and otherwise in the program's order."""
        if self._sorted[0] != (edits := Graph.edits):
            needed = upstream([*self.effects, *(v.node for v in self.result.inputs if v.node)])
            self._sorted = edits, upstream(sorted(needed, key=lambda node: node.origin.order))
        return self._sorted[1].copy()

    def walk(self) -> Iterator[tuple["Graph", Node]]:
        """The nodes at every depth, each after those of its bodies."""
        for node in self.nodes():
            for body in node.bodies:
                yield from body.walk()
            if not node.is_dead:
                yield self, node


def add(op: Op, origin: Origin, inputs: Iterable[Value], avals: Iterable[Any]) -> Node:
    """A new node, which becomes part of a graph when something there uses it."""
    node = Node(op, origin, list(inputs))
    node.outputs = [Value(aval, node) for aval in avals]
    for value in node.inputs:
        value.users.append(node)
    return node


def replace(old: Value, new: Value) -> None:
    """Gives `new` to all users of `old`, but for the node that makes `new`."""
    new.differs = old.differs if new.differs is None else new.differs
    for user in dict.fromkeys(old.users):
        for i, value in enumerate(user.inputs):
            if value is old and user is not new.node:
                user.set_input(i, new)


def release(node: Node | None) -> None:
    """If a node is dead, it stops counting as a user, and so on upstream."""
    Graph.edits += 1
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
    pending, opened = [*reversed(nodes)], set()
    while pending:
        node = pending[-1]
        if node in opened:
            done[pending.pop()] = None
            continue
        opened.add(node)
        for value in reversed(node.inputs):
            if value.node and value.node not in opened:
                pending.append(value.node)
        if node.after and node.after not in opened:
            pending.append(node.after)
    return list(done)


def crossings(node: Node) -> Iterator[tuple[Value, Value]]:
    """The pairs of values that control flow passes into and out of its bodies: from, and to."""
    op = node.op
    if not node.bodies or isinstance(op, ShardMap):
        return
    if isinstance(op, While):
        (test, body), first = node.bodies, op.cond_consts
        carries = node.inputs[first + op.consts :]
        yield from zip(node.inputs[:first] + carries, test.inputs, strict=True)
        yield from zip(node.inputs[first:], body.inputs, strict=True)
        yield from zip(body.result.inputs, body.inputs[op.consts :], strict=True)
        yield from zip(body.result.inputs, node.outputs, strict=True)
        return
    for body in node.bodies:
        yield from zip(node.inputs[node.name == "cond" :], body.inputs, strict=True)
        yield from zip(body.result.inputs, node.outputs, strict=True)
        if isinstance(op, Scan):
            carries = body.result.inputs[: op.carries]
            yield from zip(carries, body.inputs[op.consts :], strict=False)
