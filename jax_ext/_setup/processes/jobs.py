"""How two independent jobs meet, and on one host become one team.

1. The first process of the calling job dials the address. The two first processes swap
   introductions, and pass them on to their own jobs.
2. Each pair of processes meets at a socket with a random name, which the listening job gave in its
   introduction. The first two keep their connection instead, unless it is over TCP. Then the caller
   tries such a socket, and if it cannot get through the jobs stay apart.
"""

import contextlib
import json
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax_ext._runtime import BUILD, JaxDevice, platform_of
from jax_ext._setup.processes.address import Address
from jax_ext._setup.processes.bootstrap import rendezvous
from jax_ext._setup.processes.message import MAX_BYTES, ChannelClosed, Deadline, Message
from jax_ext._setup.processes.sockets import Listener, SocketChannel, dial
from jax_ext._setup.processes.tcp import TcpChannel, TcpListener
from jax_ext._setup.processes.team import (
    ForeignDevice,
    Process,
    ProcessTeam,
    late,
    process_of,
)
from jax_ext._spec.errors import CollectiveError

_REDIAL_SECONDS = 0.02
_REPLY_SECONDS = 1.0
_ENVELOPE_BYTES = 64  # What a message adds to its body.

Swap = Callable[[dict[str, Any]], tuple[SocketChannel, dict[str, Any]] | None]
"""Gives an introduction and gets one, or None if nobody came."""


class OtherJob(NamedTuple):
    team: ProcessTeam
    """Of both jobs if they are on one host, and otherwise of this one."""
    devices: list[ForeignDevice]
    offer: Any
    is_near: bool = True
    line: TcpChannel | None = None
    """In the first process, if they met over TCP. The caller closes it."""


def listen(
    address: Address, devices: Sequence[JaxDevice], timeout: float
) -> tuple[Listener | TcpListener | None, Address]:
    """A listener in a job's first process alone, and in all the address with its true port."""
    is_first = _first(devices).number == devices[0].client.process_index()
    if isinstance(address.place, str) or address.place[1]:
        return address.listen() if is_first else None, address
    team = rendezvous(devices, timeout, "a KVListener")
    with team.all_or_none(), contextlib.ExitStack() as stack:
        listener = stack.enter_context(contextlib.closing(address.listen())) if is_first else None
        port = team.gather(isinstance(listener, TcpListener) and listener.port)[_first(devices)]
        stack.pop_all()
    team.close()
    return listener, Address((address.place[0], port), address.key)


def answer(
    listener: Listener | TcpListener | None,
    devices: Sequence[JaxDevice],
    offer: Any,
    wait: float,
    timeout: float,
    gives_up: Callable[[], bool],
) -> OtherJob | None:
    """The next job to call within `wait` seconds. Each tells the other its `offer`, as JSON."""

    def swap(introduction: dict[str, Any]) -> tuple[SocketChannel, dict[str, Any]] | None:
        assert listener
        deadline = Deadline(wait)
        while True:
            try:
                channel, theirs = listener.accept(Deadline(min(deadline.remaining, _REPLY_SECONDS)))
            except TimeoutError:
                if deadline.passed or gives_up():
                    return None
                continue
            # The reply weeds out a caller that gave up, or was stopped, while it stood in the
            # queue. One that was only slow gets no confirmation, and dials again.
            with contextlib.suppress(ChannelClosed, TimeoutError):
                if isinstance(theirs, dict) and "version" in theirs:
                    channel.send(Message(introduction), patience := Deadline(_REPLY_SECONDS))
                    channel.receive(patience)
                    channel.send(Message(None), Deadline(timeout))
                    return channel, theirs
            channel.close()

    name = secrets.token_hex(16)
    with contextlib.closing(Listener(name)) as own:
        return _join(devices, offer, swap, wait, timeout, own)


