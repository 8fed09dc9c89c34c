"""Checks that a pair's MLP reads its own row and its own expert, and names the arrays it reads."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jax_ext._rewrite.analysis.expert_mlps import Mlp, Projection
from jax_ext._rewrite.analysis.expert_terms import Number, Read, Term
from jax_ext._rewrite.analysis.indices import (
    CASE,
    COLUMN,
    PAIR,
    K,
    Unknown,
    along,
    flat,
    moved_from,
    only_along,
    reshaped,
    varies,
)
from jax_ext._rewrite.analysis.patterns import is_float, squeezed, unwidened
from jax_ext._rewrite.analysis.routing import Pair
from jax_ext._rewrite.analysis.soundness import FLOAT32
from jax_ext._rewrite.ir.graph import Node, Value


class Spread(NamedTuple):
    """A scale or a bias, with an entry for each expert, each column, both or neither."""

    value: Value | float
    by_expert: bool = False
    by_column: bool = False
    times: tuple[float, ...] = ()  # A factor for each rank.


@dataclass(frozen=True)
class Matrices:
    """The experts' `columns` of `weights`, whose `dims` are those of the experts, of K and of N."""

    node: Node
    weights: Value
    dtypes: frozenset[Any]  # That the program casts them to.
    dims: tuple[int, ...]
    columns: range
    scale: Spread | None = None
    bias: Spread | None = None


@dataclass(frozen=True)
class Operands:
    x: Value
    rows: int
    ids: Value  # In the order of the rows.
    lowest: int  # An id outside the table's range is as the nearest one inside.
    is_bounded: bool  # Whether there is no such id.
    table: np.ndarray  # For each rank and each id from `lowest` on, the rank's expert or -1.
    axes: tuple[Any, ...]  # Along which those ranks lie.
    gates: tuple[Value, ...]  # Each has an element for each pair or each row, or just one.
    factor: float  # Of the gates.
    gate: Matrices | None
    up: Matrices
    down: Matrices
    is_interleaved: bool  # Then `up` has the gate too.


