"""JAX's private names that the ops need. Those of `jx.jit` are in `_compat_jaxpr`."""

import threading
from typing import Any

from jax._src import config, dispatch
from jax._src.core import (
    get_axis_env,
    remove_explicit_mesh_axis_names,
    subjaxprs,
    trace_state_clean,
)
from jax._src.distributed import global_state
from jax._src.mesh import get_concrete_mesh
from jax._src.util import weakref_cache_key_types, weakref_lru_cache
from jaxlib import _jax
from jaxlib.xla_client import execution_stream_id, register_custom_type_handler

__all__ = [
    "checks_vma",
    "coordinator",
    "dispatch",
    "execution_stream_id",
    "get_axis_env",
    "get_concrete_mesh",
    "remove_explicit_mesh_axis_names",
    "subjaxprs",
    "trace_state_clean",
    "weakref_cache_key_types",
    "weakref_lru_cache",
]

# A CPU client would do this itself, but only after it has refused our handlers for want of it.
register_custom_type_handler("cpu", _jax.register_custom_type)


def checks_vma() -> bool:
    """The `check_vma` of the shard_map that is being traced."""
    return bool(config._check_vma.value)


def coordinator() -> Any:
    """The client of `jax.distributed`, with its key-value store. None outside such a job."""
    return global_state.client


def known_threads() -> set[int]:
    """The `ident` of every thread that Python knows, ended ones too."""
    threads = [ref() for ref in list(vars(threading)["_dangling"].data)]
    return {thread.ident for thread in threads if thread and thread.ident}
