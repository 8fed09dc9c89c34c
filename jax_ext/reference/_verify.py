"""Speculative sampling in plain JAX."""

from collections.abc import Hashable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext._spec.drafts import draft_arguments, keep_matching, padded, per_position
from jax_ext._spec.logits_arguments import Order, SamplingSettings, key_words, vocabulary
from jax_ext._spec.modes import default_modes
from jax_ext._spec.results import Verified
from jax_ext._spec.softmax import log_softmax
from jax_ext.reference._logits import whole_rows
from jax_ext.reference._noise import coin, for_verify, gumbel
from jax_ext.reference._sample import bad_rows, capped, sample, sort_and_filter


@default_modes()
def verify(
    logits: Array,
    drafts: ArrayLike,
    keys: Array,
    axis_name: Hashable,
    *,
    draft_logits: Array | None = None,
    vocab_size: int | None = None,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    softcap: float | None = None,
    order: Order = "min_p_first",
) -> Verified:
    """`jax_ext.verify` over a named axis."""
    vocab = vocabulary(logits, lax.axis_size(axis_name), vocab_size)
    drafts, settings = draft_arguments(
        logits, drafts, draft_logits, temperature, top_k, top_p, min_p
    )
    each = per_position(settings, logits)
    if draft_logits is None or drafts.shape[-1] == 0:
        sampled = sample(
            logits, keys, axis_name, vocab_size=vocab, softcap=softcap, order=order, **each
        )
        return keep_matching(sampled.token, drafts)

    def distributions(shards: Array) -> tuple[Array, Array]:
        """The log-probabilities by id, and which rows are bad."""
        rows = capped(whole_rows(shards, axis_name, vocab), softcap)
        ids, scaled = sort_and_filter(rows, SamplingSettings(**each), order)
        return lax.sort_key_val(ids, log_softmax(scaled))[1], bad_rows(
            rows, SamplingSettings(**each)
        )

    draft, words = padded(drafts), for_verify(key_words(keys, logits))
    log_p, bad_p = distributions(logits)
    log_q, bad_q = distributions(
        jnp.pad(draft_logits, [(0, 0)] * (logits.ndim - 2) + [(0, 1), (0, 0)])
    )
    is_draft = jnp.arange(vocab) == draft[..., None]
    p, q = (jnp.where(is_draft, jnp.exp(x), 0).sum(axis=-1) for x in (log_p, log_q))
    accepted = (q > 0) & (coin(words) * q < p)

    # The logarithm of max(p - q, 0). With no draft from q, or nothing left, the draw is from p.
    left = (log_q < log_p) & (q[..., None] > 0)
    gap = jnp.where(left, log_q, -jnp.inf) - jnp.where(left, log_p, 0)
    rest = jnp.where(left, log_p + jnp.log(-jnp.expm1(gap)), -jnp.inf)
    scores = jnp.where(left.any(axis=-1, keepdims=True), rest, log_p) + gumbel(words, vocab)
    drawn = jnp.where(accepted, draft, lax.argmax(scores, scores.ndim - 1, jnp.int32))
    drawn = jnp.where(bad_p | (bad_q & (draft >= 0)), -1, drawn)
    return keep_matching(drawn, jnp.where(accepted[..., :-1], drafts, -1))
