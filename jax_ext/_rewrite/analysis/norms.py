"""Finds the RMS or layer norm of a value, by following its uses through the algebra."""

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jax_ext._rewrite.analysis import algebra
from jax_ext._rewrite.analysis.algebra import Polynomial, Variance
from jax_ext._rewrite.analysis.patterns import (
    aligned_shape,
    is_float,
    is_reshape,
    is_same,
    vector_in,
    with_offset,
)
from jax_ext._rewrite.analysis.soundness import is_uniform
from jax_ext._rewrite.ir.graph import Node, Value
from jax_ext._rewrite.ir.sharding import varying

_POWERS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}
_BINARY = ("add", "add_any", "sub", "mul", "div", "pow", "max")


@dataclass(frozen=True)
class NormConfig:
    """A norm's static part."""

    variance: Variance
    offset: float  # Added to its weight.

    def __str__(self) -> str:
        return "layer norm" if self.variance.centred else "RMS norm"


class Norm(NamedTuple):
    result: Value
    config: NormConfig
    weight: Value | None
    bias: Value | None
    others: list[Node]  # That use its input, or any step on the way.


def find_norm(h: Value, axes: Any, *, with_bias: bool = True) -> Norm | None:
    """The fullest norm along the last axis of `h` that one call could give together with `h`."""
    if not is_float(h) or not h.size or h.shape[-1:] < (2,):
        return None
    terms = _Terms(h, axes)
    found: list[tuple[Any, Value, tuple[NormConfig, Value | None, Value | None]]] = []
    for value, term in terms.known.items():
        parts = _taken_apart(term) if terms.is_full(value) else None
        if parts and (with_bias or parts[2] is None):
            # Of equals, the last in the narrowest type leaves the least to XLA.
            merit = parts[2] is not None, parts[1] is not None, -value.dtype.itemsize, len(found)
            found.append((merit, value, parts))
    for _, value, (config, weight, bias) in sorted(found, key=lambda item: item[0], reverse=True):
        if all(_is_ready(vector, h) for vector in (weight, bias) if vector):
            if weight and not config.offset:
                weight, offset = with_offset(weight)
                config = replace(config, offset=offset)
            return Norm(value, config, weight, bias, terms.others(value))
    return None


def _taken_apart(term: Polynomial) -> tuple[NormConfig, Value | None, Value | None] | None:
    symbols = {name for monomial in term for name, _ in monomial}
    variances = [name for name in symbols if isinstance(name, Variance)]
    vectors = [name for name in symbols if algebra.is_vector_symbol(name)]
    if len(variances) != 1 or len(vectors) > 2:
        return None
    normed = algebra.normalised(variances[0])
    for weight, bias, offset in itertools.product([None, *vectors], [None, *vectors], (0.0, 1.0)):
        factor = algebra.plus(algebra.symbol(weight), algebra.number(offset))
        expected = algebra.times(normed, factor) if weight else normed
        if algebra.is_equal(term, algebra.plus(expected, algebra.symbol(bias) if bias else {})):
            return NormConfig(variances[0], offset), weight, bias
    return None


def _is_ready(vector: Value, h: Value) -> bool:
    """Whether it can be computed before `h`, with no effect out of order."""
    order, pending, seen = h.node.origin.order if h.node else -1, [vector], set()
    while pending:
        if (value := pending.pop()) is h:
            return False
        if (node := value.node) and node not in seen:
            if node is h.node or (node.kept and node.origin.order > order):
                return False
            seen.add(node)
            pending += node.inputs
    return True


