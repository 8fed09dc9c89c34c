"""Top-p and top-k that sort the vocabulary become masks on the shards, from our `cutoff` kernel.

The program's own noise and argmax stay, so it draws the same tokens.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ext._rewrite.analysis import row_terms as terms
from jax_ext._rewrite.analysis import sorted_uses as uses
from jax_ext._rewrite.analysis.patterns import is_float
from jax_ext._rewrite.analysis.rows import is_sampled
from jax_ext._rewrite.analysis.sorted_rows import Sort, SortedRows, as_sort
from jax_ext._rewrite.edits.shards import Shards, fill_of, is_vocab_sharded
from jax_ext._rewrite.ir.graph import Graph, Node, Origin, Sharding, Value, add, replace
from jax_ext._rewrite.ir.notes import Became
from jax_ext._rewrite.ir.op import Global
from jax_ext._rewrite.ir.sharding import conform, conformed
from jax_ext._rewrite.ops.rows import Cutoff, Reduce
from jax_ext._rewrite.target import Target

_LARGEST_VOCABULARY = 2**30


def replace_sorts(target: Target, program: Graph) -> None:
    if target.transformed:
        return
    for graph, node in program.walk():
        if (sort := as_sort(node)) and is_float(sort.logits) and sort.logits.size:
            _replace(Shards(target, graph), node, sort.logits)


def _replace(shards: Shards, node: Node, logits: Value) -> None:
    operand, dims = node.inputs[0], shards.dims_of(node.inputs[0])
    if is_sharded := is_vocab_sharded(shards.target, operand):
        logits.sharding = dims
    vocab, graph = logits.shape[-1], shards.graph
    if not shards.roots(logits) or vocab > _LARGEST_VOCABULARY:
        return
    nodes = graph.nodes()
    sorts: list[Sort] = [s for s in map(as_sort, nodes) if s and s.logits is logits]
    ties = {sort.highest_id_first for sort in sorts} - {None}
    if len(ties) > 1 or (ties == {True} and vocab % shards.target.size):
        return
    sampler = SortedRows(sorts)
    found = uses.uses_of(sampler, nodes)
    if any(not sampler.unread.isdisjoint(end.inputs) for end in (graph.result, *graph.effects)):
        return
    # The cutoff of a row with a NaN is NaN. That suits a sampler, but not a median.
    if not (sampler.is_top_p or is_sampled(node)) or shards.objection(
        node.origin, logits, dims, 64
    ):
        return
    builder = _Builder(shards, node.origin, logits, dims, ties == {True}, not is_sharded)
    for use in reversed(found):  # What replaces a later use may need an earlier one.
        if use.value.users:
            builder.replace(use)


@dataclass(frozen=True)
class TokenIds(Global):
    aval: Any

    def lower(self, *args: Array) -> list[Array]:
        aval = self.aval
        return [conform(lax.broadcasted_iota(aval.dtype, aval.shape, aval.ndim - 1), aval)]


@dataclass(frozen=True)
class Overwrite(Global):
    number: float
    aval: Any

    def lower(self, *args: Array) -> list[Array]:
        mask, x = args
        return [conform(jnp.where(mask, np.asarray(self.number).astype(x.dtype), x), self.aval)]


@dataclass(frozen=True)
class FillOutside(Global):
    """Its inputs are what a gather took, and the index. It gives `fill` for a bad index."""

    vocab: int
    fill: Any
    aval: Any

    def lower(self, *args: Array) -> list[Array]:
        x, index = args
        return [conform(jnp.where((index >= 0) & (index < self.vocab), x, self.fill), self.aval)]


@dataclass(frozen=True)
class Modulo(Global):
    divisor: int

    def lower(self, *args: Array) -> list[Array]:
        return [args[0] % self.divisor]


@dataclass
class _Builder:
    shards: Shards
    origin: Origin
    logits: Value
    dims: Sharding
    highest_id_first: bool
    was_replicated: bool  # Then so is any whole row that the program goes on to need.

    def __post_init__(self) -> None:
        self.vocab = self.logits.shape[-1]
        self.value, self.cutoff = functools.cache(self._value), functools.cache(self._cutoff)

    def replace(self, use: uses.Use) -> None:
        old, node = use.value, use.value.node
        assert node
        if isinstance(use, uses.Reduced):
            return node.set_input(0, self._like(self.value(use.term), node.inputs[0]))
        if isinstance(use, uses.Unsorted):
            new = self.shards.unsharded(self._like(self.value(use.term), old), old, node.origin)
            if new.node and self.was_replicated:
                new.node.replicated = [0]
        elif isinstance(use, uses.FirstOutside):
            new = self._first_outside(node, use.prefix)
        else:
            new = self._picked(node, use)
        return replace(old, new)

    def _type(self, dtype: Any, width: int | None = None, *inputs: Value) -> Any:
        """That of a result which varies as the logits and `inputs` do."""
        kinds = [x.aval.manual_axis_type for x in (self.logits, *inputs)]
        kind = kinds[0].update(varying=frozenset().union(*(kind.varying for kind in kinds)))
        shape = (*self.logits.shape[:-1], width or self.vocab)
        changes = {"dtype": jnp.dtype(dtype), "weak_type": False, "manual_axis_type": kind}
        return self.shards.type_of(self.logits, shape, **changes)

    def _like(self, value: Value, old: Value) -> Value:
        """A sharded value with the dtype of `old`."""
        aval = self.shards.type_of(old)
        if value.aval != aval or value.sharding != self.dims:
            value = self.shards.unsharded(value, Value(aval), self.origin)
            value.sharding = self.dims
        return value

    def _value(self, term: terms.Term) -> Value:
        if isinstance(term, Value):
            return self.shards.of(term)
        if isinstance(term, terms.Applied):
            return self.shards.again(term.node, list(map(self.value, term.inputs)), self.dims)
        if isinstance(term, terms.Mask):
            return self.cutoff(term.prefix)[2 if term.inside else 3]
        if isinstance(term, terms.Ids):
            aval = self._type(jnp.int32)
            return add(TokenIds(aval), self.origin, [], [aval]).output
        inputs = [self.value(term.mask), self.value(term.term)]
        aval = self._type(inputs[1].dtype, None, *inputs)
        return add(Overwrite(term.number, aval), self.origin, inputs, [aval]).output

    def _bound(self, bound: Value | int) -> Value:
        if isinstance(bound, int):
            return Value(jax.core.ShapedArray((), np.dtype(np.int32)), constant=np.int32(bound))
        if bound.size == self.logits.size // self.vocab:
            return self.shards.column(self.origin, self.logits, bound)
        return bound

    def _cutoff(self, prefix: terms.Prefix) -> list[Value]:
        inputs = [self.value(prefix.logits), self._bound(prefix.bound)]
        op = Cutoff(
            self.vocab, prefix.measure, prefix.strict, prefix.from_end, self.highest_id_first
        )
        results = [(jnp.float32, 1), (jnp.int32, 1), (bool, None), (bool, None)]
        types = [self._type(dtype, width, *inputs) for dtype, width in results]
        node, values = self.shards.per_row(self.origin, op, inputs, self.dims, types)
        node.notes = [Became(self.origin, "a sort of the vocabulary")]
        return values

    def _first_outside(self, node: Node, prefix: terms.Prefix) -> Value:
        inside, aval = self.cutoff(prefix)[2], node.output.aval
        ones = conformed(node.origin, inside, inside.aval.update(dtype=aval.dtype))
        op, rows = Reduce("reduce_sum", (len(self.dims) - 1,)), self.dims[:-1]
        target, graph = self.shards.target, self.shards.graph
        count = target.per_rank(graph, node.origin, op, [(ones, self.dims)], [(aval, rows)])
        return add(Modulo(self.vocab), node.origin, count.outputs, [aval]).output

    def _picked(self, node: Node, use: uses.Picked) -> Value:
        prefix, aval = use.prefix, node.output.aval
        logit, last, *_ = self.cutoff(prefix)
        if terms.bare(use.term, exact=True) == terms.bare(prefix.logits, exact=True):
            picked = conformed(node.origin, logit, aval)
        else:
            picked = self.shards.pick(node, self.value(use.term), last, self.dims, -np.inf)
        if prefix.measure != "rank" or (fill := fill_of(node)) is None:
            return picked
        assert isinstance(prefix.bound, Value)
        index = conformed(node.origin, prefix.bound, aval.update(dtype=prefix.bound.dtype))
        return add(FillOutside(self.vocab, fill, aval), node.origin, [picked, index], [aval]).output
