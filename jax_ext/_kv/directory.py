"""The host's view of a link's directory, which ffi/core/kv/{directory,board}.h lay out."""

import struct
from enum import IntEnum
from typing import NamedTuple

from jax_ext._runtime import JaxDevice, Segment, native
from jax_ext._spec.results import Stats

SOURCE, TARGET = 0, 1
SIDE_NAMES = "source", "target"

_HEADER_BYTES, _SLOT_BYTES, _ID_BYTES = 128, 16, 4
BOARD_BYTES = 4096
_PRESENCE = struct.Struct("=I")
_COUNTS = struct.Struct("=8x8Q")


class Presence(IntEnum):
    HERE = 0
    CLOSED = 1
    """The side starts no new call. What a closed source has sent can still be received."""
    LOST = 2
    """The side may have stopped anywhere, so nobody waits for it, even if it has the lock."""


def directory_bytes(capacity: int, host_capacity: int) -> int:
    return _HEADER_BYTES + _SLOT_BYTES * (capacity + host_capacity) + _ID_BYTES * capacity


class Directory(NamedTuple):
    """Seen through a device of this process. The methods use only the board, and never wait."""

    segment: Segment
    board: Segment
    device: JaxDevice
    led: list[int]
    """The sides whose first rank is in this process."""

    def close(self, side: int) -> None:
        """Left to a side's first rank, since only that knows when its last send is recorded."""
        if side in self.led and self.presence(side) == Presence.HERE:
            self.mark(side, Presence.CLOSED)

    def mark(self, side: int, presence: Presence) -> None:
        native(self.device).write(self.board, side * _PRESENCE.size, _PRESENCE.pack(presence))

    def presence(self, side: int) -> Presence:
        word = native(self.device).read(self.board, side * _PRESENCE.size, _PRESENCE.size)
        return Presence(*_PRESENCE.unpack(word))

    def stats(self, page_bytes: int, part_bytes: int) -> Stats:
        counts = Stats(*_COUNTS.unpack(native(self.device).read(self.board, 0, _COUNTS.size)))
        # The kernels count pages sent and parts received.
        return counts._replace(
            bytes_sent=counts.bytes_sent * page_bytes,
            bytes_received=counts.bytes_received * part_bytes,
        )
