"""The only importer of the native module: back ends, signatures, layouts and FFI targets."""

import functools
import os
from typing import Any

import jax

import jax_ext._compat  # noqa: F401  It lets targets be registered before JAX starts.

try:
    import jax_ext._native as _native
    from jax_ext._native import (
        BUILD,
        GRANULARITY,
        MAX_RANKS,
        SITE_BITS,
        STATUSES,
        AllReduce,
        Backend,
        Chain,
        Device,
        Failure,
        Handlers,
        HostClient,
        HostQueue,
        Kv,
        Logits,
        Member,
        OutOfMemory,
        Presence,
        Segment,
        Sharing,
        backends,
        first_failure,
        free_set_aside,
        has_set_aside,
        has_sites,
        hide_if_unused,
        region_bytes,
        retire_marker_hooks,
        set_marker_hooks,
        signatures,
        thread_hash,
    )
except ModuleNotFoundError as error:
    raise ImportError(
        f"{__file__} has no compiled module beside it. In a source checkout, the jax_ext folder "
        "hides the installed package: run from another folder, use `python -P`, or install with "
        "`pip install -e .`"
    ) from error

__all__ = [
    "BUILD",
    "GRANULARITY",
    "MAX_RANKS",
    "SITE_BITS",
    "STATUSES",
    "AllReduce",
    "Chain",
    "Failure",
    "HostClient",
    "HostQueue",
    "Kv",
    "Logits",
    "Member",
    "OutOfMemory",
    "Presence",
    "Segment",
    "Sharing",
    "backends",
    "first_failure",
    "free_set_aside",
    "has_set_aside",
    "has_sites",
    "hide_if_unused",
    "region_bytes",
    "retire_marker_hooks",
    "set_marker_hooks",
    "signatures",
    "thread_hash",
]

PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}
"""The platforms that have kernels, and XLA's names for them."""

JaxDevice = Any


def platform_of(device: JaxDevice) -> str:
    return "cuda" if "cuda" in device.client.platform_version else str(device.platform)


def backend(platform: str) -> Backend:
    if platform not in backends:
        raise RuntimeError(
            f"jax_ext was built without its {platform} back end. Install it again with "
            "JAX_EXT_CUDA=ON in the environment, or with JAX_EXT_CUDA=PIP if there is no nvcc."
        )
    return backends[platform]


def ordinal_of(device: JaxDevice) -> int:
    """The number by which XLA tells a handler that it runs on this local device."""
    return int(device.id if device.platform == "cpu" else device.local_hardware_id)


@functools.cache
def _owner() -> int:
    """The process that first used a device."""
    return os.getpid()


def _backend_of(device: JaxDevice) -> Backend:
    if _owner() != os.getpid():
        raise RuntimeError(
            "this process was forked from one that used jax_ext, and has none of its memory. "
            'Start it with the "spawn" method of multiprocessing.'
        )
    return backend(platform_of(device))


def native(device: JaxDevice) -> Device:
    return _backend_of(device).device(ordinal_of(device))


def cuda_machine() -> "_native.Machine | None":
    """None in a build without the CUDA back end."""
    return _native.machine if "cuda" in backends else None


def machine_of(device: JaxDevice) -> "_native.Machine | None":
    """None unless the CUDA back end serves this device."""
    on_cuda = platform_of(device) in PLATFORMS and _backend_of(device) is backends.get("cuda")
    return cuda_machine() if on_cuda else None


@functools.cache
def _register_state(kind: str, platform: str) -> Handlers:
    handlers: Handlers = getattr(backend(platform), kind)
    state: Any = {"type_id": handlers.state_id, "type_info": handlers.state_info}
    jax.ffi.register_ffi_type(f"jax_ext_{platform}_{kind}", state, platform=PLATFORMS[platform])
    return handlers


@functools.cache
def _register(name: str, kind: str, platform: str) -> str:
    """JAX holds the registration back until the platform's plug-in is up."""
    handlers = _register_state(kind, platform)
    stages = {"instantiate": handlers.instantiate, "execute": handlers.execute}
    jax.ffi.register_ffi_target(name, stages, platform=PLATFORMS[platform])
    return name


def target(op: str, platform: str) -> str:
    """Registers an op's FFI target, and that of the markers which its programs have."""
    marker_target(platform)
    return _register(f"jax_ext_{op}", "call", platform)


def marker_target(platform: str) -> str:
    """It is not named like an op, so that a count of a program's ops leaves it out."""
    return _register("jx_marker", "marker", platform)


for _platform, _backend in backends.items():  # A stored program is loaded without a lowering.
    for _op in _backend.ops:
        target(_op, _platform)
