"""Links between independent jobs on one host."""

import numbers
from typing import Any, Literal, Self

from jax_ext._kv.directory import SIDE_NAMES, SOURCE, TARGET
from jax_ext._kv.layout import KVLayout
from jax_ext._kv.link import KVLink
from jax_ext._kv.terms import Terms
from jax_ext._setup import processes
from jax_ext._setup.group import checked_timeout, require_outside_trace
from jax_ext._setup.processes import OtherJob, is_local


class KVListener:
    """Waits at an address for other jobs on this host, and makes a `KVLink` with each.

    Every process with a device in the layout makes it, and calls `accept`.

    Args:
      address: any name of up to 80 bytes. It is no file, and is free again when this process ends.
      source, target: this job's layout, as one of the two. The caller brings the other.
      capacity, mode, host_capacity, timeout: as for `KVLink`, for each link.

    Example:
      with jx.KVListener("decode-0", target=decode_layout, capacity=4096) as listener:
          links = [listener.accept() for _ in range(prefill_jobs)]
    """

    __module__ = "jax_ext"

    def __init__(
        self,
        address: str,
        *,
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
        self._address, self._closed = address, False
        self._listener = processes.listen(address, self._layout._devices)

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
            raise TimeoutError(f"no job connected to {self._address!r} within {wait:g} s")
        return _link(self._side, self._layout, other, buffer, terms.timeout)

    def close(self) -> None:
        """Frees the address. The links stay open."""
        self._closed = True
        if self._listener:
            self._listener.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        side, closed = SIDE_NAMES[self._side], ", closed" * self._closed
        return f"KVListener({self._address!r}, {side}={self._layout}{closed})"


def connect_kv(
    address: str,
    *,
    source: KVLayout | None = None,
    target: KVLayout | None = None,
    timeout: float = 300.0,
) -> KVLink:
    """The link to the job whose `KVListener` is at `address`, which decides capacity and mode.

    Every process with a device in the layout calls it. The jobs may start in either order.

    Args:
      source, target: this job's layout, as one of the two.
      timeout: the seconds to wait for the listener before `TimeoutError`, and this side's timeout.

    Example:
      with jx.connect_kv("decode-0", source=prefill_layout) as link:
          status = link.send(cache, pages, request=1)
    """
    side, layout = _own_side("connect_kv()", source, target)
    timeout = checked_timeout(timeout)
    other = processes.call(address, layout._devices, _offer(side, layout), timeout)
    if other is None:
        raise TimeoutError(f"no job on this host accepted at {address!r} within {timeout:g} s")
    return _link(side, layout, other, other.offer["buffer"], timeout)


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


def _link(side: int, layout: KVLayout, other: OtherJob, buffer: Any, timeout: float) -> KVLink:
    with other.team.all_or_none():
        if other.offer["side"] == side:
            raise ValueError(
                f"both jobs gave their layout as the {SIDE_NAMES[side]}. "
                f"One must pass {SIDE_NAMES[1 - side]}."
            )
        described = {side: layout._description, 1 - side: other.offer["description"]}
        capacity, host_capacity, mode = buffer
        terms = Terms(described[SOURCE], described[TARGET], capacity, host_capacity, mode, timeout)
        link = object.__new__(KVLink)
        link._open(terms.checked(), {side: layout}, other)
    return link
