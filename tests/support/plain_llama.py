"""A Llama decoder in plain JAX, as serving code is written. It shares no code with the package.

On one device it is the oracle for the example. With sharded weights it is what the tests of the
rewrite and the whole-step benchmark compile. The weights choose the style:

- `weights["layers"]` is a list of layers, or one layer of stacked arrays, which is scanned.
- A `Matrix` is [K, N] or [N, K], and may be quantised or wider than the activations.

`config` has `eps`, `rope_theta` and `llama3_rope`.
"""

import dataclasses
import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

ROW_PARALLEL = ("o", "down")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Matrix:
    values: jax.Array
    scale: jax.Array | None = None  # For each output channel.
    transposed: bool = dataclasses.field(default=False, metadata={"static": True})


def matmul(x, w):
    values = w.values.astype(x.dtype)
    y = x @ (values.T if w.transposed else values)
    return y if w.scale is None else y * w.scale


def rms_norm(x, weight, eps):
    fp32 = x.astype(jnp.float32)
    y = (fp32 * lax.rsqrt((fp32 * fp32).mean(-1, keepdims=True) + eps)).astype(x.dtype)
    return y if weight is None else y * weight


def mlp(y, w):
    return matmul(jax.nn.silu(matmul(y, w["gate"])) * matmul(y, w["up"]), w["down"])


def frequencies(config, head_dim):
    plain = 1 / config.rope_theta ** (np.arange(0, head_dim, 2) / head_dim)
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


def attention(config, y, w, cache, position):
    rows, context, kv_heads, head_dim = cache[0].shape
    positions = position + jnp.arange(len(y) // rows)
    angles = positions[:, None, None, None] * frequencies(config, head_dim).astype(np.float32)

    def rotate(x):
        (low, high), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)

    shape = (rows, len(positions), kv_heads, -1, head_dim)
    q, k, v = (matmul(y, w[name]).reshape(shape) for name in "qkv")
    keys, values = (
        lax.dynamic_update_slice_in_dim(old, new[:, :, :, 0], position, 1)
        for old, new in zip(cache, (rotate(k), v), strict=True)
    )
    scores = jnp.einsum("rqhgd,rkhd->rhgqk", rotate(q), keys).astype(jnp.float32)
    seen = jnp.arange(context) <= positions[:, None]
    probabilities = jax.nn.softmax(scores / head_dim**0.5, where=seen).astype(y.dtype)
    mixed = jnp.einsum("rhgqk,rkhd->rqhgd", probabilities, values)
    return matmul(mixed.reshape(len(y), -1), w["o"]), (keys, values)


def through_layers(layer, x, layers):
    """`lax.scan(layer, x, layers)`, unrolled if `layers` is a list."""
    if not isinstance(layers, list):
        return lax.scan(layer, x, layers)
    results = []
    for each in layers:
        x, result = layer(x, each)
        results.append(result)
    return x, results


def forward(config, weights, cache, tokens, position, lookup=operator.getitem):
    """The final norm's result for each token, and the new cache.

    `tokens` has each row's tokens from `position` on, row after row. A layer's cache is its keys
    and its values, each [rows, context, kv_heads, head_dim].
    """

    def layer(x, given):
        w, old = given
        y = rms_norm(x, w["attention_norm"], config.eps)
        attended, new = attention(config, y, w, old, position)
        x += attended
        return x + mlp(rms_norm(x, w["mlp_norm"], config.eps), w), new

    layers = weights["layers"]
    given = list(zip(layers, cache, strict=True)) if isinstance(layers, list) else (layers, cache)
    x, cache = through_layers(layer, lookup(weights["table"], tokens), given)
    return rms_norm(x, weights["norm"], config.eps), cache


def logits(weights, y):
    return matmul(y, weights["head"]) if "head" in weights else y @ weights["table"].T


def matrix_shapes(c):
    """[K, N] of each matrix of a layer."""
    queries, keys = c.heads * c.head_dim, c.kv_heads * c.head_dim
    return {
        "q": (c.hidden, queries),
        "k": (c.hidden, keys),
        "v": (c.hidden, keys),
        "o": (queries, c.hidden),
        "gate": (c.hidden, c.intermediate),
        "up": (c.hidden, c.intermediate),
        "down": (c.intermediate, c.hidden),
    }


def read_weights(checkpoint, put=lambda array, spec: jnp.asarray(array)):
    """Float32 weights, stacked and [N, K]. `put` gets the spec for tensor parallelism over "tp".

    The norm weights are sharded too, as Tunix has them.
    """
    c = checkpoint.config

    def read(name, *shape):
        return checkpoint.tensor(f"{name}.weight", shape).astype(np.float32)

    def stack(name, shape, *spec):
        arrays = [read(f"model.layers.{i}.{name}", *shape) for i in range(c.layers)]
        return put(np.stack(arrays), P(None, *spec))

    layers = {
        "attention_norm": stack("input_layernorm", [c.hidden], "tp"),
        "mlp_norm": stack("post_attention_layernorm", [c.hidden], "tp"),
    }
    for name, shape in matrix_shapes(c).items():
        module = "self_attn" if len(name) == 1 else "mlp"
        spec = (None, "tp") if name in ROW_PARALLEL else ("tp",)
        layers[name] = Matrix(stack(f"{module}.{name}_proj", shape[::-1], *spec), transposed=True)
    weights = {
        "table": put(read("model.embed_tokens", c.vocab_size, c.hidden), P("tp")),
        "layers": layers,
        "norm": put(read("model.norm", c.hidden), P("tp")),
    }
    if not c.tied_embeddings:
        head = put(read("lm_head", c.vocab_size, c.hidden), P("tp"))
        weights["head"] = Matrix(head, transposed=True)
    return weights


def empty_cache(c, rows, context):
    """For stacked layers."""
    shape = (c.layers, rows, context, c.kv_heads, c.head_dim)
    return np.zeros(shape, np.float32), np.zeros(shape, np.float32)


@jax.default_matmul_precision("highest")
def _logprobs(config, weights, cache, tokens, last):
    y, _ = forward(config, weights, cache, tokens.ravel(), 0)
    y = y.reshape(*tokens.shape, -1)[np.arange(len(tokens)), last]
    return jax.nn.log_softmax(logits(weights, y))


class PlainLlama:
    """The oracle. Every call pads to [rows, length], so that one program serves them all."""

    def __init__(self, checkpoint, rows, length):
        self.shape = rows, length
        program = jax.jit(functools.partial(_logprobs, checkpoint.config))
        cache = empty_cache(checkpoint.config, rows, length)
        self.run = functools.partial(program, read_weights(checkpoint), cache)

    def logprobs(self, sequences):
        """Of the token after each sequence: [sequences, vocabulary]."""
        tokens, last = np.zeros(self.shape, np.int32), np.zeros(self.shape[0], np.int32)
        for row, sequence in enumerate(sequences):
            tokens[row, : len(sequence)], last[row] = sequence, len(sequence) - 1
        return np.asarray(self.run(tokens, last))[: len(sequences)]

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
