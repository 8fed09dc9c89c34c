"""The only importer of JAX's private modules."""

from typing import Any

from jax._src.core import remove_explicit_mesh_axis_names, trace_state_clean
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax._src.distributed import global_state

__all__ = [
    "coordinator",
    "prim_requires_devices_during_lowering",
    "remove_explicit_mesh_axis_names",
    "trace_state_clean",
]


def coordinator() -> Any:
    """The client of `jax.distributed`, with its key-value store. None outside such a job."""
    return global_state.client
