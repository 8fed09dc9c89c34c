"""Reads a sampler that sorts each row, and says how to get its results with no sort.

An array is "forward" if the best token comes first in it, and otherwise "backward".
"""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp

from jax_ext._rewrite.analysis import rows
from jax_ext._rewrite.analysis.row_terms import (
    Applied,
    Ids,
    Mask,
    Measure,
    Overwritten,
    Prefix,
    Term,
    bare,
    is_same,
    ranks_alike,
    softmax_logits,
)
from jax_ext._rewrite.ir.graph import Node, Value

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


class Sort(NamedTuple):
    """A `sort`, or a `top_k` of whole rows."""

    logits: Value
    backward: bool
    highest_id_first: bool | None  # Among equal logits. None if no result shows their order.
    terms: dict[Value, Term]  # Of its results.


def as_sort(node: Node) -> Sort | None:
    if node.name not in ("sort", "top_k") or not rows.along_rows(node):
        return None
    if node.name == "top_k":
        terms: dict[Value, Term] = {node.output: node.inputs[0], node.outputs[1]: Ids()}
        whole = node.output.shape == node.inputs[0].shape
        return Sort(node.inputs[0], False, False, terms) if whole else None
    if node.params["num_keys"] != 1:
        return None
    operands = node.inputs
    flipped = all(x.node and x.node.name == "rev" and rows.along_rows(x.node) for x in operands)
    operands = [x.node.inputs[0] if flipped and x.node else x for x in operands]
    logits, backward = operands[0], True
    while logits.node and logits.node.name == "neg":
        logits, backward = logits.node.inputs[0], not backward
    terms = {
        out: Ids() if _is_position(x) else x for out, x in zip(node.outputs, operands, strict=True)
    }
    return Sort(logits, backward, flipped != backward if len(operands) > 1 else None, terms)


def _is_position(value: Value) -> bool:
    return bool(value.shape) and rows.counted_dim(value, value.shape[-1]) == len(value.shape) - 1


def _of_previous(term: Term | None) -> Term | None:
    """For a mask by cumulative probability: what it says of the token before each token."""
    if isinstance(term, Applied) and term.node.name == "not":
        previous = _of_previous(term.inputs[0])
        return Applied(term.node, (previous,)) if previous else None
    if isinstance(term, Mask) and term.prefix.measure == "through":
        return Mask(dataclasses.replace(term.prefix, measure="ahead"), term.inside)
    return None


class Running(NamedTuple):
    """A position or a cumulative probability. With `from_end` it is V - 1, or 1, less that."""

    logits: Term
    measure: Measure
    from_end: bool


