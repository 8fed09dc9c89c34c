"""Checking the drafts of speculative decoding without gathering the vocabulary."""

from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jax_ext import reference
from jax_ext._logits.global_arrays import with_drafts
from jax_ext._logits.sample import sample
from jax_ext._logits.settings import SettingsOp
from jax_ext._logits.shapes import per_row, scratch
from jax_ext._primitive.axes import require_same_on_all
from jax_ext._primitive.call import Named
from jax_ext._primitive.global_arrays import on_global_arrays
from jax_ext._primitive.workspace import resolve
from jax_ext._runtime import Logits
from jax_ext._setup.workspace import Workspace
from jax_ext._spec.drafts import draft_arguments, keep_matching, per_position
from jax_ext._spec.logits_arguments import (
    Order,
    key_words,
    known_off,
    one_of,
    softcap_value,
    vocabulary,
)
from jax_ext._spec.modes import default_modes
from jax_ext._spec.results import Verified


@default_modes()
@on_global_arrays(with_drafts)
def verify(
    logits: Array,
    drafts: ArrayLike,
    keys: Array,
    ws: Workspace,
    *,
    draft_logits: Array | None = None,
    vocab_size: int | None = None,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    softcap: float | None = None,
    order: Order = "min_p_first",
) -> Verified:
    """Accepts a prefix of each request's K drafts, and draws one token more.

    The tokens have exactly the distribution of sampling one at a time. The settings are those of
    `sample`, as scalars or one a request.

    Args:
      logits: this rank's shard `[..., K + 1, V/W]`, or the global `[..., K + 1, V]`. Position i
        follows the first i drafts.
      drafts: global ids `[..., K]`. A negative one ends a shorter draft, and the rest is ignored.
      keys: one JAX key a position, or a single key to split.
      draft_logits: `[..., K, V/W]`, from which the drafts were sampled under the same settings. A
        draft is then accepted with probability min(1, p/q), by noise that is independent of
        `sample`'s, so the drafts may have had the same keys. Without draft logits, a draft is
        accepted if it is the token that `sample` draws with that position's key.

    Returns:
      `tokens` `[..., K + 1]`, which are the accepted drafts, one new token and then -1, and their
      `count` `[...]`. A request that reaches a row for which `sample` would give -1 has none.

    Example:
      tokens, count = jx.verify(y @ w_head, drafts, keys, ws, temperature=0.8, top_p=0.9)
    """
    group, axes = resolve("verify", ws)
    vocab = vocabulary(logits, ws.size, vocab_size)
    given = temperature, top_k, top_p, min_p
    drafts, settings = draft_arguments(logits, drafts, draft_logits, *given)
    require_same_on_all("verify", "drafts", drafts, axes)
    static: Any = {"vocab_size": vocab, "softcap": softcap, "order": order}
    if draft_logits is None or drafts.shape[-1] == 0:
        each = per_position(settings, logits) | known_off(*given)
        return keep_matching(sample(logits, keys, ws, **static, **each).token, drafts)
    if group is None:
        return reference.verify(
            logits, drafts, keys, axes, draft_logits=draft_logits, **static, **settings._asdict()
        )
    operands = {"logits": logits, "draft_logits": draft_logits, "drafts": drafts}
    results = _op(
        group,
        operands | {"keys": key_words(keys, logits), **settings._asdict()},
        vocab=vocab,
        softcap=softcap_value(softcap) or None,
        order=one_of("order", order, Order),
    )
    return Verified(results["tokens"], results["count"])


def _results(operands: Named, **_: Any) -> Named:
    logits, drafts = operands["logits"], operands["drafts"]
    drafted = scratch(operands["draft_logits"], "summaries", "maxima")
    return scratch(logits, "summaries", "maxima", "noise_bounds") | {
        **{f"draft_{part}": shape for part, shape in drafted.items()},
        "findings": per_row(drafts, 2 * drafts.shape[-1] + 1, Logits.FINDING_WORDS),
        "tokens": per_row(logits),
        "count": per_row(drafts),
    }


_SPLIT = ["logits", "draft_logits"]
_op = SettingsOp("verify", _results, sharded=_SPLIT, rows=[*_SPLIT, "drafts", "keys"])
