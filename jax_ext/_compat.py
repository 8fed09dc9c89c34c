"""The only importer of JAX's private modules."""

import threading
from typing import Any

from jax._src.core import remove_explicit_mesh_axis_names, trace_state_clean
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax._src.distributed import global_state
from jax._src.util import weakref_cache_key_types
from jaxlib import _jax
from jaxlib.xla_client import execution_stream_id, register_custom_type_handler

__all__ = [
    "coordinator",
    "execution_stream_id",
    "prim_requires_devices_during_lowering",
    "remove_explicit_mesh_axis_names",
    "trace_state_clean",
    "weakref_cache_key_types",
]

# A CPU client would do this itself, but only after it has refused our handlers for want of it.
register_custom_type_handler("cpu", _jax.register_custom_type)


def coordinator() -> Any:
    """The client of `jax.distributed`, with its key-value store. None outside such a job."""
    return global_state.client


def known_threads() -> set[int]:
    """The `ident` of every thread that Python knows, ended ones too."""
    threads = [ref() for ref in list(vars(threading)["_dangling"].data)]
    return {thread.ident for thread in threads if thread and thread.ident}
