"""What a mixture's integers are for one (row, choice) pair, whatever the other pairs chose.

A case is a rank together with the pair's id, and the cases cover every id that the pair can have.
All integers are computed for all cases, so what is found here is proved, and not sampled. Two kinds
of number depend on the other pairs too. One is `SLOT`, and the other is a count of pairs, which is
known by what each case adds to it. They meet in one fact: if a count is of just those pairs that
sort before all others, then a pair's slot is below the count if and only if the pair is counted.
"""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ext._rewrite.analysis import intervals
from jax_ext._rewrite.analysis.counts import counts_of, leading_rows
from jax_ext._rewrite.analysis.dataflow import named_axes
from jax_ext._rewrite.analysis.indices import (
    CASE,
    PAIR,
    SLOT,
    ZERO,
    Index,
    Unknown,
    along,
    broadcast,
    flat,
    key_of,
    moved_from,
    only_along,
    unflat,
)
from jax_ext._rewrite.analysis.intervals import Interval
from jax_ext._rewrite.analysis.weights import Memory
from jax_ext._rewrite.ir.graph import Node, Value


class Order(NamedTuple):
    """What a sort by expert sorts."""

    keys: Interval  # Along `CASE` and `PAIR`.
    places: np.ndarray  # Of each of the ids in the sort's input.
    is_stable: bool


class Routing:
    """`ids` has an element for each pair. `sort` orders the pairs by expert.

    `axes` has the size of each manual axis whose index the program may use. Each id up to `most`
    from zero has a case of its own. One case stands for all lower ids, and one for all higher.
    """

    def __init__(
        self, memory: Memory, ids: Value, most: int, axes: Mapping[Any, int], sort: Node | None
    ) -> None:
        self.ids, self.pairs, self.axes, self.sort = ids, ids.size, axes, sort
        self.ranks = math.prod(axes.values())
        self.memory, bounds = memory, intervals.bounds_of(memory, ids)
        ends = np.clip([bounds.low, bounds.high], -most - 1, most + 1).astype(np.int64)
        self.values = np.arange(ends[0], ends[1] + 1)
        low, high = (np.array(self.values, np.float64) for _ in range(2))
        low[0], high[-1] = bounds
        self.id = Interval(np.tile(low, self.ranks), np.tile(high, self.ranks))
        self.rank = np.repeat(np.arange(self.ranks), len(self.values))
        self.counts: dict[Value, np.ndarray] = {}
        self.order: Order | None = None
        if sort:
            self.order = self.order_of(sort)

    def pair(self, *, is_sorted: bool = False) -> "Pair":
        """In all cases. With `is_sorted`, `SLOT` along `PAIR` goes through all slots."""
        pair = Pair(self, np.ones(len(self.rank), bool))
        if is_sorted:
            pair.claim(along(PAIR, self.pairs))
        return pair

    def order_of(self, sort: Node) -> Order:
        if sort.params["num_keys"] != 1 or sort.output.shape != (self.pairs,):
            raise Unknown
        pair = self.pair()
        keys = pair.interval(sort.inputs[0], (along(PAIR, self.pairs),))
        return Order(keys, inverse(pair.position, self.pairs), sort.params["is_stable"])

    def sorts_alike(self, sort: Node) -> bool:
        if sort is self.sort or not self.order:
            return sort is self.sort
        try:
            keys, places, is_stable = self.order_of(sort)
            is_same = np.array_equal(keys.exact(), self.order.keys.exact())
        except Unknown:
            return False
        is_same &= np.array_equal(places, self.order.places)
        return is_same and is_stable and self.order.is_stable

    def is_below(self, counts: np.ndarray) -> np.ndarray:
        """For each case and each of these counts, whether the pair's slot is below the count."""
        if not self.order or not np.isin(counts, (0, 1)).all():
            raise Unknown
        shape = self.ranks, len(self.values), -1
        keys = self.order.keys.low.min(PAIR), self.order.keys.high.max(PAIR)
        low, high = (np.broadcast_to(k.ravel(), self.rank.shape).reshape(shape) for k in keys)
        counted = counts.reshape(shape) == 1
        last, first = np.where(counted, high, -np.inf), np.where(counted, np.inf, low)
        if (last.max(1) >= first.min(1)).any():
            raise Unknown
        return np.asarray(counts == 1)

    def experts(self, sizes: Value) -> np.ndarray:
        """For each case, the group of a ragged matmul that has the pair's slot, or -1."""
        below = self.is_below(counts_of(self, sizes).cumsum(1))
        return np.asarray(np.where(below.any(1), below.argmax(1), -1))


