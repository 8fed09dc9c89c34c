"""Kernels for multi-GPU LLM serving in JAX: fused all-reduce, sharded logits and KV transfer."""

from jax_ext import _compat, reference  # noqa: F401  The first checks the version of jax.
from jax_ext._all_gather import all_gather
from jax_ext._all_reduce import (
    all_reduce,
    all_reduce_norm,
    all_reduce_norm_quant,
    moe_all_reduce_norm,
    reduce_scatter,
)
from jax_ext._kv import (
    KVLayout,
    KVLink,
    KVListener,
    Pending,
    Status,
    connect_kv,
    copy_pages,
    recv_kv,
    send_kv,
)
from jax_ext._logits import (
    beam_step,
    fork_pages,
    log_probs,
    merge_fragments,
    merge_logits,
    sample,
    share_pages,
    top_k,
    trace_beams,
    verify,
)
from jax_ext._matmul import matmul_all_reduce, matmul_all_reduce_norm, matmul_chain
from jax_ext._rewrite import Jitted, install, jit, uninstall, workspaces
from jax_ext._setup.workspace import Workspace
from jax_ext._spec.errors import CollectiveError
from jax_ext._spec.results import (
    Beams,
    BeamStep,
    Fork,
    Merged,
    Normed,
    Quantised,
    Sample,
    Stats,
    TopK,
    Verified,
)

__version__ = "0.2.0"
from jax_ext._spec.stages import ColumnParallel, Experts, Gated, Norm, RowParallel, Weight

__all__ = [
    "BeamStep",
    "Beams",
    "CollectiveError",
    "ColumnParallel",
    "Experts",
    "Fork",
    "Gated",
    "Jitted",
    "KVLayout",
    "KVLink",
    "KVListener",
    "Merged",
    "Norm",
    "Normed",
    "Pending",
    "Quantised",
    "RowParallel",
    "Sample",
    "Stats",
    "Status",
    "TopK",
    "Verified",
    "Weight",
    "Workspace",
    "all_gather",
    "all_reduce",
    "all_reduce_norm",
    "all_reduce_norm_quant",
    "beam_step",
    "connect_kv",
    "copy_pages",
    "fork_pages",
    "install",
    "jit",
    "log_probs",
    "matmul_all_reduce",
    "matmul_all_reduce_norm",
    "matmul_chain",
    "merge_fragments",
    "merge_logits",
    "moe_all_reduce_norm",
    "recv_kv",
    "reduce_scatter",
    "reference",
    "sample",
    "send_kv",
    "share_pages",
    "top_k",
    "trace_beams",
    "uninstall",
    "verify",
    "workspaces",
]
