"""A decoder layer as several code bases store its weights and spell its matmuls.

Attention is a stand-in that only mixes q, k and v. Each style gives the shapes and specs of a
layer's weights, and the layer as a function of the residual and those weights.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

D, HEADS, E, F = 64, 4, 64, 128
TP, BF16, F32 = "tp", jnp.bfloat16, jnp.float32


def norm(x, weight=None, offset=0):
    wide = x.astype(F32)
    y = (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)
    return y if weight is None else y * (offset + weight if offset else weight)


def attend(q, k, v):
    return jnp.sin(q) * jnp.cos(k) + v


def _same(x):
    return x


def _dense(matmul, activation=jax.nn.silu, total=_same):
    def layer(h, w):
        y = norm(h, w["norm1"])
        h += total(matmul(attend(*(matmul(y, w, name) for name in "qkv")), w, "o"))
        y = norm(h, w["norm2"])
        return h + total(matmul(activation(matmul(y, w, "gate")) * matmul(y, w, "up"), w, "down"))

    return layer


_KN = {
    **dict.fromkeys("qkv", ((D, HEADS * E), (None, TP))),
    "o": ((HEADS * E, D), (TP, None)),
    **dict.fromkeys(["gate", "up"], ((D, F), (None, TP))),
    "down": ((F, D), (TP, None)),
}
_NK = {name: (shape[::-1], spec[::-1]) for name, (shape, spec) in _KN.items()}
_SCALES = {f"{name}_scale": (shape[1:], spec[1:]) for name, (shape, spec) in _KN.items()}
_BIASES = {f"{name}_bias": (shape[1:], spec[1:]) for name, (shape, spec) in _KN.items()}
_NORMS = dict.fromkeys(["norm1", "norm2"], ((D,), (None,)))


def _plain(x, w, name):
    return x @ w[name]


def _scaled_after(x, w, name):
    return (x @ w[name].astype(x.dtype)) * w[f"{name}_scale"]


def _dequantised(x, w, name):
    return x @ (w[name].astype(x.dtype) * w[f"{name}_scale"][:, None]).T


def _on_the_left(x, w, name):
    return jax.vmap(lambda row: w[name] @ row)(x)


def _by_heads(h, w):
    """Weights are float32, and are cast at use. Gate and up are one array."""
    w = {name: x.astype(h.dtype) for name, x in w.items()}
    y = norm(h, w["norm1"])
    mixed = attend(*(jnp.einsum("bd,dhe->bhe", y, w[name]) for name in "qkv"))
    h += jnp.einsum("bhe,hed->bd", mixed, w["o"])
    both = jnp.einsum("bd,dgf->bgf", norm(h, w["norm2"]), w["gate_up"])
    return h + (jax.nn.gelu(both[:, 0], approximate=False) * both[:, 1]) @ w["down"]


def _gemma(h, w):
    y = norm(h, w["norm1"], 1)
    k, v = jnp.einsum("bd,chde->cbhe", y, w["kv"])
    mixed = attend(jnp.einsum("bd,hde->bhe", y, w["q"]), k, v)
    h += norm(jnp.einsum("bhe,hed->bd", mixed, w["o"]), w["post1"], 1)
    both = jnp.einsum("bd,gfd->bgf", norm(h, w["norm2"], 1), w["gate_up"])
    return h + norm((jax.nn.gelu(both[:, 0]) * both[:, 1]) @ w["down"], w["post2"], 1)


def _gpt(h, w):
    def biased(x, name):
        return x @ w[name] + w[f"{name}_bias"]

    def layer_norm(x, name):
        return jax.nn.standardize(x.astype(F32), epsilon=1e-5).astype(x.dtype) * w[name]

    y = layer_norm(h, "norm1")
    h += biased(attend(*(biased(y, name) for name in "qkv")), "o")
    return h + biased(jax.nn.relu(biased(layer_norm(h, "norm2"), "up")), "down")


_HEADS = dict.fromkeys("qkv", ((D, HEADS, E), (None, TP, None)))
_OUT = {"o": ((HEADS, E, D), (TP, None, None)), "down": _KN["down"]}
_GEMMA = {
    "q": ((HEADS, D, E), (TP, None, None)),
    "kv": ((2, HEADS, D, E), (None, TP, None, None)),
    "gate_up": ((2, F, D), (None, TP, None)),
    **dict.fromkeys(["post1", "post2"], _NORMS["norm1"]),
}
# The layer, its weights, and the dtype of its matrices if that is not the activations'.
STYLES = {
    "plain": (_dense(_plain), _KN, None),
    "transposed": (_dense(lambda x, w, name: x @ w[name].T), _NK, None),
    "on the left": (_dense(_on_the_left), _NK, None),
    "int8": (_dense(_scaled_after), _KN | _SCALES, jnp.int8),
    "fp8": (_dense(_dequantised), _NK | _SCALES, jnp.float8_e4m3fn),
    "heads": (_by_heads, _HEADS | _OUT | {"gate_up": ((D, 2, F), (None, None, TP))}, F32),
    "gemma": (_gemma, _GEMMA | _OUT, None),
    "gpt": (_gpt, {k: v for k, v in (_KN | _BIASES).items() if "gate" not in k}, None),
    "manual": (_dense(_plain, total=lambda x: lax.psum(x, TP)), _KN, None),
    "manual int8": (
        _dense(_scaled_after, total=lambda x: lax.psum(x, TP)),
        _KN | _SCALES,
        jnp.int8,
    ),
}


def model(mesh, style, loop="unrolled", *, rows=3, layers=2, dtype=BF16, batch=None):
    """A function and its arguments. `loop` says how it goes through its layers."""
    layer, table, stored = STYLES[style]
    random, axis = np.random.default_rng(0), int(loop == "scan on axis 1")

    def put(array, *spec):
        return jax.device_put(array, NamedSharding(mesh, P(*spec)))

    def values(name, shape):
        x = random.standard_normal((layers, *shape))
        if len(shape) == 1:
            return ((1 + x / 8) / (160 if "scale" in name else 1)).astype(dtype)
        is_quantised = stored is not None and np.dtype(stored).itemsize == 1
        return (x * (16 if is_quantised else 0.1)).astype(stored or dtype)

    stacks = {name: values(name, shape) for name, (shape, _) in (table | _NORMS).items()}
    specs = {name: spec for name, (_, spec) in (table | _NORMS).items()}
    if loop == "unrolled":
        weights = [{n: put(x[i], *specs[n]) for n, x in stacks.items()} for i in range(layers)]
    else:
        weights = {
            n: put(np.moveaxis(x, 0, axis), *specs[n][:axis], None, *specs[n][axis:])
            for n, x in stacks.items()
        }

    def pick(weights, i):
        return jax.tree.map(lambda x: x[i], weights)

    def forward(weights, h, last):
        if loop == "unrolled":
            h = functools.reduce(layer, weights, h)
        elif loop == "static slices":
            h = functools.reduce(layer, [pick(weights, i) for i in range(layers)], h)
        elif loop == "indexed":
            h = lax.fori_loop(0, layers, lambda i, h: layer(h, pick(weights, i)), h)
        else:
            stacked = jax.tree.map(lambda x: jnp.moveaxis(x, axis, 0), weights)
            h, _ = lax.scan(lambda h, w: (layer(h, w), None), h, stacked, reverse=loop == "reverse")
        return norm(h, last), h

    args = weights, put(random.standard_normal((rows, D)).astype(dtype), batch)
    args += (put(np.linspace(0.5, 2, D).astype(dtype)),)
    if "manual" not in style:
        return forward, args
    in_specs = jax.tree.map(lambda x: x.sharding.spec, args)
    return jax.shard_map(forward, mesh=mesh, in_specs=in_specs, out_specs=P(batch)), args
