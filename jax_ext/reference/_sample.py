"""Sampling in plain JAX: gather, sort, filter, and take the best logit plus noise."""

from collections.abc import Hashable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext._spec.logits_arguments import (
    SamplingSettings,
    key_words,
    list_length,
    sample_settings,
    softcap_value,
    void_where,
)
from jax_ext._spec.modes import default_modes
from jax_ext._spec.results import Sample
from jax_ext._spec.softmax import finite, log_softmax
from jax_ext.reference._logits import whole_rows
from jax_ext.reference._noise import gumbel


def _filtered(ordered: Array, settings: SamplingSettings) -> Array:
    """Sorted logits less their maximum and over the temperature, with -inf for tokens dropped."""
    temperature, top_k, top_p, min_p = (setting[..., None] for setting in settings)
    place = jnp.arange(ordered.shape[-1])
    temperature_used = jnp.clip(temperature, 1e-30, 1e30)
    ordered = finite(ordered)
    top = ordered[..., :1]
    scaled = (ordered - top) * (1 / temperature_used)
    log_ratio = jnp.log(jnp.clip(min_p, 0, 1))
    # Beside a large top, the first floor can round down to a logit that is well under the ratio.
    kept = (ordered >= top + temperature_used * log_ratio) & (scaled >= log_ratio - 2.0**-12)
    kept &= (top_k <= 0) | (place < top_k)
    mass = jnp.cumsum(jnp.where(kept, jnp.exp(scaled), 0), axis=-1)
    before = jnp.where(place == 0, 0, jnp.roll(mass, 1, axis=-1))
    kept &= (top_p >= 1) | (before < top_p * mass[..., -1:])
    return jnp.where((place == 0) | (kept & (temperature > 0)), scaled, -jnp.inf)


def _take(values: Array, ids: Array) -> Array:
    """Where vmap splits the ids over an Explicit axis, JAX gathers only if it splits both."""
    return jnp.take_along_axis(jnp.where(ids[..., :1] < 0, 0, values), ids, axis=-1)


@default_modes()
def sample(
    logits: Array,
    keys: Array,
    axis_name: Hashable,
    *,
    vocab_size: int | None = None,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    softcap: float | None = None,
    num_logprobs: int = 0,
) -> Sample:
    """`jax_ext.sample` over a named axis."""
    rows = whole_rows(logits, axis_name, vocab_size)
    vocab = rows.shape[-1]
    listed = list_length("num_logprobs", num_logprobs, 0, vocab)
    settings = sample_settings(logits, temperature, top_k, top_p, min_p)
    noise = gumbel(key_words(keys, logits), vocab)
    if cap := softcap_value(softcap):
        rows = jnp.where(jnp.isneginf(rows), rows, cap * jnp.tanh(rows * (1 / cap)))

    negated, ids = lax.sort_key_val(
        -rows, lax.broadcasted_iota(jnp.int32, rows.shape, rows.ndim - 1)
    )
    scores = _filtered(-negated, settings) + _take(noise, ids)
    token = jnp.where(scores == scores.max(axis=-1, keepdims=True), ids, vocab).min(axis=-1)

    logprobs = log_softmax(rows)
    logprob = _take(logprobs, token[..., None])[..., 0]
    void = jnp.isnan(rows).any(axis=-1) | jnp.isneginf(rows).all(axis=-1)
    void |= ~(settings.temperature >= 0) | jnp.isnan(settings.top_p) | jnp.isnan(settings.min_p)
    top_ids = ids[..., :listed]
    return Sample(
        void_where(void, token),
        void_where(void, logprob),
        void_where(void, top_ids) if listed else None,
        void_where(void, _take(logprobs, top_ids)) if listed else None,
    )
