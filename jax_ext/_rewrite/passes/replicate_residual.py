"""Under Auto axes, keeps the residual stream replicated.

Tunix and MaxText shard it over the workspace's axes. A fused norm takes and gives whole rows, so
XLA would slice and gather them again in every layer. A stream that is sharded by rows is replicated
only for propagation. Its values get a `scatter_dim`, so the all-reduces keep it sharded.
"""

import dataclasses
from collections import defaultdict
from typing import Any

from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ext._primitive.region import dimensions, spec_of
from jax_ext._rewrite.analysis.epilogues import epilogues
from jax_ext._rewrite.analysis.norms import find_norm
from jax_ext._rewrite.analysis.patterns import (
    ELEMENTWISE,
    PLACEMENTS,
    is_float,
    last_copy,
)
from jax_ext._rewrite.ir.graph import (
    Graph,
    Node,
    Origin,
    Value,
    crossings,
    replace,
)
from jax_ext._rewrite.ir.op import Result
from jax_ext._rewrite.ir.sharding import (
    constrained,
    constraint_of,
    from_spec,
)
from jax_ext._rewrite.target import Target

_LINKS = ELEMENTWISE | PLACEMENTS


def replicate_residual(target: Target, program: Graph) -> None:
    nodes = [node for _, node in program.walk()]
    neighbours, inner = _links(nodes)
    seen: set[Value] = set()
    sharded_as: dict[Value, NamedSharding] = {}
    for node in nodes:
        seed = _residual_after(target, node, seen)
        if not seed or seed.size * seed.dtype.itemsize > target.max_bytes:
            continue
        stream = [seed]
        seen.add(seed)
        for value in stream:
            for other in neighbours[value]:
                if other not in seen:
                    seen.add(other)
                    stream.append(other)
        results = [value for value in stream if program.result in value.users]
        changed = [_replicate(target, value, value in inner) for value in stream]
        renamed = {old: new for old, (new, _) in zip(stream, changed, strict=True)}
        seen.update(renamed.values())
        seen.update(_pin_last_norm(target, program, set(renamed.values())))
        if split := next((sharding for _, sharding in changed if sharding), None):
            sharded_as |= {renamed[value]: split for value in results}
            rows = target.scatter_dim(from_spec(split.spec, split.mesh, len(seed.shape)))
            for value in renamed.values():
                value.scatter_dim = rows

    result = program.result
    assert isinstance(result.op, Result)
    restored = tuple((i, sharded_as[v]) for i, v in enumerate(result.inputs) if v in sharded_as)
    result.op = dataclasses.replace(result.op, restored=result.op.restored + restored)


def restore_results(target: Target, program: Graph) -> None:
    """Shards the program's own results as they would have been. Propagation must not see this."""
    result = program.result
    assert isinstance(result.op, Result)
    for i, sharding in result.op.restored:
        if result.op.shardings[i] is None:
            result.set_input(i, constrained(result.origin, result.inputs[i], sharding))
    result.op = dataclasses.replace(result.op, restored=())


def _links(nodes: list[Node]) -> tuple[dict[Value, list[Value]], set[Value]]:
    """The values that share a sharding, and those that control flow passes on."""
    neighbours, inner = defaultdict(list), set()
    for node in nodes:
        pairs = list(crossings(node))
        inner |= {to for _, to in pairs}
        if node.name in _LINKS:
            pairs = [(value, node.output) for value in node.inputs]
        for a, b in pairs:
            if a.shape == b.shape and is_float(a) and is_float(b):
                neighbours[a].append(b)
                neighbours[b].append(a)
    return neighbours, inner


def _residual_after(target: Target, node: Node, seen: set[Value]) -> Value | None:
    """The residual that a matmul is added to, if a norm or the end of a body follows."""
    if node.name not in ("dot_general", "ShardMap") or not node.outputs or node.is_dead:
        return None
    if not is_float(node.output) or target.objection(node.origin, 0):
        return None
    if not set(target.axes) <= set(target.mesh_at(node.origin).auto_axes):
        return None
    for epilogue in epilogues(node.output, target.axes):
        residuals = [value for value in epilogue.addends if value.shape == epilogue.end.shape]
        if residuals and epilogue.end not in seen:
            user = last_copy(epilogue.end, target.axes).only_user
            # At the end of a scan's body, the norm to look at is that of the old residual.
            normed = map(_source, residuals) if user and user.name == "Result" else [epilogue.end]
            if any(find_norm(value, target.axes) for value in normed):
                return epilogue.end
    return None


def _source(value: Value) -> Value:
    while value.node and value.node.name in PLACEMENTS:
        value = value.node.inputs[0]
    return value


def _replicate(
    target: Target, value: Value, is_passed_on: bool
) -> tuple[Value, NamedSharding | None]:
    """The value's replicated stand-in, and the sharding that sharded it if that is known."""
    node, ndim = value.node, len(value.shape)
    if node and (old := constraint_of(node)):
        if not (split := target.sharded_dims(from_spec(old.spec, old.mesh, ndim))):
            return value, None
        dims: list[Any] = list(target.replicated(tuple(dimensions(old.spec, ndim))))
        dims = [P.UNCONSTRAINED if i in split and i < ndim - 1 else d for i, d in enumerate(dims)]
        replicated = constrained(
            node.origin, node.inputs[0], NamedSharding(old.mesh, spec_of(dims))
        )
        replace(value, replicated)
        return replicated, old
    if is_passed_on or value.constant is not None or value.number is not None:
        return value, None
    if node and (node.name in _LINKS or node.name in ("dot_general", "broadcast_in_dim")):
        return value, None
    if node is None and not target.is_sharded(value):
        return value, None
    # Here the stream starts.
    origin = node.origin if node else min((u.origin for u in value.users), key=lambda o: o.order)
    mesh = target.mesh_at(origin)
    if not set(target.axes) <= set(mesh.auto_axes) or not value.users:
        return value, None
    before = target.sharding(origin, value.sharding) if node is None and value.sharding else None
    return _pin(target, origin, value), before


def _pin_last_norm(target: Target, program: Graph, stream: set[Value]) -> list[Value]:
    """A head that is sharded along the stream's last axis would shard the stream, from its end."""
    in_order = [value for _, node in program.walk() for value in node.outputs if value in stream]
    for value in reversed(in_order):
        if (norm := find_norm(value, target.axes)) and norm.result.node:
            origin = norm.result.node.origin
            is_auto = set(target.axes) <= set(target.mesh_at(origin).auto_axes)
            is_inner = program.result not in norm.result.users
            return [_pin(target, origin, norm.result)] if is_auto and is_inner else []
    return []


def _pin(target: Target, origin: Origin, value: Value) -> Value:
    dims = [*[P.UNCONSTRAINED] * (len(value.shape) - 1), ()]
    replicated = constrained(origin, value, target.sharding(origin, dims))
    replace(value, replicated)
    return replicated
