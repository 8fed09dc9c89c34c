"""The link between two caches, and what is done with it outside jit."""

import contextlib
import threading
from collections import deque
from typing import Any, Literal, Self

import jax

from jax_ext._kv.directory import SIDE_NAMES, SOURCE, TARGET, Directory, Presence
from jax_ext._kv.endpoint import Endpoint
from jax_ext._kv.indices import checked_wait, request_id
from jax_ext._kv.layout import KVLayout
from jax_ext._kv.plan import plan_link
from jax_ext._kv.status import Status
from jax_ext._kv.terms import Terms
from jax_ext._kv.wiring import wire
from jax_ext._setup.group import require_outside_trace
from jax_ext._setup.markers import has_run
from jax_ext._setup.members import close_together, others_than
from jax_ext._setup.memory import Unreachable
from jax_ext._setup.processes import OtherJob
from jax_ext._setup.waits import keeps_waiting
from jax_ext._spec.errors import CollectiveError
from jax_ext._spec.results import Stats


@jax.tree_util.register_static
class KVLink:
    """A one-way channel for requests' pages, from one cache to another. Make it outside jit.

    Args:
      source, target: the two layouts. They may differ in devices, ranks, heads, axis order, page
        size and pool size, and may share devices.
      capacity: the source pages that the link's buffer holds. A request takes at least one.
      mode: "put" keeps the buffer on the target's devices, and answers `FULL` when there is no
        room. "get" keeps it on the source's, and evicts the oldest requests to make room.
      host_capacity: source pages of pinned host memory, for requests that do not fit the buffer.
      timeout: the seconds that a receive waits for its request.

    Example:
      with jx.KVLink(prefill_layout, decode_layout, capacity=4096) as link:
          status = link.send(prefill_cache, [7, 2, 9], request=1)
          decode_cache, status = link.recv(decode_cache, [0, 5, 3], request=1)
    """

    __module__ = "jax_ext"

    def __init__(
        self,
        source: KVLayout,
        target: KVLayout,
        *,
        capacity: int,
        mode: Literal["put", "get"] = "put",
        host_capacity: int = 0,
        timeout: float = 300.0,
    ) -> None:
        require_outside_trace("KVLink()")
        for name, layout in zip(SIDE_NAMES, (source, target), strict=True):
            if not isinstance(layout, KVLayout):
                raise TypeError(f"{name} is {layout!r}. Pass a jax_ext.KVLayout.")
        terms = Terms(
            source._description, target._description, capacity, host_capacity, mode, timeout
        )
        self._open(terms.checked(), {SOURCE: source, TARGET: target})

    def _open(
        self, terms: Terms, layouts: dict[int, KVLayout], other: OtherJob | None = None
    ) -> None:
        self._terms, self._plan = terms, plan_link(terms.source, terms.target, terms.mode)
        try:
            directory, groups, self._releaser = wire(terms, self._plan, layouts, other)
        except Unreachable as reason:
            raise RuntimeError(f"a KVLink needs devices that share memory, but {reason}") from None
        self._directory: Directory | None = directory
        self._sides = {s: Endpoint(s, layouts[s], groups[s], terms, self._plan) for s in groups}
        # Of each `recv` that may still be queued, its request and one of its results.
        self._receipts: deque[tuple[Any, Any]] = deque()
        self._listing = threading.Lock()

    def send(self, cache: Any, pages: Any, *, request: Any) -> jax.Array:
        """`send_kv` on global arrays, outside jit. The cache is neither copied nor donated.

        Returns the status at once. Reading it waits for the send.
        """
        require_outside_trace("KVLink.send()")
        status: jax.Array = self._side("KVLink.send", SOURCE).send(cache, pages, request)
        return status

    def recv(
        self, cache: Any, pages: Any, *, request: Any, wait: bool = True
    ) -> tuple[Any, jax.Array]:
        """`recv_kv` on global arrays, outside jit. It donates the cache: use the one returned."""
        require_outside_trace("KVLink.recv()")
        side = self._side("KVLink.recv", TARGET)
        wait = checked_wait("KVLink.recv", wait)
        # The caller may donate any array that it has given us, or gets.
        if on_device := isinstance(request, jax.Array):
            shard = request.addressable_data(0)
            own = jax.device_put(shard, shard.sharding, may_alias=False)
        cache, status, receipt = side.receive(cache, pages, request, wait)
        with self._listing:
            while self._receipts and has_run(self._receipts[0][1]):
                self._receipts.popleft()
            self._receipts.append((own if on_device else int(request), receipt))
        return cache, status

    def release(self, request: Any) -> None:
        """Drops an unread request, if there is one, and frees its room and its id.

        It follows the sends that are queued, and any `recv` of this request. Every process of
        one side calls it, or of both if they have a process in common.
        """
        require_outside_trace("KVLink.release()")
        request = int(jax.device_get(request_id("KVLink.release", request)))
        if request < 0:
            raise ValueError(f"KVLink.release: request is {request}. Ids are not negative.")
        self._open_directory()
        if (side := self._sides.get(self._releaser)) is None:
            return
        if SOURCE in self._sides:
            source = self._sides[SOURCE].group.members
            # Other threads' queues on such a device may hold a waiting receive too.
            source.drain(keeps_waiting(others_than([source], on=source.lone)))
        with self._listing:
            receipts = list(self._receipts)
        for each, receipt in receipts:
            with contextlib.suppress(RuntimeError):  # The caller of `recv` gets that.
                if jax.device_get(each) == request:
                    receipt.block_until_ready()
        if side.release(request) != Status.OK:
            self.check()

    def stats(self) -> Stats:
        """Counts of the calls that have run. It waits for none."""
        part_bytes = self._plan.part_bytes
        return self._open_directory().stats(part_bytes * self._plan.parts[SOURCE], part_bytes)

    def check(self) -> None:
        """Raises `CollectiveError` with the cause if calls give `BROKEN`. It never waits."""
        directory = self._open_directory()
        for side in self._sides.values():
            try:
                side.group.check()
            except CollectiveError as error:
                self._open_directory()
                cause = str(error).rpartition(". ")[0]
                raise CollectiveError(f"{cause}. Close the link and make a new one.") from None
        for index, name in enumerate(SIDE_NAMES):
            if (presence := directory.presence(index)) != Presence.HERE:
                what = "has closed" if presence == Presence.CLOSED else "stopped answering"
                raise CollectiveError(f"the link's {name} {what}. Close it and make a new one.")

    def close(self) -> None:
        """Waits for queued calls and frees the memory. Unread requests are lost.

        A receive that is still waiting, and any later run of a program, gives `BROKEN`.
        """
        require_outside_trace("KVLink.close()")
        self._directory = None
        close_together(*(side.group.members for side in self._sides.values()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            for side in self._sides.values():
                side.group.members.interrupt()
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a KVLink owns device memory, and cannot be pickled")

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        terms = self._terms
        return (
            f"KVLink({terms.source['ranks']} to {terms.target['ranks']} ranks, "
            f"capacity={terms.capacity}, mode={terms.mode!r}, host_capacity={terms.host_capacity}"
            f"{', closed' if self._directory is None else ''})"
        )

    def _open_directory(self) -> Directory:
        directory = self._directory
        if directory is None or any(side.group.members.closed for side in self._sides.values()):
            raise CollectiveError("the link is closed")
        return directory

    def _side(self, op: str, side: int) -> Endpoint:
        if side not in self._sides:
            raise ValueError(f"{op}: this process does not hold the link's {SIDE_NAMES[side]}.")
        if (members := self._sides[side].group.members).closed:
            members.finish_closing()  # Or the call could come before the side's last marker.
        return self._sides[side]
