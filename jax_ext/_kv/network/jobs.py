"""Links between independent jobs, on one host or two."""

import weakref
from collections.abc import Callable
from typing import Any, Literal, Self

from jax_ext._kv.config import LinkConfig, checked_wait_seconds
from jax_ext._kv.directory import SIDE_NAMES, SOURCE, TARGET
from jax_ext._kv.layout import KVLayout
from jax_ext._kv.link import KVLink
from jax_ext._kv.network.peer import Peer
from jax_ext._kv.state import LinkState
from jax_ext._setup import processes
from jax_ext._setup.group import checked_timeout, require_outside_trace
from jax_ext._setup.processes import Address, OtherJob, is_local

Rendezvous = Callable[[Any, float, Callable[[], bool]], OtherJob]
"""Takes this job's offer, the seconds to wait for the other job, and when to give up sooner."""


_open_ports: "weakref.WeakValueDictionary[Address, _Port]" = weakref.WeakValueDictionary()


class _Port:
    """An address at which this job listens, until `close` or collection."""

    def __init__(self, address: Address, layout: KVLayout, timeout: float) -> None:
        self.listener, self.address = processes.listen(address, layout._devices, timeout)
        self._stop = weakref.finalize(self, self.listener.close if self.listener else bool)
        self._stop.atexit = False
        _open_ports[self.address] = self

    def close(self) -> None:
        if self._stop.alive:
            _open_ports.pop(self.address, None)
        self._stop()


class _Answering:
    """A link's `Rendezvous` in the job that listens. If its `KVListener` has closed, a reset
    listens at the same address until it has a peer."""

    def __init__(self, address: Address, layout: KVLayout, timeout: float) -> None:
        self._address, self._layout, self._timeout = address, layout, timeout
        self._own: _Port | None = None

    def __call__(self, offer: Any, wait: float, gives_up: Callable[[], bool]) -> OtherJob:
        if not (port := _open_ports.get(self._address)):
            port = self._own = _Port(self._address, self._layout, self._timeout)
        devices = self._layout._devices
        other = processes.answer(port.listener, devices, offer, wait, self._timeout, gives_up)
        if other is None:
            raise TimeoutError(f"no job connected to {self._address.place!r} within {wait:g} s")
        return other

    def close(self) -> None:
        own, self._own = self._own, None
        if own:
            own.close()


class KVListener:
    """Waits at an address for other jobs, and makes a `KVLink` with each.

    Every process with a device in the layout makes it, and calls `accept`.

    Args:
      address: for jobs on this host, any name of up to 80 bytes. It is no file, and is free again
        when this process ends. For jobs anywhere, `(host, port)`, where port 0 picks one.
      authkey: with `(host, port)`, secret bytes that a caller must hold too. The pages themselves
        are neither authenticated nor encrypted.
      source, target: this job's layout, as one of the two. The caller brings the other.
      capacity, mode, host_capacity, timeout, metadata_size: as for `KVLink`, for each link.

    Example:
      with jx.KVListener("decode-0", target=decode_layout, capacity=4096) as listener:
          links = [listener.accept() for _ in range(prefill_jobs)]
    """

    __module__ = "jax_ext"

    def __init__(
        self,
        address: str | tuple[str, int],
        *,
        authkey: bytes | None = None,
        source: KVLayout | None = None,
        target: KVLayout | None = None,
        capacity: int,
        mode: Literal["put", "get"] = "put",
        host_capacity: int = 0,
        timeout: float = 300.0,
        metadata_size: int = 0,
    ) -> None:
        self._side, self._layout = _own_side("KVListener()", source, target)
        own = self._layout._description
        config = LinkConfig(own, own, capacity, host_capacity, mode, timeout, metadata_size)
        self._config, self._closed = config.checked(), False
        wanted = Address.checked(address, authkey, listens=True)
        self._port = _Port(wanted, self._layout, self._config.timeout)

    @property
    def address(self) -> str | tuple[str, int]:
        """What to give `connect_kv`, with the port that was picked."""
        return self._port.address.place

    def accept(self, timeout: float | None = None) -> KVLink:
        """The link to the next job that connects. After any error, it can be called again.

        Args:
          timeout: the seconds to wait for a job before `TimeoutError`. With 0 it only takes one
            that is waiting. By default it is the listener's.
        """
        require_outside_trace("KVListener.accept()")
        if self._closed:
            raise ValueError("the listener is closed")
        config, address = self._config, self._port.address
        wait = checked_wait_seconds(timeout, config.timeout)
        peer = Peer(self._side, self._layout, config.buffer, config.timeout, is_tcp=address.is_tcp)
        answering = _Answering(address, self._layout, config.timeout)
        return _link(peer, answering, wait, answering.close)

    def close(self) -> None:
        """Frees the address. The links stay open."""
        self._closed = True
        self._port.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        side, closed = SIDE_NAMES[self._side], ", closed" * self._closed
        return f"KVListener({self.address!r}, {side}={self._layout}{closed})"


def connect_kv(
    address: str | tuple[str, int],
    *,
    authkey: bytes | None = None,
    source: KVLayout | None = None,
    target: KVLayout | None = None,
    timeout: float = 300.0,
) -> KVLink:
    """The link to the job whose `KVListener` is at `address`, which decides the link's options.

    Every process with a device in the layout calls it. The jobs may start in either order.

    Args:
      address, authkey: as the listener has them. Another key is a `CollectiveError`.
      source, target: this job's layout, as one of the two.
      timeout: the seconds to wait for the listener before `TimeoutError`, and this side's timeout.

    Example:
      with jx.connect_kv("decode-0", source=prefill_layout) as link:
          status = link.send(cache, pages, request=1)
    """
    side, layout = _own_side("connect_kv()", source, target)
    timeout = checked_timeout(timeout)
    place = Address.checked(address, authkey, listens=False)

    def calling(offer: Any, wait: float, gives_up: Callable[[], bool]) -> OtherJob:
        other = processes.call(place, layout._devices, offer, wait, timeout, gives_up)
        if other is None:
            where = "" if place.is_tcp else " on this host"
            raise TimeoutError(f"no job{where} accepted at {address!r} within {wait:g} s")
        return other

    return _link(Peer(side, layout, None, timeout, is_tcp=place.is_tcp), calling, timeout)


def _own_side(what: str, source: KVLayout | None, target: KVLayout | None) -> tuple[int, KVLayout]:
    require_outside_trace(what)
    if (source is None) == (target is None):
        raise TypeError(f"{what} takes this job's layout as either source or target. Pass one.")
    side, layout = (TARGET, target) if source is None else (SOURCE, source)
    if not isinstance(layout, KVLayout):
        raise TypeError(f"{SIDE_NAMES[side]} is {layout!r}. Pass a jax_ext.KVLayout.")
    if not any(map(is_local, layout._devices)):
        raise ValueError(f"{what} is for the processes of {layout._devices}, and this is not one.")
    return side, layout


def _link(
    peer: Peer, rendezvous: Rendezvous, wait: float, stop_listening: Callable[[], object] = bool
) -> KVLink:
    def rejoin(state: LinkState, wait: float) -> None:
        try:
            peer.join(rendezvous(peer.offer(state), wait, lambda: state.is_closed), state)
        except Exception:
            state.open_directory()  # If a close has ended the wait, that is the error.
            raise
        stop_listening()

    link = object.__new__(KVLink)
    link._state = state = peer.join(rendezvous(peer.offer(), wait, bool))
    state.rejoin = rejoin
    for side in state.sides.values():
        side.group.members.after_close.append(stop_listening)
    return link
