"""Keeps a failed call's NaN or -1 from turning into a result that looks valid.

If the workspace has failed, the integers that depend on its calls are -1 in the program's results
and callbacks, and its `while` loops that depend on them end. Donated buffers keep their contents.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxprs_in_params

from jax_ext._primitive.runs import calls_in, may_skip_an_iteration
from jax_ext._rewrite.analysis.dataflow import named_axes, reached
from jax_ext._rewrite.analysis.patterns import (
    PLACEMENTS,
    RESHAPES,
)
from jax_ext._rewrite.ir.graph import (
    Graph,
    Node,
    Origin,
    Value,
)
from jax_ext._rewrite.ir.op import PerRank, Result, While
from jax_ext._rewrite.ir.sharding import (
    axes_in,
    is_ordinary,
    sharding_of,
    unsharded,
    varying,
)
from jax_ext._rewrite.marked import marked
from jax_ext._rewrite.target import Target
from jax_ext._setup.workspace import Workspace

_KEEP_MINUS_ONE = PLACEMENTS | RESHAPES | {"slice", "transpose"}
_CALLBACKS = ("debug_callback", "debug_print", "io_callback")


def mark_failures(target: Target, program: Graph) -> None:
    walked = list(_walk(program))
    found = [(node, each) for _, node, around in walked for each in _calls_of(target, node, around)]
    calls = [node for node, _ in found]
    if not calls:
        return
    # What is read from a Ref, or from the host, may have been put there by any call.
    sources = calls + [n for _, n, _ in walked if n.kept and not n.bodies and not _group_of(n)]
    tainted = reached(
        program,
        (value for node in sources for value in node.outputs),
        lambda node, to: not _group_of(node),  # A KV link's status says what happened by itself.
    )
    others = {axis for node in calls for axis in _batch_axes(target, node)}
    may_skip = any(may_skip_an_iteration(around) for _, around in found)
    for graph, node, around in [*walked, (program, program.result, ())]:
        if isinstance(node.op, While) and node.bodies[0].result.inputs[0] in tainted:
            _end_loop(target, node, others)
        elif node.name in _CALLBACKS or node is program.result:
            runs_once = set(around) <= {"shardmap"}
            _mark_inputs(target, graph, node, tainted, others, after_barrier=may_skip and runs_once)


def _walk(graph: Graph, *around: str) -> Iterator[tuple[Graph, Node, Sequence[str]]]:
    """The nodes at every depth, each with the primitives in whose bodies it is."""
    for node in graph.nodes():
        for body in node.bodies:
            yield from _walk(body, *around, node.name.lower())
        yield graph, node, around


def _group_of(node: Node) -> Any:
    """The group of the user's own call of jax_ext."""
    return node.params["static"].group if node.name.startswith("jax_ext_") else None


def _calls_of(target: Target, node: Node, around: Sequence[str]) -> Iterator[Sequence[str]]:
    """For each call that the node is or hides, the primitives in whose bodies that call is."""
    if not target.has_workspace or not (group := target.ws._group):
        return
    if target.owns(node) if node.op.is_kernel and node.placement else _group_of(node) is group:
        yield around
    elif not node.bodies:  # The rewrite does not read every primitive's, such as a linear solve's.
        yield from (call.around for call in calls_in(jaxprs_in_params(node.params), group, *around))


def _batch_axes(target: Target, node: Node) -> set[Any]:
    """The mesh's other axes along which the groups of this call have different data."""
    mesh = target.mesh_at(node.origin)
    sharded = [axes_in(dims) for dims in node.placement.inputs] if node.placement else []
    return {a for a in set(mesh.manual_axes).union(*sharded) - {*target.axes} if mesh.shape[a] > 1}


def _shared_over(target: Target, origin: Origin, others: set[Any]) -> list[Any]:
    """The axes here over which XLA may pass one group's results to another."""
    mesh = target.mesh_at(origin)
    axes = [a for a, size in mesh.shape.items() if size > 1 and a not in mesh.manual_axes]
    return [a for a in axes if a in others] if others <= set(mesh.axis_names) else axes


