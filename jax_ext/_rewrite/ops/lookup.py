"""A lookup of whole rows in a table, as JAX spells it, and a rank's partial sum for it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_ext._rewrite.ir.graph import Node
from jax_ext._rewrite.ir.op import PerRank
from jax_ext._setup.workspace import Workspace

_MODES = lax.GatherScatterMode


class Lookup(NamedTuple):
    """The node's first input is the table, and its second has the ids."""

    column: int | None  # Of the ids, along the last axis. None for a single id with no such axis.
    keeps_axis: bool  # The result has the table's first axis, with size 1.
    fill: str | None  # For an id out of range, as text so that NaN equals itself. None clamps.


def indexed_dims(node: Node) -> list[int]:
    """Those of the table from which the node takes a part."""
    sizes = zip(node.params["slice_sizes"], node.inputs[0].shape, strict=True)
    return [i for i, (taken, size) in enumerate(sizes) if taken < size]


def as_lookup(node: Node) -> Lookup | None:
    """For a `gather` or a `dynamic_slice`. The start of a whole axis is clamped to 0."""
    if tuple(node.params["slice_sizes"]) != (1, *node.inputs[0].shape[1:]):
        return None
    if node.name == "dynamic_slice":
        return Lookup(None, True, None)
    numbers, mode = node.params["dimension_numbers"], node.params["mode"]
    starts, collapsed = tuple(numbers.start_index_map), tuple(numbers.collapsed_slice_dims)
    trailing = tuple(range(len(node.inputs[1].shape) - 1, len(node.output.shape)))
    if numbers != lax.GatherDimensionNumbers(trailing, collapsed, starts):
        return None
    if 0 not in starts or collapsed not in ((), (0,)):
        return None
    if mode == _MODES.FILL_OR_DROP and starts == (0,):
        return Lookup(0, not collapsed, repr(complex(node.params["fill_value"]).real))
    clamps = mode in (_MODES.CLIP, _MODES.PROMISE_IN_BOUNDS)
    return Lookup(starts.index(0), not collapsed, None) if clamps else None


@dataclass(frozen=True)
class LocalLookup(PerRank):
    """The rows that this rank holds, and zeros for the others."""

    lookup: Lookup
    axes: tuple[Any, ...]  # That shard the table's rows.
    dtype: Any

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        (table, ids), lookup = shards, self.lookup
        ids = ids if lookup.column is None else ids[..., lookup.column]
        ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
        clamped = ids.clip(0, ws.size * len(table) - 1)
        local = clamped.astype(jnp.int32) - lax.axis_index(self.axes) * len(table)
        rows = jnp.take(table, local, axis=0, mode="clip").astype(self.dtype)
        rows = jnp.expand_dims(rows, ids.ndim) if lookup.keeps_axis else rows
        columns = range(ids.ndim, rows.ndim)
        if lookup.fill is not None:
            rows = jnp.where(lax.expand_dims(ids == clamped, columns), rows, float(lookup.fill))
        is_own = lax.expand_dims((local >= 0) & (local < len(table)), columns)
        return [jnp.where(is_own, rows, -0.0)[None]]  # Adding -0.0 changes no number.
