"""What a mixture's floats are for one (row, choice) pair, as a tree of terms."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ext._rewrite.analysis.activations import STEPS
from jax_ext._rewrite.analysis.dense import ragged_dims
from jax_ext._rewrite.analysis.indices import (
    CASE,
    COLUMN,
    SLOT,
    ZERO,
    Index,
    K,
    Unknown,
    along,
    broadcast,
    has_slot,
    key_of,
    unflat,
    varies,
)
from jax_ext._rewrite.analysis.routing import Pair
from jax_ext._rewrite.analysis.soundness import FLOAT32
from jax_ext._rewrite.ir.graph import Node, Value

SUMS = ("psum", "psum_invariant", "reduce_scatter")


@dataclass(frozen=True, eq=False)
class Number:
    array: np.ndarray

    def equals(self, number: float) -> bool:
        return bool((self.array == number).all())


@dataclass(frozen=True, eq=False)
class Read:
    """Elements of a value that the mixture takes as it is, which are then cast to `dtypes`."""

    value: Value
    index: Index
    dtypes: frozenset[Any] = frozenset()


class Gate(Read):
    """What one pair adds to an array of gates that has an element for each row and each expert."""


@dataclass(frozen=True, eq=False)
class Step:
    """An elementwise op, or one of `SUMS`."""

    name: str
    operands: tuple["Term", ...]
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Matmul:
    """`x` has K along `COLUMN`. `weight` has K along `K`, and N along `COLUMN`."""

    node: Node
    x: "Term"
    weight: Read


Term = Number | Read | Step | Matmul


class Terms:
    """`routed` has the values that depend on the ids. Casts to `dtype` and float32 are left out."""

    def __init__(self, pair: Pair, routed: Collection[Value], dtype: Any) -> None:
        self.pair, self._routed, self._dtypes = pair, routed, (dtype, FLOAT32)
        self._known: dict[Any, Term] = {}

    def of(self, value: Value, index: Index) -> Term:
        if (key := key_of(value, index)) not in self._known:
            self._known[key] = self._of(value, index)
        return self._known[key]

    def _of(self, value: Value, index: Index) -> Term:
        node = value.node
        if value.number is not None:
            return Number(ZERO + value.number)
        is_mask = node and node.name == "convert_element_type" and node.inputs[0].dtype == jnp.bool_
        if is_mask or value.size == 1:
            with contextlib.suppress(Unknown):
                return Number(self.pair.interval(value, index).exact())
        if not has_slot(index):
            is_gate = not any(varies(entry, CASE, COLUMN) for entry in index)
            if is_gate or value not in self._routed:
                return Read(value, index)
        if not node:
            raise Unknown
        return self._computed(node, value, index)

    def _computed(self, node: Node, value: Value, index: Index) -> Term:
        if source := self.pair.source(value, index):
            return self.of(*source)
        if node.name == "ragged_dot_general":
            return self._ragged(node, index)
        if node.name == "dot_general":
            (contracted, _), shape = node.params["dimension_numbers"][0], node.inputs[0].shape
            if len(long := [i for i, dim in enumerate(contracted) if shape[dim] != 1]) > 1:
                raise Unknown
            return self.product(node, index, (ZERO,) * len(contracted), next(iter(long), None))
        if node.name in SUMS:
            return self._sum(node, index)
        if node.name == "convert_element_type":
            term = self.of(node.inputs[0], index)
            if isinstance(term, Read):
                return dataclasses.replace(term, dtypes=term.dtypes | {value.dtype})
            if value.dtype in self._dtypes:
                return term
        if node.name not in (*STEPS, "min", "clamp"):
            raise Unknown
        operands = tuple(self.of(each, broadcast(index, each)) for each in node.inputs)
        return step(node.name, operands, node.params)

    def place(self, choice: np.ndarray, count: int, rows: int) -> np.ndarray:
        """Which of a row's `count` terms is the pair's, if the pair is that choice of its row."""
        if count * rows != self.pair.routing.pairs:
            raise Unknown
        return choice

    def term_of_sum(self, node: Node, index: Index, place: np.ndarray, k: int | None) -> Term:
        """Of a `reduce_sum` or a `dot_general`, at this flat place in `summed_shape`."""
        summed = unflat(place, summed_shape(node, k))
        if node.name == "dot_general":
            return self.product(node, index, summed, k)
        kept, inner, axes = iter(index), iter(summed), node.params["axes"]
        dims = range(len(node.inputs[0].shape))
        return self.of(node.inputs[0], tuple(next(inner if i in axes else kept) for i in dims))

    def _sum(self, node: Node, index: Index) -> Term:
        if len(node.inputs) != 1 or node.params.get("axis_index_groups") is not None:
            raise Unknown
        if (
            node.name == "reduce_scatter"
        ):  # Every rank's columns are followed, and not only its own.
            is_last = node.params["tiled"] and node.params["scatter_dimension"] == len(index) - 1
            if not is_last or not np.array_equal(index[-1], along(COLUMN, node.output.shape[-1])):
                raise Unknown
            index = (*index[:-1], along(COLUMN, node.inputs[0].shape[-1]))
        term = self.of(node.inputs[0], index)
        return term if is_zero(term) else Step(node.name, (term,))

    def _ragged(self, node: Node, index: Index) -> Term:
        (x, weight, sizes), dims = node.inputs, ragged_dims(node)
        if not dims or not self.pair.is_slot(index[0]) or index[1] is SLOT:
            raise Unknown
        experts = self.pair.by_case(self.pair.routing.experts(sizes))
        if (experts < 0).all():
            return Number(ZERO)
        if (experts < 0).any():
            raise Unknown
        at = dict(zip(dims, (experts, along(K, x.shape[1]), index[1]), strict=True))
        rows = self.of(x, (SLOT, along(COLUMN, x.shape[1])))
        return Matmul(node, rows, Read(weight, (at[0], at[1], at[2])))

    def product(self, node: Node, index: Index, summed: Index, k: int | None) -> Term:
        """A term of a `dot_general`'s sum. Its contracted dimensions are at `summed`.

        If one of those is `k`, the term is the whole sum along that one.
        """
        contracted, batch = node.params["dimension_numbers"]
        free, indices = iter(index[len(batch[0]) :]), []
        for side, value in enumerate(node.inputs):
            fixed = dict(zip(batch[side], index, strict=False))
            fixed |= zip(contracted[side], summed, strict=True)
            indices.append(
                [fixed[i] if i in fixed else next(free) for i in range(len(value.shape))]
            )
        if k is None:
            return step("mul", tuple(map(self.of, node.inputs, map(tuple, indices))))
        if has_slot((*indices[0], *indices[1])):
            raise Unknown
        side = int(any(varies(entry, COLUMN) for entry in indices[1]))
        if any(varies(entry, COLUMN) for entry in indices[1 - side]):
            raise Unknown
        for i, axis in (side, K), (1 - side, COLUMN):
            indices[i][contracted[i][k]] = along(axis, node.inputs[i].shape[contracted[i][k]])
        weight, x = (self.of(node.inputs[i], tuple(indices[i])) for i in (side, 1 - side))
        if not isinstance(weight, Read):
            raise Unknown
        return Matmul(node, x, weight)


def summed_shape(node: Node, k: int | None) -> list[int]:
    """The dimensions that a `reduce_sum` or a `dot_general` adds up, with 1 for the `k`-th."""
    is_dot = node.name == "dot_general"
    axes = node.params["dimension_numbers"][0][0] if is_dot else sorted(node.params["axes"])
    return [1 if i == k else node.inputs[0].shape[axis] for i, axis in enumerate(axes)]


def is_zero(term: Term) -> bool:
    return isinstance(term, Number) and term.equals(0)


def step(name: str, operands: tuple[Term, ...], params: Mapping[str, Any] | None = None) -> Term:
    """Without the zeros and ones that masks leave."""
    if name == "div" and isinstance(divisor := operands[1], Number) and divisor.array.all():
        name, operands = "mul", (operands[0], Number(1 / divisor.array))
    if name == "mul" and isinstance(operands[0], Number) and isinstance(operands[1], Number):
        return Number(operands[0].array * operands[1].array)
    for one, other in (operands, operands[::-1]) if name in ("add", "mul") else ():
        if isinstance(one, Number) and one.equals(name == "mul"):
            return other
        if name == "mul" and is_zero(one):
            return one
    return Step(name, operands, params or {})
