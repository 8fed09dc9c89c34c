"""Makes one call of all the gathers that need only a program's arguments."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array
from jax.extend import core

from jax_ext._rewrite.analysis.patterns import (
    ELEMENTWISE,
    PLACEMENTS,
    RESHAPES,
    SLICES,
    is_vector,
)
from jax_ext._rewrite.edits.all_gather import (
    SMALL_BYTES,
    put_all_gather,
    shard_bytes,
)
from jax_ext._rewrite.ir.graph import (
    Graph,
    Node,
    Value,
    add,
    replace,
    upstream,
)
from jax_ext._rewrite.ir.op import Global, Scan
from jax_ext._rewrite.ir.sharding import (
    axes_in,
    sharding_of,
    varying,
)
from jax_ext._rewrite.lower import Lowering
from jax_ext._rewrite.ops.all_gather import AllGather
from jax_ext._rewrite.target import Target

_CHEAP = ELEMENTWISE | PLACEMENTS | RESHAPES | SLICES | {"ForEachIteration"}
_MOST_STEPS = 16


def batch_gathers(target: Target, graph: Graph) -> None:
    _hoist_all(target, graph)
    _merge(target, graph)


def _hoist_all(target: Target, graph: Graph) -> None:
    for node in graph.nodes():
        for body in node.bodies:
            _hoist_all(target, body)
            for gather in body.nodes() if isinstance(node.op, Scan) else ():
                if recipe := _recipe(gather):
                    _hoist(target, graph, node, gather, *recipe)
            _merge(target, body)


def _recipe(gather: Node) -> tuple[list[Node], list[Value]] | None:
    """The few cheap nodes that give what is gathered, and the inputs that they start from."""
    if not isinstance(gather.op, AllGather) or len(gather.inputs) != 1:
        return None
    (value,), pending = gather.inputs, list(gather.inputs)
    sources: dict[Value, None] = {}
    if value.node and value.node.name != "ForEachIteration" and not is_vector(value):
        return None
    for _ in range(_MOST_STEPS):
        if not pending:
            return upstream([value.node] if value.node else []), list(sources)
        step = pending.pop()
        if step.node and (step.node.name not in _CHEAP or step.node.kept):
            break
        pending += step.node.inputs if step.node else []
        sources |= {} if step.node or step.constant is not None else {step: None}
    return None


def _hoist(
    target: Target, graph: Graph, node: Node, gather: Node, steps: list[Node], sources: list[Value]
) -> None:
    """Gathers for all iterations before the scan, unless that needs a carry or is too large."""
    (body,), (value,), scan = node.bodies, gather.inputs, node.op
    assert isinstance(scan, Scan)
    places = [body.inputs.index(source) for source in sources]
    first_x = scan.consts + scan.carries
    if any(scan.consts <= i < first_x for i in places):
        return
    mapped, iterations = any(i >= first_x for i in places), scan.length
    nbytes = shard_bytes(target, gather.origin, value, sharding_of(value)) * (
        iterations if mapped else 1
    )
    if not 0 < nbytes <= min(target.max_bytes, SMALL_BYTES):
        return
    if target.mesh_at(gather.origin) != target.mesh_at(node.origin):
        return

    in_axes = tuple(0 if i >= first_x else None for i in places) if mapped else None
    op = ForEachIteration(tuple(steps), tuple(sources), value, in_axes)
    avals, dims, dim = [value.aval, gather.output.aval], sharding_of(value), _along(gather)
    if mapped:
        avals, dims, dim = (
            [core.unmapped_aval(iterations, 0, a) for a in avals],
            ((), *dims),
            dim + 1,
        )
    origin = gather.origin.moved_to(node.origin)
    shards = add(op, origin, [node.inputs[i] for i in places], avals[:1]).output
    shards.sharding = dims
    at = len(node.inputs) if mapped else 0
    node.insert_input(
        at, put_all_gather(target, graph, origin, [(shards, dims, dim, avals[1])]).output
    )
    node.op = dataclasses.replace(scan, consts=scan.consts + (not mapped))
    body.inputs.insert(at, Value(gather.output.aval, sharding=gather.output.sharding))
    replace(gather.output, body.inputs[at])


def _merge(target: Target, graph: Graph) -> None:
    batches: dict[Any, list[list[Node]]] = defaultdict(lambda: [[]])

    def nbytes(node: Node) -> int:
        return shard_bytes(target, node.origin, node.inputs[0], sharding_of(node.inputs[0]))

    room: dict[Any, int] = defaultdict(lambda: target.max_bytes)
    for node in filter(_recipe, graph.nodes()):
        aval, other_axes = node.output.aval, frozenset(axes_in(sharding_of(node.output)))
        kind = aval.dtype, varying(aval), other_axes, target.mesh_at(node.origin)
        if nbytes(node) > room[kind]:
            batches[kind].append([])
            room[kind] = target.max_bytes
        batches[kind][-1].append(node)
        room[kind] -= nbytes(node)

    for batch in (batch for alike in batches.values() for batch in alike if len(batch) > 1):
        arrays = [(n.inputs[0], sharding_of(n.inputs[0]), _along(n), n.output.aval) for n in batch]
        merged = put_all_gather(target, graph, batch[0].origin, arrays)
        merged.notes = [note for node in batch for note in node.notes]
        for node, replicated in zip(batch, merged.outputs, strict=True):
            replace(node.output, replicated)


def _along(gather: Node) -> int:
    assert isinstance(gather.op, AllGather)
    return gather.op.along[0]


@dataclass(frozen=True)
class ForEachIteration(Global):
    """Runs some nodes of a scan's body before the scan, for all iterations at once."""

    steps: tuple[Node, ...] = field(repr=False)
    sources: tuple[Value, ...] = field(repr=False)
    result: Value = field(repr=False)
    in_axes: tuple[int | None, ...] | None  # None if every iteration gives the same.

    def lower(self, *args: Array) -> Sequence[Array]:
        run = functools.partial(Lowering().nodes, self.steps, self.sources, [self.result])
        return run(*args) if self.in_axes is None else jax.vmap(run, self.in_axes)(*args)
