"""Polynomials in a row, its moments and some vectors, in which all spellings of a norm are equal.

A polynomial maps each monomial, a set of (symbol, exponent), to its coefficient. The symbols are
the row `H`, the mean `MEAN` of its elements, the mean `SQUARES` of their squares, a `Variance`,
and any other object for a vector. None is for what cannot be expressed.
"""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

Monomial = frozenset[tuple[Any, float]]
Polynomial = dict[Monomial, float]

H, MEAN, SQUARES = "h", "mean", "squares"
_ONE: Monomial = frozenset()
_MOST_TERMS = 8
_ROUNDING = 4e-7  # Of a few float32 constants, such as 1 / hidden.


class Variance(NamedTuple):
    """`SQUARES + eps`, less `MEAN**2` if it is centred. A norm divides by its root."""

    centred: bool
    eps: float


def number(value: float) -> Polynomial:
    return {_ONE: value} if value else {}


def symbol(name: Hashable, exponent: float = 1) -> Polynomial:
    return {frozenset({(name, exponent)}): 1.0}


def plus(a: Polynomial, b: Polynomial, sign: float = 1) -> Polynomial:
    total = dict(a)
    for monomial, c in b.items():
        total[monomial] = total.get(monomial, 0) + sign * c
        if abs(total[monomial]) <= _ROUNDING * abs(c):
            del total[monomial]
    return total


def times(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for left, c in a.items():
        for right, d in b.items():
            exponents = dict(left)
            for name, exponent in right:
                exponents[name] = exponents.get(name, 0) + exponent
            total = plus(total, {frozenset((s, e) for s, e in exponents.items() if e): c * d})
    return total


def power(a: Polynomial, exponent: float) -> Polynomial | None:
    if exponent == 1:
        return a
    if not abs(exponent) <= 2:
        return None
    if found := as_variance(a):
        a = times(number(found[0]), symbol(found[1]))
    if len(a) == 1:
        ((monomial, c),) = a.items()
        if 1e-100 < c < 1e100 and all(isinstance(s, Variance) for s, _ in monomial):
            raised = frozenset((s, e * exponent) for s, e in monomial if e * exponent)
            if len(raised) == 1 and (only := next(iter(raised)))[1] == 1:
                return times(number(c**exponent), _expanded(only[0]))
            return {raised: c**exponent}
    return times(a, a) if exponent == 2 else None


def mean(a: Polynomial) -> Polynomial | None:
    """Along the row."""
    total: Polynomial = {}
    for monomial, c in a.items():
        exponents = dict(monomial)
        moment = {0: number(1), 1: symbol(MEAN), 2: symbol(SQUARES)}.get(exponents.pop(H, 0))  # type: ignore[call-overload]
        if moment is None or any(map(is_vector_symbol, exponents)):
            return None
        total = plus(total, times({frozenset(exponents.items()): c}, moment))
    return total


def is_vector_symbol(name: Any) -> bool:
    return not isinstance(name, str | Variance)


def is_usable(a: Polynomial) -> bool:
    """Whether it is worth following. A vector added to a row before its norm makes another row."""
    symbols = [[name for name, _ in monomial] for monomial in a]
    normed = any(isinstance(name, Variance) for names in symbols for name in names)
    if not normed and any(len(names) == 1 and is_vector_symbol(names[0]) for names in symbols):
        return False
    return len(a) <= _MOST_TERMS and all(map(math.isfinite, a.values()))


def is_equal(a: Polynomial, b: Polynomial) -> bool:
    return not plus(a, b, -1)


def as_variance(a: Polynomial) -> tuple[float, Variance] | None:
    """A positive factor and a `Variance` whose product is `a`, which is then never negative."""
    factor = a.get(frozenset({(SQUARES, 1)}), 0)
    if factor <= 0 or not 0 <= a.get(_ONE, 0) / factor < 1e30:
        return None
    variance = Variance(frozenset({(MEAN, 2)}) in a, a.get(_ONE, 0) / factor)
    return (factor, variance) if is_equal(a, times(number(factor), _expanded(variance))) else None


def normalised(variance: Variance) -> Polynomial:
    centred = plus(symbol(H), symbol(MEAN), -1) if variance.centred else symbol(H)
    return times(centred, symbol(variance, -0.5))


def _expanded(variance: Variance) -> Polynomial:
    total = plus(symbol(SQUARES), number(variance.eps))
    return plus(total, symbol(MEAN, 2), -1) if variance.centred else total
