"""Terms: arrays in the vocabulary's order, which a sampler computes in sorted order.

Pointwise ops commute with a permutation, so most of a sampler needs no sort. What does depend on
the order is a `Prefix`, whose end our `cutoff` kernel finds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp

from jax_ext._rewrite.analysis.patterns import is_reshape
from jax_ext._rewrite.analysis.rows import (
    COMPARISONS,
    POINTWISE,
    along_rows,
    is_copy,
    is_narrow,
    is_row_constant,
)
from jax_ext._rewrite.ir.graph import Node, Value

Measure = Literal["rank", "ahead", "through"]
"""Of a token: how many come before it, their probability, or that with its own."""

_MASKED = -6e4  # A logit of this or less stands for -inf. float16 ends at -65,504.


@dataclass(frozen=True)
class Applied:
    """A pointwise node, on other inputs."""

    node: Node
    inputs: tuple["Term", ...]


@dataclass(frozen=True)
class Prefix:
    """The best tokens: those whose `measure` is under `bound`, or without `strict` at most that."""

    logits: "Term"
    measure: Measure
    bound: Value | int
    strict: bool = True
    from_end: bool = False  # The bound counts from the worst token: it is 1 - p, or V - 1 - k.


@dataclass(frozen=True)
class Mask:
    """`inside` for the tokens of the prefix, and the opposite for the others."""

    prefix: Prefix
    inside: bool = True


@dataclass(frozen=True)
class Overwritten:
    """`term`, with `number` for the tokens of the mask."""

    term: "Term"
    mask: Mask
    number: float


@dataclass(frozen=True)
class Ids:
    """Each token's id."""


Term = Value | Applied | Mask | Overwritten | Ids


def parts(term: Term) -> tuple[str, tuple[Term, ...]]:
    """The name of the pointwise op that makes the term, or "", and its inputs."""
    if isinstance(term, Applied):
        return term.node.name, term.inputs
    node = term.node if isinstance(term, Value) else None
    if node and (is_copy(node) or node.name in POINTWISE):
        return "copy" if is_copy(node) else node.name, tuple(node.inputs)
    return "", ()


def result_of(term: Term) -> Value | None:
    """The program's value that has the term's dtype."""
    return (
        term.node.output if isinstance(term, Applied) else term if isinstance(term, Value) else None
    )


def is_floating(term: Term) -> bool:
    value = result_of(term)
    return value is not None and bool(jnp.issubdtype(value.dtype, jnp.floating))


def bare(term: Term, *, exact: bool = False) -> Term:
    """Without double negations and casts among floats. With `exact`, only casts to float32 go."""
    while True:
        name, inputs = parts(term)
        value = result_of(term)
        if name == "neg" and parts(inputs[0])[0] == "neg":
            term = parts(inputs[0])[1][0]
        elif name == "copy":
            term = inputs[0]
        elif name == "convert_element_type" and value and is_floating(term):
            source = result_of(inputs[0])
            if not source or not is_floating(source):
                return term
            widens = source.dtype == value.dtype or source.dtype.itemsize < value.dtype.itemsize
            if exact and not widens:
                return term
            term = inputs[0]
        else:
            return term


def is_same(a: Term, b: Term) -> bool:
    """Whether the two are equal, but for rounding."""
    a, b = bare(a), bare(b)
    if isinstance(a, Value) and isinstance(b, Value) and a.number is not None:
        return a.number == b.number
    (name, ours), (other, theirs) = parts(a), parts(b)
    alike = name == other and name in ("add", "sub", "mul", "div", "exp", "neg", "select_n")
    return a == b or (alike and len(ours) == len(theirs) and all(map(is_same, ours, theirs)))


def _per_row(term: Term) -> bool:
    return isinstance(term, Value) and is_row_constant(term)


def softmax_logits(term: Term, term_of: Callable[[Value], Term | None]) -> Term | None:
    """`x`, if the term is `softmax(x)` or `exp(log_softmax(x))`. `term_of` reads what is summed."""

    def summed(total: Term) -> Term | None:
        while isinstance(total := bare(total), Value) and (node := total.node):
            if node.name == "reduce_sum" and along_rows(node):
                return term_of(node.inputs[0])
            if not is_reshape(node) or total.shape[:-1] != node.inputs[0].shape:
                break
            total = node.inputs[0]
        return None

    name, inputs = parts(bare(term))
    if name == "div" and isinstance(inputs[1], Value) and is_narrow(inputs[1]):
        weights, total = bare(inputs[0]), summed(inputs[1])
        if parts(weights)[0] != "exp" or not total or not is_same(total, weights):
            return None
        shifted = parts(weights)[1][0]
    elif name == "exp" and parts(bare(inputs[0]))[0] == "sub":
        shifted, log = parts(bare(inputs[0]))[1]
        total = summed(parts(bare(log))[1][0]) if parts(bare(log))[0] == "log" else None
        if not total or parts(bare(total))[0] != "exp":
            return None
        if not is_same(parts(bare(total))[1][0], shifted):
            return None
    else:
        return None
    name, inputs = parts(bare(shifted))
    return bare(inputs[0] if name == "sub" and _per_row(inputs[1]) else shifted, exact=True)


def ranks_alike(logits: Term, key: Term) -> bool:
    """Whether `logits` are in the order of `key`, as far as their tokens can be drawn."""
    logits, key = _unscaled(logits), _unscaled(key)
    if is_same(logits, key):
        return True
    name, inputs = parts(logits)
    if name != "select_n" or len(inputs) != 3:
        return False
    best = _selects_best(inputs[0], key)
    fill = inputs[1 if best else 2]
    is_masked = isinstance(fill, Value) and fill.number is not None and fill.number <= _MASKED
    return best is not None and is_masked and ranks_alike(inputs[2 if best else 1], key)


def _selects_best(mask: Term, key: Term) -> bool | None:
    """True for a mask of the best few tokens, and False for a mask of the others."""
    if isinstance(mask, Mask):
        return mask.inside
    name, inputs = parts(mask)
    if name == "not":
        best = _selects_best(inputs[0], key)
        return None if best is None else not best
    if name in COMPARISONS and _per_row(inputs[1]) and ranks_alike(inputs[0], key):
        return name in ("gt", "ge")
    return None


def _unscaled(term: Term) -> Term:
    """The term from before any increasing function that is the same along a row."""
    while True:
        name, inputs = parts(term := bare(term))
        shifts = name in ("add", "sub") and _per_row(inputs[1])
        scales = name in ("mul", "div") and _per_row(inputs[1]) and _is_positive(inputs[1])
        if not (name == "exp" or shifts or scales):
            return term
        term = inputs[0]


def _is_positive(term: Term) -> bool:
    """Whether it is known to be above 0: a constant, a maximum with one, or a sum of `exp`."""
    if not isinstance(term := bare(term), Value):
        return False
    if term.number is not None or not (node := term.node):
        return bool(term.number and term.number > 0)
    if node.name == "max":
        return any(map(_is_positive, node.inputs))
    if node.name == "reduce_sum":
        return parts(bare(node.inputs[0]))[0] == "exp"
    return is_reshape(node) and _is_positive(node.inputs[0])
