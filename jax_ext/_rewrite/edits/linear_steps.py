"""Moves linear steps from after an all-reduce to before it, onto each rank's partial sum."""

import math
from typing import Any

from jax_ext._rewrite.analysis import soundness
from jax_ext._rewrite.analysis.epilogues import Epilogue
from jax_ext._rewrite.ir.graph import (
    Graph,
    Node,
    Sharding,
    Value,
    add,
)
from jax_ext._rewrite.ir.sharding import axes_in, sharding_of
from jax_ext._rewrite.ops.all_reduce import all_reduce_of
from jax_ext._rewrite.ops.partials import Rearrange, Scale
from jax_ext._rewrite.target import Target


def sharding_after(target: Target, node: Node, epilogue: Epilogue) -> Sharding | None:
    """Of the sum after the epilogue's steps, or None if the partial sums cannot take them."""
    dims: Sharding | None = all_reduce_of(node).sharding
    for step, value in epilogue.steps:
        if dims is None:
            return None
        dims = _after(target, step, value, dims)
    return dims


def _after(target: Target, step: Node, value: Value, dims: Sharding) -> Sharding | None:
    if step.name == "transpose":
        return tuple(dims[i] for i in step.params["permutation"])
    if step.name == "reduce_sum":
        kept = tuple(axes for i, axes in enumerate(dims) if i not in step.params["axes"])
        return kept if axes_in(kept) == axes_in(dims) else None
    shape = step.output.shape
    starts = {math.prod(shape[:i]): i for i, size in enumerate(shape) if size > 1}
    moved: list[tuple[str, ...]] = [()] * len(shape)
    for i, axes in enumerate(dims):
        if axes:
            if (to := starts.get(math.prod(value.shape[:i]))) is None:
                return None
            moved[to] = axes
    return None if target.objection(step.origin, 0, (shape, tuple(moved))) else tuple(moved)


def _dtype_after(node: Node, step: Node, dtype: Any) -> Any:
    if step.name not in ("mul", "div"):
        return soundness.FLOAT32 if step.name == "reduce_sum" else dtype
    has_one_term = bool(node.inputs[0].node and node.inputs[0].node.name == "LocalLookup")
    return soundness.scaled_dtype(dtype, step.output.dtype, has_one_term=has_one_term)


def stepped_dtype(node: Node, epilogue: Epilogue) -> Any:
    dtype = node.inputs[0].dtype
    for step, _ in epilogue.steps:
        dtype = _dtype_after(node, step, dtype)
    return dtype


def stepped_partials(target: Target, graph: Graph, node: Node, epilogue: Epilogue) -> Value:
    partials, dims = node.inputs[0], all_reduce_of(node).sharding
    for step, value in epilogue.steps:
        after = _after(target, step, value, dims)
        assert after is not None
        before, dims = dims, after
        dtype = _dtype_after(node, step, partials.dtype)
        if step.name not in ("mul", "div"):
            partials = _rearranged(target, step, partials, dims, dtype)
            continue
        factor = step.inputs[step.inputs[0] is value]
        soundness.require([factor], target.axes)
        own = tuple(d if size > 1 else () for size, d in zip(factor.shape, before, strict=False))
        inputs = [(partials, sharding_of(partials)), (factor, own)]
        stacked = target.stacked_type(step.origin, step.output, dims, dtype)
        op = Scale(step.name == "div", dtype)
        scaled = target.per_rank(graph, step.origin, op, inputs, [stacked])
        scaled.replicated, partials = [1], scaled.output
    return partials


def _rearranged(target: Target, step: Node, partials: Value, dims: Sharding, dtype: Any) -> Value:
    aval, stacked = target.stacked_type(step.origin, step.output, dims, dtype)
    op = Rearrange(aval, tuple(step.params.get("permutation", ())), step.params.get("axes", ()))
    moved = add(op, step.origin, [partials], [aval]).output
    moved.sharding = stacked
    return moved
