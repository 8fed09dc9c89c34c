"""One rank's part of a Llama-family decoder with a paged cache. It runs inside `shard_map`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jax_ext.examples._config import Config
from jax_ext.examples._weights import AXIS, Layer, Weights

PAGE_SIZE = 16


class Pool(NamedTuple):
    """One layer's cache. Both parts are [page, token, KV head, head_dim]."""

    keys: jax.Array
    values: jax.Array


# (this rank's part of a sum, norm weight, residual) -> (normed, residual)
ReduceNorm = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


def contract(formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
    # By default a GPU multiplies float32 with only ten bits of mantissa.
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(formula, a, b, precision=precision)


def rotary_frequencies(config: Config) -> NDArray[np.float32]:
    frequencies = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    if rope := config.llama3_rope:
        # Llama 3.1 slows the waves that turned few times in its original context.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        frequencies *= kept + (1 - kept) / rope["factor"]
    return frequencies.astype(np.float32)


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return rotated.astype(x.dtype)


@jax.jit
def attention(
    layer: Layer,
    pool: Pool,
    x: jax.Array,
    positions: jax.Array,
    angles: jax.Array,
    table: jax.Array,
) -> tuple[jax.Array, Pool]:
    kv_heads, head_dim = pool.keys.shape[2:]
    qkv = contract("rth,nh->rtn", x, layer.qkv).reshape(*positions.shape, kv_heads, -1, head_dim)
    qk = rotate(qkv[..., :-1, :], angles[:, :, None, None])
    queries, keys, values = qk[..., :-1, :], qk[..., -1, :], qkv[..., -1, :]

    slots = jnp.take_along_axis(table, positions // PAGE_SIZE, axis=1), positions % PAGE_SIZE
    pool = Pool(pool.keys.at[slots].set(keys), pool.values.at[slots].set(values))
    keys, values = (jax.lax.collapse(part[table], 1, 3) for part in pool)

    scores = contract("rtkgd,rskd->rktgs", queries, keys).astype(jnp.float32)
    seen = jnp.arange(keys.shape[1]) <= positions[:, None, :, None, None]
    shares = jax.nn.softmax(jnp.where(seen, scores * head_dim**-0.5, -jnp.inf))
    mixed = contract("rktgs,rskd->rtkgd", shares.astype(x.dtype), values)
    return contract("rtn,nh->rth", jax.lax.collapse(mixed, 2), layer.out), pool


@jax.jit
def mlp(layer: Layer, x: jax.Array) -> jax.Array:
    gate_up = contract("rth,nh->rtn", x, layer.gate_up).reshape(*x.shape[:2], -1, 2)
    return contract("rtn,nh->rth", jax.nn.silu(gate_up[..., 0]) * gate_up[..., 1], layer.down)


def embed(embedding: jax.Array, tokens: jax.Array) -> jax.Array:
    """The rows that this rank holds, and zeros for the others."""
    rows = tokens - jax.lax.axis_index(AXIS) * len(embedding)
    return embedding.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def forward(
    config: Config,
    reduce_norm: ReduceNorm,
    weights: Weights,
    cache: list[Pool],
    tokens: jax.Array,
    positions: jax.Array,
    table: jax.Array,
    after_each: bool = False,
) -> tuple[jax.Array, list[Pool]]:
    """This rank's slice of the logits after each row's last token, and the updated cache.

    `tokens` and `positions` are [rows, tokens]. `table[row, i]` is the row's i-th page, or -1.
    With `after_each` the logits are [rows, tokens, V/W].
    """
    table = jnp.maximum(table, 0)  # Page 0 belongs to nobody, and takes the writes of padding.
    angles = positions[..., None] * rotary_frequencies(config)
    part = embed(weights.embedding, tokens)
    residual = jnp.zeros(part.shape, part.dtype)
    updated = []
    for layer, pool in zip(weights.layers, cache, strict=True):
        x, residual = reduce_norm(part, layer.attention_norm, residual)
        part, pool = attention(layer, pool, x, positions, angles, table)
        x, residual = reduce_norm(part, layer.mlp_norm, residual)
        part = mlp(layer, x)
        updated.append(pool)
    if not after_each:
        part, residual = part[:, -1], residual[:, -1]
    x, _ = reduce_norm(part, weights.final_norm, residual)
    # Asked for wider logits of one row, XLA can convert the whole head at every step.
    return contract("...h,vh->...v", x, weights.head), updated