def call(
    address: Address,
    devices: Sequence[JaxDevice],
    offer: Any,
    wait: float,
    timeout: float,
    gives_up: Callable[[], bool],
) -> OtherJob | None:
    """The job that listens at `address`, if it answers within `wait` seconds. It may start after
    this one. With a `wait` of 0, it has to be listening already."""

    def swap(introduction: dict[str, Any]) -> tuple[SocketChannel, dict[str, Any]] | None:
        deadline = Deadline(wait or _REPLY_SECONDS)
        while not (deadline.passed or gives_up()):
            if channel := address.dial(introduction, deadline):
                with contextlib.suppress(ChannelClosed, TimeoutError):
                    theirs = _await_reply(channel, deadline, gives_up)
                    channel.send(Message(None), deadline)
                    if theirs["version"] == BUILD:
                        channel.receive(Deadline(timeout))
                    return channel, theirs
                channel.close()
            if not wait:
                break
            time.sleep(_REDIAL_SECONDS)
        return None

    return _join(devices, offer, swap, wait, timeout, None)


def _await_reply(channel: SocketChannel, deadline: Deadline, gives_up: Callable[[], bool]) -> Any:
    while not (deadline.passed or gives_up()):
        with contextlib.suppress(TimeoutError):
            return channel.receive(Deadline(min(deadline.remaining, _REPLY_SECONDS))).body
    raise TimeoutError


def _join(
    devices: Sequence[JaxDevice],
    offer: Any,
    swap: Swap,
    wait: float,
    timeout: float,
    listener: Listener | None,
) -> OtherJob | None:
    team, first = rendezvous(devices, timeout, "a link to another job"), _first(devices)
    with team.all_or_none():
        if len(team.neighbours) < len(set(map(process_of, devices))):
            raise ValueError("a link between jobs needs each job's processes on one host")
        team.agree(**{"the layout and options": offer})
        listeners = team.gather(listener and listener.name)
        ours = {
            "version": BUILD,
            "platform": platform_of(devices[0]),
            "devices": [(device.process_index, str(device)) for device in devices],
            "listeners": [(process.number, name) for process, name in listeners.items()],
            "offer": offer,
        }
        if (nbytes := len(json.dumps(ours))) > MAX_BYTES - _ENVELOPE_BYTES:
            ours = {"version": BUILD, "platform": ours["platform"], "too_large": nbytes}
        channel, theirs = (team.me == first and swap(ours)) or (None, None)
        line = channel if isinstance(channel, TcpChannel) else None
        with contextlib.ExitStack() as stack:
            if channel:
                stack.push(lambda kind, error, trace: channel.close(str(error) if line else None))
            theirs = team.gather(theirs, wait + timeout + _REPLY_SECONDS)[first]
            if theirs is None:
                _require_small(ours)
                team.close()
                return None
            _require_alike(ours, theirs)
            _require_small(ours, theirs)
            others = [ForeignDevice(*device) for device in theirs["devices"]]
            names = dict(theirs["listeners"])
            is_near, near = _try_host(line, team, others, names) if line else (True, channel)
            is_near = team.gather(is_near)[first]
            if near:
                team.admit(_first(others), near)
            if not line:
                stack.pop_all()
            if is_near:
                _meet_the_rest(team, names, listener)
            stack.pop_all()
    return OtherJob(team, others, theirs["offer"], is_near, line)


def _try_host(
    line: TcpChannel, team: ProcessTeam, others: list[ForeignDevice], names: dict[int, str | None]
) -> tuple[bool, SocketChannel | None]:
    """Whether the first processes are on one host, and if so the caller's channel there."""
    other, deadline = _first(others), Deadline(team.timeout)
    near = None
    if name := names[other.number]:
        with contextlib.suppress(PermissionError):  # Another user's job shares no memory.
            near = dial(name, team.me.number, deadline)
    verdicts = ProcessTeam(team.me, {other: line}, team.timeout).gather(bool(near))
    return any(verdicts.values()), near


def _require_alike(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    for key, what in ("version", "the build of jax_ext"), ("platform", "the platform"):
        if ours[key] != theirs[key]:
            raise CollectiveError(
                f"the jobs disagree on {what}: this one has {ours[key]}, the other {theirs[key]}"
            )


def _require_small(*introductions: dict[str, Any]) -> None:
    """A job whose layout is past the limit still meets the other, so that both are told."""
    for whose, introduction in zip(("this", "the other"), introductions, strict=False):
        if nbytes := introduction.get("too_large"):
            raise ValueError(
                f"the layout of {whose} job takes {nbytes} bytes to describe, and the limit is "
                f"{MAX_BYTES}. Stack its leaves, or make a link for each group of them."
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