class _Terms:
    """What the algebra makes of the values that follow from `h`.

    Each has the elements of `h` in their order and is "full", or has one for each row.
    """

    def __init__(self, h: Value, axes: Any) -> None:
        self._h, self._axes, self._width = h, axes, h.shape[-1]
        self.known: dict[Value, Polynomial] = {h: algebra.symbol(algebra.H)}
        ties = itertools.count()
        pending = sorted((user.origin.order, next(ties), user) for user in h.users)
        while pending:
            node = heapq.heappop(pending)[2]
            if len(node.outputs) != 1 or (out := node.output) in self.known or not is_float(out):
                continue
            if not self.is_full(out) and out.size * self._width != h.size:
                continue
            if (term := self._term(node)) is not None and algebra.is_usable(term):
                self.known[out] = term
                for user in out.users:
                    heapq.heappush(pending, (user.origin.order, next(ties), user))

    def is_full(self, value: Value) -> bool:
        return value.size == self._h.size and value.shape[-1] == self._width

    def others(self, result: Value) -> list[Node]:
        steps = set(self._steps(result))
        inside = {value.node for value in steps if value is not self._h}
        return [user for value in steps - {result} for user in value.users if user not in inside]

    def _steps(self, result: Value) -> Iterator[Value]:
        pending, seen = [result], {result}
        while pending:
            yield (value := pending.pop())
            if value is not self._h and value.node:
                earlier = {v for v in value.node.inputs if v in self.known} - seen
                seen |= earlier
                pending += earlier

    def _operand(self, value: Value, out: Value) -> Polynomial | None:
        """Of an elementwise op, which broadcasts dimensions of size 1."""
        if value.number is not None:
            return algebra.number(value.number)
        if value in self.known:
            by_row = self.is_full(out) and value.shape in ((*out.shape[:-1], 1), ())
            return self.known[value] if by_row or value.shape == out.shape else None
        vector = vector_in(value) if self.is_full(out) else None
        if not vector or vector.size != self._width or not is_uniform(vector, self._axes):
            return None
        # One call gives `h` too, which would come to vary as the vector does.
        return algebra.symbol(vector) if varying(vector.aval) <= varying(self._h.aval) else None

    def _term(self, node: Node) -> Polynomial | None:
        name, first, out = node.name, node.inputs[0], node.output
        if is_same(node, self._axes) or is_reshape(node):
            return self.known.get(first)
        if name == "broadcast_in_dim" and first.size * self._width == out.size:
            return self.known.get(first) if aligned_shape(node) == (*out.shape[:-1], 1) else None
        if name in ("reduce_sum", "dot_general"):
            return self._row_sum(node)
        if name == "select_n" and first.number is not None:
            return self._operand(node.inputs[1 + int(first.number)], out)
        if (a := self._operand(first, out)) is None:
            return None
        if name in _POWERS or name == "integer_pow":
            return algebra.power(a, _POWERS.get(name) or node.params["y"])
        if name == "neg":
            return algebra.plus({}, a, -1)
        if name not in _BINARY or (b := self._operand(node.inputs[1], out)) is None:
            return None
        if name == "max":  # Flax and Equinox keep a variance from rounding to less than zero.
            return (a or b) if not (a and b) and algebra.as_variance(a or b) else None
        if name == "pow":
            exponent = node.inputs[1].number
            return None if exponent is None else algebra.power(a, exponent)
        if name == "div":
            inverse = algebra.power(b, -1)
            return None if inverse is None else algebra.times(a, inverse)
        return algebra.times(a, b) if name == "mul" else algebra.plus(a, b, 1 - 2 * (name == "sub"))

    def _row_sum(self, node: Node) -> Polynomial | None:
        if not all(value in self.known and self.is_full(value) for value in node.inputs):
            return None
        *rows, last = range(len(node.inputs[0].shape))
        term = self.known[node.inputs[0]]
        if node.name == "dot_general":
            dims = [tuple(d) for pair in node.params["dimension_numbers"] for d in pair]
            if dims != [(last,), (last,), tuple(rows), tuple(rows)]:
                return None
            term = algebra.times(term, self.known[node.inputs[1]])
        elif tuple(node.params["axes"]) != (last,):
            return None
        mean = algebra.mean(term)
        return None if mean is None else algebra.times(mean, algebra.number(self._width))
