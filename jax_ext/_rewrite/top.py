"""`argmax` and `lax.top_k` over a split last axis, with JAX's own order.

`lax.top_k` ranks floats by their bits: NaNs lie at both ends, and -0.0 below 0.0. `argmax` takes
the first NaN, and its zeros tie. Our kernel refuses NaN and its zeros tie, so it is given keys.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ext._logits.top_k import top_k
from jax_ext._rewrite.graph import Graph, Node, add, replace
from jax_ext._rewrite.patterns import is_float
from jax_ext._rewrite.placement import layout
from jax_ext._rewrite.report import leave
from jax_ext._rewrite.target import Target
from jax_ext._setup.workspace import Workspace
from jax_ext._spec.logits_arguments import LONGEST_LIST

_LARGEST_VOCABULARY = 2**30
_MAGNITUDE, _SIGN = 0x7FFFFFFF, -0x80000000
_MIDDLE, _LEAST_NORMAL = 1 << 30, 1 << 23


def find_top(target: Target, graph: Graph, node: Node) -> None:
    (x,), origin, what = node.inputs, node.origin, node.name
    dims, last = layout(x), len(x.shape) - 1
    (axis,) = node.params["axes"] if what == "argmax" else [node.params.get("axis", last)]
    k, vocab = node.params.get("k", 1), x.shape[-1]
    if axis % len(dims) not in target.split_dims(dims) or not node.output.size:
        return None
    if axis % len(dims) != last or dims[-1] != target.axes:
        return leave(node, what, f"it is not over a last axis that is split by just {target.axes}")
    if not is_float(x):
        return leave(node, what, f"it is in {x.dtype}, and our top_k takes 16- and 32-bit floats")
    if k > LONGEST_LIST or vocab > _LARGEST_VOCABULARY:
        return leave(node, what, f"k is {k} of {vocab}, and our top_k goes up to {LONGEST_LIST}")
    if what == "top_k" and target.transformed:
        return leave(node, what, "it is under a transformation, and our top_k has no derivative")
    padding, rows = -vocab % target.ws.size, (*dims[:-1], ())
    shape = (*x.shape[:-1], vocab + padding)
    nbytes = 8 * k * target.local_size(origin, x.shape[:-1], dims[:-1])
    if reason := target.objection(origin, nbytes, (shape, dims)):
        return leave(node, what, reason)

    if padding:  # Only Auto axes split unevenly.
        widths = [(0, 0)] * last + [(0, padding)]
        x = add(
            "pad", origin, [x], [x.aval.update(shape=shape)], lambda x: [jnp.pad(x, widths)]
        ).output
    outputs = [(target.whole_type(v), rows[: len(v.shape)]) for v in node.outputs]
    function, settings = (best_id, {}) if what == "argmax" else (best, {"k": k})
    new = target.per_rank(graph, origin, function, [(x, dims)], outputs, vocab=vocab, **settings)
    new.notes = [(origin, f"{what} became top_k")]
    for old, value in zip(node.outputs, new.outputs, strict=True):
        if old.users:
            replace(old, target.typed_like(origin, value, old))
    return None


def best_id(ws: Workspace, x: Array, *, vocab: int) -> list[Array]:
    x = lax.stop_gradient(x)
    largest = np.iinfo(_bits(x).dtype).max
    bits = jnp.where(jnp.isnan(x), largest, jnp.where(x == 0, 0, _bits(x)))
    return [_best_bits(ws, bits, 1, vocab)[1][..., 0]]


def best(ws: Workspace, x: Array, *, k: int, vocab: int) -> list[Array]:
    bits, ids = _best_bits(ws, _bits(x), k, vocab)
    return [jnp.where(ids < 0, math.nan, lax.bitcast_convert_type(bits, x.dtype)), ids]


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32 if x.dtype.itemsize == 4 else jnp.int16)


def _flipped(bits: Array) -> Array:
    """Between a sign and a magnitude, and an integer in the same order. It is its own inverse."""
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _best_bits(ws: Workspace, bits: Array, k: int, vocab: int) -> tuple[Array, Array]:
    ranks = _flipped(bits)
    if bits.dtype == jnp.int16:
        keys, ids, _ = top_k(ranks.astype(jnp.float32), k, ws, vocab_size=vocab)
        return _flipped(keys.astype(jnp.int16)), ids

    # Float32 has too few keys for 32 bits, so each sign gets a row, where the other's are -inf.
    keys = _key((ranks & _MAGNITUDE) - _MIDDLE)
    rows = jnp.stack(
        [jnp.where(ranks >= 0, keys, -math.inf), jnp.where(ranks < 0, keys, -math.inf)]
    )
    keys, ids, _ = top_k(rows, k, ws, vocab_size=vocab)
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
