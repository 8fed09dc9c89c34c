"""Ops on logits that are sharded over the vocabulary, and what a beam search needs beside them."""

from jax_ext._logits.beams import fork_pages, share_pages, trace_beams
from jax_ext._logits.fragments import merge_fragments
from jax_ext._logits.log_probs import log_probs
from jax_ext._logits.merge import merge_logits
from jax_ext._logits.sample import sample
from jax_ext._logits.top_k import beam_step, top_k
from jax_ext._logits.verify import verify

__all__ = [
    "beam_step",
    "fork_pages",
    "log_probs",
    "merge_fragments",
    "merge_logits",
    "sample",
    "share_pages",
    "top_k",
    "trace_beams",
    "verify",
]
