"""What the experts' benchmark times: one rank's layer, with its router and its norm.

Each way to run the experts is `way(model, x, ids, gates, weights) -> this rank's partial sums`.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

import jax_ext as jx
from benchmarks.harness import plain
from benchmarks.matmul.programs import QUANTISED_DEVIATION, noise


@dataclass(frozen=True)
class Model:
    """One rank of 4, which has a quarter of each expert's neurons."""

    experts: int
    per_row: int
    hidden: int
    neurons: int
    is_gpt_oss: bool = False  # Gate and up are interleaved, with biases and the clamped SwiGLU.

    @property
    def matrices(self):
        """An expert's, by name."""
        up = self.hidden, self.neurons * (1 + self.is_gpt_oss)
        gate = {} if self.is_gpt_oss else {"gate": up}
        return gate | {"up": up, "down": (self.neurons, self.hidden)}

    def weights(self, dtype, seed):
        layer = {"router": noise((self.hidden, self.experts), jnp.bfloat16, seed)}
        layer["norm"] = jnp.linspace(0.9, 1.1, self.hidden).astype(jnp.bfloat16)
        for i, (name, (k, n)) in enumerate(self.matrices.items()):
            w = noise((k, self.experts * n), dtype, 4 * seed + i + 1)
            layer[name] = {"array": w.reshape(self.experts, k, n)}
            spread = jnp.linspace(0.9, 1.1, self.experts * n).reshape(self.experts, n)
            if w.dtype.itemsize == 1:
                layer[name]["scale"] = spread / (QUANTISED_DEVIATION * k**0.5)
            if self.is_gpt_oss:
                layer[name]["bias"] = (spread - 1).astype(jnp.bfloat16)
        return layer


MODELS = {
    "tiny": Model(8, 2, 64, 16),
    "tiny-oss": Model(8, 2, 64, 16, True),
    "qwen3": Model(128, 8, 2048, 192),
    "mixtral": Model(8, 2, 4096, 3584),
    "gpt-oss": Model(32, 4, 2880, 720, True),
}


def logits_of(model, x, weights, *, same):
    """With `same`, every row chooses the first experts."""
    logits = x @ weights["router"]
    return (
        logits - 100 * (jnp.arange(model.experts) >= model.per_row).astype(x.dtype)
        if same
        else logits
    )


def route(model, logits):
    scores, ids = lax.top_k(logits.astype(jnp.float32), model.per_row)
    return ids, jax.nn.softmax(scores).astype(logits.dtype)


def mlp(model, x, weights, multiply, of_experts):
    """`multiply(x, array)` is a matmul, and `of_experts(vectors)` fits `[E, N]` to its result."""

    def affine(x, name, bias_share=1):
        y, w = multiply(x, weights[name]["array"]), weights[name]
        y = (y * of_experts(w["scale"])).astype(y.dtype) if "scale" in w else y
        return y + of_experts(w["bias"]) * bias_share if "bias" in w else y

    up = affine(x, "up")
    if model.is_gpt_oss:
        gate, up = jnp.minimum(up[..., 0::2], 7), jnp.clip(up[..., 1::2], -7, 7)
        neurons = gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)
    else:
        neurons = jax.nn.silu(affine(x, "gate")) * up
    return affine(neurons, "down", 1 / lax.axis_size("tp"))


def ragged(model, x, ids, gates, weights, ragged_dot=lax.ragged_dot):
    order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=model.experts)
    y = mlp(
        model,
        x[order // model.per_row],
        weights,
        lambda x, w: ragged_dot(x, w.astype(x.dtype), sizes),
        lambda vectors: vectors[ids.ravel()[order]],
    )
    return (y[jnp.argsort(order)].reshape(*ids.shape, -1) * gates[..., None]).sum(1)


def tokamax(*arguments):
    import tokamax

    return ragged(*arguments, tokamax.ragged_dot)


def gather(model, x, ids, gates, weights):
    def multiply(x, w):
        return jnp.einsum(
            "td,tkdf->tkf" if x.ndim == 2 else "tkd,tkdf->tkf", x, w[ids].astype(x.dtype)
        )

    return (mlp(model, x, weights, multiply, lambda vectors: vectors[ids]) * gates[..., None]).sum(
        1
    )


def dense(model, x, ids, gates, weights):
    """Every row goes through every expert. The gates go in before down, which then adds up."""
    gates = (jax.nn.one_hot(ids, model.experts, dtype=x.dtype) * gates[..., None]).sum(1)
    down = weights["down"]

    def multiply(x, w):
        if x.ndim == 2:
            return jnp.einsum("td,edf->tef", x, w.astype(x.dtype))
        w = (w * down["scale"][:, None] if "scale" in down else w).astype(x.dtype)
        return jnp.einsum("tef,efd->td", x * gates[..., None], w)

    y = mlp(model, x, weights | {"down": {"array": down["array"]}}, multiply, lambda each: each)
    return y + gates @ down["bias"] / lax.axis_size("tp") if "bias" in down else y


PLAIN = {way.__name__: way for way in (ragged, gather, dense, tokamax)}


def plain_layer(way, model, x, residual, logits, weights):
    residual += lax.psum(way(model, x, *route(model, logits), weights), "tp")
    return plain.rms_norm(residual, weights["norm"]), residual


def our_layer(ws, model, x, residual, logits, weights, *, with_ids=False):
    matrices = {"gate": None} | {name: jx.Weight(**weights[name]) for name in model.matrices}
    options = {"interleaved": True, "activation": "clamped_swiglu"} if model.is_gpt_oss else {}
    if with_ids:
        options |= zip(("ids", "gates"), route(model, logits), strict=True)
    else:
        options |= {"logits": logits, "top_k": model.per_row}
    stage = jx.Experts(**matrices, norm=jx.Norm(weights["norm"]), **options)
    return jx.matmul_chain(x, [stage], ws, residual=residual)


def layer_of(contender, ws):
    if contender in ("ours", "ours+ids"):
        return functools.partial(our_layer, ws, with_ids=contender == "ours+ids")
    return functools.partial(plain_layer, PLAIN["ragged" if contender == "jx.jit" else contender])
