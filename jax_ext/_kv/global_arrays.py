"""`send_kv` and `recv_kv` on the global cache, and in a partly manual shard_map."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jax_ext._kv.indices import Entries, entries_of
from jax_ext._kv.layout import KVLayout, checked_leaves, replica_axes, require_placed, spec_for
from jax_ext._primitive.global_arrays import PerRank, run
from jax_ext._primitive.region import WHOLE, Region, Split, dimensions, region_of, spec_of
from jax_ext._setup.mesh import parts, size_of


def on_cache(
    op: PerRank, layout: KVLayout, *, cache: Any, pages: Any, request: Any, **settings: Any
) -> Any:
    name, side = op.__name__, layout._description
    region = region_of(name, layout._mesh, layout._axes, [*jax.tree.leaves(cache), 0][0])
    across = tuple(a for a in replica_axes(region.mesh, layout._axes) if a in region.made_manual)
    replicas = size_of(region.mesh, across)
    to, metadata = settings.pop("to", None), settings.pop("metadata", None)
    entries = entries_of(name, pages, request, to, replicas, metadata)
    indices = {key: value for key, value in entries._asdict().items() if value is not None}
    ranks = 1 if region.global_axes else side["ranks"]
    shared = max(side["replicas"] // replicas, 1)
    arrays = checked_leaves(name, cache, layout, ranks=ranks, replicas=shared)
    if not any(isinstance(array, jax.core.Tracer) for array in arrays) and region.global_axes:
        require_placed(name, cache, layout)
    if not entries.request.size:  # XLA can crash on a shard_map with an empty result.
        return cache, jnp.asarray(entries.request)
    splits = []
    for array, leaf in zip(arrays, side["leaves"], strict=True):
        spec = spec_for(leaf, region.global_axes, across)
        _require_typed(f"{name}: {leaf['name']}", region, array, spec)
        splits.append(Split(spec, region.rows(array, array.ndim).typed))
    status = WHOLE
    if across:
        page = list(side["leaves"][0]["shape"]).index("page")
        typed = dimensions(splits[0].typed, arrays[0].ndim)[page]
        op, status = _in_replica(op), Split(spec_of([across]), spec_of([typed]))
    specs = dict.fromkeys(indices, status.spec)
    specs["cache"] = layout._tree.unflatten(split.spec for split in splits)
    results = layout._tree.unflatten(splits), status
    return run(op, region, settings | indices | {"cache": cache}, specs, results)


@functools.cache
def _in_replica(op: PerRank) -> PerRank:
    """`op` for a replica's own row of the arrays that have an axis of replicas."""

    def on_row(**arguments: Any) -> Any:
        rows = {name: arguments[name][0] for name in Entries._fields if name in arguments}
        cache, status = op(**arguments | rows)
        return cache, status[None]

    return on_row


def _require_typed(name: str, region: Region, array: Any, spec: PartitionSpec) -> None:
    """Raises if Explicit axes say that the array lies elsewhere. jit would copy the whole pool."""
    own = jax.typeof(array).sharding
    if own.mesh.empty or any(own.mesh.shape[axis] > 1 for axis in own.mesh.auto_axes):
        return
    pairs = zip(dimensions(own.spec, array.ndim), dimensions(spec, array.ndim), strict=True)
    if any(parts(own.mesh, has) != parts(region.mesh, wanted) for has, wanted in pairs):
        raise ValueError(
            f"{name} is {jax.typeof(array)}, but this side's layout has {spec}. Pass this side's "
            "cache, or reshard it first."
        )
