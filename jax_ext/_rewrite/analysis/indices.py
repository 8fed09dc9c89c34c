"""Follows elements of an array back through the ops that only move them.

An index has an entry for each dimension. Each entry is a NumPy array, so that one walk follows many
elements. Those arrays broadcast against each other, along the four axes that are named here.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_ext._rewrite.analysis.patterns import PLACEMENTS, is_reshape
from jax_ext._rewrite.ir.graph import Node, Value

CASE, PAIR, COLUMN, K = range(4)
"""A rank with an expert's id, a (row, choice) pair, a column, and a matmul's K."""


class Sorted(enum.Enum):
    SLOT = "Where the sort by expert puts the pair, which is known only when the program runs."


SLOT = Sorted.SLOT
Index = tuple[Any, ...]


class Unknown(Exception):
    """The program does something that this analysis cannot follow."""


def along(axis: int, values: Any) -> np.ndarray:
    """The values, or `range(values)`, along one of the four axes."""
    array = np.arange(values) if isinstance(values, int) else np.asarray(values)
    return array.reshape([-1 if i == axis else 1 for i in range(4)])


ZERO = along(CASE, 1)


def varies(array: np.ndarray, *axes: int) -> bool:
    return any(array.shape[a] > 1 and (array != array.take([0], a)).any() for a in axes)


def only_along(axis: int, array: Any) -> np.ndarray:
    """The array as a vector, if it varies along no other axis."""
    if array is SLOT or varies(array, *(a for a in range(4) if a != axis)):
        raise Unknown
    return np.asarray(array[tuple(slice(None) if a == axis else 0 for a in range(4))])


def has_slot(index: Index) -> bool:
    return any(entry is SLOT for entry in index)


def flat(index: Index, shape: Sequence[int]) -> np.ndarray:
    if has_slot(index):
        raise Unknown
    return sum((entry * math.prod(shape[i + 1 :]) for i, entry in enumerate(index)), ZERO)


def unflat(position: Any, shape: Sequence[int]) -> Index:
    if position is SLOT and sum(size != 1 for size in shape) > 1:
        raise Unknown
    if position is SLOT:
        return tuple(ZERO if size == 1 else SLOT for size in shape)
    return tuple(
        ZERO if size == 1 else position // math.prod(shape[i + 1 :]) % size
        for i, size in enumerate(shape)
    )


def broadcast(index: Index, operand: Value) -> Index:
    """The index into an operand of an elementwise op."""
    return tuple(ZERO if n == 1 else entry for n, entry in zip(operand.shape, index, strict=False))


def key_of(value: Value, index: Index) -> Any:
    return value, *(entry if entry is SLOT else (entry.shape, entry.tobytes()) for entry in index)


def moved_from(value: Value, index: Index, pairs: int) -> tuple[Value, Index] | None:
    """The elements that these are copies of, or None if the value's node does not only move them.

    `SLOT` is below `pairs`.
    """
    if not (node := value.node) or not node.inputs:
        return None
    source, name, params = node.inputs[0], node.name, node.params
    if name in PLACEMENTS or name == "pvary" or is_reshape(node):
        is_copy = source.dtype == value.dtype
        return (source, reshaped(index, value.shape, source.shape)) if is_copy else None
    if name == "broadcast_in_dim" and len(node.inputs) == 1:
        return source, broadcast(tuple(index[i] for i in params["broadcast_dimensions"]), source)
    if name == "optimization_barrier":
        return node.inputs[node.outputs.index(value)], index
    if name == "transpose":
        return source, tuple(index[i] for i in np.argsort(params["permutation"]))
    if name == "tile":
        return source, tuple(map(_wrapped, index, value.shape, source.shape))
    if name == "slice":
        steps = params["strides"] or [1] * len(index)
        return source, tuple(map(_shifted, index, params["start_indices"], steps))
    if name in ("split", "unstack"):
        dim, place = params["axis"], node.outputs.index(value)
        if name == "unstack":
            return source, (*index[:dim], ZERO + place, *index[dim:])
        start = sum(part.shape[dim] for part in node.outputs[:place])
        return source, (*index[:dim], _shifted(index[dim], start), *index[dim + 1 :])
    if name == "pad" and not any(inner for *_, inner in params["padding_config"]):
        lows = [-low for low, *_ in params["padding_config"]]
        return _inside(source, tuple(map(_shifted, index, lows)), pairs)
    return _concatenated(node, index, pairs) if name == "concatenate" else None


def _shifted(entry: Any, start: int, step: int = 1) -> Any:
    if (start, step) == (0, 1):
        return entry
    if entry is SLOT:
        raise Unknown
    return entry * step + start


def _wrapped(entry: Any, size: int, period: int) -> Any:
    if entry is SLOT and period not in (1, size):
        raise Unknown
    return ZERO if period == 1 else entry if period == size else entry % period


def _inside(source: Value, index: Index, pairs: int) -> tuple[Value, Index] | None:
    for entry, size in zip(index, source.shape, strict=True):
        if size < pairs if entry is SLOT else entry.min() < 0 or entry.max() >= size:
            return None
    return source, index


def _concatenated(node: Node, index: Index, pairs: int) -> tuple[Value, Index] | None:
    dim, start = node.params["dimension"], 0
    for part in node.inputs:
        shifted = (*index[:dim], _shifted(index[dim], -start), *index[dim + 1 :])
        if found := _inside(part, shifted, pairs):
            return found
        start += part.shape[dim]
    return None


def reshaped(index: Index, shape: Sequence[int], to: Sequence[int]) -> Index:
    """Runs of dimensions that hold the same elements are taken one at a time."""
    result: list[Any] = []
    entries, sizes, wanted = list(index), list(shape), list(to)
    while wanted:
        i, j = 0, 1
        while (have := math.prod(sizes[:i])) != (need := math.prod(wanted[:j])):
            i, j = (i + 1, j) if have < need else (i, j + 1)
        long = [entry for entry, size in zip(entries[:i], sizes, strict=False) if size != 1]
        position = long[0] if len(long) == 1 else flat(tuple(entries[:i]), sizes[:i])
        result += [position] if j == 1 else unflat(position, wanted[:j])
        entries, sizes, wanted = entries[i:], sizes[i:], wanted[j:]
    return tuple(result)
