"""The host's view of a link's directories, which ffi/core/kv/{directory,status_page}.h lay out."""

import itertools
from typing import NamedTuple

import numpy as np

from jax_ext._runtime import HostQueue, JaxDevice, Kv, Segment, native
from jax_ext._runtime import Presence as Presence
from jax_ext._spec.results import Stats

SOURCE, TARGET = Kv.SOURCE, Kv.TARGET
SIDE_NAMES = "source", "target"

_REQUEST, _SIZE, _PAGES, _METADATA = range(4)  # A record's words: see ffi/core/kv/arrivals.h.


class Pending(NamedTuple):
    """A request that can be received now."""

    request: int
    pages: int
    """How many of the target's pages it has tokens for."""
    metadata: np.ndarray
    """int32 `[metadata_size]`, as it was sent."""


Pending.__module__ = "jax_ext"


class Directory(NamedTuple):
    """Seen through a device of this process. Only `repair` takes a lock or waits."""

    queues: list[HostQueue]
    status_page: Segment
    device: JaxDevice
    sources: int
    led: dict[int, list[int]]
    """For each side that has any, the replicas whose first rank is in this process."""
    is_outbox: bool
    """It is the source's in a link between hosts, and lists what has yet to reach the target."""

    def close(self, side: int) -> None:
        """Left to the first ranks, since only those know when their last call is recorded."""
        if side not in self.led:
            return
        for replica in self.led[side]:
            self.finish(side, replica)
        if len(self.finished(side)) == (self.sources if side == SOURCE else len(self.queues)):
            self.mark_if_here(side, Presence.CLOSED)

    def finish(self, side: int, replica: int) -> None:
        Kv.finish(native(self.device), self.status_page, side, replica)

    def finished(self, side: int) -> list[int]:
        """The replicas that have closed."""
        return Kv.finished(native(self.device), self.status_page, side)

    def mark_if_here(self, side: int, presence: Presence) -> None:
        if self.presence(side) == Presence.HERE:
            self.mark(side, presence)

    def mark(self, side: int, presence: Presence) -> None:
        Kv.mark(native(self.device), self.status_page, side, presence)

    def presence(self, side: int) -> Presence:
        return Kv.presence(native(self.device), self.status_page, side)

    def repair(self, *, keeps: bool) -> None:
        """Clears all but the requests that are whole, and those too unless it `keeps` them.

        No send may be running. A target that is not marked lost may go on receiving.
        """
        is_live = keeps and self.presence(TARGET) != Presence.LOST
        if is_live and self.presence(SOURCE) == Presence.LOST:
            self.mark(SOURCE, Presence.CLOSED)  # A receive waits for no lock that a lost side has.
        for queue in self.queues:
            queue.repair(keeps=keeps, target_is_live=is_live)

    def reopen(self) -> None:
        if any(self.presence(side) != Presence.HERE for side in (SOURCE, TARGET)):
            Kv.reopen(native(self.device), self.status_page)

    def pending(self, queue: int) -> list[Pending]:
        records = self._records(queue)
        columns = records[:, _REQUEST].tolist(), records[:, _PAGES].tolist(), records[:, _METADATA:]
        # A named tuple's own constructor would take most of the time.
        return list(map(tuple.__new__, itertools.repeat(Pending), zip(*columns, strict=True)))

    def stats(self, page_bytes: int, subpage_bytes: int) -> Stats:
        queues = Kv.counts(native(self.device), self.status_page, len(self.queues))
        stats = Stats(
            requests=sum(queue.requests for queue in queues),
            pages_in_use=sum(queue.device_pages for queue in queues),
            host_pages_in_use=sum(queue.host_pages for queue in queues),
            bytes_sent=sum(queue.pages_sent for queue in queues) * page_bytes,
            bytes_received=sum(queue.subpages_received for queue in queues) * subpage_bytes,
            overflows=sum(queue.overflows for queue in queues),
            evictions=sum(queue.evictions for queue in queues),
            refusals=sum(queue.refusals for queue in queues),
        )
        if not self.is_outbox:
            return stats
        sizes = np.concatenate([self._records(queue)[:, _SIZE] for queue in range(len(queues))])
        return stats._replace(requests=len(sizes), pages_in_use=int(sizes.sum()))

    def _records(self, queue: int) -> np.ndarray:
        table = self.queues[queue]
        return np.frombuffer(table.pending(), np.int32).reshape(-1, _METADATA + table.metadata_size)
