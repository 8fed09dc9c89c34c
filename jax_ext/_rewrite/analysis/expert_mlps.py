"""Takes a pair's term apart into the MLP that our kernel runs: gate, up, activation and down."""

import dataclasses
import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jax_ext._rewrite.analysis import activations
from jax_ext._rewrite.analysis.expert_terms import SUMS, Gate, Matmul, Number, Read, Step, Term
from jax_ext._rewrite.analysis.indices import CASE, COLUMN, PAIR, Unknown, varies

_MAX_TERMS = 64


@dataclass(frozen=True)
class Projection:
    """`(matmul * scale + bias * times) * factors`, summed over ranks if `is_summed`."""

    matmul: Matmul
    scale: Read | Number | None = None
    bias: Read | None = None
    times: Number | None = None
    factors: tuple[Read | Number, ...] = ()  # Each is the same in all columns.
    is_summed: bool = False


class Mlp(NamedTuple):
    gate: Projection | None
    up: Projection
    down: Projection
    activation: str
    limit: float | None
    early: tuple[Read, ...]  # Factors like down's, which the program applies before down.


def mlp_of(term: Term, dtype: Any) -> Mlp:
    down = _down(term)
    factors = _factors(down.matmul.x)
    early = tuple(factor for factor in factors if isinstance(factor, Read))
    if any(varies(entry, COLUMN) for factor in early for entry in factor.index):
        raise Unknown
    if early and down.bias:  # The kernel's gates would multiply the bias too.
        raise Unknown
    hidden = Step("product", tuple(factor for factor in factors if factor not in early))
    found, steps = _projections(hidden)
    clamped = {term: _clamped(term, steps) for term in found}
    for order in itertools.permutations(found) if 1 <= len(found) <= 2 else ():
        *gate, up = (found[term] for term in order)
        if activation := _activation(hidden, list(order), clamped, dtype):
            return Mlp(gate[0] if gate else None, up, down, *activation, early)
    raise Unknown


def _factors(term: Term) -> list[Term]:
    """A product, split just far enough to set apart the arrays that are factors of it."""
    if not isinstance(term, Step) or term.name != "mul" or _projection(term):
        return [term]
    factors = [factor for operand in term.operands for factor in _factors(operand)]
    return factors if any(isinstance(factor, Read) for factor in factors) else [term]


def _is_column(read: Term) -> bool:
    return isinstance(read, Read) and any(varies(entry, COLUMN) for entry in read.index)


def _down(term: Term) -> Projection:
    if found := _projection(term):
        return found
    if not isinstance(term, Step):
        raise Unknown
    if term.name in SUMS and not (inner := _down(term.operands[0])).is_summed:
        return dataclasses.replace(inner, is_summed=True)
    for core, factor in (term.operands, term.operands[::-1]) if term.name == "mul" else ():
        if all(isinstance(f, Read | Number) and not _is_column(f) for f in _leaves(factor)):
            inner, own = _down(core), [f for f in _leaves(factor) if isinstance(f, Read | Number)]
            return dataclasses.replace(inner, factors=(*inner.factors, *own))
    raise Unknown


def _leaves(term: Term) -> list[Term]:
    """The factors of a product."""
    if isinstance(term, Step) and term.name == "mul":
        return [leaf for operand in term.operands for leaf in _leaves(operand)]
    return [term]


def _projection(term: Term) -> Projection | None:
    """A matmul with its scale and its bias, and nothing more. Neither of those is a row's own."""
    if isinstance(term, Matmul):
        return Projection(term)
    if not isinstance(term, Step) or term.name not in ("mul", "add"):
        return None
    for core, other in term.operands, term.operands[::-1]:
        reads = [leaf for leaf in _leaves(other) if isinstance(leaf, Read)]
        numbers = [leaf for leaf in _leaves(other) if isinstance(leaf, Number)]
        if len(reads) != 1 or len(_leaves(other)) != 1 + len(numbers[:1]):
            continue
        is_own = isinstance(reads[0], Gate) or any(varies(entry, PAIR) for entry in reads[0].index)
        if is_own or not (inner := _scaled(core)):
            continue
        if term.name == "add" and not inner.bias:
            return dataclasses.replace(inner, bias=reads[0], times=next(iter(numbers), None))
        if term.name == "mul" and not (inner.scale or inner.bias or numbers):
            return dataclasses.replace(inner, scale=reads[0])
    return None


