"""The all-reduces on arrays that are typed as unreduced, and in a partly manual shard_map."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jax_ext._primitive.global_arrays import PerRank, run
from jax_ext._primitive.per_axis import along, require_manual
from jax_ext._primitive.region import Region, Split, dimensions, spec_of
from jax_ext._primitive.workspace import region_for, require_open
from jax_ext._setup.mesh import Axes, size_of
from jax_ext._setup.workspace import Workspace
from jax_ext._spec import all_reduce_arguments as check
from jax_ext._spec.results import Normed, Quantised
from jax_ext._spec.unreduced import partial_sum, summed
from jax_ext._spec.values import as_array, floats


def by_leaves(op: PerRank, *, x: Any, ws: Workspace) -> Any:
    require_open(op.__name__, ws)

    def total(leaf: Any) -> Any:
        leaf = floats("x", leaf)
        region = region_for(op.__name__, ws, leaf)
        split = region.rows(leaf, leaf.ndim)
        if not region.global_axes:
            return summed(
                lambda x: run(op, region, {"x": x, "ws": ws}, {"x": split.spec}, split),
                leaf,
                ws._axes,
            )
        spec = _unreduced(op, region, leaf, split.spec)
        if others := spec.unreduced - set(ws._axes):
            split = Split(*(s.update(unreduced=others) for s in (split.spec, split.typed)))
        return run(op, region, {"x": leaf, "ws": ws}, {"x": spec}, split)

    return jax.tree.map(total, x)


def by_rows(op: PerRank, *, x: Any, ws: Workspace, **options: Any) -> Any:
    x = floats("x", x)
    region = region_for(op.__name__, ws, x)
    rows = split_rows(region, x, options, x.ndim - 1)
    if region.global_axes:
        spec = _unreduced(op, region, x, rows.spec)
    else:
        x, spec = partial_sum("x", x, ws._axes), rows.spec
    options, specs, results = split_epilogue(options, x, ws, region, rows)
    return run(op, region, options | {"x": x, "ws": ws}, specs | {"x": spec}, results)


def by_tokens(
    op: PerRank, *, expert_out: Any, rows: Any, gates: Any, shared: Any, ws: Any, **options: Any
) -> Any:
    """Any token may name any row of `expert_out`, so that is whole."""
    require_open(op.__name__, ws)
    expert_out, rows, gates, shared, x = check.experts(expert_out, rows, gates, shared, ws._axes)
    region = region_for(op.__name__, ws, gates)
    require_manual(op, region, "experts")
    tokens = split_rows(region, gates, options, gates.ndim - 1)
    options, specs, results = split_epilogue(options | {"shared": shared}, x, ws, region, tokens)
    arrays = {"expert_out": expert_out, "rows": rows, "gates": gates}
    specs |= {"rows": tokens.spec, "gates": tokens.spec}
    return run(op, region, options | arrays | {"ws": ws}, specs, results)


def by_shards(op: PerRank, *, x: Any, ws: Workspace, axis: int) -> Any:
    """Every dimension stays split over the other axes, but for the one that is scattered."""
    x = floats("x", x)
    require_manual(op, region_for(op.__name__, ws, x), "partial sum")
    return along(op, partial_sum("x", x, ws._axes), ws, check.axis_of(x, axis))


def _unreduced(op: PerRank, region: Region, x: Array, spec: PartitionSpec) -> PartitionSpec:
    """`spec`, for a global `x` of which each rank holds a partial sum."""
    kind, axes = jax.typeof(x), region.global_axes
    own = kind.sharding.spec
    needed = {axis for axis in axes if region.mesh.shape[axis] > 1} or set(axes)
    if not needed <= own.unreduced or kind.sharding.mesh.shape != region.mesh.shape:
        raise ValueError(
            f"{op.__name__} communicates over the axes {axes}, which are not manual here, and x is "
            f"{kind}, which is not unreduced over them. Call it inside jax.shard_map, or on "
            f"Explicit axes make x with out_sharding=P(..., unreduced={set(axes)})."
        )
    if (how := getattr(own, "unreduced_kind", None)) and how.name != "sum":
        raise TypeError(f"x is an unreduced {how.name}, which a sum would not complete.")
    if manual := kind.manual_axis_type.unreduced:
        raise TypeError(f"x is unreduced over {tuple(manual)} too. Sum it there first.")
    lying: PartitionSpec = own.update(partitions=spec.partitions, reduced=frozenset())
    return lying


def split_rows(region: Region, x: Array, options: dict[str, Any], ndim: int) -> Split:
    """How the first `ndim` axes lie. A rank with its own residual has a shard of the first."""
    rows = region.rows(x, max(ndim, 0))
    if (
        region.global_axes
        or ndim < 1
        or not check.flag("scatter_residual", options.get("scatter_residual", False))
    ):
        return rows
    return _with_first(rows, lambda _: ())


def split_epilogue(
    options: dict[str, Any], total: check.Rows, ws: Workspace, region: Region, rows: Split
) -> tuple[dict[str, Any], dict[str, PartitionSpec], Any]:
    """The options, the specs of those that are split, and how the results lie."""
    own = check.own_rows(total, options.get("scatter_residual", False), ws.size)
    if own is total or not region.global_axes:
        return *_options(options, total.shape, own.shape, rows), rows
    options, specs = _options(options, total.shape, total.shape, rows)
    shards = _with_first(rows, lambda axes: axes + region.global_axes)
    check.shard_length(total.shape, 0, size_of(region.mesh, dimensions(shards.spec, total.ndim)[0]))
    specs |= {"residual": shards.spec} if "residual" in specs else {}
    if "format" in options:
        return options, specs, Quantised._make((rows, rows, shards, rows))
    return options, specs, Normed._make((rows, shards))


def _with_first(split: Split, change: Callable[[Axes], Axes]) -> Split:
    specs = (dimensions(spec, 1) for spec in (split.spec, split.typed))
    return Split(*(spec_of([change(first), *others]) for first, *others in specs))


def _options(
    options: dict[str, Any], shape: tuple[int, ...], residual: tuple[int, ...], rows: Split
) -> tuple[dict[str, Any], dict[str, PartitionSpec]]:
    """Whatever its name, an array with rows is like x, and any other serves every row."""
    arrays = {
        name: as_array(name, value)
        for name, value in options.items()
        if isinstance(value, Array | np.ndarray | list | tuple)
    }
    with_rows = [name for name, array in arrays.items() if array.ndim > 1 and array.size != 1]
    for name in with_rows:
        if arrays[name].shape != (wanted := residual if name == "residual" else shape):
            raise ValueError(
                f"{name} has shape {arrays[name].shape}: it must be {wanted} if it has an entry "
                f"for each row, and else {shape[-1:]}"
            )
    return options | arrays, dict.fromkeys(with_rows, rows.spec)
