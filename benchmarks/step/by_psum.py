"""Gathers written as sums, for the stock program on the split GPU.

XLA gathers through NCCL, which does not run there. Its own all-reduce kernels do.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

LOGITS = P(None, "tp")


def lookup(mesh, table, tokens):
    @jax.shard_map(mesh=mesh, in_specs=(P("tp"), P()), out_specs=P())
    def on_rank(shard, tokens):
        local = tokens - lax.axis_index("tp") * len(shard)
        rows = shard.at[local].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return lax.psum(rows, "tp")

    return on_rank(table, tokens)


def argmax(mesh, logits):
    @jax.shard_map(mesh=mesh, in_specs=LOGITS, out_specs=P())
    def on_rank(shard):
        rank = lax.axis_index("tp")
        own = jnp.stack([shard.max(-1), shard.argmax(-1) + rank * shard.shape[-1]], dtype="float32")
        values, ids = lax.psum(jnp.where(jnp.arange(512) == rank, own[..., None], 0), "tp")
        winner = values[:, : mesh.size].argmax(-1, keepdims=True)
        return jnp.take_along_axis(ids, winner, -1)[:, 0].astype(jnp.int32)

    return on_rank(logits)


def all_gather(mesh, logits):
    """Sums shards among zeros, 4 rows at a time, which keeps to the harness's `psum_limit`."""
    rows, width = len(logits), logits.shape[1] // mesh.size

    def among_zeros(some):
        padded = jnp.zeros((len(some), mesh.size, 1 << (width - 1).bit_length()), some.dtype)
        padded = lax.dynamic_update_slice(padded, some[:, None], (0, lax.axis_index("tp"), 0))
        return lax.psum(padded.reshape(len(some), -1), "tp").reshape(padded.shape)[..., :width]

    @jax.shard_map(mesh=mesh, in_specs=LOGITS, out_specs=P())
    def on_rank(shard):
        pieces = shard.reshape(-1, np.gcd(rows, 4), width)
        whole = among_zeros(shard) if len(pieces) == 1 else lax.map(among_zeros, pieces)
        return whole.reshape(rows, -1)

    return on_rank(logits)
