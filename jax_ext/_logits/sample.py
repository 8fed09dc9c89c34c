"""Sampling without gathering the vocabulary."""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import Any

from jax import Array
from jax.interpreters import partial_eval
from jax.typing import ArrayLike

from jax_ext import reference
from jax_ext._logits.global_arrays import with_keys
from jax_ext._logits.settings import SettingsOp
from jax_ext._logits.shapes import per_row, scratch
from jax_ext._primitive.call import CallParams, Named
from jax_ext._primitive.global_arrays import on_global_arrays
from jax_ext._primitive.workspace import resolve
from jax_ext._runtime import Logits
from jax_ext._setup.workspace import Workspace
from jax_ext._spec.logits_arguments import (
    Logprobs,
    Order,
    key_words,
    known_off,
    list_length,
    one_of,
    sample_settings,
    softcap_value,
    vocabulary,
)
from jax_ext._spec.modes import default_modes
from jax_ext._spec.results import Sample


@default_modes()
@on_global_arrays(with_keys)
def sample(
    logits: Array,
    keys: Array,
    ws: Workspace,
    *,
    vocab_size: int | None = None,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    softcap: float | None = None,
    num_logprobs: int = 0,
    order: Order = "min_p_first",
    logprobs: Logprobs = "raw",
) -> Sample:
    """Draws a token for each row, exactly, for any k and any nucleus.

    Softcap comes first, then the temperature, then the filters. The temperature and the filters
    are traced, as scalars or one a row. With its own key, a row draws the same token at any
    number of ranks and in any batch.

    Args:
      logits: this rank's shard `[..., V/W]` or the global `[..., V]`, in float32, bfloat16 or
        float16.
      keys: one JAX key a row, or a single key to split.
      vocab_size: the columns from here on are padding.
      temperature: 0 is greedy.
      top_k: keeps exactly k tokens. 0 or less is off.
      top_p: a token stays if the mass before it is under p, and the first always does.
      min_p: drops the tokens that are under this fraction as likely as the first.
      softcap: turns a logit x into `softcap * tanh(x / softcap)`, and leaves -inf.
      num_logprobs: how many of the best tokens to list, up to 1,024.
      order: "min_p_first" is min-p, top-k, top-p, as in vLLM. "min_p_last" is top-k, top-p, min-p,
        as in Transformers. With "joint", as in SGLang, each filter sees the whole distribution.
      logprobs: "raw" ones are after softcap and before temperature. "sampled" ones are of the
        distribution that was drawn from, and -inf outside the filters.

    Returns:
      `token` and its `logprob`, both `[...]`, and `top_ids` and `top_logprobs`, both
      `[..., num_logprobs]` or None. A row with a NaN, or with nothing above -inf, gives -1 and
      NaN.

    Example:
      token = jx.sample(y @ w_head, keys, ws, temperature=0.8, top_p=0.9).token
    """
    group, axes = resolve("sample", ws)
    vocab = vocabulary(logits, ws.size, vocab_size)
    settings = sample_settings(logits, temperature, top_k, top_p, min_p)._asdict()
    if group is None:
        return reference.sample(
            logits, keys, axes, vocab_size=vocab, softcap=softcap, num_logprobs=num_logprobs,
            order=order, logprobs=logprobs, **settings,
        )  # fmt: skip
    listed = list_length("num_logprobs", num_logprobs, 0, vocab)
    off = known_off(temperature, top_k, top_p, min_p)
    greedy = "temperature" in off and not listed
    # With no words of the keys, greedy has their checks and types, but XLA need not split one.
    words = key_words(keys, logits)[..., : 0 if greedy else None]
    filters = "none" if greedy else _filters(off, logits.shape[-1] * ws.size)
    results = (_greedy_op if greedy else _op)(
        group,
        {"logits": logits, "keys": words, **settings},
        vocab=vocab,
        softcap=softcap_value(softcap) or None,
        listed=listed,
        filters=filters,
        sampler=_sampler(filters, logprobs),
        order=one_of("order", order, Order),
        logprobs=one_of("logprobs", logprobs, Logprobs),
    )
    return Sample(*(results[name] for name in Sample._fields))


def _filters(off: Collection[str], columns: int) -> str:
    """Which of them the kernel must provide for."""
    on = {"top_k", "top_p", "min_p"}.difference(off)
    if on == {"top_p"} and columns <= Logits.WIDEST_NUCLEUS_PASS:
        return "top_p"
    return "any" if on else "none"


def _sampler(filters: str, logprobs: str) -> str:
    """The kernel's name. `Sampler` in ffi/core/logits/signature.h says where each one is."""
    if logprobs == "sampled":
        return "from_support"
    if logprobs == "raw" or filters == "any":
        return "from_stats"
    return "nucleus_pass" if filters == "top_p" else "one_pass"


def _results(operands: Named, *, listed: int, sampler: str, logprobs: str, **_: Any) -> Named:
    logits, weighed = operands["logits"], logprobs != "unused"
    two_launches = sampler in ("from_support", "from_stats")
    stats = scratch(logits, "summaries", "maxima", "noise_bounds") if two_launches else {}
    return stats | {
        "token": per_row(logits),
        "logprob": per_row(logits) if weighed else None,
        "top_ids": per_row(logits, listed) if listed else None,
        "top_logprobs": per_row(logits, listed) if listed else None,
    }


def _prune(used: Sequence[bool], *context: Any) -> Any:
    """JAX's rule for dead code: a call does no work for unused lists or log-probabilities."""
    eqn = context[-1]
    if not any(used):
        return [False] * len(eqn.invars), None
    static: CallParams = eqn.params["static"]
    operands, settings = static.named([x.aval for x in eqn.invars]), static.settings

    def names() -> list[str]:
        return sorted(name for name, x in _results(operands, **settings).items() if x is not None)

    outvars = dict(zip(names(), eqn.outvars, strict=True))
    wanted = set(itertools.compress(outvars, used))
    if not wanted & {"top_ids", "top_logprobs"}:
        settings["listed"] = 0
        if "logprob" not in wanted:
            settings["logprobs"] = "unused"
    settings["sampler"] = _sampler(settings["filters"], settings["logprobs"])
    params = {"static": dataclasses.replace(static, items=tuple(settings.items()))}
    return [True] * len(eqn.invars), eqn.replace(
        outvars=list(map(outvars.get, names())), params=params
    )


_op = SettingsOp("sample", _results, sharded=["logits"], rows=["logits", "keys"])
# The same results from a smaller kernel, where the temperature is a constant 0.
_greedy_op = SettingsOp("sample_greedy", _results, sharded=["logits"], rows=["logits", "keys"])
partial_eval.dce_rules[_op.primitive] = partial_eval.dce_rules[_greedy_op.primitive] = _prune