class Pair:
    """Computes elements that depend on one pair, in the chosen cases."""

    def __init__(self, routing: Routing, cases: np.ndarray) -> None:
        self.routing, self.cases = routing, cases
        # Among the ids, for each entry along `PAIR`.
        self.position: np.ndarray | None = np.arange(1) if routing.pairs == 1 else None
        self._known: dict[Any, Any] = {}

    def claim(self, position: np.ndarray) -> None:
        """The first id that is read says which pair this is, and no other pair's may be read."""
        position = only_along(PAIR, position)
        if self.position is not None and not np.array_equal(position, self.position):
            raise Unknown
        self.position = position

    def by_case(self, table: np.ndarray) -> np.ndarray:
        return along(CASE, table[self.cases])

    def is_slot(self, entry: Any) -> bool:
        return entry is SLOT or (self.routing.pairs == 1 and not entry.any())

    def interval(self, value: Value, index: Index) -> Interval:
        found = self.integer(value, index)
        return Interval(ZERO + 0.0, ZERO + self.routing.pairs - 1.0) if found is SLOT else found

    def integer(self, value: Value, index: Index) -> Any:
        """An `Interval`, or `SLOT`."""
        if (key := key_of(value, index)) not in self._known:
            self._known[key] = self._integer(value, index)
        return self._known[key]

    def _integer(self, value: Value, index: Index) -> Any:
        routing, node = self.routing, value.node
        if value is routing.ids:
            self.claim(flat(index, value.shape))
            low, high = map(self.by_case, routing.id)
            return Interval(low, low if np.array_equal(low, high) else high)
        if value.number is not None and value.number.is_integer():
            return Interval.of(ZERO + value.number)
        if not node:
            constant = routing.memory.constant_of(value)
            if constant is None or not jnp.issubdtype(value.dtype, jnp.integer):
                raise Unknown
            with jax.transfer_guard("allow"):
                return Interval.of(np.asarray(constant).ravel()[flat(index, value.shape)])
        if node.name == "iota" and max(value.shape) <= intervals.limits(value.dtype).high:
            entry = index[node.params["dimension"]]
            return entry if entry is SLOT else Interval.of(entry)
        if node.name == "axis_index":
            return Interval.of(self.by_case(_axis_index(routing, node)))
        if node.name == "cumsum" and len(index) == 1 and self.is_slot(index[0]):
            return Interval.of(self.by_case((~routing.is_below(_starts(routing, node))).sum(1)))
        if source := self.source(value, index):
            return self.integer(*source)
        if node.name not in intervals.OPERATIONS:
            raise Unknown
        return self._operation(node, [(each, broadcast(index, each)) for each in node.inputs])

    def _operation(self, node: Node, operands: list[tuple[Value, Index]]) -> Any:
        name, dtype, routing = node.name, node.output.dtype, self.routing
        first, last = self.integer(*operands[0]), operands[-1][0]
        if first is SLOT and name == "convert_element_type":
            if intervals.limits(dtype).high >= routing.pairs:
                return SLOT
        elif name in ("lt", "ge") and last.size == 1 and last.number is None:
            with contextlib.suppress(Unknown):
                if self.is_slot(first if first is SLOT else first.exact()):
                    below = routing.is_below(counts_of(routing, last)).ravel()
                    return Interval.of(self.by_case(below == (name == "lt")))
        return intervals.apply(name, [self.interval(*each) for each in operands], dtype)

    def source(self, value: Value, index: Index) -> tuple[Value, Index] | None:
        """The elements that these are copies of, or None if the value's node computes them."""
        if not (node := value.node):
            return None
        if node.name == "select_n":
            which = self.interval(node.inputs[0], broadcast(index, node.inputs[0]))
            is_one = which.low.min() == which.high.max()
            return (node.inputs[1 + int(which.low.min())], index) if is_one else None
        if node.name == "gather":
            return node.inputs[0], self._gathered(node, index)
        if node.name == "sort" and len(index) == 1:
            operand = node.inputs[node.outputs.index(value)]
            if self.is_slot(index[0]) and self.routing.sorts_alike(node):
                if self.position is None or not self.routing.order:
                    raise Unknown
                return operand, (along(PAIR, self.routing.order.places[self.position]),)
            self._unsort(node.inputs[0], [()], value.shape, index)
            return operand, (SLOT,)
        if node.name in ("scatter", "scatter-add"):
            dims = leading_rows(node)
            if node.name == "scatter-add" and node.inputs[0].number != 0:
                raise Unknown
            entries = [(ZERO + i,) for i in range(dims)]
            self._unsort(node.inputs[1], entries, value.shape[:dims], index[:dims])
            return node.inputs[2], (SLOT, *index[dims:])
        return moved_from(value, index, self.routing.pairs)

    def _unsort(self, to: Value, entries: list[Index], shape: tuple[int, ...], at: Index) -> None:
        """Claims the pair that goes to `at`, if `to` sends each slot's pair to a fixed place."""
        if not to.shape[0] == math.prod(shape) == self.routing.pairs:
            raise Unknown
        places = self.routing.pair(is_sorted=True).destinations(to, entries, shape)
        self.claim(inverse(places, self.routing.pairs)[flat(at, shape)])

    def destinations(self, to: Value, entries: list[Index], shape: tuple[int, ...]) -> np.ndarray:
        """The flat places in `shape` that a scatter's indices, or a sort's keys, have at `SLOT`."""
        index = tuple(self.interval(to, (SLOT, *entry)).exact() for entry in entries)
        if any(i.min() < 0 or i.max() >= n for i, n in zip(index, shape, strict=True)):
            raise Unknown
        return only_along(PAIR, flat(index, shape))

    def _gathered(self, node: Node, index: Index) -> Index:
        (array, starts), numbers = node.inputs, node.params["dimension_numbers"]
        batch = tuple(entry for i, entry in enumerate(index) if i not in numbers.offset_dims)
        batching = numbers.operand_batching_dims, numbers.start_indices_batching_dims
        fixed = {dim: batch[i] for dim, i in zip(*batching, strict=True)}
        fixed |= dict.fromkeys(numbers.collapsed_slice_dims, ZERO)
        offsets = iter(index[i] for i in numbers.offset_dims)
        result = [fixed[i] if i in fixed else next(offsets) for i in range(len(array.shape))]
        for i, dim in enumerate(numbers.start_index_map):
            start, size = self.integer(starts, (*batch, ZERO + i)), node.params["slice_sizes"][dim]
            if start is SLOT and size == 1 and array.shape[dim] >= self.routing.pairs:
                result[dim] = SLOT
                continue
            if start is SLOT or result[dim] is SLOT:
                raise Unknown
            clipped = Interval(*(np.clip(bound, 0, array.shape[dim] - size) for bound in start))
            fills = node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
            if fills and not all(map(np.array_equal, clipped, start)):
                raise Unknown
            result[dim] = result[dim] + clipped.exact()
        return tuple(result)


