"""The log-probability of given tokens: a vocabulary-parallel cross-entropy."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext import reference
from jax_ext._logits.global_arrays import with_targets
from jax_ext._logits.shapes import per_row, scratch
from jax_ext._primitive.call import Named
from jax_ext._primitive.global_arrays import on_global_arrays
from jax_ext._primitive.op import Op
from jax_ext._primitive.sum import add_up
from jax_ext._primitive.workspace import resolve
from jax_ext._setup.workspace import Workspace
from jax_ext._spec.logits_arguments import one_a_row, vocabulary
from jax_ext._spec.modes import default_modes
from jax_ext._spec.softmax import counted_shard, unless_out_of_range
from jax_ext._spec.unreduced import whole
from jax_ext._spec.values import as_int32


@default_modes()
@on_global_arrays(with_targets)
def log_probs(
    logits: Array, targets: ArrayLike, ws: Workspace, *, vocab_size: int | None = None
) -> Array:
    """`log_softmax(logits)` at each row's target, in float32. It is differentiable.

    `logits` is this rank's shard `[..., V/W]` or the global `[..., V]`, and `targets` `[...]` holds
    global ids. A negative target gives 0 and no gradient, and one past the vocabulary gives NaN.

    >>> loss = -jx.log_probs(y @ w_head, labels, ws).mean()
    """
    group, axes = resolve("log_probs", ws)
    if group is None:
        return reference.log_probs(logits, targets, axes, vocab_size=vocab_size)
    vocab = vocabulary(logits, ws.size, vocab_size)
    targets = one_a_row("targets", as_int32("targets", targets), logits)
    return _with_normaliser(whole("logits", logits), targets, ws, vocab)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _with_normaliser(
    logits: Array, targets: Array, ws: Workspace, vocab: int
) -> tuple[Array, Array, Array]:
    """Also the two terms of logsumexp. Adding them would round away small log-probabilities."""
    group, _ = resolve("log_probs", ws)
    results = _op(group, {"logits": logits, "targets": targets}, vocab=vocab)
    return results["logprobs"], results["shift"], results["log_sum"]


@_with_normaliser.defjvp
@default_modes()
def _jvp(ws: Workspace, vocab: int, primals: Any, tangents: Any) -> Any:
    """It is local, but for one all-reduce of two numbers a row."""
    logits, targets = primals
    group, axes = resolve("log_probs", ws)
    _, shift, log_sum = results = _with_normaliser(logits, targets, ws, vocab)
    shard, moving, is_target = jax.jvp(
        lambda x: counted_shard(x, targets, axes, vocab), (logits,), tangents[:1], has_aux=True
    )
    expected = jnp.exp(shard - shift[..., None] - log_sum[..., None]) * moving
    parts = jnp.stack([jnp.where(is_target, moving, 0).sum(axis=-1), expected.sum(axis=-1)])
    picked, expected = add_up(parts, group)
    tangent = unless_out_of_range(picked - expected, targets, vocab)
    return results, (tangent, jnp.zeros_like(shift), expected)


def _results(operands: Named, *, vocab: int) -> Named:
    logits = operands["logits"]
    row = per_row(logits)
    return scratch(logits, "summaries") | {"logprobs": row, "shift": row, "log_sum": row}


_op = Op("log_probs", _results, sharded=["logits"], rows=["logits", "targets"])
