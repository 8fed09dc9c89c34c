"""What `jx.jit` needs of a row's sorted order. Each function runs on one rank's shard."""

import jax.numpy as jnp
from jax import Array

from jax_ext._logits.shapes import per_row, scratch
from jax_ext._primitive.call import Named
from jax_ext._primitive.op import Op
from jax_ext._primitive.workspace import resolve
from jax_ext._setup.workspace import Workspace


def argmax(logits: Array, ws: Workspace, *, vocab: int) -> Array:
    """`jnp.argmax` of the whole rows in one launch: the first NaN, or else the first maximum."""
    group, _ = resolve("argmax", ws)
    ids: Array = _argmax(group, {"logits": logits}, vocab=vocab, k=1, argmax=1)["ids"]
    return ids[..., 0]


def best(logits: Array, k: int, ws: Workspace, *, vocab: int) -> tuple[Array, Array]:
    """The values and the ids of `top_k`, which is spared its sum of exponentials."""
    group, _ = resolve("top_k", ws)
    results = _best(group, {"logits": logits}, vocab=vocab, k=k)
    return results["values"], results["ids"]


def cutoff(
    logits: Array, limit: Array, ws: Workspace, *, vocab: int, highest_id_first: bool = False
) -> tuple[Array, Array]:
    """The float32 logit and the id of the last token that a filter keeps of each row.

    Args:
      limit: one a row. An int32 is top-k's k, and a float32 is top-p's p. The first token is always
        kept. Where top-p keeps the whole row, the logit is -inf and the id is beyond the row's end.
      highest_id_first: the order of equal logits. It needs shards with no padding.

    Returns:
      NaN for a row that has a NaN, and under top-p for a row with nothing above -inf.
    """
    group, _ = resolve("cutoff", ws)
    name = "top_k" if limit.dtype == jnp.int32 else "top_p"
    operands = {"logits": jnp.flip(logits, -1) if highest_id_first else logits, name: limit}
    results = _cutoff(group, operands, vocab=vocab, reversed=int(highest_id_first))
    return results["values"], vocab - 1 - results["ids"] if highest_id_first else results["ids"]


def _argmax_results(operands: Named, **_: int) -> Named:
    return {"ids": per_row(operands["logits"], 1)}


def _best_results(operands: Named, *, k: int, **_: int) -> Named:
    logits = operands["logits"]
    lists = dict.fromkeys(["values", "ids"], per_row(logits, k))
    return scratch(logits, "summaries", "maxima") | lists


def _cutoff_results(operands: Named, **_: int) -> Named:
    logits = operands["logits"]
    return scratch(logits, "summaries", "maxima") | {
        "values": per_row(logits),
        "ids": per_row(logits),
    }


_argmax = Op("argmax", _argmax_results, signature="top_k", sharded=["logits"], rows=["logits"])
_best = Op("best", _best_results, signature="top_k", sharded=["logits"], rows=["logits"])
_cutoff = Op("cutoff", _cutoff_results, sharded=["logits"], rows=["logits", "top_k", "top_p"])
