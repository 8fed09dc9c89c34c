"""The ops in plain JAX, with an axis name in place of the workspace. This is the specification."""

from jax_ext.reference._all_reduce import (
    all_gather,
    all_reduce,
    all_reduce_norm,
    all_reduce_norm_quant,
    moe_all_reduce_norm,
    reduce_scatter,
)
from jax_ext.reference._logits import beam_step, log_probs, merge_logits, top_k
from jax_ext.reference._matmul import matmul_all_reduce, matmul_all_reduce_norm, matmul_chain
from jax_ext.reference._sample import sample
from jax_ext.reference._verify import verify

__all__ = [
    "all_gather",
    "all_reduce",
    "all_reduce_norm",
    "all_reduce_norm_quant",
    "beam_step",
    "log_probs",
    "matmul_all_reduce",
    "matmul_all_reduce_norm",
    "matmul_chain",
    "merge_logits",
    "moe_all_reduce_norm",
    "reduce_scatter",
    "sample",
    "top_k",
    "verify",
]
