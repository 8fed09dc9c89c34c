"""The host's view of a link's directory, which ffi/core/kv/{directory,board}.h lay out."""

from typing import NamedTuple

from jax_ext._runtime import JaxDevice, Kv, Segment, native
from jax_ext._runtime import Presence as Presence
from jax_ext._spec.results import Stats

SOURCE, TARGET = Kv.SOURCE, Kv.TARGET
SIDE_NAMES = "source", "target"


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
        Kv.mark(native(self.device), self.board, side, presence)

    def presence(self, side: int) -> Presence:
        return Kv.presence(native(self.device), self.board, side)

    def stats(self, page_bytes: int, part_bytes: int) -> Stats:
        counts = Kv.counts(native(self.device), self.board)
        return Stats(
            requests=counts.requests,
            pages_in_use=counts.device_pages,
            host_pages_in_use=counts.host_pages,
            bytes_sent=counts.pages_sent * page_bytes,
            bytes_received=counts.parts_received * part_bytes,
            overflows=counts.overflows,
            evictions=counts.evictions,
            refusals=counts.refusals,
        )
