"""Moves linear steps from after a sum to before it, where each rank takes them on its part."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_ext._rewrite.graph import Graph, Layout, Node, Value, add
from jax_ext._rewrite.placement import axes_in, conform, layout
from jax_ext._rewrite.tails import Tail
from jax_ext._rewrite.target import Target
from jax_ext._setup.workspace import Workspace


def layout_after(target: Target, exchange: Node, tail: Tail) -> Layout | None:
    """Of the sum after the tail's steps, or None if the parts cannot take them."""
    plan = exchange.params["plan"]
    dims: Layout | None = plan.dims
    for step, value in tail.steps:
        # A scaled part could overflow where the sum does not. Of a lookup's, all but one are zero.
        risky = exchange.inputs[0].dtype == jnp.float16 and plan.what != "a lookup"
        if dims is None or (risky and step.name in ("mul", "div", "reduce_sum")):
            return None
        dims = _after(target, step, value, dims)
    return dims


def _after(target: Target, step: Node, value: Value, dims: Layout) -> Layout | None:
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


def stepped_parts(target: Target, graph: Graph, exchange: Node, tail: Tail) -> Value:
    parts, dims = exchange.inputs[0], exchange.params["plan"].dims
    for step, value in tail.steps:
        before, dims = dims, _after(target, step, value, dims)
        assert dims is not None
        dtype = parts.dtype if parts.dtype == step.output.dtype else jnp.dtype(jnp.float32)
        if step.name not in ("mul", "div"):
            rounds = step.name == "reduce_sum"
            parts = _rearranged(target, step, parts, dims, dtype if rounds else parts.dtype)
            continue
        factor = step.inputs[step.inputs[0] is value]
        own = tuple(d if size > 1 else () for size, d in zip(factor.shape, before, strict=False))
        inputs = [(parts, layout(parts)), (factor, own)]
        stacked = target.stacked_type(step.origin, step.output, dims, dtype)
        settings = {"divide": step.name == "div", "dtype": dtype}
        node = target.per_rank(graph, step.origin, scale, inputs, [stacked], **settings)
        node.whole, parts = [1], node.output
    return parts


def scale(ws: Workspace, part: Array, factor: Array, *, divide: bool, dtype: Any) -> list[Array]:
    part, factor = part[0].astype(dtype), factor.astype(dtype)
    return [(part / factor if divide else part * factor)[None]]


def _rearranged(target: Target, step: Node, parts: Value, dims: Layout, dtype: Any) -> Value:
    aval, stacked = target.stacked_type(step.origin, step.output, dims, dtype)

    def run(x: Array) -> list[Array]:
        if step.name == "transpose":
            x = lax.transpose(x, (0, *(i + 1 for i in step.params["permutation"])))
        elif step.name == "reduce_sum":
            x = x.sum([i + 1 for i in step.params["axes"]], jnp.float32)
        return [conform(x, aval)]

    moved = add("part", step.origin, [parts], [aval], run).output
    moved.layout = stacked
    return moved
