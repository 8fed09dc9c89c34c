"""JAX's private names that the ops need. Those of `jx.jit` are in `_compat_jaxpr`.

The package imports this first. It changes nothing of JAX's.
"""

import threading
import traceback
from typing import Any

import jax

try:
    from jax._src import pjit, shard_map
    from jax._src.config import _check_vma
    from jax._src.core import get_axis_env, remove_explicit_mesh_axis_names, trace_state_clean
    from jax._src.distributed import global_state
    from jax._src.interpreters.mlir import jaxpr_subcomp
    from jax._src.mesh import get_concrete_mesh
    from jax._src.util import weakref_cache_key_types
    from jaxlib._jax import register_custom_type  # type: ignore[import-not-found]
    from jaxlib.xla_client import execution_stream_id, register_custom_type_handler
except ImportError as error:
    raise ImportError(
        f"jax_ext cannot work with jax {jax.__version__}: {error}. It works with jax 0.10.2 to "
        '0.12.2: pip install "jax>=0.10.2,<=0.12.2"'
    ) from None

__all__ = [
    "checks_vma",
    "coordinator",
    "execution_stream_id",
    "forget_argument_trees",
    "forget_eager_programs",
    "get_axis_env",
    "get_concrete_mesh",
    "jaxpr_of_module",
    "remove_explicit_mesh_axis_names",
    "trace_state_clean",
    "uses_gspmd",
    "weakref_cache_key_types",
]

# JAX makes this very call when its CPU client starts, but only after that client has refused our
# handlers for want of it. Whichever call comes second does nothing.
register_custom_type_handler("cpu", register_custom_type)


def checks_vma() -> bool:
    """The `check_vma` of the shard_map that is being traced."""
    return bool(_check_vma.value)


def uses_gspmd() -> bool:
    """Whether programs are lowered without Shardy. A jax that has only Shardy ignores the flag."""
    has_choice = hasattr(shard_map, "_shard_map_lowering_shardy")
    return has_choice and not jax.config.values["jax_use_shardy_partitioner"]


def jaxpr_of_module(module: Any) -> Any:
    """The whole program, which JAX does not show the lowering rule of one of its equations."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    scopes = [frame.f_locals for frame in frames if frame.f_code is jaxpr_subcomp.__code__]
    return [scope["jaxpr"] for scope in scopes if scope["ctx"].module is module][-1]


def forget_argument_trees() -> None:
    """Empties a memo of tracing, which would keep any workspace that was an argument of a jit."""
    _clear(pjit, "_process_in_axis_resources")


def forget_eager_programs() -> None:
    """From jax 0.12, an eager shard_map keeps a program for each op, and so the op's workspace."""
    _clear(shard_map, "_eager_jit")


def _clear(module: object, cache: str) -> None:
    """A jax that lacks the cache keeps nothing in it."""
    if hasattr(module, cache):
        getattr(module, cache).cache_clear()


def coordinator() -> Any:
    """The client of `jax.distributed`, with its key-value store. None outside such a job."""
    return global_state.client


def known_threads() -> set[int]:
    """The `ident` of every thread that Python knows, ended ones too."""
    threads = [ref() for ref in list(vars(threading)["_dangling"].data)]
    return {thread.ident for thread in threads if thread and thread.ident}
