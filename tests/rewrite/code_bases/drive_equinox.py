"""Equinox's stock layers under `eqx.filter_jit`."""

import equinox as eqx
import jax
import jax.numpy as jnp
from common import HEADS, drive, random_weights
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

RULES = {
    "output_proj.weight": P(None, "tp"),
    "layers[1].weight": P(None, "tp"),
    **dict.fromkeys(["_proj.weight", "layers[0]", "embed", "head"], P("tp")),
}


@eqx.filter_jit
def step(model, tokens):
    x = jax.vmap(model["embed"])(tokens)
    y = jax.vmap(model["norms"][0])(x)
    x += model["attention"](y, y, y)
    x += jax.vmap(model["mlp"])(jax.vmap(model["norms"][1])(x))
    return jax.vmap(model["head"])(jax.vmap(model["norms"][2])(x)).argmax(-1)


def decode(sizes):
    key = jax.random.key(0)
    model = {
        "embed": eqx.nn.Embedding(sizes.vocab, sizes.hidden, key=key),
        "attention": eqx.nn.MultiheadAttention(HEADS, sizes.hidden, key=key),
        "mlp": eqx.nn.MLP(sizes.hidden, sizes.hidden, sizes.mlp, 1, jax.nn.silu, key=key),
        "head": eqx.nn.Linear(sizes.hidden, sizes.vocab, key=key),
        "norms": [eqx.nn.RMSNorm(sizes.hidden) for _ in range(3)],
    }
    arrays, rest = eqx.partition(model, eqx.is_array)
    arrays = random_weights(arrays, Mesh(jax.devices(), ("tp",)), RULES, sizes.dtype)
    return step(eqx.combine(arrays, rest), jnp.arange(4))


drive({"Equinox": decode})
