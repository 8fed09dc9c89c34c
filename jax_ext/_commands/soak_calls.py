"""The calls of the soak. Each makes one rank's input from a stamp, and counts its wrong results.

Every result is known exactly, and changes with the stamp, so stale or misplaced data shows.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jax_ext as jx
from jax_ext._commands.ranks import AXIS

Shape = tuple[int, int]
# Columns past the vocabulary hold this, which would win if a kernel read it as a logit.
_GUARD_LOGIT = 200


def scramble(bits: Array) -> Array:
    bits = bits * jnp.uint32(0x9E3779B1)
    return jnp.multiply(bits ^ bits >> 15, jnp.uint32(0x2C1B3C6D))


def _noise(stamp: Array, rows: int, columns: Array, limit: int) -> Array:
    """Integers below `limit` that depend on the stamp, the row and the column."""
    row = lax.iota(jnp.uint32, rows)[:, None]
    bits = scramble(scramble(stamp) + (row << 20) + columns.astype(jnp.uint32))
    return ((bits >> 8) % limit).astype(jnp.int32)


def _differing(*pairs: tuple[Any, Any]) -> Array:
    return jnp.asarray(sum(jnp.sum(got.astype(jnp.float32) != want) for got, want in pairs))


def _summands(ws: jx.Workspace, stamp: Array, shape: Shape, dtype: Any) -> tuple[Array, Array]:
    """This rank's partial sum, and the total, which is under 256 and so exact in bfloat16."""
    base = _noise(stamp, shape[0], jnp.arange(shape[1]), 8)
    total = ws.size * base + ws.size * (ws.size - 1) // 2
    return (base + lax.axis_index(AXIS)).astype(dtype), total


def all_reduce(ws: jx.Workspace, stamp: Array, shape: Shape, dtype: Any) -> Array:
    x, total = _summands(ws, stamp, shape, dtype)
    return _differing((jx.all_reduce(x, ws), total))


def _norm_inputs(
    ws: jx.Workspace, stamp: Array, shape: Shape, dtype: Any
) -> tuple[Array, Array, dict[str, Any], Array]:
    """The residual brings every sum to 1 or -1, which the norm leaves as it is."""
    x, total = _summands(ws, stamp, shape, dtype)
    signs = 2 * _noise(~stamp, shape[0], jnp.arange(shape[1]), 2) - 1
    options = {"residual": (signs - total).astype(dtype), "eps": 1e-12}
    return x, jnp.full(shape[1], 3.5, dtype), options, signs


def all_reduce_norm(ws: jx.Workspace, stamp: Array, shape: Shape, dtype: Any) -> Array:
    x, weight, options, signs = _norm_inputs(ws, stamp, shape, dtype)
    normed, residual = jx.all_reduce_norm(x, weight, ws, **options)
    return _differing((normed, 3.5 * signs), (residual, signs))


def all_reduce_norm_quant(ws: jx.Workspace, stamp: Array, shape: Shape, dtype: Any) -> Array:
    x, weight, options, signs = _norm_inputs(ws, stamp, shape, dtype)
    out = jx.all_reduce_norm_quant(x, weight, ws, format="fp8", **options)
    return _differing((out.values, 448 * signs), (out.scales, 3.5 / 448), (out.residual, signs))


def sandwich_norm(ws: jx.Workspace, stamp: Array, shape: Shape, dtype: Any) -> Array:
    """With a post-norm and a float32 residual. Both norms are of 1 and -1."""
    x, weight, options, signs = _norm_inputs(ws, stamp, shape, dtype)
    x += jnp.where(lax.axis_index(AXIS) == 0, options["residual"], 0)
    options |= {"residual": -2.5 * signs.astype(jnp.float32), "post_weight": weight}
    normed, residual = jx.all_reduce_norm(x, weight, ws, **options)
    return _differing((normed, 3.5 * signs), (residual, signs))


