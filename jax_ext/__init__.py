"""Kernels for multi-GPU LLM serving in JAX: fused all-reduce, sharded logits and KV transfer."""

import importlib
from typing import TYPE_CHECKING

from jax_ext import _runtime  # noqa: F401  It checks jax's version, and registers the FFI targets.

if TYPE_CHECKING:
    from jax_ext import reference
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
        merge_fragments,
        merge_logits,
        share_pages,
        trace_beams,
    )
    from jax_ext._logits.log_probs import log_probs
    from jax_ext._logits.sample import sample
    from jax_ext._logits.top_k import top_k
    from jax_ext._logits.verify import verify
    from jax_ext._matmul import matmul_all_reduce, matmul_all_reduce_norm, matmul_chain
    from jax_ext._rewrite.install import install, uninstall
    from jax_ext._rewrite.jit import jit
    from jax_ext._rewrite.jitted import Jitted
    from jax_ext._rewrite.workspaces import workspaces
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
    from jax_ext._spec.stages import ColumnParallel, Experts, Gated, Norm, RowParallel, Weight
else:
    # They are imported on first use, so that `install()` adds little to a program's start.
    _MODULES = (
        *("_rewrite.install", "_rewrite.jitted", "_rewrite.jit", "_rewrite.workspaces"),
        *("_setup.workspace", "_spec.errors", "_spec.results", "_spec.stages"),
        *("_all_gather", "_all_reduce", "_logits", "_matmul", "_kv"),
    )

    def __getattr__(name: str) -> object:
        if name == "reference":
            return importlib.import_module(f"{__name__}.reference")
        for module in _MODULES if name in __all__ else ():
            if found := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
                return globals().setdefault(name, found)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.3.1"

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
