"""Interval arithmetic on a program's integers, and the range that a router's ids lie in."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_ext._rewrite.analysis.indices import Unknown
from jax_ext._rewrite.analysis.patterns import PLACEMENTS, RESHAPES, SLICES
from jax_ext._rewrite.analysis.weights import Memory
from jax_ext._rewrite.ir.graph import Value

_LARGEST = 2.0**52  # Up to which float64 counts exactly, with room for a sum.


class Interval(NamedTuple):
    """Bounds in float64, which are one array if the numbers are known."""

    low: Any
    high: Any

    @classmethod
    def of(cls, numbers: Any) -> "Interval":
        return cls(array := np.asarray(numbers, np.float64), array)

    @property
    def is_exact(self) -> bool:
        return self.low is self.high or bool((self.low == self.high).all())

    def exact(self) -> np.ndarray:
        if not self.is_exact:
            raise Unknown
        return np.asarray(self.low, np.int64)


# Each is monotonic in each operand, so its extremes are at the operands' bounds.
_MONOTONIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "sign": np.sign,
    "max": np.maximum,
    "min": np.minimum,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "convert_element_type": np.positive,
}
_LOGICAL: dict[str, Callable[..., Any]] = {
    "and": np.minimum,
    "or": np.maximum,
    "not": lambda x: 1 - x,
}
OPERATIONS = frozenset({*_MONOTONIC, *_LOGICAL, "eq", "ne", "div", "rem", "select_n"})


def limits(dtype: Any) -> Interval:
    """Between which the dtype holds every integer."""
    if dtype == jnp.bool_:
        return Interval(0.0, 1.0)
    if jnp.issubdtype(dtype, jnp.integer):
        info = jnp.iinfo(dtype)  # type: ignore[no-untyped-call]
        return Interval(float(info.min), float(info.max))
    most = 2.0 ** (jnp.finfo(dtype).nmant + 1)  # type: ignore[no-untyped-call]
    return Interval(-most, most)


def apply(name: str, operands: Sequence[Interval], dtype: Any) -> Interval:
    """One of `OPERATIONS`. A result that may overflow `dtype` may be any of its numbers."""
    if jnp.issubdtype(dtype, jnp.inexact) and name != "convert_element_type":
        raise Unknown
    result, whole = _unbounded(name, operands, dtype), limits(dtype)
    fits = (result.low >= max(whole.low, -_LARGEST)) & (result.high <= min(whole.high, _LARGEST))
    if fits.all():
        return result
    if jnp.issubdtype(dtype, jnp.inexact):
        raise Unknown
    return Interval(np.where(fits, result.low, whole.low), np.where(fits, result.high, whole.high))


def _unbounded(name: str, operands: Sequence[Interval], dtype: Any) -> Interval:
    if name in _MONOTONIC or (name in _LOGICAL and dtype == jnp.bool_):
        return _at_bounds((_MONOTONIC | _LOGICAL)[name], operands)
    if name in ("eq", "ne"):
        both = [_at_bounds(_MONOTONIC[side], operands) for side in ("le", "ge")]
        equal = _at_bounds(np.minimum, both)
        return equal if name == "eq" else _at_bounds(_LOGICAL["not"], [equal])
    if name == "select_n" and len(operands) == 3:
        return _at_bounds(lambda which, no, yes: np.where(which, yes, no), operands)
    if name in ("div", "rem") and (divisor := operands[1].exact()).all():
        remainder = np.fmod(dividend := operands[0].exact(), divisor)
        return Interval.of(remainder if name == "rem" else (dividend - remainder) // divisor)
    raise Unknown


def _at_bounds(function: Callable[..., Any], operands: Sequence[Interval]) -> Interval:
    corners = itertools.product(*(x[:1] if x.low is x.high else x for x in operands))
    results = [np.asarray(function(*corner), np.float64) for corner in corners]
    return Interval(functools.reduce(np.minimum, results), functools.reduce(np.maximum, results))


def bounds_of(memory: Memory, value: Value, depth: int = 16) -> Interval:
    """Of all elements of an integer array, on all ranks."""
    value, whole = memory.outside(value), limits(value.dtype)
    if value.number is not None:
        return Interval.of(value.number)
    if not (node := value.node) or not depth or jnp.issubdtype(value.dtype, jnp.inexact):
        return whole
    name, params, inputs = node.name, node.params, node.inputs
    if name == "iota":
        count = value.shape[params["dimension"]]
    elif name in ("top_k", "approx_top_k") and value is node.outputs[1]:
        count = inputs[0].shape[params.get("axis", params.get("reduction_dimension", -1))]
    elif name in ("argmax", "argmin"):
        count = inputs[0].shape[params["axes"][0]]
    else:
        count = 0
    if count:
        return Interval(0.0, count - 1.0) if count - 1 <= whole.high else whole
    if name == "sort":
        inputs = [inputs[node.outputs.index(value)]]
    elif name in PLACEMENTS | RESHAPES | SLICES | {"pvary"}:
        inputs = inputs[:1]
    elif name == "select_n":
        inputs = inputs[1:]
    elif name not in (
        "concatenate",
        "stack",
        "convert_element_type",
        "add",
        "sub",
        "max",
        "min",
        "clamp",
    ):
        return whole
    if not all(jnp.issubdtype(each.dtype, jnp.integer) for each in inputs):
        return whole
    found = [bounds_of(memory, each, depth - len(inputs) if depth > 3 else 0) for each in inputs]
    if name in _MONOTONIC:
        return apply(name, found, value.dtype)
    return Interval(min(each.low for each in found), max(each.high for each in found))
