"""NVIDIA's management library, which comes with the driver.

It tells NVLink from PCIe, and sees the GPUs that CUDA_VISIBLE_DEVICES hides from CUDA, though not
those that a container hides. Every answer is None where it cannot say.
"""

import ctypes
import functools
import uuid
from enum import IntEnum

_SUPPORTED, _UNKNOWN = 0, 6  # Of nvmlGpuP2PStatus_t.
_VERSION_BYTES = 80


class Feature(IntEnum):
    """nvmlGpuP2PCapsIndex_t."""

    WRITE = 1
    NVLINK = 2
    ATOMICS = 3


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return None if library.nvmlInit_v2() else library


def driver_version() -> str | None:
    """Such as "580.65.06"."""
    library, text = _library(), ctypes.create_string_buffer(_VERSION_BYTES)
    if not library or library.nvmlSystemGetDriverVersion(text, _VERSION_BYTES):
        return None
    return text.value.decode()


def name_of(gpu: str) -> str:
    """A UUID as nvidia-smi prints it."""
    return f"GPU-{uuid.UUID(gpu)}"


def link_has(feature: Feature, user: str, owner: str) -> bool | None:
    """For the link between two GPUs, given by UUID."""
    if not (library := _library()):
        return None
    ends, status = (ctypes.c_void_p(), ctypes.c_void_p()), ctypes.c_int()
    for gpu, end in zip((user, owner), ends, strict=True):
        if library.nvmlDeviceGetHandleByUUID(name_of(gpu).encode(), ctypes.byref(end)):
            return None
    if library.nvmlDeviceGetP2PStatus(*ends, int(feature), ctypes.byref(status)):
        return None
    return None if status.value == _UNKNOWN else status.value == _SUPPORTED
