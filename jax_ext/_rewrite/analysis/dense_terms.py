"""The terms of a mixture that runs every row through every expert, and weights most by zero.

Its gates are an array with an element for each row and each expert. If that array is a factor of
the term, and is the sum of the pairs' own gates, then the sum over experts is a sum over pairs.
"""

import itertools
import math

import numpy as np

from jax_ext._rewrite.analysis.expert_terms import (
    Gate,
    Number,
    Read,
    Step,
    Term,
    Terms,
    summed_shape,
)
from jax_ext._rewrite.analysis.indices import (
    CASE,
    COLUMN,
    PAIR,
    ZERO,
    Index,
    Unknown,
    along,
    flat,
    has_slot,
    unflat,
    varies,
)
from jax_ext._rewrite.analysis.patterns import reduced_dims
from jax_ext._rewrite.ir.graph import Node, Value

_COMBINING = ("scatter", "scatter-add", "reduce_sum", "dot_general")


class DenseTerms(Terms):
    """The ids must be those of a `top_k`."""

    def place(self, choice: np.ndarray, count: int, rows: int) -> np.ndarray:
        ids = self.pair.routing.id.exact()
        if ids.min() < 0 or ids.max() >= count:
            raise Unknown
        self._shape, self._expert = (rows, count), self.pair.by_case(ids)
        return self._expert

    def _computed(self, node: Node, value: Value, index: Index) -> Term:
        is_gate = node.name in _COMBINING and not has_slot(index)
        if is_gate and not any(varies(entry, COLUMN) for entry in index):
            return self._gate(node, index)
        return super()._computed(node, value, index)

    def _gate(self, node: Node, index: Index) -> Gate:
        """The node must add each pair's gate at the pair's row and expert, and nothing else."""
        (rows, experts), shape, pairs = self._shape, node.output.shape, self.pair.routing.pairs
        row, choice = np.divmod(along(PAIR, pairs), pairs // rows)
        if (node.output.size, shape[-1:]) != (rows * experts, (experts,)):
            raise Unknown
        if (flat(index[:-1], shape[:-1]) != row).any() or (index[-1] != self._expert).any():
            raise Unknown
        if node.name.startswith("scatter"):
            gate = self._scattered(node, index)
        elif math.prod(summed_shape(node, None)) * rows == pairs:
            term = self.term_of_sum(node, (*index[:-1], along(COLUMN, experts)), choice, None)
            gate = _selected(term, self._expert == along(COLUMN, experts))
        else:
            raise Unknown
        if not isinstance(gate, Read) or any(varies(entry, CASE, COLUMN) for entry in gate.index):
            raise Unknown
        return Gate(gate.value, gate.index, gate.dtypes)

    def _scattered(self, node: Node, index: Index) -> Term:
        (zeros, starts, gates), pairs = node.inputs, self.pair.routing.pairs
        numbers = node.params["dimension_numbers"]
        if zeros.number != 0 or numbers.update_window_dims or gates.size != pairs:
            raise Unknown
        if node.name == "scatter" and (node.params["update_jaxpr"] or not self._are_distinct()):
            raise Unknown
        own = unflat(along(PAIR, pairs), gates.shape)
        batching = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
        at = {dim: own[i] for dim, i in zip(*batching, strict=True)}
        for i, dim in enumerate(numbers.scatter_dims_to_operand_dims):
            at[dim] = self.pair.interval(starts, (*own, ZERO + i)).exact()
        if any((at.get(dim, ZERO) != entry).any() for dim, entry in enumerate(index)):
            raise Unknown
        return self.of(gates, own)

    def _are_distinct(self) -> bool:
        """Whether a row's ids differ, so that no gate overwrites another."""
        routing = self.pair.routing
        top, shape = routing.memory.outside(routing.ids).node, routing.ids.shape
        is_along_rows = top is not None and reduced_dims(top) == [len(shape) - 1]
        return is_along_rows and shape[-1] * self._shape[0] == routing.pairs


def _selected(term: Term, mask: np.ndarray) -> Term:
    """The other factor of a product with this one-hot mask."""
    if isinstance(term, Step) and term.name == "mul":
        for one, other in itertools.permutations(term.operands):
            if isinstance(one, Number) and (one.array == mask).all():
                return other
    raise Unknown
