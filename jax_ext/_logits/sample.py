"""Sampling without gathering the vocabulary."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext import reference
from jax_ext._logits.digest import per_row, scratch
from jax_ext._logits.global_arrays import with_keys
from jax_ext._primitive.call import CallParams, Named
from jax_ext._primitive.global_arrays import on_global_arrays
from jax_ext._primitive.op import Op
from jax_ext._primitive.workspace import resolve
from jax_ext._setup.workspace import Workspace
from jax_ext._spec.logits_arguments import (
    SamplingSettings,
    key_words,
    list_length,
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
) -> Sample:
    """Draws a token for each row, exactly, for any k and any nucleus.

    The order is softcap, temperature, min-p, top-k, top-p. The four settings other than `softcap`
    are traced, as scalars or one a row. With its own key, a row draws the same token at any
    number of ranks and in any batch.

    Args:
      logits: this rank's slice `[..., V/W]` or the global `[..., V]`, in float32, bfloat16 or
        float16.
      keys: one JAX key a row, or a single key to split.
      vocab_size: the columns from here on are padding.
      temperature: 0 is greedy.
      top_k: keeps exactly k tokens. 0 or less is off.
      top_p: a token stays if the mass before it is under p, and the first always does.
      min_p: drops the tokens that are under this fraction as likely as the first.
      softcap: turns a logit x into `softcap * tanh(x / softcap)`, and leaves -inf.
      num_logprobs: how many of the best tokens to list, up to 1,024.

    Returns:
      `token` and its `logprob`, both `[...]`, and `top_ids` and `top_logprobs`, both
      `[..., num_logprobs]` or None. Log-probabilities are those after softcap and before
      temperature. A row with a NaN, or with nothing above -inf, gives -1 and NaN.

    Example:
      token = jx.sample(y @ w_head, keys, ws, temperature=0.8, top_p=0.9).token
    """
    group, axes = resolve("sample", ws)
    vocab = vocabulary(logits, ws.size, vocab_size)
    settings = sample_settings(logits, temperature, top_k, top_p, min_p)._asdict()
    if group is None:
        return reference.sample(
            logits, keys, axes, vocab_size=vocab, softcap=softcap, num_logprobs=num_logprobs,
            **settings,
        )  # fmt: skip
    listed = list_length("num_logprobs", num_logprobs, 0, vocab)
    greedy = isinstance(temperature, int | float) and temperature == 0 and not listed
    results = (_greedy_op if greedy else _op)(
        group,
        {"logits": logits, "keys": key_words(keys, logits), **settings},
        vocab=vocab,
        softcap=softcap_value(softcap) or None,
        listed=listed,
    )
    return Sample(*(results[name] for name in Sample._fields))


def _results(operands: Named, *, vocab: int, softcap: float | None, listed: int) -> Named:
    logits = operands["logits"]
    return scratch(logits, "summaries", "maxima", "ceilings") | {
        "token": per_row(logits),
        "logprob": per_row(logits),
        "top_ids": per_row(logits, listed) if listed else None,
        "top_logprobs": per_row(logits, listed) if listed else None,
    }


class _SampleOp(Op):
    """A setting stays a scalar, which costs no launch, unless vmap makes it differ between rows."""

    def _batch(self, operands: Sequence[Any], dims: Sequence[Any], *, static: CallParams) -> Any:
        names = sorted(static.named(operands))
        logits, mapped = operands[names.index("logits")], dims[names.index("logits")] == 0
        shape = (len(operands[dims.index(0)]), *logits.shape[mapped:-1])
        operands, dims = list(operands), list(dims)
        for i in map(names.index, SamplingSettings._fields):
            if dims[i] is not None:
                operands[i] = lax.broadcast_in_dim(operands[i], shape, range(operands[i].ndim))
            elif operands[i].ndim:
                operands[i], dims[i] = jnp.broadcast_to(operands[i], shape), 0
        return super()._batch(operands, dims, static=static)


_op = _SampleOp("sample", _results, sharded=["logits"], rows=["logits", "keys"])
# The same results from a smaller kernel, where the temperature is a constant 0.
_greedy_op = _SampleOp("sample_greedy", _results, sharded=["logits"], rows=["logits", "keys"])
