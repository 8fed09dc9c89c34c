"""How a job and its peer make their link, and make it again after a reset.

A *survivor* has a link already, and compiled programs that point into its memory. Over NIXL that
memory is its own, and only the connection is new. On one host the memory is shared, so the survivor
passes its handles to the new peer, which maps them in place of allocating.
"""

import contextlib
import secrets
from collections.abc import Iterator
from typing import Any

from jax_ext._kv.config import LinkConfig
from jax_ext._kv.directory import SIDE_NAMES, SOURCE, TARGET, Presence
from jax_ext._kv.layout import KVLayout
from jax_ext._kv.link import cannot_share
from jax_ext._kv.network.agent import import_nixl
from jax_ext._kv.network.transport import NixlTransport, regions_of
from jax_ext._kv.state import LinkState
from jax_ext._kv.wiring import Memory, report_deaths, users_of
from jax_ext._setup import markers
from jax_ext._setup.memory import Unreachable
from jax_ext._setup.processes import (
    Deadline,
    Descriptor,
    Message,
    OtherJob,
    ProcessTeam,
    TcpChannel,
    rendezvous,
)
from jax_ext._setup.topology import warn_unless_promised
from jax_ext._spec.errors import CollectiveError

# For the processes of the last peer to end, once a new one has come.
_DEPARTURE_SECONDS = 5.0


class Peer:
    """The other job of one link. `buffer` has the listener's options, and is None in the caller."""

    def __init__(
        self, side: int, layout: KVLayout, buffer: Any, timeout: float, *, is_tcp: bool
    ) -> None:
        self._side, self._layout, self._buffer = side, layout, buffer
        self._timeout, self._is_tcp = timeout, is_tcp
        self._memory = Memory()
        self._name = ""  # Of the shared memory, from the first rendezvous.

    def offer(self, state: LinkState | None = None) -> dict[str, Any]:
        return {
            "side": self._side,
            "description": self._layout._description,
            "buffer": self._buffer,
            "survives": state and {"uses_nixl": state.uses_nixl, "memory": self._name},
        }

    def join(self, other: OtherJob, state: LinkState | None = None) -> LinkState:
        """Makes the link, or with `state` mends it."""
        try:
            with other.team.all_or_none():
                config = self._config(other, state)
                survivors = list(
                    filter(None, (job["survives"] for job in (self.offer(state), other.offer)))
                )
                shares = self._shares(other, survivors)
            made = self._share(other, config, state) if shares else None
            if made and other.line:
                other.line.close()
            made = made or self._use_nixl(other, config, state)
        except BaseException as error:
            if other.line:
                other.line.close(str(error) or type(error).__name__)
            raise
        self._buffer = config.buffer
        if not state:
            members = made.sides[self._side].group.members
            members.after_close.append(self._memory.handles.clear)
            markers.prepare(list(members.by_device), members.lone)  # A reset compiles nothing.
        return made

    def _config(self, other: OtherJob, state: LinkState | None) -> LinkConfig:
        side, offer = self._side, other.offer
        if offer["side"] == side:
            raise ValueError(
                f"both jobs gave their layout as the {SIDE_NAMES[side]}. "
                f"One must pass {SIDE_NAMES[1 - side]}."
            )
        if self._buffer and offer["buffer"] and self._buffer != offer["buffer"]:
            name = next(
                name for name in self._buffer if self._buffer[name] != offer["buffer"][name]
            )
            raise ValueError(
                f"a link that is being reset keeps its {name}, but this job has "
                f"{self._buffer[name]!r} and the other {offer['buffer'][name]!r}."
            )
        if state and str(before := state.config.side(1 - side)) != str(offer["description"]):
            raise ValueError(
                f"a link that is being reset needs a {SIDE_NAMES[1 - side]} with the same layout "
                f"as the last, but {_difference(before, offer['description'])}."
            )
        described = {side: self._layout._description, 1 - side: offer["description"]}
        buffer = self._buffer or offer["buffer"]
        return LinkConfig(
            described[SOURCE], described[TARGET], timeout=self._timeout, **buffer
        ).checked()

    def _shares(self, other: OtherJob, survivors: list[dict[str, Any]]) -> bool:
        """Whether to try shared memory. A survivor cannot change its transport."""
        if all(each["uses_nixl"] for each in survivors):
            return other.is_near and not survivors
        if any(each != survivors[0] for each in survivors):
            raise CollectiveError(
                "both jobs are resetting a link, but not the same one. Close one of the two, and "
                "call connect_kv or accept in its job."
            )
        if not other.is_near:
            raise CollectiveError(
                "a link that shares memory is being reset, but the other job is on another host. "
                "Start it on this one, or close the link and make a new one."
            )
        return True

    def _share(
        self, other: OtherJob, config: LinkConfig, state: LinkState | None
    ) -> LinkState | None:
        """None if the jobs cannot share memory, and may use NIXL."""
        team, side, theirs = other.team, self._side, other.offer["survives"]
        devices = {side: self._layout._devices, 1 - side: other.devices}
        keeps = bool(state if side == TARGET else theirs)
        if state:
            assert state.team
            with team.all_or_none():
                if not theirs:
                    _require_departed(state.team)
                    self._hand_over(team)
                    warn_unless_promised(team, users_of(devices))
                    team.gather()  # The new peer has its groups.
            state.team.replace_with(team)
            directory = state.open_directory()
            try:
                with state.team.all_or_none():
                    state.reopen(keeps=keeps)
            except BaseException:
                directory.mark(1 - side, Presence.LOST)
                raise
            report_deaths(state.team, directory, devices)
            return state
        try:
            with team.all_or_none():
                self._name = (
                    theirs["memory"] if theirs else min(team.gather(secrets.token_hex()).values())
                )
                if theirs:
                    self._hand_over(team)
                made = LinkState(config, {side: self._layout}, devices, team, self._memory)
        except BaseException as reason:
            self._memory.handles.clear()
            if not isinstance(reason, Unreachable):
                raise
            if theirs or not self._is_tcp:
                raise cannot_share(reason) from None
            return None
        if theirs:
            with _closing_on_error(made), team.all_or_none():
                made.reopen(keeps=keeps)
        return made

    def _hand_over(self, team: ProcessTeam) -> None:
        """From the survivor's first process to each of the new job's."""
        handles = self._memory.handles
        is_giver = bool(handles) and team.me == min(team.neighbours, key=lambda p: p[::-1])
        listed = [(nbytes, h if isinstance(h, str) else None) for nbytes, h in handles]
        given = Message(listed, [h for _, h in handles if isinstance(h, Descriptor)])
        offers = team.trade(lambda to: given if is_giver and to.foreign else Message(None))
        for body, descriptors in offers.values():
            if body:
                rest = iter(descriptors)
                handles += [(nbytes, fabric or next(rest)) for nbytes, fabric in body]

    def _use_nixl(self, other: OtherJob, config: LinkConfig, state: LinkState | None) -> LinkState:
        """The process that has the jobs' connection drives NIXL for its whole job."""
        team, line, side, devices = other.team, other.line, self._side, self._layout._devices
        if other.is_near:
            team.close()
            team = rendezvous(devices, config.timeout, "a link to another host")
        if state:
            with contextlib.closing(team), team.all_or_none():
                _connect(state, team, line)
            return state
        with team.all_or_none():
            if config.host_capacity:
                raise ValueError(
                    f"host_capacity is {config.host_capacity}, but the jobs cannot share memory. "
                    "Leave it out."
                )
            if line:
                import_nixl()
            made = LinkState(config, {side: self._layout}, {side: devices}, team)
        with _closing_on_error(made), team.all_or_none():
            directory = made.open_directory()
            regions = regions_of(made.buffers, line and directory.device, team)
            if line:
                made.nixl = NixlTransport(side, config, made.plan.slot_bytes, directory, regions)
                made.sides[side].group.members.after_close.append(made.nixl.close)
            _connect(made, team, line)
        return made


