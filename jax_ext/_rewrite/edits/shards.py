"""Computes on the ranks' shards of the vocabulary what a program computes on replicated logits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jax import Array

from jax_ext._rewrite.analysis.rows import POINTWISE, is_copy, is_narrow, moves_rows
from jax_ext._rewrite.ir.graph import Graph, Node, Origin, Sharding, Value, add
from jax_ext._rewrite.ir.notes import Became
from jax_ext._rewrite.ir.op import Global, PerRank
from jax_ext._rewrite.ir.sharding import (
    conform,
    conformed,
    constrained,
    constraint_of,
    is_ordinary,
    retyped,
    sharding_of,
    typed_sharding,
)
from jax_ext._rewrite.ops.rows import PadRows, Pick
from jax_ext._rewrite.target import Target


@dataclass(frozen=True, eq=False)
class OnShards(Global):
    """One of JAX's primitives, with each operand first given the type in `types`, if any."""

    primitive: Any
    params: Mapping[str, Any]
    types: tuple[Any, ...]

    def lower(self, *args: Array) -> list[Array]:
        typed = [conform(x, aval) if aval else x for x, aval in zip(args, self.types, strict=True)]
        return [self.primitive.bind(*typed, **self.params)]


@dataclass(frozen=True)
class Unsharded(Global):
    """Gives sharded logits the type that the program expects. Later passes look through it."""

    aval: Any

    def lower(self, *args: Array) -> list[Array]:
        return [conform(args[0], self.aval)]


def is_vocab_sharded(target: Target, value: Value) -> bool:
    dims = sharding_of(value) if is_ordinary(value) else ()
    return dims[-1:] == (target.axes,) and target.sharded_dims(dims) == [len(dims) - 1]


