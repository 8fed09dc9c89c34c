"""The deterministic logits ops in plain JAX."""

from collections.abc import Hashable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext._spec.logits_arguments import (
    beam_arguments,
    one_a_row,
    vocabulary,
)
from jax_ext._spec.modes import default_modes
from jax_ext._spec.results import BeamStep, TopK
from jax_ext._spec.softmax import (
    beam_totals,
    best_continuations,
    comparable,
    counted_shard,
    shift_and_log_sum,
    top_k_and_log_sum,
    unless_out_of_range,
)
from jax_ext._spec.unreduced import gathered, whole
from jax_ext._spec.values import as_int32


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
    return comparable(merge_logits(logits, axis_name, vocab_size=vocab_size))


@default_modes()
def top_k(logits: Array, k: int, axis_name: Hashable, *, vocab_size: int | None = None) -> TopK:
    """`jax_ext.top_k` over a named axis."""
    return top_k_and_log_sum(whole_rows(logits, axis_name, vocab_size), k)[0]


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