class SortedRows:
    """`unread` has the values that depend on the sort, and have no replacement."""

    def __init__(self, sorts: list[Sort]) -> None:
        self.logits, self.vocab = sorts[0].logits, sorts[0].logits.shape[-1]
        self.unread: set[Value] = {value for sort in sorts for value in sort.terms}
        self._sorts = {value: sort for sort in sorts for value in sort.terms}
        self.term = functools.cache(self._term)
        self.is_top_p = False

    def _term(self, value: Value, backward: bool) -> Term | None:
        """The term whose sorted rows, in this direction, the value is."""
        if sort := self._sorts.get(value):
            return sort.terms[value] if sort.backward == backward else None
        if rows.is_row_constant(value):
            return None if value in self.unread else value
        if not (node := value.node) or value.shape[-1] != self.vocab:
            return None
        if rows.is_copy(node):
            return self.term(node.inputs[0], backward)
        if node.name == "rev" and rows.along_rows(node):
            return self.term(node.inputs[0], not backward)
        if node.name == "gather":
            is_plain = node.inputs[0] not in self.unread and value.shape == node.inputs[0].shape
            return node.inputs[0] if is_plain and self.is_permutation(node, backward) else None
        if node.name in rows.COMPARISONS:
            for side, measured in enumerate(node.inputs):
                if running := self._running(measured, backward):
                    return self.compared(node, side, running)
        if node.name in rows.POINTWISE:
            inputs = tuple(filter(None, (self.term(x, backward) for x in node.inputs)))
            return Applied(node, inputs) if len(inputs) == len(node.inputs) else None
        return self._with_first(node, backward)

    def compared(self, node: Node, side: int, running: Running) -> Mask | None:
        """The mask that a comparison makes of the running value that is its input `side`."""
        bound, name = node.inputs[1 - side], _MIRRORED[node.name] if side else node.name
        is_signed = not jnp.issubdtype(bound.dtype, jnp.unsignedinteger)
        if not rows.is_narrow(bound) or bound in self.unread or not is_signed:
            return None
        name = _MIRRORED[name] if running.from_end else name
        prefix = Prefix(*running[:2], bound, name in ("lt", "ge"), running.from_end)
        return Mask(prefix, name in ("lt", "le"))

    def _running(self, value: Value, backward: bool) -> Running | None:
        if value.shape[-1:] != (self.vocab,):
            return None
        if _is_position(value):
            return Running(self.logits, "rank", backward)
        if not isinstance(uncast := bare(value), Value) or not (node := uncast.node):
            return None
        if node.name == "rev" and rows.along_rows(node):
            return self._running(node.inputs[0], not backward)
        if node.name == "cumsum" and rows.along_rows(node):
            logits = self._logits_of(node.inputs[0], backward)
            from_end = node.params["reverse"] != backward
            measure: Measure = "ahead" if from_end else "through"
            return Running(logits, measure, from_end) if logits else None
        if node.name == "sub":
            mass = self._running(node.inputs[node.inputs[0].number == 1], backward)
            if not mass or mass.measure == "rank":
                return None
            if node.inputs[0].number == 1:
                return mass._replace(from_end=not mass.from_end)
            own = self._logits_of(node.inputs[1], backward)
            if own and is_same(own, mass.logits) and (mass.measure == "ahead") == mass.from_end:
                return mass._replace(measure="through" if mass.from_end else "ahead")
            return None
        source, first = self._shifted(node, backward)
        mass = self._running(source, backward) if source and first == 0 else None
        return mass._replace(measure="ahead") if mass and mass[1:] == ("through", False) else None

    def _logits_of(self, probabilities: Value, backward: bool) -> Term | None:
        """The logits whose softmax this is, if they rank the tokens as the sort does."""

        def summed(value: Value) -> Term | None:
            return self.term(value, backward) if value in self.unread else value

        term = self.term(probabilities, backward)
        logits = term and softmax_logits(term, summed)
        if not logits or not ranks_alike(logits, self.logits):
            return None
        self.is_top_p = True
        return logits

    def _with_first(self, node: Node, backward: bool) -> Term | None:
        """A mask that is shifted by one token, or any term with a number for its best token."""
        source, first = self._shifted(node, backward)
        term = _of_previous(self.term(source, backward)) if source else None
        if term is None:
            source, first = self._set_first(node, backward)
            term = self.term(source, backward) if source else None
        if term is None or first is None:
            return None
        return Overwritten(term, Mask(Prefix(self.logits, "rank", 1)), first)

    def _set_first(self, node: Node, backward: bool) -> tuple[Value | None, float | None]:
        """`x` and the number, in `x.at[..., best].set(number)`."""
        if self._written(node) != ((self.vocab - 1) * backward, 1):
            return None, None
        return node.inputs[0], node.inputs[2].number

    def _written(self, node: Node) -> tuple[float | None, int] | None:
        """The first column and the number of columns, if a scatter sets those of every row."""
        if node.name != "scatter" or node.inputs[1].shape != (1,):
            return None
        *leading, _ = node.output.shape
        start, update = node.inputs[1:]
        indexed = tuple(node.params["dimension_numbers"].scatter_dims_to_operand_dims)
        if indexed != (len(leading),) or list(update.shape[: len(leading)]) != leading:
            return None
        return start.number, (*update.shape[len(leading) :], 1)[0]

    def _shifted(self, node: Node, backward: bool) -> tuple[Value | None, float | None]:
        """`x` and the first element, if the node moves the forward rows of `x` one place on."""
        if backward:
            return None, None
        source, first = self._set_first(node, backward)
        if source and source.node:
            return self._shifted(source.node, backward)[0], first
        if node.name == "concatenate" and len(node.inputs) == 2 and rows.along_rows(node):
            head, first = node.inputs[1], node.inputs[0].number
        elif node.name == "pad" and tuple(node.params["padding_config"][-1]) == (1, 0, 0):
            unpadded = not any(map(any, node.params["padding_config"][:-1]))
            head, first = node.inputs[0], node.inputs[1].number if unpadded else None
        elif self._written(node) == (1, self.vocab - 1):
            head, first = node.inputs[2], None
        else:
            return None, None
        if columns(head.node) != (0, self.vocab - 1) or not head.node:
            return None, None
        return head.node.inputs[0], first

    def indices_of(self, node: Node) -> Value | None:
        """The indices of a gather or a scatter of whole rows, in the shape of the logits."""
        indices = rows.column_indices(node)
        if not indices or indices.size != self.logits.size:
            return None
        source, _ = rows.index_source(indices, self.vocab)
        return source if source.shape == node.inputs[0].shape == self.logits.shape else None

    def is_permutation(self, node: Node, backward: bool) -> bool:
        """Whether a gather's or a scatter's indices, or a sort's keys, are the sorted ids."""
        if node.name == "sort":
            indices = node.inputs[0] if rows.along_rows(node) else None
        else:
            indices = self.indices_of(node)
        return indices is not None and self.term(indices, backward) == Ids()

    def ranks_in(self, value: Value) -> bool | None:
        """If the value is each token's place in the sorted rows: whether those are backward."""
        value, _ = rows.index_source(value, self.vocab)
        node = value.node
        if not node or node.name not in ("sort", "scatter") or value.shape != self.logits.shape:
            return None
        places = node.inputs[node.outputs.index(value) if node.name == "sort" else 2]
        if not _is_position(places):
            return None
        return next((way for way in (False, True) if self.is_permutation(node, way)), None)


def columns(node: Node | None) -> tuple[int, int] | None:
    """Where a slice starts and ends, if it takes those columns of every row."""
    if not node or node.name != "slice" or node.output.shape[:-1] != node.inputs[0].shape[:-1]:
        return None
    start, end = node.params["start_indices"][-1], node.params["limit_indices"][-1]
    return (start, end) if end - start == node.output.shape[-1] else None
