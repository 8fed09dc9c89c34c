"""The matmul ops on global arrays.

A row-parallel weight is split along its first contracted axis, and any other weight along its
first output axis. Either way a rank holds one contiguous run of the matrix's K or N. Experts are
split in the same way, by neuron, so every rank has a part of each.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jax_ext._all_reduce.global_arrays import split_epilogue, split_rows
from jax_ext._primitive.global_arrays import PerRank, run
from jax_ext._primitive.region import Region, Split, dimensions, spec_of
from jax_ext._primitive.workspace import region_for, require_open
from jax_ext._setup.mesh import size_of
from jax_ext._setup.workspace import Workspace
from jax_ext._spec import chain_arguments as check
from jax_ext._spec.all_reduce_arguments import shard_length
from jax_ext._spec.stages import Experts, RowParallel, Stage, Summing, Weight, with_weights
from jax_ext._spec.values import as_array, as_int32, floats
from jax_ext._spec.weight_arguments import contracted, k_shape, n_shape


def by_factors(op: PerRank, *, x: Any, w: Any, ws: Workspace, **options: Any) -> Any:
    """For the ops that are one row-parallel matmul."""
    require_open(op.__name__, ws)
    x = floats("x", x)
    (stage,) = _checked(x, [RowParallel(w)], None)
    region, leading = region_for(op.__name__, ws, x), check.leading_shape(x, stage.weights[0])
    rows = split_rows(region, x, options, len(leading))
    hidden = math.prod(n_shape(stage.weights[0]))
    total = jax.ShapeDtypeStruct((*leading, hidden), x.dtype)
    options, specs, results = split_epilogue(options, total, ws, region, rows)
    x, x_spec = _input(region, x, stage, rows)
    w, w_spec = _weight("w", region, w, stage.weights[0], row_parallel=True)
    arguments = options | {"x": x, "w": w, "ws": ws}
    return run(op, region, arguments, specs | {"x": x_spec, "w": w_spec}, results)


def by_stages(op: PerRank, *, x: Any, stages: Sequence[Stage], ws: Workspace, residual: Any) -> Any:
    require_open(op.__name__, ws)
    x = floats("x", x)
    checked = _checked(x, stages, residual)
    region, ndim = (
        region_for(op.__name__, ws, x),
        len(check.leading_shape(x, checked[0].weights[0])),
    )
    if _ranks(region) > 1:
        _require_alternation(checked)
    rows = region.rows(x, ndim)
    x, x_spec = _input(region, x, checked[0], rows)
    names = (f"stages[{i}]" for i in itertools.count())
    split = functools.partial(_stage, region, rows.spec)
    own, own_specs = zip(*map(split, names, stages, checked), strict=True)
    specs = {"x": x_spec, "stages": own_specs} | (
        {} if residual is None else {"residual": rows.spec}
    )
    columns = Split(*(_then_split(region, spec, ndim) for spec in (rows.spec, rows.typed)))
    results = rows if isinstance(stages[-1], Summing) else columns, rows
    return run(op, region, {"x": x, "stages": own, "ws": ws, "residual": residual}, specs, results)


def _ranks(region: Region) -> int:
    return size_of(region.mesh, region.global_axes)


def _then_split(region: Region, spec: PartitionSpec, ndim: int) -> PartitionSpec:
    """`ndim` dimensions as `spec` has them, and then one that the group's ranks split."""
    return spec_of([*dimensions(spec, ndim), region.global_axes])


def _checked(x: Array, stages: Sequence[Stage], residual: Any) -> Sequence[Stage]:
    """Checks the global shapes. It does so on blanks, since a sharded array may not reshape."""

    def blank(leaf: Any) -> Any:
        if not isinstance(leaf, Array | np.ndarray):
            return leaf
        return jnp.zeros(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))

    checked: Sequence[Stage] = jax.eval_shape(
        lambda: check.chain(*jax.tree.map(blank, (x, stages, residual))).stages
    )
    return checked


def _require_alternation(stages: Sequence[Stage]) -> None:
    for i, (before, stage) in enumerate(itertools.pairwise(stages)):
        if isinstance(before, Summing) == isinstance(stage, RowParallel):
            gives, takes = (
                ("whole", "split") if isinstance(stage, RowParallel) else ("split", "whole")
            )
            raise ValueError(
                f"stages[{i}] leaves rows that are {gives}, and stages[{i + 1}] takes rows that "
                f"are {takes}. On global arrays every other stage must be RowParallel, and Experts "
                "both takes and leaves whole rows. Make two "
                "calls, or call matmul_chain inside jax.shard_map."
            )


def _input(region: Region, x: Array, first: Stage, rows: Split) -> tuple[Array, PartitionSpec]:
    """`x`, ending with the first weight's contracted axes, and its spec."""
    leading = check.leading_shape(x, first.weights[0])
    if not isinstance(first, RowParallel):
        return x, rows.spec
    shard_length(x.shape, len(leading), _ranks(region))
    x = x.reshape(*leading, *k_shape(first.weight))
    return x, _then_split(region, rows.spec, len(leading))


