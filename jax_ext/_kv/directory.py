"""The host's view of a link's directories, which ffi/core/kv/{directory,board}.h lay out."""

from typing import NamedTuple

from jax_ext._runtime import JaxDevice, Kv, Segment, native
from jax_ext._runtime import Presence as Presence
from jax_ext._spec.results import Stats

SOURCE, TARGET = Kv.SOURCE, Kv.TARGET
SIDE_NAMES = "source", "target"


class Directory(NamedTuple):
    """Seen through a device of this process. The methods use only the board, and never wait."""

    segments: list[Segment]  # By lane.
    board: Segment
    device: JaxDevice
    sources: int
    led: dict[int, list[int]]
    """For each side that has any, the replicas whose first rank is in this process."""

    def close(self, side: int) -> None:
        """Left to the first ranks, since only those know when their last call is recorded."""
        if side not in self.led:
            return
        finished = [Kv.finish(native(self.device), self.board, side, r) for r in self.led[side]]
        if finished[-1] == (self.sources if side == SOURCE else len(self.segments)):
            self.close_for_all(side)

    def close_for_all(self, side: int) -> None:
        if self.presence(side) == Presence.HERE:
            self.mark(side, Presence.CLOSED)

    def mark(self, side: int, presence: Presence) -> None:
        Kv.mark(native(self.device), self.board, side, presence)

    def presence(self, side: int) -> Presence:
        return Kv.presence(native(self.device), self.board, side)

    def stats(self, page_bytes: int, part_bytes: int) -> Stats:
        lanes = Kv.counts(native(self.device), self.board, len(self.segments))
        return Stats(
            requests=sum(lane.requests for lane in lanes),
            pages_in_use=sum(lane.device_pages for lane in lanes),
            host_pages_in_use=sum(lane.host_pages for lane in lanes),
            bytes_sent=sum(lane.pages_sent for lane in lanes) * page_bytes,
            bytes_received=sum(lane.parts_received for lane in lanes) * part_bytes,
            overflows=sum(lane.overflows for lane in lanes),
            evictions=sum(lane.evictions for lane in lanes),
            refusals=sum(lane.refusals for lane in lanes),
        )
