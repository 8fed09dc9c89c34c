"""Finds a mixture of experts: for each row, the weighted sum of its chosen experts' MLPs.

The program is followed back from the sum, for one (row, choice) pair. If that pair's term is its
own row through its own expert's weights, then the sorts, gathers and scatters on the way were
right, however they are spelled.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_ext._rewrite.analysis.counts import leading_rows
from jax_ext._rewrite.analysis.dataflow import named_axes
from jax_ext._rewrite.analysis.dense_terms import DenseTerms
from jax_ext._rewrite.analysis.expert_matmuls import Guess, guesses, is_routed_matmul
from jax_ext._rewrite.analysis.expert_mlps import Mlp, mlp_of
from jax_ext._rewrite.analysis.expert_operands import Operands, operands_of
from jax_ext._rewrite.analysis.expert_terms import SUMS, Gate, Term, Terms, is_zero, summed_shape
from jax_ext._rewrite.analysis.indices import COLUMN, PAIR, SLOT, ZERO, Unknown, along, unflat
from jax_ext._rewrite.analysis.patterns import is_float, is_reshape, unwidened
from jax_ext._rewrite.analysis.routing import Pair
from jax_ext._rewrite.analysis.weights import Memory
from jax_ext._rewrite.ir.graph import Graph, Node, Value

_MAX_STEPS = 48
_ADDS = ("reduce_sum", "dot_general", "scatter-add")


@dataclass(frozen=True)
class Mixture:
    """`steps` lead from the down matmul to `result`, each the only user of the one before."""

    steps: list[Node]
    dtype: Any
    mlp: Mlp
    operands: Operands
    is_dense: bool  # The program runs every row through every expert.
    collective: Node | None = None  # A sum over ranks that comes before the weighted sum.

    @property
    def result(self) -> Value:
        return self.steps[-1].output

    @property
    def scatter_onto_rows(self) -> Node | None:
        """A weighted sum that does not start from zeros, and so gives more than the mixture."""
        scatters = (node for node in self.steps if node.name == "scatter-add")
        return next((node for node in scatters if node.inputs[0].number != 0), None)


def find_mixture(memory: Memory, graph: Graph, down: Node, mesh: Any) -> Mixture | str:
    """The mixture whose last matmul is `down`, or what could not be proved."""
    steps = [down]
    while len(steps) < _MAX_STEPS and (user := steps[-1].output.only_user):
        if user.bodies or user.kept or len(user.outputs) != 1 or is_routed_matmul(user):
            break
        steps.append(user)
    indexed = (node for node in graph.nodes() if node.name == "axis_index")
    axes = {a: mesh.shape[a] for node in indexed for a in named_axes(node) if a in mesh.shape}
    # With one expert a row nothing is added up, so any step may be the last.
    ends = [
        (n, is_sum)
        for n in steps[::-1]
        for is_sum in (True, False)
        if n.name in _ADDS or not is_sum
    ]
    reason = "its group sizes are not proved to count the ids that it sorts by"
    for guess in guesses(memory, steps, axes):
        reason = (
            "its result is not proved to be each row's weighted sum of MLPs that the kernel has"
        )
        for end, is_sum in ends:
            with contextlib.suppress(Unknown):
                found = _match(guess, steps[: steps.index(end) + 1], is_sum)
                early = next((node for node in found.steps if summed_axes(node, mesh)), None)
                rest = _retyping(found.result, found.dtype, mesh)
                return dataclasses.replace(found, steps=[*found.steps, *rest], collective=early)
    return reason


def _match(guess: Guess, steps: list[Node], is_sum: bool) -> Mixture:
    (routing, is_held, routed, is_dense), down, end = guess, steps[0], steps[-1]
    # Gathered weights depend on the ids too, but are larger than the rows that they multiply.
    operands = [value for value in down.inputs[: 1 if routing.sort else 2] if value in routed]
    hidden = min(operands or down.inputs, key=lambda value: value.size)
    dtype = unwidened(hidden, ()).dtype
    if not is_held.any() or not is_float(end.output) or not end.output.shape:
        raise Unknown
    # The down matmul may itself add up a row's experts, and then one of its sums is along K.
    for k in (
        range(len(down.params["dimension_numbers"][0][0])) if is_sum and end is down else [None]
    ):
        with contextlib.suppress(Unknown):
            terms = (DenseTerms if is_dense else Terms)(Pair(routing, is_held), routed, dtype)
            term, rows = _term(terms, end, is_sum, k)
            mlp = mlp_of(term, dtype)
            gates = sum(isinstance(factor, Gate) for factor in (*mlp.early, *mlp.down.factors))
            if mlp.down.matmul.node is not down or gates != is_dense:
                raise Unknown
            others = Terms(Pair(routing, ~is_held), routed, dtype)
            if not is_held.all() and not is_zero(_term(others, end, is_sum, k)[0]):
                raise Unknown
            columns = [n.inputs[0] for n in steps if n.name == "reduce_scatter"] or [end.output]
            shape = end.output.size // end.output.shape[-1], columns[0].shape[-1]
            found = operands_of(terms.pair, mlp, rows, shape, dtype)
            return Mixture(steps, dtype, mlp, found, is_dense)
    raise Unknown


def summed_axes(node: Node, mesh: Any) -> set[Any]:
    """Those of more than one rank, if the node is a psum or a psum_scatter."""
    named = named_axes(node) if node.name in SUMS else ()
    return {axis for axis in named if mesh.shape.get(axis) != 1}


def _retyping(value: Value, dtype: Any, mesh: Any) -> Iterator[Node]:
    """The next steps, while they reshape the rows, round them, or sum over one rank."""
    while (user := value.only_user) and len(user.inputs) == len(user.outputs) == 1:
        is_alone = user.name in SUMS and not summed_axes(user, mesh)
        if not (is_alone or is_reshape(user) or user.name == "convert_element_type"):
            return
        old, value = value, user.output
        if value.shape[-1:] != old.shape[-1:] or value.dtype not in (old.dtype, dtype):
            return
        yield user


def _term(terms: Terms, end: Node, is_sum: bool, k: int | None) -> tuple[Term, np.ndarray]:
    """Each pair's term of the node's result, and the row of that result to which it is added."""
    pair, shape = terms.pair, end.output.shape
    pairs, rows, columns = pair.routing.pairs, math.prod(shape[:-1]), along(COLUMN, shape[-1])
    if not rows or pairs % rows:
        raise Unknown
    if is_sum and end.name == "scatter-add":
        dims, everyone = leading_rows(end), end.inputs[2].shape == (pairs, shape[-1])
        if not everyone or not pair.routing.sort:
            raise Unknown
        pair.claim(along(PAIR, pairs))
        if is_zero(term := terms.of(end.inputs[2], (SLOT, columns))):  # It may go anywhere.
            return term, ZERO
        return term, pair.destinations(
            end.inputs[1], [(ZERO + i,) for i in range(dims)], shape[:-1]
        )
    row, choice = np.divmod(along(PAIR, pairs), pairs // rows)
    index, count = (
        (*unflat(row, shape[:-1]), columns),
        math.prod(summed_shape(end, k)) if is_sum else 1,
    )
    choice = terms.place(choice, count, rows)
    term = terms.term_of_sum(end, index, choice, k) if is_sum else terms.of(end.output, index)
    return term, row.ravel()
