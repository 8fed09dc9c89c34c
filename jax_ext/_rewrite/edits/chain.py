"""Builds the node of a chain that has one stage, and puts it in the place of a program's values."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jax_ext._matmul.choice import why_not_faster, why_not_fused
from jax_ext._rewrite.analysis.dense import Declined, Dense, Rows
from jax_ext._rewrite.analysis.expert_sums import sums_experts
from jax_ext._rewrite.analysis.patterns import is_reshape, squeezed
from jax_ext._rewrite.analysis.soundness import is_in_step
from jax_ext._rewrite.analysis.views import same_elements
from jax_ext._rewrite.analysis.weights import Channels, Memory, shards_of
from jax_ext._rewrite.edits.stacks import as_constant, layer_index
from jax_ext._rewrite.ir.graph import Graph, Node, Origin, Sharding, Value, add, replace
from jax_ext._rewrite.ir.op import PerRank
from jax_ext._rewrite.ir.sharding import (
    axes_in,
    conformed,
    retyped,
    typed_sharding,
    unsharded,
    varying,
)
from jax_ext._rewrite.ops.all_reduce import AllReduce
from jax_ext._rewrite.ops.chain import Chain, ClampIndex, Input, Layer, Output, Slice, Transpose
from jax_ext._rewrite.target import Target
from jax_ext._spec import chain_arguments as check
from jax_ext._spec.stages import ColumnParallel, Stage, Weight
from jax_ext._spec.weight_arguments import k_shape, n_shape

MAX_SIBLINGS = 4  # With the three stages before them, they still make one launch.

T = TypeVar("T")
Pending = Callable[[], Value]
"""Gives an operand. It may edit the graph, so it is called only once the stage is accepted."""


class StageBuilder:
    """Collects a stage's operands. Until `put`, the graph stays as it is."""

    def __init__(
        self, target: Target, memory: Memory, graph: Graph, first: Rows, dtype: Any = None
    ) -> None:
        """With `dtype`, the stage casts its input to that."""
        self._target, self._memory, self._graph, self._first = target, memory, graph, first
        self.origin, self.dtype = first.node.origin, dtype or first.x.dtype
        self._inputs: dict[Any, tuple[Pending, Sharding]] = {}

        order, x = [*first.row_dims, *first.x_contracted], first.x
        dims = tuple(first.x_sharding[i] for i in order)
        local = self.local([x.shape[i] for i in order], dims)
        self.row_shape = tuple(x.shape[i] for i in first.row_dims)
        self.row_sharding = dims[: len(self.row_shape)]
        self.rows = math.prod(local[: len(self.row_shape)])
        position = self._add("x", lambda: transposed(self.origin, x, order), dims)
        self._x = Input(position, (self.rows, math.prod(local) // self.rows), self.dtype)

    def local(self, shape: Sequence[int], dims: Sharding) -> tuple[int, ...]:
        if reason := self._target.objection(self.origin, 0, (shape, dims)):
            raise Declined(reason)
        return self._target.local_shape(self.origin, shape, dims)

    def _add(self, key: Any, pending: Pending, dims: Sharding) -> int:
        self._inputs.setdefault((key, dims), (pending, dims))
        return list(self._inputs).index((key, dims))

    def operand(self, value: Value, dims: Sharding, shape: tuple[int, ...], dtype: Any) -> Input:
        self.local(value.shape, dims)
        return Input(self._add(value, lambda: value, dims), shape, jnp.dtype(dtype))

    def taken_over(self, node: Node, refs: T) -> T:
        """References to another node's inputs, as references to this one's."""
        assert node.placement
        given = list(zip(node.inputs, node.placement.inputs, strict=True))

        def moved(ref: Input) -> Input:
            own = self.operand(*given[ref.position], ref.shape, ref.dtype)
            return dataclasses.replace(ref, position=own.position)

        taken: T = jax.tree.map(moved, refs)
        return taken

    def layer(self, of: Node | Value | None, layers: int = 0) -> Input | None:
        """A scan's iteration, an index that a `Layer` takes, or a start along so many layers."""

        def pending() -> Value:
            if isinstance(of, Node):
                return layer_index(of)
            assert of is not None
            if not layers or self._memory.is_counter(of):
                return of
            aval = of.aval.update(dtype=jnp.dtype("int32"), weak_type=False)
            return add(ClampIndex(layers), self.origin, [of], [aval]).output

        if of is None:
            return None
        return Input(self._add((of, layers), pending, ()), (), jnp.dtype("int32"))

    def layer_of(self, value: Value) -> Node | Value | None:
        """What picks this vector from a stack, if anything does."""
        return (self._stack(value) or (None, None))[0]

    def _stack(self, value: Value) -> tuple[Node | Value, Value] | None:
        while (node := value.node) and is_reshape(node):
            value = node.inputs[0]
        if node and isinstance(node.op, Layer):
            return node.inputs[1], node.inputs[0]
        return self._memory.stack_of(value)

    def vector(
        self,
        value: Value,
        long: Sharding,
        shape: tuple[int, ...],
        layer: Any,
        plus: float = 0.0,
        part: Sequence[range] = (),
    ) -> Input:
        """A scale, a bias or a norm's weight, whose dimensions not of size 1 are sharded by `long`.

        If `layer` picks it from a stack, the kernel takes the stack, which saves XLA's slice.
        `part` is as in `Channels`. A scan's stack is cut to it once, before the loop.
        """
        dtype = self.dtype if value.dtype == self.dtype and not plus else jnp.dtype("float32")
        picker, stack = self._stack(value) or (None, value)
        lead = stack.shape[:1]
        if (
            not picker
            or picker is not layer
            or value.dtype != dtype
            or plus
            or not shape
            or squeezed(stack.shape[1:]) != squeezed(value.shape)
        ):
            picker, stack, lead = None, value, ()
        spread, cuts = iter(long), iter(part)
        spans = [next(cuts) if part and n != 1 else range(n) for n in stack.shape[len(lead) :]]
        dims = unsharded(len(lead)) + tuple(next(spread) if len(s) != 1 else () for s in spans)
        cut = Slice((*map(range, lead), *spans))
        self.local([*map(len, cut.spans)], dims)

        def pending() -> Value:
            origin = picker.origin if isinstance(picker, Node) else self.origin
            aval = stack.aval.update(shape=tuple(map(len, cut.spans)))
            array = add(cut, origin, [stack], [aval]).output if part else stack
            return as_constant(picker, array) if isinstance(picker, Node) else array

        return Input(self._add((stack, cut), pending, dims), (*lead, *shape), dtype, plus)

    def weight(self, dense: Dense) -> Weight:
        stored, view = dense.weight, dense.weight.view
        source, mesh = stored.source, self._target.mesh_at(self.origin)
        shards = shards_of(stored, dense.weight_sharding, mesh)
        if not shards or stored.sharding not in (None, shards.dims):
            raise Declined("XLA has to move its weights between ranks")
        (parts, dims), factors = shards, list(shards.parts)
        self.local(source.shape, dims)

        def pending() -> Value:
            value = source
            for scan in stored.scans:
                value = as_constant(scan, value)
            return value

        layer = stored.layer
        if isinstance(layer, Node) and layer is not stored.scans[-1]:
            raise Declined("its weights are a layer of an outer scan")
        shape = tuple(factor.size // parts[factor] for factor in factors)
        kept = [factor for factor in factors if factor in view.factors()]
        n_shape = tuple(factor.length // parts[factor] for factor in view.factors(dense.free))
        free = zip(dense.free, dense.n_shape, strict=True)
        long = tuple(dense.weight_sharding[i] for i, size in free if size != 1)

        def channels(found: Channels | None) -> Input | None:
            shape = n_shape if found and found.dims else ()
            return self.vector(found.value, long, shape, layer, part=found.part) if found else None

        return Weight(
            Input(self._add((source, stored.scans), pending, dims), shape, source.dtype),
            contract=tuple(map(kept.index, view.factors(dense.contracted))),
            layer=self.layer(layer, view.layer.size if isinstance(layer, Value) else 0),  # type: ignore[union-attr]
            layer_axis=factors.index(view.layer) if view.layer else 0,
            index=tuple(
                slice(f.start, f.start + f.length // parts[f]) if f in kept else f.start
                for f in factors
                if f is not view.layer
            ),
            scale=channels(dense.scale),
            bias=channels(dense.bias),
        )

    def accept(self, stage: Stage) -> None:
        """Raises `Declined` unless our kernel takes the stage."""
        if not is_in_step(self._graph, self._target.axes):
            raise Declined("it is in a branch or a loop that the ranks may not take together")
        if not all(k_shape(weight) and n_shape(weight) for weight in stage.weights):
            raise Declined("its K or its N is 1")
        checked = _checked(self._x, stage)
        if reason := why_not_fused(self._target.ws._group, self.rows, self.dtype, checked):
            raise Declined(reason)
        if not isinstance(stage, ColumnParallel) and (reason := self.why_not_worthwhile(checked)):
            raise Declined(reason)

    def why_not_worthwhile(self, stage: Stage) -> str | None:
        """Why XLA is as fast. Column-parallel matmuls are judged together, once all are known."""
        producer = same_elements(self._first.x).node
        follows = bool(producer and isinstance(producer.op, AllReduce | Chain))
        # The stage after a mixture is a launch of its own, which several matmuls must share.
        if producer and len(stage.weights) == 1 and sums_experts(self._memory, producer):
            follows = False
        is_chained = follows or not isinstance(stage, ColumnParallel)
        return why_not_faster(self._target.size, self.rows, stage, is_chained=is_chained)

    def put(
        self,
        stage: Stage,
        outputs: Sequence[tuple[int | None, Any, Sharding]],
        residual: Input | None = None,
        wrap: Callable[[Chain], PerRank] = lambda chain: chain,
    ) -> Node:
        """Each output is its index as in `Output`, its type and its sharding."""
        results = tuple(self._output(*output) for output in outputs)
        op = wrap(Chain(self._x, (stage,), residual, results))
        inputs = [(pending(), dims) for pending, dims in self._inputs.values()]
        types = [(aval, dims) for _, aval, dims in outputs]
        return self._target.per_rank(self._graph, self.origin, op, inputs, types)

    def _output(self, index: int | None, aval: Any, dims: Sharding) -> Output:
        is_replicated = {*axes_in(dims), *varying(aval)}.isdisjoint(self._target.axes)
        return Output(
            0, index, self._target.local_shape(self.origin, aval.shape, dims), is_replicated
        )

    def has_rows_of(self, shape: Sequence[int], dims: Sharding) -> bool:
        """Whether a rank has the same rows of such an array as of the stage's input."""
        return flat_sharding(shape, dims) == flat_sharding(self.row_shape, self.row_sharding)

    def column_type(self, dense: Dense, like: Value) -> tuple[Any, Sharding]:
        """The type and sharding of a column-parallel result: the rows, and then the columns."""
        dims = self.row_sharding + tuple(dense.weight_sharding[i] for i in dense.free)
        return retyped(like.aval, dims, self.row_shape + dense.n_shape, weak_type=False), dims

    def replace_column(self, dense: Dense, old: Value, new: Value) -> None:
        rows, ndim = len(self.row_shape), len(new.shape)
        if dense.weight_first:
            new = transposed(self.origin, new, [*range(rows, ndim), *range(rows)])
        replace(old, conformed(self.origin, new, old.aval))


@functools.lru_cache  # A model's layers are alike.
def _checked(x: Input, stage: Stage) -> Stage:
    """With types in place of arrays."""
    types = jax.tree.map(lambda ref: jax.ShapeDtypeStruct(ref.shape, ref.dtype), (x, [stage]))
    checked: Stage = jax.eval_shape(
        lambda x, stages: check.chain(x, stages, None).stages[0], *types
    )
    return checked


def flat_sharding(shape: Sequence[int], dims: Sharding) -> set[tuple[int, tuple[str, ...]]]:
    """Arrays of one size for which this is equal give each rank the same elements."""
    return {(math.prod(shape[:i]), axes) for i, axes in enumerate(dims) if axes}


def transposed(origin: Origin, value: Value, order: Sequence[int]) -> Value:
    if list(order) == sorted(order):
        return value
    dims = typed_sharding(value) or unsharded(len(order))
    aval = retyped(value.aval, tuple(dims[i] for i in order), (value.shape[i] for i in order))
    return add(Transpose(tuple(order)), origin, [value], [aval]).output
