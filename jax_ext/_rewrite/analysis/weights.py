"""Follows a matmul's operand back to the array in memory that our kernel could read."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax_ext._rewrite.analysis.patterns import (
    ELEMENTWISE,
    PLACEMENTS,
    RESHAPES,
    SLICES,
    aligned_shape,
    is_float,
    is_reshape,
    squeezed,
    widens,
)
from jax_ext._rewrite.analysis.views import Factor, View, keeps_order, permutation_of
from jax_ext._rewrite.ir.graph import Graph, Node, Sharding, Value, crossings
from jax_ext._rewrite.ir.op import Scan, ShardMap
from jax_ext._rewrite.ir.sharding import unsharded, varying

_CHEAP = ELEMENTWISE | PLACEMENTS | RESHAPES | SLICES | {"lt", "Count", "Layer"}
_MAX_STEPS = 32


@dataclass(frozen=True)
class Channels:
    """A scale or a bias: a value, and the dimensions of its user that it spans, in their order."""

    value: Value
    dims: tuple[int, ...]
    part: tuple[range, ...] = ()  # Along each of those dimensions, if only a slice is meant.


@dataclass(frozen=True)
class Stored:
    """The operand is `view` of `source`, cast through `dtypes` and multiplied by `scale`."""

    source: Value
    sharding: Sharding | None  # The source's, if that is known.
    view: View
    dtypes: frozenset[Any]
    # The scans round the matmul that the source is outside of, the outermost first.
    scans: tuple[Node, ...] = ()
    # What picks `view.layer`: a scan's iteration, or a start of a `dynamic_slice`.
    layer: Node | Value | None = None
    scale: Channels | None = None


class Shards(NamedTuple):
    """How ranks share the source of a view."""

    parts: dict[Factor, int]  # Into which each factor is cut, in the source's order.
    dims: Sharding  # Of the source.


def shards_of(stored: Stored, sharding: Sharding, mesh: Any) -> Shards | None:
    """If the view has this sharding. None if no sharding of the source gives each rank its part."""
    view, shape = stored.view, stored.source.shape
    factors = [*view.factors(), *view.fixed, *filter(None, [view.layer])]
    parts = dict.fromkeys(sorted(factors, key=lambda factor: factor.order), 1)
    dims = list(unsharded(len(shape)))
    for run, axes in zip(view.dims, sharding, strict=True):
        count = math.prod(mesh.shape.get(axis, 1) for axis in axes)
        is_outermost = run and run[0].length * run[0].stride == shape[run[0].axis]
        if axes and is_outermost and not run[0].size % count:
            dims[run[0].axis], parts[run[0]] = axes, count
        elif count > 1:
            return None
    return Shards(parts, tuple(dims))


class Memory:
    """Says where a program's values lie."""

    def __init__(self, program: Graph) -> None:
        self._owners = {
            value: node
            for _, node in program.walk()
            for body in node.bodies
            for value in body.inputs
        }

    def stored(self, value: Value) -> Stored | None:
        """None if the value is computed, and so would have to be written out for our kernel."""
        steps: list[tuple[Node, Value]] = []
        while (node := value.node) and len(steps) < _MAX_STEPS:
            if not node.inputs or node.bodies or node.op.is_kernel:
                return None
            if node.name == "optimization_barrier":  # It only keeps XLA from moving them.
                value = node.inputs[node.outputs.index(value)]
                continue
            steps.append((node, value))
            value = max(node.inputs, key=_spread) if node.name == "mul" else node.inputs[0]
        found = None if value.node or value.constant is not None else self._input(value)
        for node, result in reversed(steps):
            found = found and _after(found, node, result, value)
            value = result
        return found

    def stack_of(self, value: Value) -> tuple[Node, Value] | None:
        """The scan of which the value is one iteration's input, and the stack of them all."""
        scan = self._owners.get(value)
        if not scan or not isinstance(scan.op, Scan):
            return None
        place = scan.bodies[0].inputs.index(value)
        return (scan, scan.inputs[place]) if place >= scan.op.consts + scan.op.carries else None

    def outside(self, value: Value) -> Value:
        """The operand of the shard_map of which the value is a shard, or else the value."""
        while (owner := self._owners.get(value)) and isinstance(owner.op, ShardMap):
            value = owner.inputs[owner.bodies[0].inputs.index(value)]
        return value

    def constant_of(self, value: Value) -> Any:
        """Its array, if it is a constant here, or one that a scan or a shard_map is given whole."""
        while (owner := self._owners.get(value)) and isinstance(owner.op, Scan | ShardMap):
            place = owner.bodies[0].inputs.index(value)
            varies = isinstance(owner.op, Scan) and place >= owner.op.consts
            if varies or owner.inputs[place].shape != value.shape:
                return None
            value = owner.inputs[place]
        return value.constant

    def carried(self, value: Value) -> Value | None:
        """If it is a scan's carry, in the body or after the loop, what the body hands on as it."""
        scan = value.node or self._owners.get(value)
        if not scan or not isinstance(scan.op, Scan):
            return None
        (body,), count = scan.bodies, scan.op.carries
        carries = scan.outputs[:count] if value.node else scan.op.carries_in(body.inputs)
        return body.result.inputs[carries.index(value)] if value in carries else None

    def is_counter(self, value: Value) -> bool:
        """Whether it is the index that a pass has given a scan's body, which is always in range."""
        following = None if (value := self.outside(value)).node else self.carried(value)
        return bool(following and following.node and following.node.name == "Count")

    def owner_of(self, body: Graph) -> Node | None:
        return self._owners.get(body.inputs[0]) if body.inputs else None

    def _input(self, value: Value) -> Stored | None:
        own = _itself(value, value.sharding)
        if not (owner := self._owners.get(value)):
            return own
        if isinstance(owner.op, ShardMap):
            return self._in_shard_map(owner, own)
        outer, *later = (source for source, to in crossings(owner) if to is value)
        is_stacked = bool(self.stack_of(value))
        found = self.stored(outer) if all(each is value for each in later) else None
        if not isinstance(owner.op, Scan) or not (found or is_stacked):
            # A loop's operand is in memory, whatever made it.
            is_direct = found and found.source.shape == value.shape and found.view.keeps_order
            return _itself(value, found.sharding) if found and is_direct else own
        if (
            not found
            or found.scale
            or isinstance(found.layer, Value)
            or (is_stacked and found.layer)
        ):
            found = _itself(outer, outer.sharding)
        found = dataclasses.replace(found, scans=(*found.scans, owner))
        if not is_stacked:
            return found
        view = found.view.indexed(0)
        view = view and view.reshaped(value.shape)
        layer = owner if view and view.layer else None
        return dataclasses.replace(found, view=view, layer=layer) if view else None

    def _in_shard_map(self, owner: Node, own: Stored) -> Stored | None:
        """XLA fuses across its edge, so an operand that it slices or casts is not in memory."""
        found = self.stored(owner.inputs[owner.bodies[0].inputs.index(own.source)])
        is_direct = found and found.view.keeps_order and len(found.dtypes) == 1 and not found.scale
        return dataclasses.replace(own, sharding=None) if is_direct else None


