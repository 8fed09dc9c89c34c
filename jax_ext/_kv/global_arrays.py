"""`send_kv` and `recv_kv` on the global cache, and in a partly manual shard_map."""

from typing import Any

import jax
from jax.sharding import PartitionSpec

from jax_ext._kv.indices import page_list, request_id
from jax_ext._kv.layout import KVLayout, checked_leaves, partition_specs, require_placed
from jax_ext._primitive.global_arrays import PerRank, run
from jax_ext._primitive.region import WHOLE, Region, Split, dimensions, region_of, spec_of
from jax_ext._setup.mesh import parts


def on_cache(
    op: PerRank, layout: KVLayout, *, cache: Any, pages: Any, request: Any, **settings: Any
) -> Any:
    name = op.__name__
    indices = {"pages": page_list(name, "pages", pages), "request": request_id(name, request)}
    region = region_of(name, layout._mesh, layout._axes, [*jax.tree.leaves(cache), 0][0])
    arrays = checked_leaves(name, cache, layout, local=not region.global_axes)
    if not any(isinstance(array, jax.core.Tracer) for array in arrays) and region.global_axes:
        require_placed(name, cache, layout)
    splits = []
    described = jax.tree.leaves(partition_specs(layout)), layout._description["leaves"]
    for array, spec, leaf in zip(arrays, *described, strict=True):
        dims = dimensions(spec, array.ndim)
        spec = spec_of(region.global_axes if axes else () for axes in dims)
        _require_typed(f"{name}: {leaf['name']}", region, array, spec)
        splits.append(Split(spec, region.rows(array, array.ndim).typed))
    specs = dict.fromkeys(indices, PartitionSpec())
    specs["cache"] = layout._tree.unflatten(split.spec for split in splits)
    results = layout._tree.unflatten(splits), WHOLE
    return run(op, region, settings | indices | {"cache": cache}, specs, results)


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