def _stage(
    region: Region, rows: PartitionSpec, name: str, given: Stage, checked: Stage
) -> tuple[Stage, Stage]:
    """The stage for a rank's shards, and the same stage with a spec in place of each array."""
    last = len(given.weights) - 1 if isinstance(given, Summing) else None
    has_experts = isinstance(given, Experts)
    pairs = [
        _weight(f"{name}: w", region, *pair, row_parallel=i == last, has_experts=has_experts)
        for i, pair in enumerate(zip(given.weights, checked.weights, strict=True))
    ]
    if isinstance(given, Summing) and (norm := given.norm) is not None:
        roles = [r for r in ("weight", "norm_bias", "post_weight") if getattr(norm, r) is not None]
        arrays: Any = {role: as_array(role, getattr(norm, role)) for role in roles}
        norm = dataclasses.replace(norm, **arrays, layer=_layer(norm.layer))
        given = dataclasses.replace(given, norm=norm)
    specs = jax.tree.map(lambda _: PartitionSpec(), given)
    if isinstance(given, Experts):
        assert isinstance(checked, Experts)
        own, own_specs = _routing(name, region, rows, given, checked)
        given, specs = dataclasses.replace(given, **own), dataclasses.replace(specs, **own_specs)
    weights, weight_specs = map(list, zip(*pairs, strict=True))
    return with_weights(given, weights), with_weights(specs, weight_specs)


def _routing(
    name: str, region: Region, rows: PartitionSpec, given: Experts, checked: Experts
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The stage's other fields for a rank, and their specs."""
    if given.first_expert is not None or isinstance(checked.shared, jax.ShapeDtypeStruct):
        raise ValueError(
            f"{name} has a first_expert, or partial sums for shared. Those belong to one rank: "
            "call matmul_chain inside jax.shard_map."
        )
    if given.top_k is None:
        own = {"ids": as_int32("ids", given.ids), "gates": as_array("gates", given.gates)}
    else:
        own = {"logits": as_array("logits", given.logits)}
    specs: dict[str, Any] = dict.fromkeys(own, rows)
    if given.shared is None:
        return own, specs
    gated, down = checked.shared
    pairs = [
        (None, None)
        if w is None
        else _weight(f"{name}: shared", region, w, view, row_parallel=i == 2)
        for i, (w, view) in enumerate(
            zip(given.shared, (gated.gate, gated.up, *down.weights), strict=True)
        )
    ]
    weights, weight_specs = zip(*pairs, strict=True)
    return own | {"shared": weights}, specs | {"shared": weight_specs}


def _layer(index: Any) -> Array | None:
    return None if index is None else as_int32("layer", index)


def _weight(
    name: str,
    region: Region,
    given: Any,
    checked: Weight,
    *,
    row_parallel: bool,
    has_experts: bool = False,
) -> tuple[Any, Any]:
    """The weight for a rank's shard, and the same weight with a spec in place of each array."""
    k_axes, ranks, shape = contracted(checked), _ranks(region), checked.array.shape
    stored = [a for a in range(len(shape)) if checked.layer is None or a != checked.layer_axis]
    viewed = [a for a, entry in zip(stored, checked.index, strict=True) if isinstance(entry, tuple)]
    outputs = [axis for i, axis in enumerate(viewed) if i not in k_axes]
    axis = viewed[k_axes[0]] if row_parallel else outputs[has_experts]
    if shape[axis] % ranks:
        raise ValueError(
            f"{name} has shape {shape}, and {ranks} ranks cannot share axis {axis} equally: pad it "
            f"to a multiple of {ranks}"
        )
    if ranks > 1 and checked.index[stored.index(axis)] != (0, shape[axis]):
        raise ValueError(
            f"{name}'s index takes a slice of axis {axis}, which the ranks split. Give the parts "
            "an axis of their own, as in [D, 2, F], or make the call inside jax.shard_map."
        )
    spec = _then_split(region, PartitionSpec(), axis)
    if not isinstance(given, Weight):
        return as_array(name, given), spec

    arrays: Any = {"array": as_array(name, given.array), "layer": _layer(given.layer)}
    specs: Any = {"array": spec, "layer": None if given.layer is None else PartitionSpec()}
    for role in ("scale", "bias"):
        if (value := getattr(given, role)) is not None:
            arrays[role] = as_array(role, value, getattr(checked, role).dtype)
            first = arrays[role].ndim - len(outputs)
            whole = row_parallel or first < 0
            specs[role] = (
                PartitionSpec()
                if whole
                else _then_split(region, PartitionSpec(), first + has_experts)
            )
    # A slice that is all of an axis stays right for a shard, since slices are clipped.
    given = dataclasses.replace(given, index=checked.index)
    return dataclasses.replace(given, **arrays), dataclasses.replace(given, **specs)
