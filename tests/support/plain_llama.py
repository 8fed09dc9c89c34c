"""A Llama decoder in plain JAX on one device: no cache, no shards, and no code from the example."""

import functools

import jax
import jax.numpy as jnp
import numpy as np


def rms_norm(x, weight, eps):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * weight


def frequencies(config):
    plain = 1 / config.rope_theta ** (np.arange(0, config.head_dim, 2) / config.head_dim)
    if not (rope := config.llama3_rope):
        return plain
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    wavelength, context = 2 * np.pi / plain, rope["original_max_position_embeddings"]
    blend = (context / wavelength - low) / (high - low)
    slowed = plain / rope["factor"]
    middle = (1 - blend) * slowed + blend * plain
    return np.select(
        [wavelength < context / high, wavelength > context / low], [plain, slowed], middle
    )


def block(c, x, w):
    rows, length, _ = x.shape
    angles = np.tile(np.outer(np.arange(length), frequencies(c)), 2)[:, None].astype(np.float32)
    h = rms_norm(x, w["input_layernorm"], c.eps)

    def heads(name, rotary):
        y = (h @ w[f"self_attn.{name}_proj"].T).reshape(rows, length, -1, c.head_dim)
        if rotary:
            swapped = jnp.concatenate([-y[..., c.head_dim // 2 :], y[..., : c.head_dim // 2]], -1)
            y = y * np.cos(angles) + swapped * np.sin(angles)
        return jnp.repeat(y, c.heads // y.shape[2], axis=2)

    scores = jnp.einsum("rqhd,rkhd->rhqk", heads("q", True), heads("k", True)) / c.head_dim**0.5
    shares = jax.nn.softmax(jnp.where(np.tri(length, dtype=bool), scores, -jnp.inf))
    mixed = jnp.einsum("rhqk,rkhd->rqhd", shares, heads("v", False))
    x += mixed.reshape(rows, length, -1) @ w["self_attn.o_proj"].T
    h = rms_norm(x, w["post_attention_layernorm"], c.eps)
    hidden = jax.nn.silu(h @ w["mlp.gate_proj"].T) * (h @ w["mlp.up_proj"].T)
    return x + hidden @ w["mlp.down_proj"].T, None


class PlainLlama:
    """Every call pads to [rows, length], so that one program serves them all."""

    def __init__(self, checkpoint, rows, length):
        c, self.shape = checkpoint.config, (rows, length)
        shapes = {
            "input_layernorm": (c.hidden,),
            "post_attention_layernorm": (c.hidden,),
            "self_attn.q_proj": (c.heads * c.head_dim, c.hidden),
            "self_attn.k_proj": (c.kv_heads * c.head_dim, c.hidden),
            "self_attn.v_proj": (c.kv_heads * c.head_dim, c.hidden),
            "self_attn.o_proj": (c.hidden, c.heads * c.head_dim),
            "mlp.gate_proj": (c.intermediate, c.hidden),
            "mlp.up_proj": (c.intermediate, c.hidden),
            "mlp.down_proj": (c.hidden, c.intermediate),
        }

        def read(name, *shape):
            return checkpoint.tensor(f"{name}.weight", shape).astype(np.float32)

        layers = {
            name: np.stack([read(f"model.layers.{i}.{name}", *shape) for i in range(c.layers)])
            for name, shape in shapes.items()
        }
        embedding = read("model.embed_tokens", c.vocab_size, c.hidden)
        head = embedding if c.tied_embeddings else read("lm_head", c.vocab_size, c.hidden)
        self.weights = jax.device_put((embedding, layers, read("model.norm", c.hidden), head))

        @jax.jit
        @jax.default_matmul_precision("highest")
        def run(weights, tokens, last):
            embedding, layers, norm, head = weights
            x, _ = jax.lax.scan(functools.partial(block, c), embedding[tokens], layers)
            return jax.nn.log_softmax(rms_norm(x[np.arange(rows), last], norm, c.eps) @ head.T)

        self.run = run

    def logprobs(self, sequences):
        """Of the token after each sequence: [sequences, vocabulary]."""
        tokens, last = np.zeros(self.shape, np.int32), np.zeros(self.shape[0], np.int32)
        for row, sequence in enumerate(sequences):
            tokens[row, : len(sequence)], last[row] = sequence, len(sequence) - 1
        return np.asarray(self.run(self.weights, tokens, last))[: len(sequences)]

    def search(self, prompt, beams, steps, stops=()):
        """The (ids, logprobs) of each beam, best first. One beam is greedy decoding."""
        alive = [([], [])]
        for _ in range(steps):
            candidates = []
            table = self.logprobs([prompt + ids for ids, _ in alive])
            for (ids, logprobs), row in zip(alive, table, strict=True):
                if ids and ids[-1] in stops:
                    candidates.append((ids, logprobs))
                    continue
                best = np.argsort(-row, kind="stable")[:beams].tolist()
                candidates += [([*ids, t], [*logprobs, float(row[t])]) for t in best]
            alive = sorted(candidates, key=lambda beam: -sum(beam[1]))[:beams]
        return alive