class Shards:
    def __init__(self, target: Target, graph: Graph) -> None:
        self.target, self.graph = target, graph
        self._roots: dict[Value, frozenset[Value]] = {}
        self._made: dict[Value, Value] = {}

    def roots(self, value: Value) -> frozenset[Value]:
        """The sharded values that the value follows from, with each element kept in its column."""
        if value not in self._roots:
            if is_vocab_sharded(self.target, value):
                self._roots[value] = frozenset([value])
            elif self.target.is_sharded(value):
                self._roots[value] = frozenset()
            else:
                self._roots[value] = frozenset().union(*map(self.roots, _wide_inputs(value.node)))
        return self._roots[value]

    def of(self, value: Value) -> Value:
        """The value, computed from its roots with no gather. One with no roots stays as it is."""
        if not (node := value.node) or self.roots(value) <= {value}:
            return value
        if value not in self._made:
            wide = _wide_inputs(node)
            inputs = [self.of(x) if x in wide else x for x in node.inputs]
            make = self._placed if is_copy(node) else self.again
            self._made[value] = make(node, inputs, self.dims_of(value))
        return self._made[value]

    def _placed(self, node: Node, inputs: Sequence[Value], dims: Sharding) -> Value:
        """Of a constraint, what it says of the rows still holds."""
        (x,), to = inputs, constraint_of(node)
        if not to or to.mesh.explicit_axes or sharding_of(x) == dims:
            return x
        value = constrained(node.origin, x, self.target.sharding(node.origin, dims))
        value.sharding = dims
        return value

    def dims_of(self, value: Value) -> Sharding:
        return (*self.target.replicated(sharding_of(value)[:-1]), self.target.axes)

    def type_of(self, like: Value, shape: Sequence[int] | None = None, **changes: Any) -> Any:
        """The type of `like` with a sharded vocabulary. A dimension of 1 is not sharded."""
        dims = (*self.target.replicated(typed_sharding(like)[:-1]), self.target.axes)
        shape = like.shape if shape is None else shape
        return retyped(like.aval, _fitted(dims, shape), shape, **changes)

    def again(self, node: Node, inputs: Sequence[Value], dims: Sharding) -> Value:
        """A copy of a node that keeps its columns, on inputs of which some are sharded."""
        aval, params = self.type_of(node.output), dict(node.params)
        if "sharding" in params:
            params["sharding"] = aval.sharding if aval.sharding.mesh.explicit_axes else None

        def operand_type(x: Value) -> Any:
            if is_narrow(x):
                return None
            kind = {"dtype": x.dtype, "manual_axis_type": x.aval.manual_axis_type}
            like = x if moves_rows(node) else node.output
            return self.type_of(like, x.shape, weak_type=x.aval.weak_type, **kind)

        op = OnShards(node.origin.eqn.primitive, params, tuple(map(operand_type, node.inputs)))
        value = add(op, node.origin, inputs, [aval]).output
        value.sharding = _fitted(dims, value.shape)
        return value

    def unsharded(self, value: Value, like: Value, origin: Origin) -> Value:
        return add(Unsharded(like.aval), origin, [value], [like.aval]).output

    def objection(self, origin: Origin, x: Value, dims: Sharding, row_bytes: int) -> str | None:
        """Why `per_row` cannot send this much for each row of `x`."""
        shape = (*x.shape[:-1], x.shape[-1] + self._padding(x))
        nbytes = row_bytes * self.target.local_size(origin, shape[:-1], dims[:-1])
        return self.target.objection(origin, nbytes, (shape, dims))

    def _padding(self, x: Value) -> int:
        return -x.shape[-1] % self.target.size  # Only Auto axes shard unevenly.

    def per_row(
        self, origin: Origin, op: PerRank, inputs: list[Value], dims: Sharding, types: list[Any]
    ) -> tuple[Node, list[Value]]:
        """A node for an op on the rows `inputs[0]`, and its results without any padding."""
        x, *others = inputs
        vocab, padding = x.shape[-1], self._padding(x)
        shape = (*x.shape[:-1], vocab + padding)
        if padding:
            x = add(PadRows(padding), origin, [x], [x.aval.update(shape=shape)]).output
        padded = [t.update(shape=shape) if t.shape[-1] == vocab else t for t in types]
        operands = [(v, _fitted(dims, v.shape)) for v in (x, *others)]
        outputs = [(t, _fitted(dims, t.shape)) for t in padded]
        node = self.target.per_rank(self.graph, origin, op, operands, outputs)
        return node, [
            v if v.shape == t.shape else add(PadRows(-padding), origin, [v], [t]).output
            for v, t in zip(node.outputs, types, strict=True)
        ]

    def column(self, origin: Origin, x: Value, ids: Value) -> Value:
        """`ids`, which has an element for each row of `x`, as `[..., 1]`."""
        kind = {"dtype": ids.dtype, "manual_axis_type": ids.aval.manual_axis_type}
        return conformed(origin, ids, self.type_of(x, (*x.shape[:-1], 1), weak_type=False, **kind))

    def pick(self, node: Node, x: Value, ids: Value, dims: Sharding, fill: Any) -> Value:
        """What replaces `node`, which takes the element `ids` of each row of `x`."""
        origin, kind = node.origin, node.output.aval.manual_axis_type
        aval = self.type_of(x, (*x.shape[:-1], 1), manual_axis_type=kind)
        inputs = [x, self.column(origin, x, ids)]
        new, _ = self.per_row(origin, Pick(x.shape[-1], fill), inputs, dims, [aval])
        new.notes = [Became(origin, "a logit of each row")]
        return conformed(origin, new.output, node.output.aval)


def sharded_input(node: Node) -> Value:
    """The node's first input, from before any `Unsharded`."""
    made = node.inputs[0].node
    return made.inputs[0] if made and isinstance(made.op, Unsharded) else node.inputs[0]


def fill_of(node: Node) -> Any:
    """What a gather gives for an index that is out of range, or None if it clips the index."""
    return node.params["fill_value"] if "FILL" in str(node.params.get("mode")) else None


def _fitted(dims: Sharding, shape: Sequence[int]) -> Sharding:
    return tuple(d if size > 1 else () for d, size in zip(dims, shape, strict=False))


def _wide_inputs(node: Node | None) -> list[Value]:
    if node and node.name in POINTWISE:
        return [x for x in node.inputs if not is_narrow(x)]
    return node.inputs[:1] if node and (is_copy(node) or moves_rows(node)) else []