def _itself(value: Value, sharding: Sharding | None) -> Stored:
    return Stored(value, sharding, View.of(value.shape), frozenset({value.dtype}))


def _after(found: Stored, node: Node, result: Value, before: Value) -> Stored | None:
    found = dataclasses.replace(found, dtypes=found.dtypes | {result.dtype})
    if node.name == "mul":
        scale = channels_in(node.inputs[node.inputs[0] is before], result.shape)
        is_scaled = scale and not found.scale and before.shape == result.shape
        return dataclasses.replace(found, scale=scale) if is_scaled else None
    if scale := found.scale:
        permutation = permutation_of(node) or range(len(before.shape))
        dims = tuple(list(permutation).index(dim) for dim in scale.dims)
        moves = node.name == "transpose" or (keeps_order(node) and before.shape == result.shape)
        if not moves or list(dims) != sorted(dims):
            return None
        found = dataclasses.replace(found, scale=Channels(scale.value, dims))
    if node.name == "dynamic_slice":
        return _indexed(found, node)
    view = found.view.after(node, result)
    return dataclasses.replace(found, view=view) if view else None


def _indexed(found: Stored, node: Node) -> Stored | None:
    (array, *starts), layer = node.inputs, found.layer
    view: View | None = found.view
    for dim, (start, length) in enumerate(zip(starts, node.output.shape, strict=True)):
        if length == (size := array.shape[dim]):
            continue
        while start.node and start.node.name == "pvary":  # It only takes the array's type.
            start = start.node.inputs[0]
        if start.number is not None:
            view = view and view.sliced(dim, min(max(int(start.number), 0), size - length), length)
        elif length == 1 and is_parameter(start) and not varying(start.aval):
            view, layer = view and view.indexed(dim), start
        else:
            return None
    return dataclasses.replace(found, view=view, layer=layer) if view else None


def _spread(value: Value) -> int:
    """How many elements it had before any broadcast."""
    return _unbroadcast(value)[0].size


def _unbroadcast(value: Value) -> tuple[Value, tuple[int, ...]]:
    """The earliest value that broadcasts to this one, and the shape in which it does."""
    shape = value.shape
    while (node := value.node) and len(node.inputs) == 1 and is_float(node.inputs[0]):
        earlier = node.inputs[0]
        if node.name == "broadcast_in_dim" and not is_reshape(node):
            if shape != value.shape or not (aligned := aligned_shape(node)):
                break
            shape = aligned
        elif not (
            keeps_order(node) and widens(node) and squeezed(earlier.shape) == squeezed(value.shape)
        ):
            break
        value = earlier
    return value, shape


def channels_in(operand: Value, shape: tuple[int, ...]) -> Channels | None:
    """The operand of an elementwise op on `shape`, if it is made of the program's parameters."""
    value, aligned = _unbroadcast(operand)
    if len(aligned) not in (0, len(shape)) or not is_float(value) or not is_parameter(value):
        return None
    return Channels(value, tuple(dim for dim, size in enumerate(aligned) if size != 1))


def is_parameter(value: Value) -> bool:
    """Whether a few cheap steps give it from the graph's inputs, so that it waits for no matmul."""
    steps = [value.node] if value.node else []
    for node in steps:
        if len(steps) > _MAX_STEPS or (node.name not in _CHEAP and node.name != "AllGather"):
            return False
        steps += dict.fromkeys(v.node for v in node.inputs if v.node and v.node not in steps)
    return True
