"""One rank's part of a Llama-family decoder with a paged cache. It runs inside `shard_map`."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

import jax_ext as jx
from jax_ext.examples._config import Config
from jax_ext.examples._weights import AXIS, Layer, Weights

PAGE_SIZE = 16


class Pool(NamedTuple):
    """One layer's cache. Both parts are [page, token, KV head, head_dim]."""

    keys: jax.Array
    values: jax.Array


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
    qkv: jax.Array, pool: Pool, positions: jax.Array, angles: jax.Array, table: jax.Array
) -> tuple[jax.Array, Pool]:
    kv_heads, head_dim = pool.keys.shape[2:]
    qkv = qkv.reshape(*positions.shape, kv_heads, -1, head_dim)
    qk = rotate(qkv[..., :-1, :], angles[:, :, None, None])
    queries, keys, values = qk[..., :-1, :], qk[..., -1, :], qkv[..., -1, :]

    slots = jnp.take_along_axis(table, positions // PAGE_SIZE, axis=1), positions % PAGE_SIZE
    pool = Pool(pool.keys.at[slots].set(keys), pool.values.at[slots].set(values))
    keys, values = (jax.lax.collapse(part[table], 1, 3) for part in pool)

    scores = jnp.einsum("rtkgd,rskd->rktgs", queries, keys).astype(jnp.float32)
    seen = jnp.arange(keys.shape[1]) <= positions[:, None, :, None, None]
    shares = jax.nn.softmax(jnp.where(seen, scores * head_dim**-0.5, -jnp.inf))
    mixed = jnp.einsum("rktgs,rskd->rtkgd", shares.astype(qkv.dtype), values)
    return jax.lax.collapse(mixed, 2), pool


def transposed(matrix: jax.Array) -> jx.Weight:
    """An `[N, K]` matrix, as Transformers stores it."""
    return jx.Weight(matrix, contract=1)


@functools.partial(jax.jit, static_argnums=0)
def after_attention(
    eps: float,
    ws: jx.Workspace,
    layer: Layer,
    next_norm: jax.Array,
    next_matrix: jax.Array,
    attended: jax.Array,
    residual: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """All that comes before the next attention, or the logits.

    For up to 64 tokens in bfloat16 this is one kernel, with both all-reduces in it.
    """
    stages: list[jx.RowParallel | jx.Gated | jx.ColumnParallel] = [
        jx.RowParallel(layer.out, norm=jx.Norm(layer.mlp_norm, eps=eps)),
        jx.Gated(transposed(layer.gate), transposed(layer.up)),
        jx.RowParallel(layer.down, norm=jx.Norm(next_norm, eps=eps)),
        jx.ColumnParallel(transposed(next_matrix)),
    ]
    (projected,), new_residual = jx.matmul_chain(attended, stages, ws, residual=residual)
    assert new_residual is not None
    return projected, new_residual


def embed(embedding: jax.Array, tokens: jax.Array) -> jax.Array:
    """The rows that this rank holds, and zeros for the others."""
    rows = tokens - jax.lax.axis_index(AXIS) * len(embedding)
    return embedding.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def forward(
    config: Config,
    ws: jx.Workspace,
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
    first, *later = weights.layers
    partial = embed(weights.embedding, tokens)
    x, residual = jx.all_reduce_norm(partial, first.attention_norm, ws, eps=config.eps)
    (projected,), _ = jx.matmul_chain(x, [jx.ColumnParallel(transposed(first.qkv))], ws)
    following = [(layer.attention_norm, layer.qkv) for layer in later]
    following.append((weights.final_norm, weights.head))
    updated = []
    for layer, pool, (norm, matrix) in zip(weights.layers, cache, following, strict=True):
        attended, pool = attention(projected, pool, positions, angles, table)
        updated.append(pool)
        if len(updated) == len(cache) and not after_each:
            attended, residual = attended[:, -1], residual[:, -1]
        projected, residual = after_attention(
            config.eps, ws, layer, norm, matrix, attended, residual
        )
    return projected, updated
