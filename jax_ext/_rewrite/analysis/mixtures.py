"""Finds a mixture of experts: for each row, the weighted sum of its chosen experts' MLPs.

The program is followed back from the sum, for one (row, choice) pair. If that pair's term is its
own row through its own expert's weights, then the sorts, gathers and scatters on the way were
right, however they are spelled.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ext._rewrite.analysis.counts import leading_rows
from jax_ext._rewrite.analysis.dataflow import named_axes
from jax_ext._rewrite.analysis.dense import ragged_dims
from jax_ext._rewrite.analysis.expert_mlps import Mlp, mlp_of
from jax_ext._rewrite.analysis.expert_operands import Operands, operands_of
from jax_ext._rewrite.analysis.expert_terms import SUMS, Term, Terms, is_zero
from jax_ext._rewrite.analysis.indices import COLUMN, PAIR, SLOT, ZERO, Unknown, along, unflat
from jax_ext._rewrite.analysis.patterns import is_float, is_reshape, unwidened
from jax_ext._rewrite.analysis.routing import Pair, Routing
from jax_ext._rewrite.analysis.views import keeps_order
from jax_ext._rewrite.analysis.weights import Memory
from jax_ext._rewrite.ir.graph import Graph, Node, Value

_MAX_STEPS = 48  # Of each search through the graph.
_MAX_PAIRS = 1 << 14  # Far more than the kernel takes. It bounds the time of this analysis.


@dataclass(frozen=True)
class Mixture:
    """`steps` lead from the down matmul to `result`, each the only user of the one before."""

    steps: list[Node]
    dtype: Any
    mlp: Mlp
    operands: Operands
    collective: Node | None = None  # A sum over ranks that comes before the weighted sum.

    @property
    def result(self) -> Value:
        return self.steps[-1].output


def gathered_weights(node: Node) -> Node | None:
    """The `w[ids]` of which a `dot_general` multiplies each row by a matrix of its own."""
    for value in node.inputs if node.name == "dot_general" else ():
        while (made := value.node) and (keeps_order(made) or made.name == "transpose"):
            value = made.inputs[0]
        shape = made.inputs[0].shape if made and made.name == "gather" else ()
        if made and len(shape) == 3 and tuple(made.params["slice_sizes"]) == (1, *shape[1:]):
            return made
    return None


def is_expert_matmul(node: Node) -> bool:
    return bool(ragged_dims(node) or gathered_weights(node))


def find_mixture(memory: Memory, graph: Graph, down: Node, mesh: Any) -> Mixture | None:
    """The mixture whose last matmul is `down`, if that is an expert's matmul."""
    steps = [down]
    while len(steps) < _MAX_STEPS and (user := steps[-1].output.only_user):
        if user.bodies or user.kept or len(user.outputs) != 1 or is_expert_matmul(user):
            break
        steps.append(user)
    indexed = (node for node in graph.nodes() if node.name == "axis_index")
    axes = {a: mesh.shape[a] for node in indexed for a in named_axes(node) if a in mesh.shape}
    # With one expert a row nothing is added up, so any step may be the last.
    sums = [n for n in steps if n.name in ("reduce_sum", "dot_general", "scatter-add")]
    ends = [*((node, True) for node in sums), *((node, False) for node in reversed(steps))]
    for routing, is_held in _routings(memory, down, axes):
        routed = _downstream(routing.ids, steps[-1].origin.order)
        for end, is_sum in ends:
            with contextlib.suppress(Unknown):
                found = _match(routing, is_held, routed, steps[: steps.index(end) + 1], is_sum)
                early = next((node for node in found.steps if summed_axes(node, mesh)), None)
                rest = _retyping(found.result, found.dtype, mesh)
                return dataclasses.replace(found, steps=[*found.steps, *rest], collective=early)
    return None


