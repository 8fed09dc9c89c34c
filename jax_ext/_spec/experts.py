"""A rank's part of a mixture of experts."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext._spec import all_reduce_arguments as check
from jax_ext._spec.dense import activate, at_layer, viewed
from jax_ext._spec.epilogue import rounded, wide
from jax_ext._spec.stages import Experts, Weight
from jax_ext._spec.values import nan_where
from jax_ext._spec.weight_arguments import contracted, n_shape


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


def with_ids(stage: Experts) -> Experts:
    """A checked stage, with ids and gates in the place of any logits."""
    if stage.top_k is None:
        return stage
    scores, ids = lax.top_k(wide(stage.logits), stage.top_k)
    return dataclasses.replace(
        stage, ids=ids, gates=jax.nn.softmax(scores), logits=None, top_k=None
    )


def mixture(x: Array, stage: Experts, ranks: int) -> Array:
    """One rank's partial sums of a checked stage, by `ragged_dot`."""
    stage = with_ids(stage)
    held, (_, per_row), ids = n_shape(stage.down)[0], stage.ids.shape, stage.ids.ravel()
    assert stage.num_experts is not None
    local = ids if stage.first_expert is None else ids - stage.first_expert
    in_range = (ids >= 0) & (ids < stage.num_experts)
    is_held = in_range & (local >= 0) & (local < held)
    order = jnp.argsort(jnp.where(is_held, local, held))
    sizes = (is_held[:, None] & (local[:, None] == jnp.arange(held))).sum(0, dtype=jnp.int32)

    sums = [ragged_affine(x[order // per_row], weight, sizes) for weight in stage.weights[:-1]]
    if stage.interleaved:
        sums = [sums[0][:, 0::2], sums[0][:, 1::2]]
    if stage.activation == "clamped_swiglu":
        gate, up = jnp.minimum(sums[0], stage.limit), jnp.clip(sums[1], -stage.limit, stage.limit)
        neurons = gate * lax.logistic(1.702 * gate) * (up + 1)
    else:
        neurons = activate(stage.activation, *sums)
    share = 1 / np.float32(stage.ranks_per_expert or ranks)
    y = rounded(ragged_affine(neurons.astype(x.dtype), stage.down, sizes, share), x.dtype)
    positions = jnp.where(is_held, jnp.argsort(order), jnp.where(in_range | (ids == -1), -1, -2))
    return combine_experts(y, positions.reshape(stage.ids.shape), stage.gates, stage.shared, ())


def ragged_affine(x: Array, weight: Weight, sizes: Array, bias_share: ArrayLike = 1.0) -> Array:
    """In float32, each group of rows by its own expert. Rows past the last group give zeros."""
    matrices = viewed(weight).astype(x.dtype)
    matrices = matrices if contracted(weight) == (1,) else matrices.swapaxes(1, 2)
    y = lax.ragged_dot(x, matrices, sizes, preferred_element_type=jnp.float32)
    expert = (jnp.arange(len(x))[:, None] >= jnp.cumsum(sizes)).sum(1)

    def of_rows(vector: Array) -> Array:
        values = wide(at_layer(vector, weight.layer))
        return values if values.size == 1 else values.reshape(n_shape(weight))[expert]

    y = y if weight.scale is None else y * of_rows(weight.scale)
    y = y if weight.bias is None else y + of_rows(weight.bias) * bias_share
    return jnp.where((expert < len(sizes))[:, None], y, 0)
