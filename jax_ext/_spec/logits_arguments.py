"""The arguments of the logits ops, checked the same way for every transport."""

import operator
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext._spec.unreduced import require_summed, whole
from jax_ext._spec.values import (
    as_array,
    as_float32,
    as_int32,
    nan_where,
    require_floats,
    static_float,
)

LONGEST_LIST = 1024
LARGEST_VOCABULARY = 2**30

Order = Literal["min_p_first", "min_p_last", "joint"]
Logprobs = Literal["raw", "sampled"]


class SamplingSettings(NamedTuple):
    """The traced settings of `sample`, each a scalar or one a row."""

    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array


def static_int(name: str, value: Any, low: int, high: int, why: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(
            f"{name}={value!r} must be a Python int: under jit, mark it as static"
        ) from None
    if not low <= number <= high:
        raise ValueError(f"{name}={number} must be from {low} to {high}, {why}")
    return number


def one_of(name: str, value: Any, literal: Any) -> str:
    if not isinstance(value, str) or value not in get_args(literal):
        raise ValueError(f"{name}={value!r} must be one of {list(get_args(literal))}")
    return value


def vocabulary(logits: Array, ranks: int, vocab_size: int | None) -> int:
    """Checks `logits`, and returns the number of columns that count."""
    if not hasattr(logits, "dtype"):
        raise TypeError(f"logits is a {type(logits).__name__}: pass an array")
    require_floats("logits", logits)
    require_summed("logits", jax.typeof(logits))
    if logits.ndim == 0 or not 0 < logits.shape[-1] * ranks <= LARGEST_VOCABULARY:
        raise ValueError(
            f"logits has shape {logits.shape}: its last axis must be a vocabulary of 1 to "
            f"{LARGEST_VOCABULARY} ids, or inside shard_map this rank's slice of one"
        )
    columns = logits.shape[-1] * ranks
    if vocab_size is None:
        return columns
    why = f"as {ranks} ranks hold {logits.shape[-1]} columns of logits each"
    return static_int("vocab_size", vocab_size, 1, columns, why)


def list_length(name: str, value: int, low: int, choices: int) -> int:
    why = f"as there are {choices} to choose from and a list holds at most {LONGEST_LIST}"
    return static_int(name, value, low, min(choices, LONGEST_LIST), why)


def one_a_row(name: str, value: Array, logits: Array) -> Array:
    if value.shape != logits.shape[:-1]:
        raise ValueError(
            f"{name} has shape {value.shape}: logits of shape {logits.shape} need "
            f"{logits.shape[:-1]}, one a row"
        )
    return value


def row_keys(keys: Array, logits: Array) -> Array:
    """One key a row. A single key is split."""
    keys = whole("keys", as_array("keys", keys))
    if not jnp.issubdtype(keys.dtype, jax.dtypes.prng_key):
        try:
            keys = jax.random.wrap_key_data(keys)
        except TypeError:
            raise TypeError(
                f"keys is {jax.typeof(keys)}: pass JAX keys, such as jax.random.key(seed)"
            ) from None
    if keys.ndim == 0 and logits.ndim > 1:
        keys = jax.random.split(keys, logits.shape[:-1])
    return one_a_row("keys", keys, logits)


def key_words(keys: Array, logits: Array) -> Array:
    """The uint32 words of one key a row."""
    return jax.random.key_data(row_keys(keys, logits))[..., :4]


def sample_settings(
    logits: Array, temperature: ArrayLike, top_k: ArrayLike, top_p: ArrayLike, min_p: ArrayLike
) -> SamplingSettings:
    settings = traced_settings(temperature, top_k, top_p, min_p)
    for name, value in settings._asdict().items():
        if value.ndim:
            one_a_row(name, value, logits)
    return settings


def traced_settings(
    temperature: ArrayLike, top_k: ArrayLike, top_p: ArrayLike, min_p: ArrayLike
) -> SamplingSettings:
    if isinstance(temperature, int | float) and not temperature >= 0:
        raise ValueError(f"temperature={temperature} must be positive, or 0 for greedy")
    return SamplingSettings(
        as_float32("temperature", temperature),
        as_int32("top_k", top_k),
        as_float32("top_p", top_p),
        as_float32("min_p", min_p),
    )


def known_off(temperature: Any, top_k: Any, top_p: Any, min_p: Any) -> dict[str, Any]:
    """The settings that are Python numbers, and turn off the noise or a filter."""
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    return {
        name: x
        for name, x in given.items()
        if isinstance(x, int | float) and (x >= 1 if name == "top_p" else x <= 0)
    }


def softcap_value(softcap: float | None) -> float:
    """The cap, or 0 for none."""
    if softcap is None:
        return 0.0
    # Past these, a logit over the cap would leave float32's range.
    if not 1e-30 <= static_float("softcap", softcap) <= 1e30:
        raise ValueError(
            f"softcap={softcap} must be positive, from 1e-30 to 1e30, or None for no cap"
        )
    return float(softcap)


def beam_arguments(
    logits: Array, scores: ArrayLike, vocab: int, k: int | None
) -> tuple[Array, int]:
    if logits.ndim != 3:
        raise ValueError(f"logits has shape {logits.shape}: pass [requests, beams, V/W]")
    beams = logits.shape[1]
    k = list_length("k", beams if k is None else k, 1, beams * vocab)
    return one_a_row("scores", whole("scores", as_array("scores", scores, jnp.float32)), logits), k


def void_where(void: Array, value: Array) -> Array:
    """NaN, or -1 for ids, in the rows that `void` marks."""
    void = lax.expand_dims(void, range(void.ndim, value.ndim))
    return jnp.where(void, -1, value) if value.dtype == jnp.int32 else nan_where(void, value)
