"""Ops that take each rank's own array, in a shard_map that leaves other mesh axes automatic."""

from typing import Any

from jax import Array

from jax_ext._primitive.global_arrays import PerRank, run
from jax_ext._primitive.region import Region, Split, dimensions, spec_of
from jax_ext._primitive.workspace import region_for
from jax_ext._setup.workspace import Workspace


def along(op: PerRank, x: Array, ws: Workspace, axis: int) -> Any:
    """Every dimension but `axis` stays split over the other mesh axes."""
    region = region_for(op.__name__, ws, x)
    require_manual(op, region, "part")
    split = region.rows(x, x.ndim)
    specs = (dimensions(spec, x.ndim) for spec in (split.spec, split.typed))
    split = Split(*(spec_of([*dims[:axis], (), *dims[axis + 1 :]]) for dims in specs))
    return run(op, region, {"x": x, "ws": ws, "axis": axis}, {"x": split.spec}, split)


def require_manual(op: PerRank, region: Region, operand: str) -> None:
    if region.global_axes:
        raise ValueError(
            f"{op.__name__} takes each rank's own {operand}, and the axes {region.global_axes} are "
            "not manual here. Call it inside jax.shard_map."
        )
