"""Builds the stages that have experts."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jax_ext._rewrite.analysis.dense import (
    Declined,
    Dense,
    Rows,
    require_16_bits,
    require_exact,
    require_plain,
)
from jax_ext._rewrite.analysis.expert_operands import Matrices, Spread
from jax_ext._rewrite.analysis.weights import Memory, Stored
from jax_ext._rewrite.edits.chain import StageBuilder
from jax_ext._rewrite.ir.graph import Graph, Node, Sharding, Value
from jax_ext._rewrite.ir.sharding import sharding_of, unsharded
from jax_ext._rewrite.ops.chain import Input
from jax_ext._rewrite.ops.experts import Broadcast, LocalExperts, Times, scaled, stage_of
from jax_ext._rewrite.target import Target
from jax_ext._spec.stages import Experts, Weight


def stored_experts(memory: Memory, matrices: Matrices, dtype: Any) -> tuple[Stored, Sharding]:
    """Where these weights lie, viewed as `[experts, K, N]`, and the sharding of that view."""
    require_plain(matrices.node, matrices.node.params["precision"])
    require_16_bits(matrices.node, dtype)
    if not (stored := memory.stored(matrices.weights)):
        raise Declined("its weights are not an array that the program has as an argument")
    columns = matrices.columns
    view = stored.view.transposed(matrices.dims).sliced(2, columns.start, len(columns))
    if not view or len(view.dims[0]) > 1 or not len(view.dims[1]) == len(view.dims[2]) == 1:
        raise Declined("its experts, its K and its N are not one axis each of an array")
    if view.dims[0] and min(view.factors(), key=lambda f: f.order) is not view.dims[0][0]:
        raise Declined("its experts are not the first axis of its weights")
    stored = dataclasses.replace(stored, view=view, dtypes=stored.dtypes | matrices.dtypes)
    require_exact(stored, dtype)
    if stored.sharding is None:
        return stored, tuple(sharding_of(matrices.weights)[i] for i in matrices.dims)
    return stored, tuple(stored.sharding[run[0].axis] if run else () for run in view.dims)


def by_rows(value: Value, axes: tuple[str, ...]) -> Sharding:
    """The sharding that splits an array's rows, in their order, over these axes."""
    first = next((i for i, size in enumerate(value.shape) if size != 1), None)
    return tuple(axes * (i == first) for i in range(len(value.shape)))


def constant(x: Any) -> Value:
    return Value(jax.core.ShapedArray(x.shape, x.dtype), constant=x, differs=frozenset())


class ExpertsBuilder(StageBuilder):
    def __init__(
        self, target: Target, memory: Memory, graph: Graph, first: Rows, dtype: Any = None
    ) -> None:
        if reason := target.objection(first.node.origin, 1):  # This makes the workspace.
            raise Declined(reason)
        super().__init__(target, memory, graph, first, dtype)

    @classmethod
    def again(
        cls, target: Target, memory: Memory, graph: Graph, node: Node, stage: Experts | None = None
    ) -> tuple["ExpertsBuilder", Experts]:
        """One that has the operands of a `LocalExperts`, and that node's stage or a part of it."""
        assert node.placement and isinstance(node.op, LocalExperts)
        x = node.inputs[0]
        rows = Rows(node, x, node.placement.inputs[0], (len(x.shape) - 1,))
        builder = cls(target, memory, graph, rows, node.op.chain.x.dtype)
        return builder, builder.taken_over(node, stage or stage_of(node))

    def matrices(self, matrices: Matrices, axes: tuple[Any, ...] = ()) -> Weight:
        """A bias may have a factor for each rank along `axes`."""
        stored, dims = stored_experts(self._memory, matrices, self.dtype)
        columns, scale = matrices.columns, matrices.scale
        if own := stored.scale:
            spanned = [matrices.dims.index(dim) for dim in own.dims]
            if scale or spanned not in ([], [0], [2], [0, 2]):
                raise Declined("its weights' scale is not one for each expert and output channel")
            scale = Spread(own.value, 0 in spanned, 2 in spanned)
        x = self._first
        dense = Dense(x.node, x.x, x.x_sharding, x.x_contracted, stored, dims, (1,), False, x.x)
        weight = self.weight(dense)
        if stored.view.dims[0]:
            weight = dataclasses.replace(weight, contract=np.subtract(weight.contract, 1).item())
        else:
            array = dataclasses.replace(weight.array, shape=(1, *weight.array.shape))
            index, axis = (slice(0, 1), *weight.index), weight.layer_axis + bool(weight.layer)
            weight = dataclasses.replace(weight, array=array, index=index, layer_axis=axis)
        return dataclasses.replace(
            weight,
            scale=scale and self._spread(scale, dense, columns, axes),
            bias=matrices.bias and self._spread(matrices.bias, dense, columns, axes),
        )

    def _spread(self, spread: Spread, dense: Dense, columns: range, axes: Any) -> Input:
        value, spans = spread.value, (spread.by_expert, spread.by_column)
        value = value if isinstance(value, Value) else constant(np.float32(value))
        dims = dense.weight_sharding[::2]
        whole = self.local(dense.n_shape, dims)
        long = [i for i in (0, 1) if spans[i] and dense.n_shape[i] != 1]
        shape = tuple(whole[i] if i in long else 1 for i in (0, 1))
        is_whole = value.size == math.prod(dense.n_shape[i] for i in long)
        part = [] if is_whole else [(range(dense.n_shape[0]), columns)[i] for i in long]
        sharding = tuple(dims[i] for i in long) or unsharded(0)
        ref = self.vector(value, sharding, shape if long else (), dense.weight.layer, part=part)
        if long and shape != whole:
            to = (*ref.shape[:-2], *whole)
            ref = dataclasses.replace(ref, shape=to, prepare=(Broadcast(ref.shape, to),))
        return scaled(ref, Times(spread.times or (1,), axes))