def matmul_chain(ws: jx.Workspace, stamp: Array, shape: Shape, dtype: Any) -> Array:
    """Each row of x picks its partial sum from the first weight. Later weights pick columns."""
    shape = rows, hidden = min(shape[0], 64), shape[1] + -shape[1] % 16
    partial, _, options, signs = _norm_inputs(ws, stamp, shape, dtype)
    k, mlp = rows * 8 + 256, 144
    picked = 8 * jnp.arange(rows) + (stamp % 256).astype(jnp.int32)
    out = _noise(stamp + 1, k, jnp.arange(hidden), 8).astype(dtype).at[picked].set(partial)
    sizes = (hidden, mlp), (hidden, mlp), (mlp, hidden), (hidden, 72)
    gate, up, down, last = (
        _noise(stamp + i, 1, jnp.arange(n), k)[0] for i, (k, n) in enumerate(sizes)
    )

    def picking(ids: Array, k: int, stored: Any = dtype) -> jx.Weight:
        return jx.Weight(jax.nn.one_hot(ids, k, dtype=stored), contract=1)

    norm = jx.Norm(jnp.full(hidden, 2, dtype), eps=options["eps"])
    stages: list[jx.RowParallel | jx.Gated | jx.ColumnParallel] = [
        jx.RowParallel(out, norm=norm),
        jx.Gated(picking(gate, hidden, jnp.int8), picking(up, hidden), activation="relu"),
        jx.RowParallel(picking(down, mlp)),
        jx.ColumnParallel(picking(last, hidden)),
    ]
    x = jax.nn.one_hot(picked, k, dtype=dtype)
    (y,), residual = jx.matmul_chain(x, stages, ws, residual=options["residual"])
    want = signs + ws.size * (4 * jax.nn.relu(signs[:, gate]) * signs[:, up])[:, down]
    return _differing((y, want[:, last]), (residual, want))


def experts(ws: jx.Workspace, stamp: Array, shape: Shape, dtype: Any) -> Array:
    """Each rank holds three experts, whose weights pick columns. A choice of -1 adds nothing."""
    rows, hidden, neurons, held = min(shape[0], 160), shape[1] + -shape[1] % 16, 80, 3
    count, first = held * ws.size, held * lax.axis_index(AXIS)
    x = 2 * _noise(stamp, rows, jnp.arange(hidden), 2) - 1
    ids = _noise(stamp + 1, rows, jnp.arange(2), count + 1) - 1
    gates = _noise(stamp + 2, rows, jnp.arange(2), 2) + 1
    sizes = (hidden, neurons), (hidden, neurons), (neurons, hidden)
    gate, up, down = picks = [
        _noise(stamp + 3 + i, count, jnp.arange(n), k) for i, (k, n) in enumerate(sizes)
    ]
    weights = [
        jax.nn.one_hot(lax.dynamic_slice_in_dim(each, first, held), k, dtype=dtype, axis=1)
        for each, (k, _) in zip(picks, sizes, strict=True)
    ]
    stage = jx.Experts(
        *weights,
        ids=ids,
        gates=gates.astype(dtype),
        activation="relu",
        first_expert=first,
        num_experts=count,
    )
    y, _ = jx.matmul_chain(x.astype(dtype), [stage], ws)
    take = functools.partial(jnp.take_along_axis, axis=-1)
    each = take(jax.nn.relu(take(x[:, None], gate[ids])) * take(x[:, None], up[ids]), down[ids])
    return _differing((y, (each * (gates * (ids >= 0))[..., None]).sum(1)))


def _shard(ws: jx.Workspace, x: Array) -> Array:
    return x.reshape(ws.size, -1, x.shape[1])[lax.axis_index(AXIS)]


def reduce_scatter(ws: jx.Workspace, stamp: Array, shape: Shape, dtype: Any) -> Array:
    x, total = _summands(ws, stamp, (shape[0] + -shape[0] % ws.size, shape[1]), dtype)
    return _differing((jx.reduce_scatter(x, ws), _shard(ws, total)))


def scattered_norm(ws: jx.Workspace, stamp: Array, shape: Shape, dtype: Any) -> Array:
    shape = shape[0] + -shape[0] % ws.size, shape[1]
    x, weight, options, signs = _norm_inputs(ws, stamp, shape, dtype)
    options["residual"] = _shard(ws, options["residual"])
    normed, residual = jx.all_reduce_norm(x, weight, ws, **options, scatter_residual=True)
    return _differing((normed, 3.5 * signs), (residual, _shard(ws, signs)))


