"""Links between independent jobs, on one host or two."""

import numbers
import weakref
from typing import Any, Literal, Self

from jax_ext._kv.directory import SIDE_NAMES, SOURCE, TARGET
from jax_ext._kv.layout import KVLayout
from jax_ext._kv.link import KVLink, cannot_share
from jax_ext._kv.network.agent import import_nixl
from jax_ext._kv.terms import Terms
from jax_ext._setup import processes
from jax_ext._setup.group import checked_timeout, require_outside_trace
from jax_ext._setup.memory import Unreachable
from jax_ext._setup.processes import Address, OtherJob, is_local, meet


class KVListener:
    """Waits at an address for other jobs, and makes a `KVLink` with each.

    Every process with a device in the layout makes it, and calls `accept`.

    Args:
      address: for jobs on this host, any name of up to 80 bytes. It is no file, and is free again
        when this process ends. For jobs anywhere, `(host, port)`, where port 0 picks one.
      authkey: with `(host, port)`, secret bytes that a caller must hold too. The pages themselves
        are neither authenticated nor encrypted.
      source, target: this job's layout, as one of the two. The caller brings the other.
      capacity, mode, host_capacity, timeout: as for `KVLink`, for each link.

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
    ) -> None:
        self._side, self._layout = _own_side("KVListener()", source, target)
        own = self._layout._description
        self._terms = Terms(own, own, capacity, host_capacity, mode, timeout).checked()
        wanted, self._closed = Address.checked(address, authkey, listens=True), False
        self._listener, self._address = processes.listen(
            wanted, self._layout._devices, self._terms.timeout
        )
        self._stop = weakref.finalize(self, self._listener.close if self._listener else bool)
        self._stop.atexit = False

    @property
    def address(self) -> str | tuple[str, int]:
        """What to give `connect_kv`, with the port that was picked."""
        return self._address.place

    def accept(self, timeout: float | None = None) -> KVLink:
        """The link to the next job that connects. After any error, it can be called again.

        Args:
          timeout: the seconds to wait for a job before `TimeoutError`. With 0 it only takes one
            that is waiting. By default it is the listener's.
        """
        require_outside_trace("KVListener.accept()")
        if self._closed:
            raise ValueError("the listener is closed")
        terms, wait = self._terms, self._terms.timeout if timeout is None else timeout
        if isinstance(wait, bool) or not isinstance(wait, numbers.Real) or wait != 0:
            wait = checked_timeout(wait)
        buffer = terms.capacity, terms.host_capacity, terms.mode
        offer = _offer(self._side, self._layout) | {"buffer": buffer}
        other = processes.answer(self._listener, self._layout._devices, offer, wait, terms.timeout)
        if other is None:
            raise TimeoutError(f"no job connected to {self.address!r} within {wait:g} s")
        return _link(self._side, self._layout, other, buffer, terms.timeout, self._address)

    def close(self) -> None:
        """Frees the address. The links stay open."""
        self._closed = True
        self._stop()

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
    """The link to the job whose `KVListener` is at `address`, which decides capacity and mode.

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
    other = processes.call(place, layout._devices, _offer(side, layout), timeout)
    if other is None:
        where = "" if place.is_tcp else " on this host"
        raise TimeoutError(f"no job{where} accepted at {address!r} within {timeout:g} s")
    return _link(side, layout, other, other.offer["buffer"], timeout, place)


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


def _offer(side: int, layout: KVLayout) -> dict[str, Any]:
    return {"side": side, "description": layout._description}


def _link(
    side: int, layout: KVLayout, other: OtherJob, buffer: Any, timeout: float, address: Address
) -> KVLink:
    link, team, line = object.__new__(KVLink), other.team, other.line
    try:
        with team.all_or_none():
            terms = _terms(side, layout, other, buffer, timeout)
        if other.is_near:
            try:
                with team.all_or_none():
                    devices = {side: layout._devices, 1 - side: other.devices}
                    link._open(terms, {side: layout}, devices, team)
            except Unreachable as reason:
                if not address.is_tcp:
                    raise cannot_share(reason) from None
                team = meet(layout._devices, timeout, "a link to another host")
            else:
                if line:
                    line.close()
                return link
        with team.all_or_none():
            if terms.host_capacity:
                raise ValueError(
                    f"host_capacity is {terms.host_capacity}, but the jobs cannot share memory. "
                    "Leave it out."
                )
            if line:
                import_nixl()
            link._open_relayed(terms, side, layout, team, line)
        return link
    except BaseException as error:
        if line:
            line.close(str(error) or type(error).__name__)
        raise


def _terms(side: int, layout: KVLayout, other: OtherJob, buffer: Any, timeout: float) -> Terms:
    if other.offer["side"] == side:
        raise ValueError(
            f"both jobs gave their layout as the {SIDE_NAMES[side]}. "
            f"One must pass {SIDE_NAMES[1 - side]}."
        )
    described = {side: layout._description, 1 - side: other.offer["description"]}
    capacity, host_capacity, mode = buffer
    terms = Terms(described[SOURCE], described[TARGET], capacity, host_capacity, mode, timeout)
    return terms.checked()
