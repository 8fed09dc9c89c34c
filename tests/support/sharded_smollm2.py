"""SmolLM2 as serving code is written: plain JAX, sharded weights, and a scan over the layers."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file

# Matrices are [outputs, inputs]. The gains are split, as Tunix has them.
LAYER_SPECS = {
    **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], P(None, "tp")),
    **dict.fromkeys([f"self_attn.{x}_proj" for x in "qkv"], P(None, "tp")),
    **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], P(None, "tp")),
    **dict.fromkeys(["self_attn.o_proj", "mlp.down_proj"], P(None, None, "tp")),
}


class SmolLM2:
    def __init__(self, name, mesh):
        folder = Path(snapshot_download(name, allow_patterns=["config.json", "model*.safetensors"]))
        config, self.mesh = json.loads((folder / "config.json").read_text()), mesh
        self.depth, self.kv_heads = config["num_hidden_layers"], config["num_key_value_heads"]
        self.head_dim = config["hidden_size"] // config["num_attention_heads"]
        self.eps, self.theta = config["rms_norm_eps"], config["rope_theta"]
        tensors = load_file(folder / "model.safetensors")

        def stacked(name):
            return np.stack([tensors[f"model.layers.{i}.{name}.weight"] for i in range(self.depth)])

        self.weights = {
            "table": self.put(tensors["model.embed_tokens.weight"], P("tp")),
            "norm": self.put(tensors["model.norm.weight"], P("tp")),
            "layers": {name: self.put(stacked(name), spec) for name, spec in LAYER_SPECS.items()},
        }

    def put(self, array, spec):
        return jax.device_put(array.astype(np.float32), NamedSharding(self.mesh, spec))

    def empty_cache(self, rows, length):
        shape = (self.depth, rows, length, self.kv_heads, self.head_dim)
        return tuple(self.put(np.zeros(shape), P(None, None, None, "tp")) for _ in "kv")

    def norm(self, x, gain):
        return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.eps) * gain

    def rotate(self, x, position):
        half = self.head_dim // 2
        angles = position * self.theta ** -(jnp.arange(half) / half)
        low, high, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    def step(self, weights, cache, tokens, position):
        """One token a row. Returns the greedy tokens after them, and the new cache."""

        def layer(x, given):
            w, (keys, values) = given
            y, shape = (
                self.norm(x, w["input_layernorm"]),
                (len(x), self.kv_heads, -1, self.head_dim),
            )
            q, k, v = ((y @ w[f"self_attn.{name}_proj"].T).reshape(shape) for name in "qkv")
            keys = keys.at[:, position].set(self.rotate(k, position)[:, :, 0])
            values = values.at[:, position].set(v[:, :, 0])
            scores = jnp.einsum("rhgd,rthd->rhgt", self.rotate(q, position), keys)
            seen = jnp.arange(keys.shape[1]) <= position
            shares = jax.nn.softmax(scores / self.head_dim**0.5, where=seen)
            mixed = jnp.einsum("rhgt,rthd->rhgd", shares, values).reshape(len(x), -1)
            x += mixed @ w["self_attn.o_proj"].T
            y = self.norm(x, w["post_attention_layernorm"])
            hidden = jax.nn.silu(y @ w["mlp.gate_proj"].T) * (y @ w["mlp.up_proj"].T)
            return x + hidden @ w["mlp.down_proj"].T, (keys, values)

        x, cache = lax.scan(layer, weights["table"][tokens], (weights["layers"], cache))
        return (self.norm(x, weights["norm"]) @ weights["table"].T).argmax(-1), cache