def all_gather(ws: jx.Workspace, stamp: Array, shape: Shape, dtype: Any) -> Array:
    @jax.vmap
    def shards(rank: Array) -> Array:
        return _noise(stamp, shape[0], rank + jnp.arange(shape[1]), 256)

    whole = jx.all_gather(shards(lax.axis_index(AXIS)[None]).astype(dtype), ws)
    return _differing((whole, shards(jnp.arange(ws.size))))


def _peaked_logits(
    ws: jx.Workspace, stamp: Array, shape: Shape, dtype: Any
) -> tuple[Array, int, Array]:
    """This rank's logits, the vocabulary's size, and each row's one likely token."""
    rows, width = shape
    vocab_size = max(1, ws.size * width - 3)
    ids = lax.axis_index(AXIS) * width + jnp.arange(width)
    peaks = _noise(~stamp, rows, jnp.arange(1), vocab_size)
    logits = jnp.where(ids == peaks, 128, _noise(stamp, rows, ids, 8))
    return jnp.where(ids < vocab_size, logits, _GUARD_LOGIT).astype(dtype), vocab_size, peaks[:, 0]


def merge_logits(ws: jx.Workspace, stamp: Array, shape: Shape, dtype: Any) -> Array:
    rows, width = shape
    logits = _noise(stamp, rows, lax.axis_index(AXIS) * width + jnp.arange(width), 256)
    want = _noise(stamp, rows, jnp.arange(ws.size * width), 256)
    return _differing((jx.merge_logits(logits.astype(dtype), ws), want))


def sample(ws: jx.Workspace, stamp: Array, shape: Shape, dtype: Any) -> Array:
    logits, vocab_size, peaks = _peaked_logits(ws, stamp, shape, dtype)
    modes = _noise(stamp + 1, shape[0], jnp.arange(1), 8)[:, 0]
    drawn = jx.sample(
        logits,
        jax.random.wrap_key_data(jnp.stack([peaks, modes], 1).astype(jnp.uint32)),
        ws,
        vocab_size=vocab_size,
        temperature=(modes & 1).astype(jnp.float32),
        top_k=(modes & 2) * 20,
        top_p=jnp.where(modes & 4, 0.9, 1.0),
    )
    return _differing((drawn.token, peaks))


def sample_tokens(ws: jx.Workspace, stamp: Array, shape: Shape, dtype: Any) -> Array:
    """With no log-probability, each of these is one launch."""
    logits, vocab_size, peaks = _peaked_logits(ws, stamp, shape, dtype)
    key = jax.random.key(stamp)
    drawn = [jx.sample(logits, key, ws, vocab_size=vocab_size, top_p=p) for p in (1.0, 0.9)]
    return _differing(*((each.token, peaks) for each in drawn))


def verify(ws: jx.Workspace, stamp: Array, shape: Shape, dtype: Any) -> Array:
    """The rows are one request's positions, and all its drafts are right."""
    logits, vocab_size, peaks = _peaked_logits(ws, stamp, shape, dtype)
    options: Any = {"draft_logits": logits[:-1], "vocab_size": vocab_size, "top_p": 0.9}
    kept = jx.verify(logits, peaks[:-1], jax.random.key(stamp), ws, **options)
    return _differing((kept.tokens, peaks))


def top_k(ws: jx.Workspace, stamp: Array, shape: Shape, dtype: Any) -> Array:
    logits, vocab_size, peaks = _peaked_logits(ws, stamp, shape, dtype)
    best = jx.top_k(logits, min(4, vocab_size), ws, vocab_size=vocab_size)
    return _differing((best.ids[:, 0], peaks), (best.values[:, 0], 128))


Call = Callable[[jx.Workspace, Array, Shape, Any], Array]
SUMS: list[Call] = [all_reduce, all_reduce_norm, all_reduce_norm_quant, sandwich_norm]
SUMS += [matmul_chain, experts, reduce_scatter, scattered_norm]
OTHERS: list[Call] = [all_gather, merge_logits, sample, sample_tokens, verify, top_k]
