"""`argmax` and `lax.top_k` over a sharded last axis, with JAX's own order.

`lax.top_k` ranks floats by their bits: NaNs lie at both ends, and -0.0 below 0.0. Our kernel
refuses NaN and its zeros tie, so it is given keys. `argmax` has a kernel with JAX's order.
"""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ext._logits.cutoff import argmax, best
from jax_ext._rewrite.analysis.patterns import is_float
from jax_ext._rewrite.edits.shards import sharded_input
from jax_ext._rewrite.ir.graph import Graph, Node, add, replace
from jax_ext._rewrite.ir.notes import Became, leave
from jax_ext._rewrite.ir.op import PerRank
from jax_ext._rewrite.ir.sharding import conformed, sharding_of
from jax_ext._rewrite.ops.rows import PadRows
from jax_ext._rewrite.target import Target
from jax_ext._setup.workspace import Workspace
from jax_ext._spec.logits_arguments import LONGEST_LIST

_LARGEST_VOCABULARY = 2**30
_MAGNITUDE, _SIGN = 0x7FFFFFFF, -0x80000000
_MIDDLE, _LEAST_NORMAL = 1 << 30, 1 << 23


def fuse_top_k(target: Target, program: Graph) -> None:
    for graph, node in program.walk():
        if node.name in ("argmax", "top_k"):
            _fuse(target, graph, node)


def _fuse(target: Target, graph: Graph, node: Node) -> None:
    x, origin, what = sharded_input(node), node.origin, node.name
    dims, last = sharding_of(x), len(x.shape) - 1
    (axis,) = node.params["axes"] if what == "argmax" else [node.params.get("axis", last)]
    k, vocab = node.params.get("k", 1), x.shape[-1]
    if axis % len(dims) not in target.sharded_dims(dims) or not node.output.size:
        return None
    if axis % len(dims) != last or dims[-1] != target.axes:
        return leave(
            node, what, f"it is not over a last axis that is sharded by just {target.axes}"
        )
    if not is_float(x):
        return leave(node, what, f"it is in {x.dtype}, and our top_k takes 16- and 32-bit floats")
    if k > LONGEST_LIST or vocab > _LARGEST_VOCABULARY:
        return leave(node, what, f"k is {k} of {vocab}, and our top_k goes up to {LONGEST_LIST}")
    if what == "top_k" and target.transformed:
        return leave(node, what, "it is under a transformation, and our top_k has no derivative")
    padding, rows = -vocab % target.size, (*dims[:-1], ())
    shape = (*x.shape[:-1], vocab + padding)
    nbytes = 8 * k * target.local_size(origin, x.shape[:-1], dims[:-1])
    if reason := target.objection(origin, nbytes, (shape, dims)):
        return leave(node, what, reason)

    if padding:  # Only Auto axes shard unevenly.
        x = add(PadRows(padding), origin, [x], [x.aval.update(shape=shape)]).output
    outputs = [(target.replicated_type(v), rows[: len(v.shape)]) for v in node.outputs]
    op = ArgMax(vocab) if what == "argmax" else TopK(vocab, k)
    new = target.per_rank(graph, origin, op, [(x, dims)], outputs)
    new.notes = [Became(origin, what)]
    for old, value in zip(node.outputs, new.outputs, strict=True):
        if old.users:
            replace(old, conformed(origin, value, old.aval))
    return None


@dataclass(frozen=True)
class ArgMax(PerRank):
    is_kernel = fails_to_minus_one = True

    vocab: int

    def describe(self) -> str:
        return "top_k"

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        return [argmax(lax.stop_gradient(shards[0]), ws, vocab=self.vocab)]


@dataclass(frozen=True)
class TopK(PerRank):
    is_kernel = fails_to_minus_one = True

    vocab: int
    k: int

    def describe(self) -> str:
        return "top_k"

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        bits, ids = _best_bits(ws, _bits(shards[0]), self.k, self.vocab)
        return [jnp.where(ids < 0, math.nan, lax.bitcast_convert_type(bits, shards[0].dtype)), ids]


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32 if x.dtype.itemsize == 4 else jnp.int16)


def _flipped(bits: Array) -> Array:
    """Between a sign and a magnitude, and an integer in the same order. It is its own inverse."""
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _best_bits(ws: Workspace, bits: Array, k: int, vocab: int) -> tuple[Array, Array]:
    ranks = _flipped(bits)
    if bits.dtype == jnp.int16:
        keys, ids = best(ranks.astype(jnp.float32), k, ws, vocab=vocab)
        return _flipped(keys.astype(jnp.int16)), ids

    # Float32 has too few keys for 32 bits, so each sign gets a row, where the other's are -inf.
    keys = _key((ranks & _MAGNITUDE) - _MIDDLE)
    rows = jnp.stack(
        [jnp.where(ranks >= 0, keys, -math.inf), jnp.where(ranks < 0, keys, -math.inf)]
    )
    keys, ids = best(rows, k, ws, vocab=vocab)
    place = lax.broadcasted_iota(jnp.int32, keys.shape[1:], keys.ndim - 2)
    beyond = place - (keys[0] != -math.inf).sum(-1, keepdims=True, dtype=jnp.int32)

    def joined(both: Array) -> Array:
        negative = jnp.take_along_axis(both[1], beyond.clip(0), -1, mode="clip")
        return jnp.where(beyond < 0, both[0], negative)

    ranks = _unkey(joined(keys)) + _MIDDLE
    return _flipped(jnp.where(beyond < 0, ranks, ranks | _SIGN)), joined(ids)


def _key(centred: Array) -> Array:
    """A normal float32 for each integer from -2**30 to 2**30, in the same order."""
    spread = centred + jnp.where(centred < 0, -_LEAST_NORMAL, _LEAST_NORMAL).astype(jnp.int32)
    return lax.bitcast_convert_type(_flipped(spread), jnp.float32)


def _unkey(key: Array) -> Array:
    spread = _flipped(_bits(key))
    return spread - jnp.where(spread < 0, -_LEAST_NORMAL, _LEAST_NORMAL).astype(jnp.int32)