def inverse(permutation: np.ndarray | None, size: int) -> np.ndarray:
    if permutation is None or not np.array_equal(np.sort(permutation), np.arange(size)):
        raise Unknown
    return np.argsort(permutation)


def _axis_index(routing: Routing, node: Node) -> np.ndarray:
    if not set(named := named_axes(node)) <= set(routing.axes):
        raise Unknown
    own = dict(zip(routing.axes, unflat(routing.rank, [*routing.axes.values()]), strict=True))
    index = flat(tuple(own[axis] for axis in named), [routing.axes[axis] for axis in named])
    return np.broadcast_to(index.ravel(), routing.rank.shape)


def _starts(routing: Routing, cumsum: Node) -> np.ndarray:
    """The counts at which a running sum goes up by one, as in `jnp.repeat(experts, sizes)`."""
    marks = cumsum.inputs[0].node
    if cumsum.params["reverse"] or not marks or marks.name != "scatter-add":
        raise Unknown
    zeros, starts, ones = marks.inputs
    drops = marks.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    if (zeros.number, ones.number, leading_rows(marks), drops) != (0, 1, 1, True):
        raise Unknown
    if ones.size > intervals.limits(ones.dtype).high:
        raise Unknown
    return counts_of(routing, starts).reshape(len(routing.rank), -1)
