"""One greedy step of a Llama, in plain JAX and fused by hand, with the same arithmetic."""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ext as jx

EPS, THETA = 1e-5, 5e5
COLUMNS, ROWS, CACHE = P(None, "tp"), P("tp"), P(None, None, "tp")


class Shape(NamedTuple):
    hidden: int = 4096
    intermediate: int = 14336
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    vocab: int = 128256


TINY = Shape(64, 96, 8, 8, 8, 512)


def arguments(s, mesh, layers, batch, context):
    """The shapes and shardings of the weights, and of the state: cache, tokens and position."""

    def array(spec, *shape, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    gain, queries, keys = array(P(), s.hidden), s.heads * s.head_dim, s.kv_heads * s.head_dim
    layer = {
        **dict.fromkeys(["attention_gain", "mlp_gain"], gain),
        **dict.fromkeys(["k", "v"], array(COLUMNS, s.hidden, keys)),
        **dict.fromkeys(["gate", "up"], array(COLUMNS, s.hidden, s.intermediate)),
        "q": array(COLUMNS, s.hidden, queries),
        "o": array(ROWS, queries, s.hidden),
        "down": array(ROWS, s.intermediate, s.hidden),
    }
    weights = {"table": array(ROWS, s.vocab, s.hidden), "head": array(COLUMNS, s.hidden, s.vocab)}
    cache = [(array(CACHE, batch, context, s.kv_heads, s.head_dim),) * 2] * layers
    state = cache, array(P(), batch, dtype=jnp.int32), array(P(), dtype=jnp.int32)
    return weights | {"layers": [layer] * layers, "gain": gain}, state


def rms_norm(x, gain):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + EPS)).astype(x.dtype) * gain


def rotate(x, position):
    half = x.shape[-1] // 2
    angles = position * THETA ** -(jnp.arange(half) / half)
    low, high, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)


def attention(y, w, cache, position):
    batch, context, kv_heads, head_dim = cache[0].shape
    q, k, v = ((y @ w[name]).reshape(batch, kv_heads, -1, head_dim) for name in "qkv")
    keys, values = (
        lax.dynamic_update_slice_in_dim(old, new.swapaxes(1, 2), position, 1)
        for old, new in zip(cache, (rotate(k, position), v), strict=True)
    )
    scores = jnp.einsum("bhgd,bthd->bhgt", rotate(q, position), keys).astype(jnp.float32)
    shares = jax.nn.softmax(scores / head_dim**0.5, where=jnp.arange(context) <= position)
    mixed = jnp.einsum("bhgt,bthd->bhgd", shares.astype(y.dtype), values)
    return mixed.reshape(batch, -1), (keys, values)


def forward(sum_and_norm, x, weights, cache, position, product=operator.matmul):
    """`sum_and_norm(x, gain, residual)` gives the normalised rows and the new residual.

    Its `x` is the lookup's, or what `product` makes of the factors of a row-parallel product.
    """
    residual, new_cache = None, []
    for w, old in zip(weights["layers"], cache, strict=True):
        y, residual = sum_and_norm(x, w["attention_gain"], residual)
        x, new = attention(y, w, old, position)
        y, residual = sum_and_norm(product(x, w["o"]), w["mlp_gain"], residual)
        x = product(jax.nn.silu(y @ w["gate"]) * (y @ w["up"]), w["down"])
        new_cache.append(new)
    return sum_and_norm(x, weights["gain"], residual)[0] @ weights["head"], new_cache


def add_and_norm(x, gain, residual):
    residual = x if residual is None else residual + x
    return rms_norm(residual, gain), residual


def plain_step(weights, state, lookup=operator.getitem, argmax=jnp.argmax):
    cache, tokens, position = state
    logits, cache = forward(
        add_and_norm, lookup(weights["table"], tokens), weights, cache, position
    )
    return cache, argmax(logits, -1), position


def own_rows(table, tokens):
    local = tokens - lax.axis_index("tp") * len(table)
    return table.at[local].get(mode="fill", fill_value=0, wrap_negative_indices=False)


# These two are for the split GPU, where XLA can sum and cannot gather.
def lookup_by_psum(mesh, table, tokens):
    specs = {"mesh": mesh, "in_specs": (ROWS, P()), "out_specs": P()}
    return jax.shard_map(lambda *args: lax.psum(own_rows(*args), "tp"), **specs)(table, tokens)


def best_by_psum(shard):
    rank = lax.axis_index("tp")
    own = jnp.stack([shard.max(-1), shard.argmax(-1) + rank * shard.shape[-1]], dtype="float32")
    values, ids = lax.psum(jnp.where(jnp.arange(512) == rank, own[..., None], 0), "tp")
    winner = values[:, : lax.axis_size("tp")].argmax(-1, keepdims=True)
    return jnp.take_along_axis(ids, winner, -1)[:, 0].astype(jnp.int32)


def argmax_by_psum(mesh, logits, axis):
    return jax.shard_map(best_by_psum, mesh=mesh, in_specs=COLUMNS, out_specs=P())(logits)


def our_norm(ws, x, gain, residual):
    op, factors = (jx.matmul_all_reduce_norm, x) if type(x) is tuple else (jx.all_reduce_norm, [x])
    return op(*factors, gain, ws, residual=residual, eps=EPS)


def rank_step(sum_and_norm, best, product, weights, state):
    cache, tokens, position = state
    x = own_rows(weights["table"], tokens)
    logits, cache = forward(sum_and_norm, x, weights, cache, position, product)
    return cache, best(logits), position


def jitted(variant, ws, mesh, shapes, *, can_gather=True):
    """Every result takes an argument's place: a new address would make XLA update its graph."""
    options = {"donate_argnums": 1, "out_shardings": jax.tree.map(lambda x: x.sharding, shapes[1])}
    if variant == "jx.jit":
        return jx.jit(functools.partial(plain_step), ws, **options)
    if variant == "stock":
        sums = {} if can_gather else {"lookup": lookup_by_psum, "argmax": argmax_by_psum}
        sums = {name: functools.partial(function, mesh) for name, function in sums.items()}
        return jax.jit(functools.partial(plain_step, **sums), **options)
    ours = functools.partial(our_norm, ws), lambda logits: jx.top_k(logits, 1, ws).ids[:, 0]
    psums = lambda x, *others: add_and_norm(lax.psum(x, "tp"), *others), best_by_psum
    exchanges = {
        "psum": (*psums, operator.matmul),
        "by hand": (*ours, operator.matmul),
        "products": (*ours, lambda *factors: factors),
    }
    specs = jax.tree.map(lambda x: x.sharding.spec, shapes)
    step = functools.partial(rank_step, *exchanges[variant])
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs[1]), **options)
