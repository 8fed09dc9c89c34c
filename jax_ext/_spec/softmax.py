"""Arithmetic on the logits that one rank holds."""

from collections.abc import Hashable

import jax.numpy as jnp
from jax import Array, lax

from jax_ext._spec.logits_arguments import (
    list_length,
    void_where,
)
from jax_ext._spec.results import BeamStep, TopK
from jax_ext._spec.values import LARGEST, nan_where


def comparable(logits: Array) -> Array:
    """In float32, with one kind of zero so that sorts see a tie."""
    rows = logits.astype(jnp.float32)
    return jnp.where(rows == 0, 0, rows)


def finite(logits: Array) -> Array:
    """In a sum, +inf counts as the largest float32."""
    return jnp.where(logits > LARGEST, LARGEST, logits)


def _shift(top: Array) -> Array:
    return jnp.clip(top, -LARGEST, LARGEST)[..., None]


def shift_and_log_sum(rows: Array) -> tuple[Array, Array]:
    """The two terms of logsumexp. Adding them would round away small log-probabilities."""
    shift = _shift(rows.max(axis=-1))
    return shift, jnp.log(jnp.exp(finite(rows) - shift).sum(axis=-1, keepdims=True))


def log_softmax(rows: Array) -> Array:
    shift, log_sum = shift_and_log_sum(rows)
    return finite(rows) - shift - log_sum


def top_k_and_log_sum(rows: Array, k: int) -> tuple[TopK, Array]:
    k = list_length("k", k, 1, rows.shape[-1])
    # Not lax.top_k, whose CUDA kernel misreads rows in the layout that a gather leaves them in.
    ids = jnp.argsort(rows, descending=True).astype(jnp.int32)[..., :k]
    values = jnp.take_along_axis(rows, ids, axis=-1)
    shift, log_sum = shift_and_log_sum(rows)
    void = jnp.isnan(rows).any(axis=-1)
    parts = values, ids, (shift + log_sum)[..., 0]
    return TopK(*(void_where(void, part) for part in parts)), log_sum[..., 0]


def counted_shard(
    logits: Array, targets: Array, axis_name: Hashable, vocab: int
) -> tuple[Array, Array]:
    """This rank's logits as `log_probs` counts them, and where among them the targets are."""
    width = logits.shape[-1]
    ids = jnp.arange(width) + (0 if axis_name == () else lax.axis_index(axis_name) * width)
    # A row that is ignored may hold anything, and its gradient must still be zero.
    shard = jnp.where(targets[..., None] < 0, 0, finite(logits.astype(jnp.float32)))
    return jnp.where(ids < vocab, shard, -jnp.inf), ids == targets[..., None]


def unless_out_of_range(values: Array, targets: Array, vocab: int) -> Array:
    return jnp.where(targets < 0, 0, values * nan_where(targets >= vocab, jnp.float32(1)))


def beam_totals(scores: Array, logits: Array, tops: Array, log_sums: Array) -> Array:
    """A beam whose score or best logit is -inf has ended, whatever else its row holds."""
    ended = jnp.isneginf(scores) | jnp.isneginf(tops)
    logprobs = finite(logits) - _shift(tops) - jnp.where(ended, 0, log_sums)[..., None]
    return jnp.where(ended[..., None], -jnp.inf, scores[..., None] + logprobs)


def best_continuations(totals: Array, tokens: Array, k: int) -> BeamStep:
    """The best k of `[requests, beams, n]` candidates; of equals, the lowest parent and token."""
    parents = lax.broadcasted_iota(jnp.int32, totals.shape, 1)
    columns = [lax.collapse(part, 1) for part in (-totals, parents, tokens)]
    negated, parents, tokens = (part[:, :k] for part in lax.sort(columns, num_keys=3))
    void = jnp.isnan(totals).any(axis=(1, 2))
    return BeamStep(*(void_where(void, part) for part in (-negated, parents, tokens)))