def _end_loop(target: Target, loop: Node, others: set[Any]) -> None:
    """Groups whose collectives keep them in step must all leave the loop together."""
    test = loop.bodies[0]
    (going,), origin = test.result.inputs, loop.origin
    named = {a for body in loop.bodies for _, n in body.walk() for a in _collective_axes(n)}
    in_step = [a for a in target.mesh_at(origin).manual_axes if a in named & others]
    op = EndIfFailed((*_shared_over(target, origin, others), *in_step))
    dims = unsharded(len(going.shape))
    last = dataclasses.replace(origin, order=test.result.origin.order)
    test.result.set_input(
        0, target.per_rank(test, last, op, [(going, dims)], [(going.aval, dims)]).output
    )


def _collective_axes(node: Node) -> tuple[Any, ...]:
    return () if node.name == "axis_index" else named_axes(node)


def _mark_inputs(
    target: Target,
    graph: Graph,
    reader: Node,
    tainted: set[Value],
    others: set[Any],
    *,
    after_barrier: bool,
) -> None:
    """For the program's result, or a callback."""
    origin = reader.origin
    values = [v for v in dict.fromkeys(reader.inputs) if v in tainted and _is_integer(v)]
    donated = _updated_in_place(graph) if values and reader is graph.result else set()
    values = [v for v in values if v not in donated and not _is_minus_one(target, v)]
    if not values:
        return
    inputs = []
    for value in values:
        dims = sharding_of(value)
        is_expressible = not target.inexpressible(origin, (value.shape, dims))
        inputs.append((value, dims if is_expressible else unsharded(len(dims))))
    shared = _shared_over(target, origin, others)
    unsharded_by = tuple(tuple(a for a in shared if a not in axes_in(d)) for _, d in inputs)
    op = MarkIfFailed(unsharded_by, after_barrier)
    outputs = [(value.aval, dims) for value, dims in inputs]
    new = dict(
        zip(values, target.per_rank(graph, origin, op, inputs, outputs).outputs, strict=True)
    )
    for i, value in enumerate(reader.inputs):
        if value in new:
            reader.set_input(i, new[value])


def _is_integer(value: Value) -> bool:
    is_array = is_ordinary(value) and value.size > 0
    return (
        is_array
        and jnp.issubdtype(value.dtype, jnp.integer)
        and jax.dtypes.itemsize_bits(value.dtype) >= 8
    )


def _is_minus_one(target: Target, value: Value) -> bool:
    """Whether a kernel of ours gives it, so that it needs no other launch."""
    while (node := value.node) and node.name in _KEEP_MINUS_ONE:
        if node.inputs[0].dtype != value.dtype:
            return False
        value = node.inputs[0]
    return bool(node and node.op.fails_to_minus_one and target.owns(node))


def _updated_in_place(program: Graph) -> set[Value]:
    """The results that are new versions of donated arguments, such as an int8 KV cache."""
    assert isinstance(program.result.op, Result)
    donated = defaultdict(list)
    for value in (program.inputs[i] for i in program.result.op.donated):
        if _is_integer(value):
            donated[value.shape, value.dtype].append(value)
    found: set[Value] = set()
    for (shape, dtype), values in donated.items():

        def passes(node: Node, to: Value, dtype: Any = dtype) -> bool:
            return bool(to.dtype == dtype and not node.op.is_kernel)

        found |= {value for value in reached(program, values, passes) if value.shape == shape}
    return found


def _least(x: Array, axes: tuple[Any, ...]) -> Array:
    missing = tuple(axis for axis in axes if axis not in varying(jax.typeof(x)))
    least: Array = lax.pmin(lax.pcast(x, missing, to="varying"), axes) if axes else x
    return least


@dataclass(frozen=True)
class EndIfFailed(PerRank):
    is_kernel = True

    shared_over: tuple[Any, ...]

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        (going,) = marked(ws, [shards[0].astype(jnp.int32)])
        return [_least(going, self.shared_over) == 1]


@dataclass(frozen=True)
class MarkIfFailed(PerRank):
    is_kernel = True

    shared_over: tuple[tuple[Any, ...], ...]  # For each input, whose other groups it may depend on.
    after_barrier: bool

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        if not any(self.shared_over):
            return marked(ws, shards, after_barrier=self.after_barrier)
        zero = jnp.zeros((), jnp.int32)
        flag, *values = marked(ws, [zero, *shards], after_barrier=self.after_barrier)
        flags = {axes: _least(flag, axes) for axes in self.shared_over}
        return [
            x | flags[axes].astype(x.dtype)
            for x, axes in zip(values, self.shared_over, strict=True)
        ]
