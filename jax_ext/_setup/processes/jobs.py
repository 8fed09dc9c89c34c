"""How two independent jobs on one host become one team.

1. The first process of the calling job dials the address. The two first processes swap
   introductions, and pass them on to their own jobs.
2. Their connection stays as their channel. Every other pair meets at a socket with a random name,
   which the listening job gave in its introduction.
"""

import contextlib
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax_ext._runtime import JaxDevice, platform_of
from jax_ext._setup.processes.meeting import meet
from jax_ext._setup.processes.message import ChannelClosed, Deadline, Message
from jax_ext._setup.processes.sockets import Listener, SocketChannel, dial
from jax_ext._setup.processes.team import (
    VERSION,
    ForeignDevice,
    Process,
    ProcessTeam,
    late,
    process_of,
)
from jax_ext._spec.errors import CollectiveError

_MAX_ADDRESS_BYTES = 80
_REDIAL_SECONDS = 0.02
_REPLY_SECONDS = 1.0

Swap = Callable[[dict[str, Any]], tuple[SocketChannel, dict[str, Any]] | None]
"""Gives an introduction and gets one, or None if nobody came."""


class OtherJob(NamedTuple):
    team: ProcessTeam
    devices: list[ForeignDevice]
    offer: Any


def listen(address: str, devices: Sequence[JaxDevice]) -> Listener | None:
    """None in all but a job's first process."""
    name = _name_of(address)
    if _first(devices).number != devices[0].client.process_index():
        return None
    try:
        return Listener(name)
    except OSError as error:
        raise OSError(error.errno, f"cannot listen at {address!r}: {error.strerror}") from None


def answer(
    listener: Listener | None, devices: Sequence[JaxDevice], offer: Any, wait: float, timeout: float
) -> OtherJob | None:
    """The next job to call within `wait` seconds. Each tells the other its `offer`, as JSON."""

    def swap(introduction: dict[str, Any]) -> tuple[SocketChannel, dict[str, Any]] | None:
        assert listener
        deadline = Deadline(wait)
        with contextlib.suppress(TimeoutError):
            while True:
                channel, theirs = listener.accept(deadline)
                # The reply weeds out a caller that gave up, or was stopped, while it stood in the
                # queue. One that was only slow gets no confirmation, and dials again.
                with contextlib.suppress(ChannelClosed, TimeoutError):
                    if isinstance(theirs, dict) and "version" in theirs:
                        channel.send(Message(introduction), patience := Deadline(_REPLY_SECONDS))
                        channel.receive(patience)
                        channel.send(Message(None), Deadline(timeout))
                        return channel, theirs
                channel.close()
        return None

    name = secrets.token_hex(16)
    with contextlib.closing(Listener(name)) as own:
        return _join(devices, offer, swap, wait, timeout, own)


def call(address: str, devices: Sequence[JaxDevice], offer: Any, timeout: float) -> OtherJob | None:
    """The job that listens at `address`, if it answers in time. It may start after this one."""
    name = _name_of(address)

    def swap(introduction: dict[str, Any]) -> tuple[SocketChannel, dict[str, Any]] | None:
        deadline = Deadline(timeout)
        while not deadline.passed:
            if channel := dial(name, introduction, deadline):
                with contextlib.suppress(ChannelClosed, TimeoutError):
                    theirs = channel.receive(deadline).body
                    channel.send(Message(None), deadline)
                    if theirs["version"] == VERSION:
                        channel.receive(Deadline(timeout))
                    return channel, theirs
                channel.close()
            time.sleep(_REDIAL_SECONDS)
        return None

    return _join(devices, offer, swap, timeout, timeout, None)


def _join(
    devices: Sequence[JaxDevice],
    offer: Any,
    swap: Swap,
    wait: float,
    timeout: float,
    listener: Listener | None,
) -> OtherJob | None:
    team, first = meet(devices, timeout, "a link to another job"), _first(devices)
    with team.all_or_none():
        if len(team.neighbours) < len(set(map(process_of, devices))):
            raise ValueError("a link between jobs needs all of their processes on one host")
        team.agree(**{"the layout and terms": offer})
        listeners = team.gather(listener and listener.name)
        ours = {
            "version": VERSION,
            "platform": platform_of(devices[0]),
            "devices": [(device.process_index, str(device)) for device in devices],
            "listeners": [(process.number, name) for process, name in listeners.items()],
            "offer": offer,
        }
        channel, theirs = (team.me == first and swap(ours)) or (None, None)
        with contextlib.ExitStack() as stack:
            if channel:
                stack.callback(channel.close)
            theirs = team.gather(theirs, wait + timeout)[first]
            if theirs is None:
                team.close()
                return None
            _require_alike(ours, theirs)
            others = [ForeignDevice(*device) for device in theirs["devices"]]
            if channel:
                team.admit(_first(others), channel)
            stack.pop_all()
        _meet_the_rest(team, dict(theirs["listeners"]), listener)
    return OtherJob(team, others, theirs["offer"])


def _require_alike(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    for key, what in ("version", "the protocol version of jax_ext"), ("platform", "the platform"):
        if ours[key] != theirs[key]:
            raise CollectiveError(
                f"the jobs disagree on {what}: this one has {ours[key]}, the other {theirs[key]}"
            )


def _meet_the_rest(
    team: ProcessTeam, their_listeners: dict[int, str], listener: Listener | None
) -> None:
    deadline = Deadline(team.timeout)
    for number, name in their_listeners.items():
        other = Process(number, foreign=True)
        while other not in team.neighbours:
            if listener:
                try:
                    channel, caller = listener.accept(deadline)
                except TimeoutError:
                    raise late(team.me, other, team.timeout) from None
                team.admit(Process(caller, foreign=True), channel)
            elif dialled := dial(name, team.me.number, deadline):
                team.admit(other, dialled)
            else:
                raise CollectiveError(f"{other} has gone")


def _first(devices: Sequence[JaxDevice]) -> Process:
    return min(map(process_of, devices))


def _name_of(address: str) -> str:
    if not isinstance(address, str):
        raise TypeError(f"address is {address!r}. Pass a name, such as 'decode-0'.")
    if not 0 < len(address.encode()) <= _MAX_ADDRESS_BYTES:
        raise ValueError(f"address is {address!r}. Pass a name of 1 to {_MAX_ADDRESS_BYTES} bytes.")
    return f"at/{address}"
