"""Gathering the vocabulary."""

import jax.numpy as jnp
from jax import Array

from jax_ext import reference
from jax_ext._logits.global_arrays import by_rows
from jax_ext._logits.shapes import per_row
from jax_ext._primitive.call import Named
from jax_ext._primitive.global_arrays import on_global_arrays
from jax_ext._primitive.op import Op
from jax_ext._primitive.workspace import resolve
from jax_ext._setup.workspace import Workspace
from jax_ext._spec.logits_arguments import vocabulary
from jax_ext._spec.modes import default_modes


@default_modes()
@on_global_arrays(by_rows)
def merge_logits(logits: Array, ws: Workspace, *, vocab_size: int | None = None) -> Array:
    """Gives every rank the whole vocabulary, bit for bit.

    `logits` is this rank's shard `[..., V/W]` or the global `[..., V]`, in float32, bfloat16 or
    float16. The result is `[..., vocab_size]`: the columns from there on are dropped as padding.

    >>> whole = jx.merge_logits(y @ w_head, ws, vocab_size=50257)
    """
    group, axes = resolve("merge_logits", ws)
    if group is None:
        return reference.merge_logits(logits, axes, vocab_size=vocab_size)
    vocab = vocabulary(logits, ws.size, vocab_size)
    return jnp.asarray(_op(group, {"logits": logits}, vocab=vocab)["merged"])


def _results(operands: Named, *, vocab: int) -> Named:
    return {"merged": per_row(operands["logits"], vocab)}


_op = Op("merge_logits", _results, sharded=["logits"], rows=["logits"])
