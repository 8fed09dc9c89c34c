"""The one place that chooses between our GEMM and XLA's, for the ops and for `jx.jit`."""

import math
from typing import Any

import jax.numpy as jnp

from jax_ext._matmul.geometry import geometry_of
from jax_ext._primitive.shots import shots_for
from jax_ext._runtime import Chain, JaxDevice, machine_of, ordinal_of, region_bytes
from jax_ext._setup.group import Group
from jax_ext._spec.chain_arguments import columns_of
from jax_ext._spec.stages import ColumnParallel, Experts, Ragged, Stage, Summing
from jax_ext._spec.weight_arguments import n_shape, view_shape

# By compute capability. Only Hopper's tensor cores are used well beyond 16 rows.
_MAX_ROWS = {90: Chain.MAX_ROWS, 100: 16}
_MAX_ROWS_WITH_EXPERTS = {Experts: Chain.MAX_ROUTED_ROWS, Ragged: Chain.MAX_POSITIONS}
# In weights of a stage on a rank.
_MIN_QUANTISED_ALONE = 8 << 20
_MIN_ON_ONE_RANK, _MIN_ON_ONE_RANK_MANY_ROWS = 2 << 20, 16 << 20


def _max_rows(device: JaxDevice) -> int:
    """A GPU can also run a build for an older one, which lacks the kernel."""
    if not (machine := machine_of(device)):
        return Chain.MAX_ROWS
    capability = machine.capability(ordinal_of(device))
    return _MAX_ROWS.get(capability, 0) if capability in machine.architectures() else 0


def shots_of(group: Group, rows: int, hidden: int) -> int:
    return shots_for(group, 2 * rows * hidden)


def why_not_rows(group: Group | None, rows: int, dtype: Any, limit: int = 0) -> str | None:
    """Why the kernel takes no matmul of such an input.

    Args:
      limit: the rows that a stage with experts may have, if it is one.
    """
    if group is None or group.hosts:
        return 'the workspace\'s transport is not "peer"'
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return f"its input is {jnp.dtype(dtype)}, and the kernel takes bfloat16 and float16"
    most = min(map(_max_rows, group.members.ranks), default=Chain.MAX_ROWS)
    if not most:
        return "the kernel needs compute capability 9.0 or 10.0, and a build for it"
    most = limit if limit and most == Chain.MAX_ROWS else most
    if not 0 < rows <= most:
        return f"it has {rows} rows, and the kernel takes 1 to {most}"
    return None


def why_not_fused(group: Group | None, rows: int, dtype: Any, stage: Stage) -> str | None:
    """Why a checked stage is XLA's, or None if it is ours. Shapes are those of one rank."""
    limit = _MAX_ROWS_WITH_EXPERTS.get(type(stage), 0)
    if reason := why_not_rows(group, rows, dtype, limit):
        return reason
    if limit and (experts := n_shape(stage.weights[0])[0]) > Chain.MAX_EXPERTS:
        return f"a rank has {experts} experts, and the kernel takes {Chain.MAX_EXPERTS}"
    choices = rows * _per_row(stage) if isinstance(stage, Experts) else 0
    if choices > Chain.MAX_POSITIONS:
        return f"its rows choose {choices} experts, and the kernel takes {Chain.MAX_POSITIONS}"
    assert group is not None
    for weight in stage.weights:
        if isinstance(geometry := geometry_of(weight, bool(limit)), str):
            return geometry
    if len(stage.weights) > Chain.MAX_MATRICES:
        return f"it is one of more than {Chain.MAX_MATRICES} matmuls of one input"
    if isinstance(stage, Summing):
        hidden = columns_of(stage)
        if hidden > Chain.MAX_HIDDEN:
            return f"its all-reduce has rows of {hidden}, and the kernel takes {Chain.MAX_HIDDEN}"
        two_shot, (room, _) = shots_of(group, rows, hidden) == 2, region_bytes(group.nbytes)
        if Chain.lamport_bytes(group.size, two_shot, rows, hidden) > room:
            return "its all-reduce does not fit the workspace in one piece"
    return None


def takes_logits(rows: int, stage: Experts) -> bool:
    """Whether the kernel chooses the experts itself. Each of its blocks does so for every row."""
    return (
        rows <= Chain.MAX_TOP_K_ROWS
        and (stage.top_k or 0) <= Chain.MAX_TOP_K
        and (stage.num_experts or 0) <= Chain.MAX_EXPERTS
    )


def why_not_faster(ranks: int, rows: int, stage: Stage, *, is_chained: bool) -> str | None:
    """Why `jx.jit` leaves a stage that the kernel could take. docs/benchmarks.md has the timings.

    A launch of ours starts about 2 us later than one of XLA's. It wins that back where it hides an
    all-reduce, or loads the next matmul's weights during this one's tail.

    Args:
      is_chained: whether it is an MLP's or a row-parallel stage, or follows one.
    """
    if isinstance(stage, Experts | Ragged):
        # XLA's ragged_dot multiplies every row by every expert, so it can win only with few.
        return _why_too_busy(rows, stage, 64) if _experts(stage) < 16 else None
    elements = sum(math.prod(view_shape(weight)) for weight in stage.weights)
    is_quantised = all(weight.array.dtype.itemsize == 1 for weight in stage.weights)
    if not is_chained and not (is_quantised and elements >= _MIN_QUANTISED_ALONE):
        return "it has nothing to fuse with, and XLA's matmul alone is as fast"
    least = _MIN_ON_ONE_RANK if rows <= 16 else _MIN_ON_ONE_RANK_MANY_ROWS
    if ranks == 1 and elements < least and not isinstance(stage, ColumnParallel):
        return f"with one rank, XLA is as fast for {rows} rows and {elements} weights"
    return None


def why_not_faster_than_all_experts(rows: int, stage: Experts) -> str | None:
    """For a program that runs every row through every expert, which is one large matmul."""
    return _why_too_busy(rows, stage, 16) if 8 * _per_row(stage) > _experts(stage) else None


def _why_too_busy(rows: int, stage: Experts | Ragged, most: int) -> str | None:
    """The kernel's tiles are made for few rows, and with many it is no longer bound by memory."""
    load = rows * _per_row(stage) / _experts(stage)
    if load <= most:
        return None
    return f"its few experts have {load:.3g} rows each on average, and the kernel is for {most}"


def _experts(stage: Experts | Ragged) -> int:
    return getattr(stage, "num_experts", None) or n_shape(stage.weights[0])[0]


def _per_row(stage: Experts | Ragged) -> int:
    return 1 if isinstance(stage, Ragged) else int(stage.top_k or stage.ids.shape[-1])
