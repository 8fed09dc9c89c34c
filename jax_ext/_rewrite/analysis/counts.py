"""Arrays of counts of pairs, such as a ragged matmul's group sizes.

Such an array is a sum over the pairs. It is known by what one pair adds to it in each case of
`routing.py`, so the arrays here have an axis of cases first.
"""

import math
from typing import TYPE_CHECKING

import numpy as np
from jax import lax

from jax_ext._rewrite.analysis.indices import (
    COLUMN,
    PAIR,
    SLOT,
    Unknown,
    along,
    unflat,
    varies,
)
from jax_ext._rewrite.analysis.intervals import Interval, limits
from jax_ext._rewrite.analysis.views import keeps_order
from jax_ext._rewrite.ir.graph import Node, Value

if TYPE_CHECKING:
    from jax_ext._rewrite.analysis.routing import Routing


def counts_of(routing: "Routing", value: Value) -> np.ndarray:
    if value not in routing.counts:
        counts = _counts(routing, value).reshape(len(routing.rank), *value.shape)
        if counts.min() < 0 or counts.max() * routing.pairs > limits(value.dtype).high:
            raise Unknown
        routing.counts[value] = counts
    return routing.counts[value]


def leading_rows(scatter: Node) -> int:
    """How many leading dimensions a scatter indexes, if it takes a list of whole rows."""
    (array, starts, updates), numbers = scatter.inputs, scatter.params["dimension_numbers"]
    dims = tuple(range(starts.shape[-1]))
    is_plain = (
        len(starts.shape) == 2
        and tuple(numbers.inserted_window_dims)
        == tuple(numbers.scatter_dims_to_operand_dims)
        == dims
        and tuple(numbers.update_window_dims) == tuple(range(1, len(updates.shape)))
        and updates.shape[1:] == array.shape[len(dims) :]
    )
    if not is_plain or (scatter.name == "scatter" and scatter.params["update_jaxpr"] is not None):
        raise Unknown
    return len(dims)


def _counts(routing: "Routing", value: Value) -> np.ndarray:
    cases = len(routing.rank)
    if value.number == 0:
        return np.zeros((cases, *value.shape), np.int64)
    if not (node := value.node) or not node.inputs:
        raise Unknown
    name, params, first = node.name, node.params, node.inputs[0]
    if keeps_order(node):
        return counts_of(routing, first)
    if name == "scatter-add":
        return _histogram(routing, node)
    if name == "reduce_sum":
        try:
            return _summed(routing, first, tuple(params["axes"]))
        except Unknown:
            return np.asarray(counts_of(routing, first).sum(tuple(i + 1 for i in params["axes"])))
    if name == "concatenate":
        parts = [counts_of(routing, part) for part in node.inputs]
        return np.concatenate(parts, params["dimension"] + 1)
    if _wraps_negatives(node):  # No count is negative.
        return counts_of(routing, node.inputs[1])
    if len(first.shape) != 1:
        raise Unknown
    counts = counts_of(routing, first)
    if name == "cumsum" and not params["reverse"]:
        return counts.cumsum(1)
    if name == "slice" and set(params["strides"] or [1]) == {1}:
        return counts[:, params["start_indices"][0] : params["limit_indices"][0]]
    if name == "dynamic_slice":
        start = _by_rank(routing, node.inputs[1]).clip(0, first.size - value.size)
        return np.take_along_axis(counts, start[:, None] + np.arange(value.size), 1)
    if _clears_first(node):
        return np.where(np.arange(value.size) > 0, counts, 0)
    raise Unknown


def _wraps_negatives(node: Node) -> bool:
    """Whether it is `where(x < 0, ..., x)`."""
    if node.name != "select_n" or not (test := node.inputs[0].node) or test.name != "lt":
        return False
    return test.inputs[0] is node.inputs[1] and test.inputs[1].number == 0


def _clears_first(node: Node) -> bool:
    """Whether it is `x.at[0].set(0)`."""
    if node.name != "scatter" or node.params["update_jaxpr"] is not None:
        return False
    return all(value.number == 0 and value.size == 1 for value in node.inputs[1:])


def _by_rank(routing: "Routing", scalar: Value) -> np.ndarray:
    pair = routing.pair()
    found = pair.interval(scalar, ()).exact()
    if pair.position is not None and routing.pairs > 1:  # It is some pair's id.
        raise Unknown
    return np.broadcast_to(found.ravel(), routing.rank.shape)


def _of_each_pair(
    routing: "Routing", operands: list[Value], axes: tuple[int, ...]
) -> list[Interval]:
    """The operands' elements for one pair, where `axes` go through all pairs in any order.

    Their other dimensions lie along `COLUMN`.
    """
    shape = operands[0].shape
    if math.prod(shape[i] for i in axes) != routing.pairs:
        raise Unknown
    for position in along(PAIR, routing.pairs), SLOT:
        pair, found = routing.pair(is_sorted=position is SLOT), []
        try:
            for value in operands:
                rest = [n for i, n in enumerate(value.shape) if i not in axes]
                inner = iter(unflat(position, [value.shape[i] for i in sorted(axes)]))
                outer = iter(unflat(along(COLUMN, math.prod(rest)), rest))
                index = tuple(next(inner if i in axes else outer) for i in range(len(value.shape)))
                found.append(pair.interval(value, index))
        except Unknown:
            continue
        is_each = pair.position is not None and len(np.unique(pair.position)) == routing.pairs
        if is_each and not any(varies(bound, PAIR) for each in found for bound in each):
            return [Interval(*(bound[:, 0, :, 0] for bound in each)) for each in found]
    raise Unknown


def _summed(routing: "Routing", terms: Value, axes: tuple[int, ...]) -> np.ndarray:
    """A sum of one-hot rows."""
    (found,) = _of_each_pair(routing, [terms], axes)
    return np.broadcast_to(found.exact(), (len(routing.rank), terms.size // routing.pairs))


def _histogram(routing: "Routing", node: Node) -> np.ndarray:
    """`jnp.bincount`, or `zeros.at[ids].add(1)`."""
    (zeros, starts, updates), bins = node.inputs, np.arange(node.output.size)
    if zeros.number != 0 or len(zeros.shape) != 1 or starts.shape != (*updates.shape, 1):
        raise Unknown
    if node.params["dimension_numbers"].update_window_dims:
        raise Unknown
    bounds, weight = _of_each_pair(routing, [starts, updates], tuple(range(len(updates.shape))))
    at = Interval(*(bound.clip(-1, len(bins)) for bound in bounds)).exact()
    if node.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP and not np.isin(at, bins).all():
        raise Unknown
    return np.broadcast_to((at == bins) * weight.exact(), (len(routing.rank), len(bins)))
