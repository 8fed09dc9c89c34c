"""Makes one call of all the gathers that need only a program's arguments."""

import functools
from collections import defaultdict
from typing import Any

import jax
from jax.extend import core

from jax_ext._rewrite.emit import evaluate
from jax_ext._rewrite.gathers import SMALL_BYTES, put_gather, shard_bytes
from jax_ext._rewrite.graph import Graph, Node, Origin, Value, add, replace, upstream
from jax_ext._rewrite.patterns import ELEMENTWISE, PLACEMENTS, RESHAPES, SLICES, is_vector
from jax_ext._rewrite.placement import axes_in, layout, varying
from jax_ext._rewrite.target import Target

_CHEAP = ELEMENTWISE | PLACEMENTS | RESHAPES | SLICES | {"for_each_turn"}
_MOST_STEPS = 16


def batch_gathers(target: Target, graph: Graph) -> None:
    _hoist_all(target, graph)
    _merge(target, graph)


def _hoist_all(target: Target, graph: Graph) -> None:
    for node in graph.nodes():
        for body in node.bodies:
            _hoist_all(target, body)
            for gather in body.nodes() if node.name == "scan" else ():
                if recipe := _recipe(gather):
                    _hoist(target, graph, node, gather, *recipe)
            _merge(target, body)


def _recipe(gather: Node) -> tuple[list[Node], list[Value]] | None:
    """The few cheap nodes that give what is gathered, and the inputs that they start from."""
    if gather.name != "gather_shards" or len(gather.inputs) != 1:
        return None
    (value,), pending = gather.inputs, list(gather.inputs)
    sources: dict[Value, None] = {}
    if value.node and value.node.name != "for_each_turn" and not is_vector(value):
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
    """Gathers for all turns before the scan, unless that needs a carry or is too large."""
    (body,), (value,), params = node.bodies, gather.inputs, node.params
    places = [body.inputs.index(source) for source in sources]
    first_x = params["consts"] + params["carries"]
    if any(params["consts"] <= i < first_x for i in places):
        return
    mapped, turns = any(i >= first_x for i in places), params["length"]
    nbytes = shard_bytes(target, gather.origin, value, layout(value)) * (turns if mapped else 1)
    if not 0 < nbytes <= min(target.max_bytes, SMALL_BYTES):
        return
    if target.mesh_at(gather.origin) != target.mesh_at(node.origin):
        return

    run: Any = functools.partial(evaluate, steps, sources, [value])
    avals, dims, (dim,) = [value.aval, gather.output.aval], layout(value), gather.params["along"]
    if mapped:
        run = jax.vmap(run, in_axes=tuple(0 if i >= first_x else None for i in places))
        avals, dims, dim = [core.unmapped_aval(turns, 0, a) for a in avals], ((), *dims), dim + 1
    origin = Origin(node.origin.eqn, gather.origin.shown, node.origin.names, node.origin.order)
    shards = add("for_each_turn", origin, [node.inputs[i] for i in places], avals[:1], run).output
    shards.layout = dims
    at = len(node.inputs) if mapped else 0
    node.insert_input(at, put_gather(target, graph, origin, [(shards, dims, dim, avals[1])]).output)
    params["consts"] += not mapped
    body.inputs.insert(at, Value(gather.output.aval, layout=gather.output.layout))
    replace(gather.output, body.inputs[at])


def _merge(target: Target, graph: Graph) -> None:
    batches: dict[Any, list[list[Node]]] = defaultdict(lambda: [[]])

    def nbytes(node: Node) -> int:
        return shard_bytes(target, node.origin, node.inputs[0], layout(node.inputs[0]))

    room: dict[Any, int] = defaultdict(lambda: target.max_bytes)
    for node in filter(_recipe, graph.nodes()):
        aval, other_axes = node.output.aval, frozenset(axes_in(layout(node.output)))
        kind = aval.dtype, varying(aval), other_axes, target.mesh_at(node.origin)
        if nbytes(node) > room[kind]:
            batches[kind].append([])
            room[kind] = target.max_bytes
        batches[kind][-1].append(node)
        room[kind] -= nbytes(node)

    for batch in (batch for alike in batches.values() for batch in alike if len(batch) > 1):
        arrays = [
            (n.inputs[0], layout(n.inputs[0]), n.params["along"][0], n.output.aval) for n in batch
        ]
        merged = put_gather(target, graph, batch[0].origin, arrays)
        merged.notes = [
            (origin, f"{text}, in one call for {len(batch)} arrays")
            for node in batch
            for origin, text in node.notes
        ]
        for node, whole in zip(batch, merged.outputs, strict=True):
            replace(node.output, whole)