def _connect(state: LinkState, team: ProcessTeam, line: TcpChannel | None) -> None:
    state.open_directory()
    rate = state.nixl.connect(line) if state.nixl and line else 0.0
    state.rate = max(team.gather(rate, 4 * team.timeout).values())


@contextlib.contextmanager
def _closing_on_error(state: LinkState) -> Iterator[None]:
    try:
        yield
    except BaseException:
        state.abort()
        state.close()
        raise


def _require_departed(team: ProcessTeam) -> None:
    """A process that was only stalled could wake up, and write to slots that are in use again."""
    if staying := team.await_other_job_to_leave(Deadline(_DEPARTURE_SECONDS)):
        raise CollectiveError(
            f"a new peer has come, but {staying} still has the link's memory. End that process, or "
            "have it close the link, and then reset the link again."
        )


def _difference(before: Any, now: Any) -> str:
    pairs = [(f"its {key}", before[key], now[key]) for key in ("ranks", "replicas")]
    pairs += [("its number of leaves", len(before["leaves"]), len(now["leaves"]))]
    pairs += [
        (f"the {key} of {old['name']}", old[key], new[key])
        for old, new in zip(before["leaves"], now["leaves"], strict=False)
        for key in old
    ]
    what, old, new = next(pair for pair in pairs if str(pair[1]) != str(pair[2]))
    return f"{what} was {old} and is now {new}"
