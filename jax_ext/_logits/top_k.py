"""The best tokens of each row, and the best continuations of a set of beams."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext import reference
from jax_ext._logits.global_arrays import by_requests, by_rows
from jax_ext._logits.shapes import per_row, scratch
from jax_ext._primitive.axes import require_same_on_all
from jax_ext._primitive.call import Named
from jax_ext._primitive.global_arrays import on_global_arrays
from jax_ext._primitive.op import Op
from jax_ext._primitive.workspace import resolve
from jax_ext._setup.workspace import Workspace
from jax_ext._spec.logits_arguments import beam_arguments, list_length, vocabulary
from jax_ext._spec.modes import default_modes
from jax_ext._spec.results import BeamStep, TopK
from jax_ext._spec.softmax import beam_totals, best_continuations, comparable, top_k_and_log_sum


@default_modes()
@on_global_arrays(by_rows)
def top_k(logits: Array, k: int, ws: Workspace, *, vocab_size: int | None = None) -> TopK:
    """The `k` best logits of the whole vocabulary, for `k` up to 1,024.

    `logits` is this rank's shard `[..., V/W]` or the global `[..., V]`. Returns float32 `values`
    and global int32 `ids`, both `[..., k]` and best first, and the `logsumexp` `[...]` of each
    row. Of equal logits the lowest id comes first. A row with a NaN gives NaN and -1.

    `values - logsumexp` is only as precise as the logits are small. For log-probabilities at any
    offset, use `sample` with `num_logprobs`.

    >>> values, ids, logsumexp = jx.top_k(logits, 5, ws)
    """
    return _with_log_sum("top_k", logits, k, ws, vocab_size)[0]


def _with_log_sum(
    op: str, logits: Array, k: int, ws: Workspace, vocab_size: int | None
) -> tuple[TopK, Array]:
    group, axes = resolve(op, ws)
    if group is None:
        rows = comparable(reference.merge_logits(logits, axes, vocab_size=vocab_size))
        return top_k_and_log_sum(rows, k)
    vocab = vocabulary(logits, ws.size, vocab_size)
    results = _op(group, {"logits": logits}, vocab=vocab, k=list_length("k", k, 1, vocab))
    return TopK(*(results[name] for name in TopK._fields)), results["log_sum"]


@default_modes()
@on_global_arrays(by_requests)
def beam_step(
    logits: Array,
    scores: ArrayLike,
    ws: Workspace,
    *,
    vocab_size: int | None = None,
    k: int | None = None,
) -> BeamStep:
    """The `k` (by default `beams`) best of `scores + log_softmax(logits)` for each request.

    `logits` is `[requests, beams, V/W]` and `scores` is `[requests, beams]`. Returns the new
    `scores`, the `parents` and the `tokens`, each `[requests, k]` and best first. A beam whose
    score is -inf has ended, and its logits are ignored. A NaN in another gives its request NaN
    and -1. Under plain `jit`, `logits` is the global `[requests, beams, V]`.

    >>> scores = jnp.full((requests, beams), -jnp.inf).at[:, 0].set(0)
    >>> scores, parents, tokens = jx.beam_step(logits, scores, ws)
    """
    _, axes = resolve("beam_step", ws)
    vocab = vocabulary(logits, ws.size, vocab_size)
    scores, k = beam_arguments(logits, scores, vocab, k)
    require_same_on_all("beam_step", "scores", scores, axes)
    (values, ids, _), log_sum = _with_log_sum("beam_step", logits, min(k, vocab), ws, vocab)
    totals = beam_totals(scores, values, values[..., 0], log_sum)
    # All of an ended beam's tokens tie, so its best are the lowest ids.
    ids = jnp.where(jnp.isneginf(totals[..., :1]), jnp.arange(ids.shape[-1], dtype=ids.dtype), ids)
    return best_continuations(totals, ids, k)


def _results(operands: Named, *, vocab: int, k: int) -> Named:
    logits = operands["logits"]
    return scratch(logits, "summaries", "maxima") | {
        "values": per_row(logits, k),
        "ids": per_row(logits, k),
        "logsumexp": per_row(logits),
        "log_sum": per_row(logits),
    }


_op = Op("top_k", _results, sharded=["logits"], rows=["logits"])
