"""The link between two caches, and what is done with it outside jit."""

from typing import Any, Literal, Self

import jax

from jax_ext._kv.config import LinkConfig, checked_wait_seconds
from jax_ext._kv.directory import SIDE_NAMES, SOURCE, TARGET, Pending
from jax_ext._kv.endpoint import Endpoint
from jax_ext._kv.indices import Entries, checked_wait, one_number
from jax_ext._kv.layout import KVLayout
from jax_ext._kv.state import LinkState
from jax_ext._setup.group import require_outside_trace
from jax_ext._setup.memory import Unreachable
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
      metadata_size: the int32 words that travel with each request's pages, up to 256.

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
        metadata_size: int = 0,
    ) -> None:
        require_outside_trace("KVLink()")
        for name, layout in zip(SIDE_NAMES, (source, target), strict=True):
            if not isinstance(layout, KVLayout):
                raise TypeError(f"{name} is {layout!r}. Pass a jax_ext.KVLayout.")
        described = source._description, target._description
        config = LinkConfig(
            *described, capacity, host_capacity, mode, timeout, metadata_size
        ).checked()
        layouts = {SOURCE: source, TARGET: target}
        try:
            self._state = LinkState(config, layouts, {s: layouts[s]._devices for s in layouts})
        except Unreachable as reason:
            raise cannot_share(reason) from None

    @property
    def transport(self) -> Literal["peer", "nixl"]:
        """Whether the sides share memory, or NIXL moves pages between their buffers."""
        return "nixl" if self._state.uses_nixl else "peer"

    @property
    def rate(self) -> float | None:
        """The bytes a second that set-up measured over NIXL. None if the sides share memory."""
        return self._state.rate

    def send(
        self, cache: Any, pages: Any, *, request: Any, to: Any = None, metadata: Any = None
    ) -> jax.Array:
        """`send_kv` on global arrays, outside jit. The cache is neither copied nor donated.

        Returns the status at once. Reading it waits for the send.
        """
        require_outside_trace("KVLink.send()")
        side = self._side("KVLink.send", SOURCE)
        status: jax.Array = side.send(cache, Entries(pages, request, to, metadata))
        return status

    def recv(
        self, cache: Any, pages: Any, *, request: Any, wait: bool = True
    ) -> tuple[Any, jax.Array]:
        """`recv_kv` on global arrays, outside jit. It donates the cache: use the one returned."""
        require_outside_trace("KVLink.recv()")
        side = self._side("KVLink.recv", TARGET)
        return side.receive(cache, Entries(pages, request), checked_wait("KVLink.recv", wait))

    def pending(self, *, replica: Any = None) -> list[Pending]:
        """The requests that can be received now, oldest first. Call it in a target's process.

        It does not wait for a running step, so it lists a request until its receive has run.

        Args:
          replica: the target's replica to list, if it has several.
        """
        require_outside_trace("KVLink.pending()")
        directory = self._state.open_directory()
        self._side("KVLink.pending", TARGET)
        return directory.pending(self._queue("KVLink.pending", replica))

    def release(self, request: Any, *, replica: Any = None) -> None:
        """Frees an id: drops its unread request if there is one, and lifts the mark of a `cancel`.

        It follows the sends that are queued, and any `recv` of this request. Every process of
        one side calls it, or of both if they have a process in common.

        Args:
          replica: the target's replica that the request is for, if it has several.
        """
        self._forget("KVLink.release", request, replica, cancel=False)

    def cancel(self, request: Any, *, replica: Any = None) -> bool:
        """Drops a request, whether or not it has been sent yet. Call it as you would `release`.

        Returns:
          True if it dropped a request. False if it left a mark instead, so that the id's next send
          gives `CANCELLED`. The last `capacity` marks are remembered, each for one send.
        """
        return self._forget("KVLink.cancel", request, replica, cancel=True)

    def _forget(self, name: str, request: Any, replica: Any, *, cancel: bool) -> bool:
        require_outside_trace(f"{name}()")
        if (request := one_number(name, "request", request)) < 0:
            raise ValueError(f"{name}: request is {request}. Ids are not negative.")
        return self._state.forget(request, self._queue(name, replica), cancel=cancel)

    def _queue(self, name: str, replica: Any) -> int:
        queues = self._state.config.queues
        queue = -(queues > 1) if replica is None else one_number(name, "replica", replica)
        if not 0 <= queue < queues:
            raise ValueError(
                f"{name}: replica is {replica}. Pass one of the target's, from 0 to {queues - 1}."
            )
        return queue

    def stats(self) -> Stats:
        """Counts of the calls that have run. It waits for none."""
        plan = self._state.plan
        page_bytes = plan.subpage_bytes * plan.subpages[SOURCE]
        return self._state.open_directory().stats(page_bytes, plan.subpage_bytes)

    def check(self) -> None:
        """Raises `CollectiveError` with the cause if calls give `BROKEN`. It never waits."""
        self._state.check()

    def reset(self, timeout: float | None = None) -> None:
        """Makes a broken link usable again. Compiled programs stay valid.

        Requests that are whole at a surviving target are kept. All others, the marks of `cancel`
        and the record of evictions are forgotten. A link that is well is left as it is. Every
        process of this job that made the link calls it. After any error, it can be called again.

        Between jobs it waits for a peer with the same layout at the same address: the old one in
        its own `reset`, or a new one in `connect_kv` or `accept`. Meanwhile other threads may go
        on receiving.

        Args:
          timeout: the seconds to wait for a peer before `TimeoutError`. With 0 it only takes one
            that is waiting. By default it is the link's.
        """
        require_outside_trace("KVLink.reset()")
        self._state.reset(checked_wait_seconds(timeout, self._state.config.timeout))

    def close(self) -> None:
        """Waits for queued calls and frees the memory. A target's unread requests are lost.

        A receive that is still waiting, and any later run of a program, gives `BROKEN`. A source
        on another host first delivers its requests. If it cannot within the link's timeout, it
        closes all the same, and raises `CollectiveError` with their ids.
        """
        require_outside_trace("KVLink.close()")
        self._state.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._state.abort()
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a KVLink owns device memory, and cannot be pickled")

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        config = self._state.config
        return (
            f"KVLink({config.source['ranks']} to {config.target['ranks']} ranks, "
            f"capacity={config.capacity}, mode={config.mode!r}, "
            f"host_capacity={config.host_capacity}"
            f"{', closed' if self._state.directory is None else ''})"
        )

    def _side(self, op: str, side: int) -> Endpoint:
        if (endpoint := self._state.sides.get(side)) is None:
            raise ValueError(f"{op}: this process does not hold the link's {SIDE_NAMES[side]}.")
        if (members := endpoint.group.members).closed:
            members.finish_closing()  # Or the call could come before the side's last marker.
        return endpoint


def cannot_share(reason: Unreachable) -> RuntimeError:
    return RuntimeError(
        f"a KVLink needs devices that share memory, but {reason}. Otherwise run the sides as two "
        "jobs, with a KVListener at (host, port)."
    )
