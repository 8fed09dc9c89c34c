"""The places where a sampler's results leave the sorted order, and what each of them is."""

from dataclasses import dataclass

import jax.numpy as jnp

from jax_ext._rewrite.analysis import rows
from jax_ext._rewrite.analysis.row_terms import Mask, Prefix, Term, is_floating, parts
from jax_ext._rewrite.analysis.sorted_rows import Running, SortedRows, columns
from jax_ext._rewrite.ir.graph import Node, Value


@dataclass(frozen=True)
class Unsorted:
    """`value` is the term itself."""

    value: Value
    term: Term


@dataclass(frozen=True)
class Reduced:
    """`value` is a reduction of the term's rows, for which their order does not matter."""

    value: Value
    term: Term


@dataclass(frozen=True)
class FirstOutside:
    """`value` is the argmax of a mask: the length of the prefix, or 0 if that is the whole row."""

    value: Value
    prefix: Prefix


@dataclass(frozen=True)
class Picked:
    """`value` is the term of the token at the end of the prefix."""

    value: Value
    term: Term
    prefix: Prefix


Use = Unsorted | Reduced | FirstOutside | Picked


def uses_of(sampler: SortedRows, nodes: list[Node]) -> list[Use]:
    """Follows the sorted values through `nodes`, and adds the rest to `sampler.unread`."""
    uses = []
    for node in nodes:
        if not sampler.unread.isdisjoint(node.inputs):
            for value in node.outputs:
                if use := _use(sampler, value, False) or _use(sampler, value, True):
                    uses.append(use)
                else:
                    sampler.unread.add(value)
    return uses


def _use(sampler: SortedRows, value: Value, backward: bool) -> Use | None:
    node = value.node
    if not node or all(x.shape != sampler.logits.shape for x in node.inputs):
        return None
    if term := _unsorted(sampler, node, value, backward):
        return Unsorted(value, term)
    if node.inputs[0].shape != sampler.logits.shape or node.inputs[0] not in sampler.unread:
        return None
    if not (term := sampler.term(node.inputs[0], backward)):
        return None
    if node.name in rows.REDUCTIONS and rows.along_rows(node):
        return Reduced(value, term)
    if node.name == "argmax" and rows.along_rows(node) and isinstance(term, Mask):
        return None if backward or term.inside else FirstOutside(value, term.prefix)
    index = _index(node)
    if index is None or index in sampler.unread or not is_floating(term):
        return None
    at = Prefix(sampler.logits, "rank", index, strict=False, from_end=backward)
    return Picked(value, term, (None if backward else _counted(sampler, index)) or at)


def _unsorted(sampler: SortedRows, node: Node, value: Value, backward: bool) -> Term | None:
    if value.shape != sampler.logits.shape:
        return None
    if node.name in ("sort", "scatter") and sampler.is_permutation(node, backward):
        moved = node.inputs[node.outputs.index(value) if node.name == "sort" else 2]
        return sampler.term(moved, backward) if moved.shape == value.shape else None
    if node.name == "gather" and (places := sampler.indices_of(node)):
        is_inverse = sampler.ranks_in(places) == backward
        return sampler.term(node.inputs[0], backward) if is_inverse else None
    if node.name in rows.COMPARISONS:
        for side, places in enumerate(node.inputs):
            if places.shape == value.shape and sampler.ranks_in(places) == backward:
                return sampler.compared(node, side, Running(sampler.logits, "rank", backward))
    return None


def _index(node: Node) -> Value | int | None:
    """Which column the node takes, if it takes one of each row."""
    index = rows.picked_column(node)
    if node.name == "dynamic_slice" and node.output.shape == (*node.inputs[0].shape[:-1], 1):
        index = node.inputs[-1]
    if index:
        return index if jnp.issubdtype(index.dtype, jnp.signedinteger) else None
    start, end = columns(node) or (0, 0)
    return start if end == start + 1 else None


def _counted(sampler: SortedRows, index: Value | int) -> Prefix | None:
    """The prefix whose length the index is, in `sum(cumsum(probabilities) < p)`."""
    if isinstance(index, int):
        return None
    source, _ = rows.index_source(index, sampler.vocab)
    node = source.node
    if not node or node.name != "reduce_sum" or not rows.along_rows(node):
        return None
    if node.inputs[0].shape != sampler.logits.shape or source.size != index.size:
        return None
    term = sampler.term(node.inputs[0], False)
    while term and parts(term)[0] == "convert_element_type":
        term = parts(term)[1][0]
    if isinstance(term, Mask) and term.inside and term.prefix.measure == "through":
        return term.prefix
    return None
