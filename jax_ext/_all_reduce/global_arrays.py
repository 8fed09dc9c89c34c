"""The all-reduces on arrays that are typed as unreduced, and in a partly manual shard_map."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jax_ext._primitive.global_arrays import PerRank, run
from jax_ext._primitive.region import Region, Split, dimensions, spec_of
from jax_ext._primitive.workspace import region_for, require_open
from jax_ext._setup.workspace import Workspace
from jax_ext._spec import all_reduce_arguments as check
from jax_ext._spec.unreduced import summed, term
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
    rows = region.rows(x, max(x.ndim - 1, 0))
    if region.global_axes:
        spec = _unreduced(op, region, x, rows.spec)
    else:
        x, spec = term("x", x, ws._axes), rows.spec
    options, specs = _options(options, x.shape, rows)
    return run(op, region, options | {"x": x, "ws": ws}, specs | {"x": spec}, rows)


def by_tokens(
    op: PerRank, *, expert_out: Any, rows: Any, gates: Any, shared: Any, ws: Any, **options: Any
) -> Any:
    """Any token may name any row of `expert_out`, so that is whole."""
    require_open(op.__name__, ws)
    expert_out, rows, gates, shared, x = check.experts(expert_out, rows, gates, shared, ws._axes)
    region = region_for(op.__name__, ws, gates)
    _require_manual(op, region, "experts")
    tokens = region.rows(gates, gates.ndim - 1)
    options, specs = _options(options | {"shared": shared}, x.shape, tokens)
    arrays = {"expert_out": expert_out, "rows": rows, "gates": gates}
    specs |= {"rows": tokens.spec, "gates": tokens.spec}
    return run(op, region, options | arrays | {"ws": ws}, specs, tokens)


def by_parts(op: PerRank, *, x: Any, ws: Workspace, axis: int) -> Any:
    """Every dimension stays split over the other axes, but for the one that is joined."""
    x, axis = check.part_and_axis(x, axis)
    region = region_for(op.__name__, ws, x)
    _require_manual(op, region, "part")
    split = region.rows(x, x.ndim)
    specs = (dimensions(spec, x.ndim) for spec in (split.spec, split.typed))
    split = Split(*(spec_of([*dims[:axis], (), *dims[axis + 1 :]]) for dims in specs))
    return run(op, region, {"x": x, "ws": ws, "axis": axis}, {"x": split.spec}, split)


def _require_manual(op: PerRank, region: Region, operand: str) -> None:
    if region.global_axes:
        raise ValueError(
            f"{op.__name__} takes each rank's own {operand}, and the axes {region.global_axes} are "
            "not manual here. Call it inside jax.shard_map."
        )


def _unreduced(op: PerRank, region: Region, x: Array, spec: PartitionSpec) -> PartitionSpec:
    """`spec`, for a global `x` of which each rank holds a term."""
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


def _options(
    options: dict[str, Any], shape: tuple[int, ...], rows: Split
) -> tuple[dict[str, Any], dict[str, PartitionSpec]]:
    """Whatever its name, an array with rows is like x, and any other serves every row."""
    arrays = {
        name: as_array(name, value)
        for name, value in options.items()
        if isinstance(value, Array | np.ndarray | list | tuple)
    }
    with_rows = [name for name, array in arrays.items() if array.ndim > 1 and array.size != 1]
    for name in with_rows:
        if arrays[name].shape != shape:
            raise ValueError(
                f"{name} has shape {arrays[name].shape}: it must be {shape} if it has an entry for "
                f"each row, and else {shape[-1:]}"
            )
    return options | arrays, dict.fromkeys(with_rows, rows.spec)
