"""Under Auto axes, keeps the residual stream whole.

Tunix and MaxText split it over the workspace's axes. A fused call takes and gives whole rows, so
XLA would slice and gather them again in every layer. A stream that is split by rows is whole only
for propagation. Its values are marked, and the calls that add to it then keep it split.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ext._primitive.region import dimensions, spec_of
from jax_ext._rewrite.graph import Graph, Node, Origin, Value, crossings, replace
from jax_ext._rewrite.norms import find_norm
from jax_ext._rewrite.patterns import ELEMENTWISE, PLACEMENTS, is_float, last_copy
from jax_ext._rewrite.placement import constraint, layout_of
from jax_ext._rewrite.tails import tails
from jax_ext._rewrite.target import Target

_LINKS = ELEMENTWISE | PLACEMENTS


def keep_streams_whole(target: Target, program: Graph) -> Callable[[], None]:
    """Returns a function that splits the program's own results again, as they would have been."""
    nodes = [node for _, node in program.walk()]
    neighbours, inner = _links(nodes)
    seen: set[Value] = set()
    splits: dict[Value, NamedSharding] = {}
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
        changed = [_make_whole(target, value, value in inner) for value in stream]
        renamed = {old: new for old, (new, _) in zip(stream, changed, strict=True)}
        seen.update(renamed.values())
        seen.update(_pin_last_norm(target, program, set(renamed.values())))
        if split := next((sharding for _, sharding in changed if sharding), None):
            splits |= {renamed[value]: split for value in results}
            rows = target.split_rows(layout_of(split.spec, split.mesh, len(seed.shape)))
            for value in renamed.values():
                value.shared = rows

    result = program.result
    places = {i: splits[value] for i, value in enumerate(result.inputs) if value in splits}

    def split_results() -> None:
        for i, sharding in places.items():
            if result.params["shardings"][i] is None:
                result.set_input(i, constraint(result.origin, result.inputs[i], sharding))

    return split_results


def _links(nodes: list[Node]) -> tuple[dict[Value, list[Value]], set[Value]]:
    """The values that share a layout, and those that control flow passes on."""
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
    """The residual that a product is added to, if a norm or the end of a body follows."""
    if node.name not in ("dot_general", "shard_map") or not node.outputs or node.is_dead:
        return None
    if not is_float(node.output) or target.objection(node.origin, 0):
        return None
    if not set(target.axes) <= set(target.mesh_at(node.origin).auto_axes):
        return None
    for tail in tails(node.output, target.axes):
        if tail.residuals and tail.end not in seen:
            user = last_copy(tail.end, target.axes).only_user
            # At the end of a scan's body, the norm to look at is that of the old residual.
            normed = map(_source, tail.residuals) if user and user.name == "result" else [tail.end]
            if any(find_norm(value, target.axes) for value in normed):
                return tail.end
    return None


def _source(value: Value) -> Value:
    while value.node and value.node.name in PLACEMENTS:
        value = value.node.inputs[0]
    return value


def _make_whole(
    target: Target, value: Value, is_passed_on: bool
) -> tuple[Value, NamedSharding | None]:
    """The value's whole stand-in, and the sharding that split it if that is known."""
    node, ndim = value.node, len(value.shape)
    if node and node.name == "sharding_constraint":
        old = node.params["sharding"]
        if not isinstance(old, NamedSharding):
            return value, None
        if not (split := target.split_dims(layout_of(old.spec, old.mesh, ndim))):
            return value, None
        dims: list[Any] = list(target.whole(tuple(dimensions(old.spec, ndim))))
        dims = [P.UNCONSTRAINED if i in split and i < ndim - 1 else d for i, d in enumerate(dims)]
        whole = constraint(node.origin, node.inputs[0], NamedSharding(old.mesh, spec_of(dims)))
        replace(value, whole)
        return whole, old
    if is_passed_on or value.constant is not None or value.number is not None:
        return value, None
    if node and (node.name in _LINKS or node.name in ("dot_general", "broadcast_in_dim")):
        return value, None
    if node is None and not target.is_split(value):
        return value, None
    # Here the stream starts.
    origin = node.origin if node else min((u.origin for u in value.users), key=lambda o: o.order)
    mesh = target.mesh_at(origin)
    if not set(target.axes) <= set(mesh.auto_axes) or not value.users:
        return value, None
    split_as = target.sharding(origin, value.layout) if node is None and value.layout else None
    return _pin(target, origin, value), split_as


def _pin_last_norm(target: Target, program: Graph, stream: set[Value]) -> list[Value]:
    """A head that is split along the stream's last axis would split the stream, from its end."""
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
    whole = constraint(origin, value, target.sharding(origin, dims))
    replace(value, whole)
    return whole
