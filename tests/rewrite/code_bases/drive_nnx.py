"""Flax NNX's stock layers under `nnx.jit`, which updates the attention's cache."""

import jax
import jax.numpy as jnp
from common import HEADS, drive, random_weights
from flax import nnx
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

RULES = {
    **{f"{name}']['kernel": P(None, "tp") for name in ("query", "key", "value", "up", "head")},
    **{f"{name}']['kernel": P("tp") for name in ("out", "down")},
    "embedding": P("tp"),
}


class Model(nnx.Module):
    def __init__(self, sizes):
        common = {"rngs": nnx.Rngs(0), "dtype": sizes.dtype, "param_dtype": sizes.dtype}
        self.embed = nnx.Embed(sizes.vocab, sizes.hidden, **common)
        self.attention = nnx.MultiHeadAttention(HEADS, sizes.hidden, decode=True, **common)
        self.norms = nnx.List([nnx.LayerNorm(sizes.hidden, **common) for _ in range(3)])
        self.up = nnx.Linear(sizes.hidden, sizes.mlp, **common)
        self.down = nnx.Linear(sizes.mlp, sizes.hidden, **common)
        self.head = nnx.Linear(sizes.hidden, sizes.vocab, **common)


@nnx.jit
def step(model, tokens):
    x = model.embed(tokens)
    x += model.attention(model.norms[0](x))
    x += model.down(nnx.gelu(model.up(model.norms[1](x))))
    return model.head(model.norms[2](x)).argmax(-1)


def decode(sizes):
    model, mesh = Model(sizes), Mesh(jax.devices(), ("tp",))
    nnx.update(model, random_weights(nnx.state(model, nnx.Param), mesh, RULES, sizes.dtype))
    model.attention.init_cache((4, 8, sizes.hidden), sizes.dtype)
    tokens = [jnp.arange(4)[:, None]]
    for _ in range(4):
        tokens.append(step(model, tokens[-1]))
    assert model.attention.cache_index[...] == 4
    return tokens


drive({"Flax NNX": decode})
