"""The link between two caches, and what is done with it outside jit."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import jax

from jax_ext._kv.directory import SIDE_NAMES, SOURCE, TARGET, Directory, Presence
from jax_ext._kv.endpoint import Endpoint
from jax_ext._kv.indices import checked_wait, entries_of, one_number
from jax_ext._kv.layout import KVLayout
from jax_ext._kv.network.relay import PATIENCE_SECONDS, Relay
from jax_ext._kv.network.relay_sides import RELAYS
from jax_ext._kv.plan import plan_link
from jax_ext._kv.receipts import Receipts, own_copies
from jax_ext._kv.terms import Terms
from jax_ext._kv.wiring import Buffer, Devices, wire
from jax_ext._setup.group import require_outside_trace
from jax_ext._setup.members import close_together, others_than
from jax_ext._setup.memory import Unreachable
from jax_ext._setup.processes import ProcessTeam, TcpChannel
from jax_ext._setup.waits import keeps_waiting
from jax_ext._spec.errors import CollectiveError
from jax_ext._spec.results import Stats


@jax.tree_util.register_static
class KVLink:
    """A one-way channel for requests' pages, from one cache to another. Make it outside jit.

    Args:
      source, target: the two layouts. They may differ in devices, replicas, ranks, heads, axis
        order, page size and pool size, and may share devices.
      capacity: the source pages that the link's buffer holds for each of the target's replicas.
        A request takes at least one.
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
        layouts = {SOURCE: source, TARGET: target}
        try:
            self._open(terms.checked(), layouts, {s: layouts[s]._devices for s in layouts})
        except Unreachable as reason:
            raise cannot_share(reason) from None

    def _open(
        self,
        terms: Terms,
        layouts: dict[int, KVLayout],
        devices: Devices,
        team: ProcessTeam | None = None,
    ) -> Sequence[Buffer]:
        self._terms, self._plan = terms, plan_link(terms.source, terms.target, terms.mode)
        directory, groups, self._releaser, buffers = wire(terms, self._plan, layouts, devices, team)
        self._directory: Directory | None = directory
        self._relay: Relay | None = None
        self._is_relayed = len(devices) == 1
        self._sides = {
            side: Endpoint(side, layouts[side], group, terms, self._plan, directory.sources)
            for side, group in groups.items()
            if directory
        }
        self._receipts = Receipts()
        return buffers

    def _open_relayed(
        self, terms: Terms, side: int, layout: KVLayout, team: ProcessTeam, line: TcpChannel | None
    ) -> None:
        """To a job on another host. The process that has `line` relays for its whole job."""
        buffers = self._open(terms, {side: layout}, {side: layout._devices}, team)
        members = self._sides[side].group.members
        try:
            with team.all_or_none():
                if line:
                    relay = RELAYS[side](terms, self._plan.slot_bytes, self._open_directory(), line)
                    members.after_close.append(relay.close)
                    self._relay = relay
                    relay.start(buffers)
                team.gather(timeout=2 * terms.timeout)
        except BaseException:
            self._abort()
            self.close()
            raise

    @property
    def transport(self) -> Literal["peer", "nixl"]:
        """Whether the sides share memory, or NIXL moves pages between their buffers."""
        return "nixl" if self._is_relayed else "peer"

    def send(self, cache: Any, pages: Any, *, request: Any, to: Any = None) -> jax.Array:
        """`send_kv` on global arrays, outside jit. The cache is neither copied nor donated.

        Returns the status at once. Reading it waits for the send.
        """
        require_outside_trace("KVLink.send()")
        side = self._side("KVLink.send", SOURCE)
        entries = entries_of("KVLink.send", pages, request, to, side.replicas)
        status: jax.Array = side.send(cache, entries)
        return status

    def recv(
        self, cache: Any, pages: Any, *, request: Any, wait: bool = True
    ) -> tuple[Any, jax.Array]:
        """`recv_kv` on global arrays, outside jit. It donates the cache: use the one returned."""
        require_outside_trace("KVLink.recv()")
        side = self._side("KVLink.recv", TARGET)
        wait = checked_wait("KVLink.recv", wait)
        entries = entries_of("KVLink.recv", pages, request, None, side.replicas)
        requests = own_copies(entries.request)
        cache, status, receipt = side.receive(cache, entries, wait)
        self._receipts.add(requests, receipt)
        return cache, status

    def release(self, request: Any, *, replica: Any = None) -> None:
        """Drops an unread request, if there is one, and frees its room and its id.

        It follows the sends that are queued, and any `recv` of this request. Every process of
        one side calls it, or of both if they have a process in common.

        Args:
          replica: the target's replica that the request is for, if it has several.
        """
        self._forget("KVLink.release", request, replica, cancel=False)

    def cancel(self, request: Any, *, replica: Any = None) -> None:
        """`release`, and if the id is not in the link, its next send gives `CANCELLED`.

        The last `capacity` such ids are remembered, each for one send.
        """
        self._forget("KVLink.cancel", request, replica, cancel=True)

    def _forget(self, name: str, request: Any, replica: Any, *, cancel: bool) -> None:
        require_outside_trace(f"{name}()")
        if (request := one_number(name, "request", request)) < 0:
            raise ValueError(f"{name}: request is {request}. Ids are not negative.")
        lanes = self._terms.lanes
        lane = -(lanes > 1) if replica is None else one_number(name, "replica", replica)
        if not 0 <= lane < lanes:
            raise ValueError(
                f"{name}: replica is {replica}. Pass one of the target's, from 0 to {lanes - 1}."
            )
        self._open_directory()
        if (side := self._sides.get(self._releaser)) is None:
            return
        if SOURCE in self._sides:
            source = self._sides[SOURCE].group.members
            # Other threads' queues on such a device may hold a waiting receive too.
            source.drain(keeps_waiting(others_than([source], on=source.lone)))
        self._receipts.await_those_of(request)
        members = side.group.members
        # One replica or one thread acts for all, so other processes' calls need ordering too.
        meets = side.group.spans_processes and (side.replicas > 1 or self._is_relayed)
        if meets or self._is_relayed:
            members.drain(lambda: False)
        if meets:
            members.team.gather()
        if not self._is_relayed:
            if not side.release(request, lane, cancel):
                self.check()
        elif relay := self._relay:
            relay.forget(lane, request, cancel)
        if meets:
            members.team.gather(timeout=members.team.timeout + PATIENCE_SECONDS)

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
                if presence == Presence.LOST and self._relay and self._relay.failure:
                    what += f" ({self._relay.failure})"
                raise CollectiveError(f"the link's {name} {what}. Close it and make a new one.")

    def close(self) -> None:
        """Waits for queued calls and frees the memory. Unread requests are lost.

        A receive that is still waiting, and any later run of a program, gives `BROKEN`. A source
        on another host first delivers the requests that the target has room for.
        """
        require_outside_trace("KVLink.close()")
        self._directory = self._relay = None
        close_together(*(side.group.members for side in self._sides.values()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._abort()
        self.close()

    def _abort(self) -> None:
        for side in self._sides.values():
            side.group.members.interrupt()
        if self._relay:
            self._relay.abort()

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


def cannot_share(reason: Unreachable) -> RuntimeError:
    return RuntimeError(
        f"a KVLink needs devices that share memory, but {reason}. Otherwise run the sides as two "
        "jobs, with a KVListener at (host, port)."
    )
