"""Sampling in plain JAX: gather, sort, filter, and take the best logit plus noise."""

from collections.abc import Hashable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext._spec.logits_arguments import (
    Logprobs,
    Order,
    SamplingSettings,
    key_words,
    list_length,
    one_of,
    sample_settings,
    softcap_value,
    void_where,
)
from jax_ext._spec.modes import default_modes
from jax_ext._spec.results import Sample
from jax_ext._spec.softmax import finite, log_softmax
from jax_ext.reference._logits import whole_rows
from jax_ext.reference._noise import gumbel


def _filtered(ordered: Array, settings: SamplingSettings, order: Order) -> Array:
    """Sorted logits less their maximum and over the temperature, with -inf for tokens dropped."""
    temperature, top_k, top_p, min_p = (setting[..., None] for setting in settings)
    place = jnp.arange(ordered.shape[-1])
    temperature_used = jnp.clip(temperature, 1e-30, 1e30)
    ordered = finite(ordered)
    top = ordered[..., :1]
    scaled = (ordered - top) * (1 / temperature_used)
    log_ratio = jnp.log(jnp.clip(min_p, 0, 1))
    # Beside a large top, the first floor can round down to a logit that is well under the ratio.
    likely = (ordered >= top + temperature_used * log_ratio) & (scaled >= log_ratio - 2.0**-12)
    among_k = (top_k <= 0) | (place < top_k)
    kept = likely & among_k
    seen_by_top_p = {"min_p_first": kept, "min_p_last": among_k, "joint": jnp.ones((), bool)}
    counted = seen_by_top_p[one_of("order", order, Order)]
    mass = jnp.cumsum(jnp.where(counted, jnp.exp(scaled), 0), axis=-1)
    before = jnp.where(place == 0, 0, jnp.roll(mass, 1, axis=-1))
    kept &= (top_p >= 1) | (before < top_p * mass[..., -1:])
    return jnp.where((place == 0) | (kept & (temperature > 0)), scaled, -jnp.inf)


def take(values: Array, ids: Array) -> Array:
    """Where vmap splits the ids over an Explicit axis, JAX gathers only if it splits both."""
    return jnp.take_along_axis(jnp.where(ids[..., :1] < 0, 0, values), ids, axis=-1)


def capped(rows: Array, softcap: float | None) -> Array:
    if cap := softcap_value(softcap):
        return jnp.where(jnp.isneginf(rows), rows, cap * jnp.tanh(rows * (1 / cap)))
    return rows


def sort_and_filter(rows: Array, settings: SamplingSettings, order: Order) -> tuple[Array, Array]:
    """The ids, best first, and what `_filtered` makes of their logits."""
    negated, ids = lax.sort_key_val(
        -rows, lax.broadcasted_iota(jnp.int32, rows.shape, rows.ndim - 1)
    )
    return ids, _filtered(-negated, settings, order)


def bad_rows(rows: Array, settings: SamplingSettings) -> Array:
    void = jnp.isnan(rows).any(axis=-1) | jnp.isneginf(rows).all(axis=-1)
    void |= ~(settings.temperature >= 0) | jnp.isnan(settings.top_p) | jnp.isnan(settings.min_p)
    return void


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
    order: Order = "min_p_first",
    logprobs: Logprobs = "raw",
) -> Sample:
    """`jax_ext.sample` over a named axis."""
    rows = capped(whole_rows(logits, axis_name, vocab_size), softcap)
    vocab = rows.shape[-1]
    listed = list_length("num_logprobs", num_logprobs, 0, vocab)
    settings = sample_settings(logits, temperature, top_k, top_p, min_p)
    noise = gumbel(key_words(keys, logits), vocab)

    ids, scaled = sort_and_filter(rows, settings, order)
    scores = scaled + take(noise, ids)
    token = jnp.where(scores == scores.max(axis=-1, keepdims=True), ids, vocab).min(axis=-1)

    raw = one_of("logprobs", logprobs, Logprobs) == "raw"
    values = take(log_softmax(rows), ids) if raw else log_softmax(scaled)
    logprob = jnp.where(ids == token[..., None], values, 0).sum(axis=-1)
    void = bad_rows(rows, settings)
    return Sample(
        void_where(void, token),
        void_where(void, logprob),
        void_where(void, ids[..., :listed]) if listed else None,
        void_where(void, values[..., :listed]) if listed else None,
    )