def _routings(
    memory: Memory, down: Node, axes: Mapping[Any, int]
) -> Iterator[tuple[Routing, np.ndarray]]:
    """For each array that may be the ids, with the cases in which the rank holds the expert."""
    if gather := gathered_weights(down):
        sort, keys, experts = None, gather.inputs[1], gather.inputs[0].shape[0]
    else:
        sorts = [v.node for v in _upstream(down.inputs[0]) if v.node and v.node.name == "sort"]
        if not sorts:
            return
        sort, keys, experts = sorts[0], sorts[0].inputs[0], down.inputs[2].size
    arrays = [v for v in _upstream(keys, integers=True) if v.size == keys.size and v.number is None]
    for ids in reversed(arrays) if keys.size <= _MAX_PAIRS else ():
        if jnp.issubdtype(ids.dtype, jnp.integer) and ids.constant is None:
            with contextlib.suppress(Unknown):
                most = experts * math.prod(axes.values())
                routing = Routing(memory, ids, most, axes, sort)
                held = routing.experts(down.inputs[2]) if sort else routing.rank
                yield routing, held >= 0


def _upstream(value: Value, *, integers: bool = False) -> Iterator[Value]:
    """The nearest values first. It takes a matmul's rows, and a gather's indices."""
    found = [value]
    for each in itertools.islice(found, 4 * _MAX_STEPS):
        yield each
        if (node := each.node) and not node.bodies and node.name not in ("sort", "dot_general"):
            inputs = node.inputs[:1] if ragged_dims(node) else node.inputs
            inputs = inputs[1:] if node.name == "gather" and not integers else inputs
            found += [v for v in inputs if v not in found and not (integers and is_float(v))]


def _downstream(ids: Value, last: int) -> set[Value]:
    found, pending = {ids}, [ids]
    for value in pending:
        for user in value.users:
            if user.origin.order <= last:
                pending += [output for output in user.outputs if output not in found]
                found.update(user.outputs)
    return found


def _match(
    routing: Routing, is_held: np.ndarray, routed: set[Value], steps: list[Node], is_sum: bool
) -> Mixture:
    down, end = steps[0], steps[-1]
    hidden = down.inputs[0] if routing.sort else min(down.inputs, key=lambda value: value.size)
    dtype = unwidened(hidden, ()).dtype
    if not is_held.any() or not is_float(end.output) or not end.output.shape:
        raise Unknown
    # The down matmul may itself add up a row's experts, and then one of its sums is along K.
    for k in (
        range(len(down.params["dimension_numbers"][0][0])) if is_sum and end is down else [None]
    ):
        with contextlib.suppress(Unknown):
            terms = Terms(Pair(routing, is_held), routed, dtype)
            term, rows = _term(terms, end, is_sum, k)
            mlp = mlp_of(term, dtype)
            if mlp.down.matmul.node is not down:
                raise Unknown
            others = Terms(Pair(routing, ~is_held), routed, dtype)
            if not is_held.all() and not is_zero(_term(others, end, is_sum, k)[0]):
                raise Unknown
            columns = [n.inputs[0] for n in steps if n.name == "reduce_scatter"] or [end.output]
            shape = end.output.size // end.output.shape[-1], columns[0].shape[-1]
            operands = operands_of(terms.pair, mlp, rows, shape, dtype)
            return Mixture(steps, dtype, mlp, operands)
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
        if end.inputs[0].number != 0 or not everyone or not pair.routing.sort:
            raise Unknown
        pair.claim(along(PAIR, pairs))
        to = pair.destinations(end.inputs[1], [(ZERO + i,) for i in range(dims)], shape[:-1])
        return terms.of(end.inputs[2], (SLOT, columns)), to
    row, choice = np.divmod(along(PAIR, pairs), pairs // rows)
    index, first = (*unflat(row, shape[:-1]), columns), end.inputs[0].shape
    if not is_sum:
        axes = []
    elif end.name == "reduce_sum":
        axes = sorted(end.params["axes"])
    else:
        axes = list(end.params["dimension_numbers"][0][0])
    sizes = [1 if i == k else first[axis] for i, axis in enumerate(axes)]
    if math.prod(sizes) * rows != pairs:
        raise Unknown
    summed = unflat(choice, sizes)
    if not is_sum:
        return terms.of(end.output, index), row.ravel()
    if end.name == "dot_general":
        return terms.product(end, index, summed, k), row.ravel()
    kept, inner = iter(index), iter(summed)
    index = tuple(next(inner if i in axes else kept) for i in range(len(first)))
    return terms.of(end.inputs[0], index), row.ravel()
