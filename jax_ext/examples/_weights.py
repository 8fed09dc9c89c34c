"""Splits a checkpoint over any number of ranks, padding or replicating what does not divide."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jax_ext.examples._checkpoint import Checkpoint
from jax_ext.examples._config import Config

AXIS = "tp"


class Layer(NamedTuple):
    """Axes joined by * are stored as one: XLA:CPU copies a weight of more than two at each use."""

    attention_norm: jax.Array  # [hidden]
    qkv: jax.Array  # [KV heads * (queries of one KV head + 2) * head_dim, hidden]
    out: jax.Array  # [KV heads * queries of one KV head * head_dim, hidden]
    mlp_norm: jax.Array  # [hidden]
    gate: jax.Array  # [intermediate, hidden]
    up: jax.Array  # [intermediate, hidden]
    down: jax.Array  # [intermediate, hidden]


class Weights(NamedTuple):
    """Norm weights are replicated. Every other array is split along its first axis."""

    embedding: jax.Array  # [vocabulary, hidden]
    layers: list[Layer]
    final_norm: jax.Array  # [hidden]
    head: jax.Array  # [vocabulary, hidden]


def spec_of(weight: Any) -> P:
    return P() if weight.ndim == 1 else P(AXIS)


def place(array: NDArray[Any], mesh: Mesh, spec: P) -> jax.Array:
    """A host array on a mesh, which may span processes that all hold it."""
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), lambda i: array[i])


def padded(ids: NDArray[Any], multiple: int) -> NDArray[Any]:
    """`ids` with rows of -1 added, up to a multiple."""
    widths = [(0, -len(ids) % multiple)] + [(0, 0)] * (ids.ndim - 1)
    return np.pad(ids, widths, constant_values=-1)


def head_map(config: Config, ranks: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The KV head at each position of the split axis, and the query heads that read it there.

    With ranks to spare, each KV head is replicated and its queries are shared out among the
    copies. -1 is padding. Three KV heads of three queries give [0, 1, 2, -1] on two or four ranks,
    and on six [0, 0, 1, 1, 2, 2] with queries [0, 1], [2, -1], [3, 4] and so on.
    """
    copies = max(1, ranks // config.kv_heads)
    groups = np.arange(config.heads).reshape(config.kv_heads, -1)
    queries = np.concatenate([padded(group, copies).reshape(copies, -1) for group in groups])
    return padded(np.repeat(np.arange(config.kv_heads), copies), ranks), padded(queries, ranks)


def shard(checkpoint: Checkpoint, mesh: Mesh, dtype: DTypeLike) -> Weights:
    c = checkpoint.config
    kv_heads, query_heads = head_map(c, mesh.size)
    # `matmul_chain` fuses a matmul only if a rank's K and N are multiples of 8.
    neurons = padded(np.arange(c.intermediate), 8 * mesh.size)
    vocabulary = padded(np.arange(c.vocab_size), 8 * mesh.size)

    def read(prefix: str, name: str, *shape: int) -> NDArray[Any]:
        return checkpoint.tensor(f"{prefix}{name}.weight", shape).astype(dtype)

    def pick(array: NDArray[Any], ids: NDArray[Any]) -> NDArray[Any]:
        picked: NDArray[Any] = array[ids]
        picked[ids < 0] = 0
        return picked

    def heads(array: NDArray[Any], ids: NDArray[Any]) -> NDArray[Any]:
        return pick(array.reshape(-1, c.head_dim, c.hidden), ids)

    def put(array: NDArray[Any]) -> jax.Array:
        array = array.reshape(-1, c.hidden) if array.ndim > 2 else array
        return place(array, mesh, spec_of(array))

    def layer(index: int) -> Layer:
        get = functools.partial(read, f"model.layers.{index}.")
        q = heads(get("self_attn.q_proj", c.heads * c.head_dim, c.hidden), query_heads)
        k, v = (
            heads(get(f"self_attn.{n}_proj", c.kv_heads * c.head_dim, c.hidden), kv_heads[:, None])
            for n in "kv"
        )
        gate, up = (get(f"mlp.{n}_proj", c.intermediate, c.hidden) for n in ("gate", "up"))
        return Layer(
            put(get("input_layernorm", c.hidden)),
            put(np.concatenate([q, k, v], axis=1)),
            put(heads(get("self_attn.o_proj", c.hidden, c.heads * c.head_dim).T, query_heads)),
            put(get("post_attention_layernorm", c.hidden)),
            put(pick(gate, neurons)),
            put(pick(up, neurons)),
            put(pick(get("mlp.down_proj", c.hidden, c.intermediate).T, neurons)),
        )

    def table(name: str) -> jax.Array:
        return put(pick(read("", name, c.vocab_size, c.hidden), vocabulary))

    embedding = table("model.embed_tokens")
    return Weights(
        embedding,
        [layer(index) for index in range(c.layers)],
        put(read("model.", "norm", c.hidden)),
        embedding if c.tied_embeddings else table("lm_head"),
    )
