"""A rank's part of a mixture of experts."""

from collections.abc import Hashable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext._spec import all_reduce_arguments as check
from jax_ext._spec.epilogue import rounded, wide
from jax_ext._spec.values import nan_where


def combine_experts(
    expert_out: ArrayLike,
    rows: ArrayLike,
    gates: ArrayLike,
    shared: ArrayLike | None,
    axis_name: Hashable,
) -> Array:
    """One rank's `x`."""
    expert_out, rows, gates, shared, x = check.experts(expert_out, rows, gates, shared, axis_name)
    count = len(expert_out)
    padded = jnp.pad(wide(expert_out), ((0, 1), (0, 0)))
    total = jnp.zeros(x.shape, jnp.float32)
    for k in range(rows.shape[-1]):
        row, gate = rows[..., k], wide(gates[..., k, None])
        known = (row >= 0) & (row < count)
        term = nan_where(
            (~known & (row != -1))[..., None], gate * padded[jnp.where(known, row, count)]
        )
        total += jnp.where(row[..., None] == -1, 0, term)
    total = total if shared is None else total + wide(shared)
    return rounded(total, x.dtype)