def _scaled(term: Term) -> Projection | None:
    """A `_projection`, or a matmul times a number."""
    is_product = isinstance(term, Step) and term.name == "mul"
    for core, other in itertools.permutations(term.operands) if is_product else ():  # type: ignore[union-attr]
        if isinstance(core, Matmul) and isinstance(other, Number):
            return None if varies(other.array, CASE, PAIR, COLUMN) else Projection(core, other)
    return _projection(term)


def _projections(hidden: Step) -> tuple[dict[Term, Projection], dict[Term, list[Step]]]:
    """The terms that `hidden` is a function of, and the steps that use each term."""
    found: dict[Term, Projection] = {}
    users: dict[Term, list[Step]] = defaultdict(list)
    pending: list[Term] = [hidden]
    for term in pending:
        if projection := _projection(term):
            found[term] = projection
        elif isinstance(term, Step) and len(pending) < _MAX_TERMS:
            for operand in dict.fromkeys(term.operands):
                pending += [operand] * (operand not in users)
                users[operand].append(term)
        elif not isinstance(term, Number) or varies(term.array, CASE, PAIR, COLUMN):
            raise Unknown
    # A number that every use is multiplied by is a scale, and no part of the activation.
    for term in [term for term in found if isinstance(term, Matmul) and len(users[term]) == 1]:
        if projection := _scaled(users[term][0]):
            found[users[term][0]] = projection
            del found[term]
    return found, users


def _clamped(term: Term, users: dict[Term, list[Step]]) -> tuple[Term, float, float]:
    """The term after the clamps that are its only use, and their bounds."""
    low, high = -np.inf, np.inf
    while len(users[term]) == 1 and (user := users[term][0]).name in ("min", "max", "clamp"):
        bounds = [float(x.array.flat[0]) for x in user.operands if isinstance(x, Number)]
        if len(bounds) != len(user.operands) - 1:
            break
        if user.name == "clamp" and user.operands[1] is not term:
            break
        if user.name != "min":
            low, high = max(low, bounds[0]), max(high, bounds[0])
        if user.name != "max":
            low, high = min(low, bounds[-1]), min(high, bounds[-1])
        term = user
    return term, low, high


def _activation(
    hidden: Step, order: list[Term], clamped: dict[Term, tuple[Term, float, float]], dtype: Any
) -> tuple[str, float | None] | None:
    terms, lows, highs = zip(*(clamped[term] for term in order), strict=True)
    limit, steps = highs[0], set[str]()
    has_limit = 0 < limit < np.inf and (lows, highs) == ((-np.inf, -limit), (limit, limit))
    known = dict(
        zip(terms if has_limit else order, (activations.GATES, activations.UPS), strict=False)
    )

    def run(term: Term) -> Any:
        if isinstance(term, Number):
            return float(term.array.flat[0])
        if term not in known and isinstance(term, Step):
            inputs = list(map(run, term.operands))
            is_relu = term.name == "max" and any(np.array_equal(x, 0) for x in inputs)
            if term.name not in {*activations.STEPS, "product"} - {"max"} and not is_relu:
                raise Unknown
            steps.add(term.name)
            known[term] = activations.run_step(term.name, term.params, inputs)
            for factor in inputs[1:] if term.name == "product" else ():
                known[term] = known[term] * factor
        return known[term]

    try:
        result = run(hidden)
    except Unknown:
        return None
    if has_limit:
        return ("clamped_swiglu", limit) if activations.is_clamped_swiglu(result, dtype) else None
    result = result / activations.UPS if len(order) == 2 else result
    return (name, None) if (name := activations.activation_of(result, steps, dtype)) else None