def operands_of(
    pair: Pair, mlp: Mlp, rows: np.ndarray, shape: tuple[int, int], dtype: Any
) -> Operands:
    """`rows` has the row that each pair is added to, in a result of this shape."""
    routing, position = pair.routing, pair.position
    if position is None or not np.array_equal(np.sort(position), np.arange(routing.pairs)):
        raise Unknown
    if not np.array_equal(position // (routing.pairs // shape[0]), rows):
        raise Unknown
    finder = _Finder(pair, dtype)
    down = finder.matrices(mlp.down)
    gate, up = finder.matrices(mlp.gate) if mlp.gate else None, finder.matrices(mlp.up)
    inputs = {finder.rows(each.matmul.x, rows, shape) for each in (mlp.gate, mlp.up) if each}
    neurons = down.weights.shape[down.dims[1]]
    for each in filter(None, (gate, up)):
        experts, k = (each.weights.shape[dim] for dim in each.dims[:2])
        if (experts, k, len(each.columns)) != (down.weights.shape[down.dims[0]], shape[1], neurons):
            raise Unknown
    if len(inputs) != 1 or down.columns != range(shape[1]):
        raise Unknown
    is_interleaved = bool(gate and gate.columns == range(0, 2 * neurons, 2))
    if (
        gate
        and is_interleaved
        and up == dataclasses.replace(gate, columns=range(1, 2 * neurons, 2))
    ):
        gate, up = None, dataclasses.replace(up, columns=range(2 * neurons))
    if any(each and each.columns.step != 1 for each in (gate, up)):
        raise Unknown

    factors = (*mlp.early, *mlp.down.factors)
    numbers = [_scalar(factor) for factor in factors if isinstance(factor, Number)]
    gates = [finder.gate(factor, position, rows) for factor in factors if isinstance(factor, Read)]
    table = np.full(len(routing.rank), -1)
    table[pair.cases] = finder.experts
    return Operands(
        inputs.pop(),
        shape[0],
        routing.ids,
        int(routing.values[0]),
        routing.id.is_exact,
        table.reshape(routing.ranks, -1),
        tuple(axis for axis, size in routing.axes.items() if size > 1),
        tuple(gates),
        float(np.prod(numbers)),
        gate,
        up,
        down,
        is_interleaved,
    )


def _scalar(number: Number) -> float:
    if varies(number.array, CASE, PAIR, COLUMN):
        raise Unknown
    return float(number.array.flat[0])


class _Finder:
    def __init__(self, pair: Pair, dtype: Any) -> None:
        self._pair, self._dtype, self._dtypes = pair, dtype, {dtype, FLOAT32}
        self.experts: np.ndarray | None = None  # In each case, as the first matmul has them.

    def _sources(self, read: Term) -> list[Read]:
        """The same floats, and those that they are copies or casts of, the latest first."""
        if not isinstance(read, Read) or not is_float(read.value):
            raise Unknown
        if not read.dtypes | {read.value.dtype} <= self._dtypes:
            raise Unknown
        found = [read]
        while True:
            value, index = found[-1].value, found[-1].index
            if (narrow := unwidened(value, ())) is not value and narrow.dtype in self._dtypes:
                found.append(Read(narrow, index))
            elif source := moved_from(value, index, self._pair.routing.pairs):
                found.append(Read(*source))
            else:
                return found

    def rows(self, x: Term, rows: np.ndarray, shape: tuple[int, int]) -> Value:
        """The earliest array of which each pair reads its own row."""
        wanted = along(PAIR, rows), along(COLUMN, shape[1])
        sources = self._sources(x)
        if not any(self._dtype in (*read.dtypes, read.value.dtype) for read in sources):
            raise Unknown  # The kernel would round rows that the program does not.
        for read in reversed(sources):
            if read.value.size == shape[0] * shape[1] and read.value.shape[-1] == shape[1]:
                index = reshaped(read.index, read.value.shape, shape)
                if all((a == b).all() for a, b in zip(index, wanted, strict=True)):
                    return read.value
        raise Unknown

    def gate(self, factor: Read, position: np.ndarray, rows: np.ndarray) -> Value:
        for read in reversed(self._sources(factor)):
            at, size = flat(read.index, read.value.shape), read.value.size
            for wanted in position, rows, 0 * rows:
                if size == wanted.max() + 1 and (at == along(PAIR, wanted)).all():
                    return read.value
        raise Unknown

    def matrices(self, projection: Projection) -> Matrices:
        read = projection.matmul.weight
        if len(read.index) != 3:
            raise Unknown
        k, n = (
            next((i for i, x in enumerate(read.index) if varies(x, a)), -1) for a in (K, COLUMN)
        )
        if len({k, n} - {-1}) != 2:
            raise Unknown
        experts, at = only_along(CASE, read.index[3 - k - n]), only_along(COLUMN, read.index[n])
        experts = np.broadcast_to(experts, self._pair.cases.sum())
        self.experts = experts if self.experts is None else self.experts
        columns = range(at[0], at[-1] + 1, max(at[1] - at[0], 1))
        is_whole = np.array_equal(only_along(K, read.index[k]), np.arange(read.value.shape[k]))
        if not (is_whole and np.array_equal(at, columns) and np.array_equal(experts, self.experts)):
            raise Unknown
        found = Matrices(
            projection.matmul.node, read.value, read.dtypes, (3 - k - n, k, n), columns
        )
        scale, bias = (
            self._spread(x, found) if x else None for x in (projection.scale, projection.bias)
        )
        if bias and projection.times:
            bias = bias._replace(times=self._by_rank(projection.times))
        return dataclasses.replace(found, scale=scale, bias=bias)

    def _spread(self, term: Read | Number, of: Matrices) -> Spread:
        if isinstance(term, Number):
            return Spread(_scalar(term))
        wanted = along(CASE, self.experts), along(COLUMN, of.columns)
        whole = of.weights.shape[of.dims[0]], of.weights.shape[of.dims[2]]
        for read in self._sources(term):
            for spans in (True, True), (False, True), (True, False), (False, False):
                shape = [size if is_long else 1 for size, is_long in zip(whole, spans, strict=True)]
                if squeezed(read.value.shape) == squeezed(shape):
                    index = zip(
                        reshaped(read.index, read.value.shape, shape), wanted, spans, strict=True
                    )
                    if all((a == b * is_long).all() for a, b, is_long in index):
                        return Spread(read.value, *spans)
        raise Unknown

    def _by_rank(self, number: Number) -> tuple[float, ...]:
        ranks = self._pair.routing.rank[self._pair.cases]
        factors = np.zeros(self._pair.routing.ranks)
        factors[ranks] = by_case = np.broadcast_to(only_along(CASE, number.array), ranks.shape)
        if not np.array_equal(factors[ranks], by_case):
            raise Unknown
        return tuple(factors.tolist())
