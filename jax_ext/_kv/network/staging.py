"""The memory that NIXL moves: a link's own buffers with RDMA, and copies on the host with TCP.

Over TCP, UCX emulates a write to GPU memory with messages that the target acknowledges. If the
source dies meanwhile, the failed acknowledgement aborts the target's process. Between host buffers
UCX uses TCP's own put, which has no such fault.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax_ext._runtime import JaxDevice, Segment, Sharing, native, ordinal_of
from jax_ext._setup.room import require_host_memory

TIMED_BYTES = 4 << 20
"""Set-up times a write of so many bytes between two regions that serve nothing else."""


class Region(NamedTuple):
    segment: Segment
    ordinal: int  # Of the device that has the memory, in this process.


class Memory:
    """It serves one peer after another. Its last region is the one for the timed write."""

    def __init__(self, buffers: Sequence[Region], device: JaxDevice) -> None:
        self.device = device
        timed = native(device).allocate(TIMED_BYTES, Sharing.NONE)
        self.regions = [*buffers, Region(timed, ordinal_of(device))]
        self._staging: list[Region] = []

    def staging(self) -> list[Region]:
        """A pinned host buffer for each region, in which a slot has the same offset."""
        if not self._staging:
            sizes = [region.segment.nbytes for region in self.regions]
            require_host_memory("a KVLink that goes by TCP", sum(sizes))
            allocate = native(self.device).allocate_host
            self._staging = [Region(allocate(nbytes, Sharing.NONE), 0) for nbytes in sizes]
        return self._staging

    def close(self) -> None:
        """Lets go in time for the link's `close` to unpin them. An agent keeps what it uses."""
        self._staging = []
