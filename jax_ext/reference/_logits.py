"""The deterministic logits ops in plain JAX."""

from collections.abc import Hashable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext.reference._logits_arguments import (
    BeamStep,
    TopK,
    beam_arguments,
    list_length,
    one_a_row,
    vocabulary,
    void_where,
)
from jax_ext.reference._modes import default_modes
from jax_ext.reference._unreduced import gathered, whole
from jax_ext.reference._values import LARGEST, as_int32, nan_where


@default_modes()
def merge_logits(logits: Array, axis_name: Hashable, *, vocab_size: int | None = None) -> Array:
    """`jax_ext.merge_logits` over a named axis. With `axis_name=()`, `logits` is all there is."""
    vocab = vocabulary(logits, lax.axis_size(axis_name), vocab_size)
    logits = whole("logits", logits)
    if axis_name == ():
        return logits[..., :vocab]
    # As integers, because XLA may widen a 16-bit float on the way and so change a NaN's bits.
    bits = lax.bitcast_convert_type(logits, jnp.dtype(f"uint{8 * logits.dtype.itemsize}"))
    bits = gathered(bits, axis_name, logits.ndim - 1)
    return lax.bitcast_convert_type(bits[..., :vocab], logits.dtype)


def whole_rows(logits: Array, axis_name: Hashable, vocab_size: int | None) -> Array:
    """All columns that count, in float32, with one kind of zero so that sorts see a tie."""
    rows = merge_logits(logits, axis_name, vocab_size=vocab_size).astype(jnp.float32)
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


@default_modes()
def top_k(logits: Array, k: int, axis_name: Hashable, *, vocab_size: int | None = None) -> TopK:
    """`jax_ext.top_k` over a named axis."""
    return top_k_and_log_sum(logits, k, axis_name, vocab_size)[0]


def top_k_and_log_sum(
    logits: Array, k: int, axis_name: Hashable, vocab_size: int | None
) -> tuple[TopK, Array]:
    rows = whole_rows(logits, axis_name, vocab_size)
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


@default_modes()
def log_probs(
    logits: Array, targets: ArrayLike, axis_name: Hashable, *, vocab_size: int | None = None
) -> Array:
    """`jax_ext.log_probs` over a named axis."""
    vocab = vocabulary(logits, lax.axis_size(axis_name), vocab_size)
    targets = one_a_row("targets", as_int32("targets", targets), logits)
    shard, is_target = counted_shard(whole("logits", logits), targets, axis_name, vocab)
    shard -= lax.pmax(lax.stop_gradient(shard).max(axis=-1, keepdims=True), axis_name)
    picked = lax.psum(jnp.where(is_target, shard, 0).sum(axis=-1), axis_name)
    result = picked - jnp.log(lax.psum(jnp.exp(shard).sum(axis=-1), axis_name))
    return unless_out_of_range(result, targets, vocab)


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


@default_modes()
def beam_step(
    logits: Array,
    scores: ArrayLike,
    axis_name: Hashable,
    *,
    vocab_size: int | None = None,
    k: int | None = None,
) -> BeamStep:
    """`jax_ext.beam_step` over a named axis."""
    rows = whole_rows(logits, axis_name, vocab_size)
    scores, k = beam_arguments(logits, scores, rows.shape[-1], k)
    totals = beam_totals(scores, rows, rows.max(axis=-1), shift_and_log_sum(rows)[1][..., 0])
    return best_continuations(totals, lax.broadcasted_iota(jnp.int32, rows.shape, 2), k)
