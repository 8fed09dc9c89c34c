"""One process's part in a link: its set-up, its health, and what the host does to its requests."""

import contextlib
import threading
from collections.abc import Callable, Sequence

from jax_ext._kv.config import LinkConfig
from jax_ext._kv.directory import SIDE_NAMES, SOURCE, TARGET, Directory, Presence
from jax_ext._kv.endpoint import Endpoint
from jax_ext._kv.layout import KVLayout
from jax_ext._kv.network.proxy import PATIENCE_SECONDS
from jax_ext._kv.network.transport import NixlTransport
from jax_ext._kv.plan import plan_link
from jax_ext._kv.wiring import Buffer, Devices, Memory, wire
from jax_ext._setup.gates import check_gates
from jax_ext._setup.members import close_together, others_than
from jax_ext._setup.processes import ProcessTeam
from jax_ext._setup.waits import keeps_waiting
from jax_ext._spec.errors import CollectiveError

# A reset often follows a stall that was longer than the link's timeout.
_RESET_SECONDS = 60.0
_REMEDY = "Call reset(), or close the link."


class LinkState:
    """The arguments are those of `wire`.

    Attributes:
      team: every process that shares the link's memory.
      nixl: in a link between hosts, in the job's first process.
      rejoin: in a link between jobs, meets the other job again within so many seconds.
    """

    def __init__(
        self,
        config: LinkConfig,
        layouts: dict[int, KVLayout],
        devices: Devices,
        team: ProcessTeam | None = None,
        memory: Memory | None = None,
    ) -> None:
        self.config, self.plan = config, plan_link(config.source, config.target, config.mode)
        directory, groups, self.team, self._releasers, buffers = wire(
            config, self.plan, layouts, devices, team, memory
        )
        self.directory: Directory | None = directory
        self.buffers: Sequence[Buffer] = buffers if len(devices) == 1 else ()
        self.uses_nixl = len(devices) == 1
        self.sides = {
            side: Endpoint(side, layouts[side], group, config, self.plan, directory, self.uses_nixl)
            for side, group in groups.items()
            if directory
        }
        for group in groups.values():
            group.belongs_to(self)
        self.nixl: NixlTransport | None = None
        self.rate: float | None = None
        self.rejoin: Callable[[LinkState, float], None] | None = None
        self._resetting = threading.Lock()

    @property
    def is_closed(self) -> bool:
        return self.directory is None or any(s.group.members.closed for s in self.sides.values())

    def open_directory(self) -> Directory:
        directory = self.directory
        if directory is None or self.is_closed:
            raise CollectiveError("the link is closed")
        return directory

    def forget(self, request: int, queue: int, *, cancel: bool) -> bool:
        """`release` or `cancel`. True in every process that calls it if a request was dropped."""
        self.open_directory()
        side = self.sides.get(self._releasers[0])
        dropped = bool(side and self._forget_on(side, request, queue, cancel))
        if len(self._releasers) > 1:
            assert self.team
            return any(self._gather(self.team, dropped))
        return dropped

    def _forget_on(self, side: Endpoint, request: int, queue: int, cancel: bool) -> bool:
        if SOURCE in self.sides:
            source = self.sides[SOURCE].group.members
            # Other threads' queues on such a device may hold a waiting receive too.
            source.drain(keeps_waiting(others_than([source], on=source.lone)))
        if TARGET in self.sides:
            self.sides[TARGET].receipts.await_those_of(request)
        members = side.group.members
        # One replica or one thread acts for all, so other processes' calls need ordering too.
        meets = side.group.spans_processes and (side.replicas > 1 or self.uses_nixl)
        if meets or self.uses_nixl:
            members.drain(lambda: False)
        if meets:
            members.team.gather()
        if self.uses_nixl:
            dropped = bool(self.nixl and self.nixl.proxy.forget(queue, request, cancel))
        else:
            answer = side.release(request, queue, cancel)
            if answer is None:
                self.check()
            dropped = bool(answer)
        return any(self._gather(members.team, dropped)) if meets else dropped

    def _gather(self, team: ProcessTeam, value: bool) -> list[bool]:
        return list(team.gather(value, team.timeout + PATIENCE_SECONDS).values())

    def check(self) -> None:
        directory = self.open_directory()
        try:
            self._check(directory)
        except CollectiveError:
            if self.nixl:
                self.nixl.is_excused = True
            raise
        if source := self.sides.get(SOURCE):
            check_gates(source.group)

    def _check(self, directory: Directory) -> None:
        for side in self.sides.values():
            try:
                side.group.check()
            except CollectiveError as error:
                self.open_directory()
                raise CollectiveError(f"{str(error).rpartition('. ')[0]}. {_REMEDY}") from None
        for index, name in enumerate(SIDE_NAMES):
            if (presence := directory.presence(index)) != Presence.HERE:
                what = "has closed" if presence == Presence.CLOSED else "stopped answering"
                if presence == Presence.LOST and self.nixl and self.nixl.proxy.failure:
                    what += f" ({self.nixl.proxy.failure})"
                raise CollectiveError(f"the link's {name} {what}. {_REMEDY}")

    def reset(self, wait: float) -> None:
        with self._resetting:
            directory = self.open_directory()
            assert self.team
            own_job = next(iter(self.sides.values())).group.members.team
            team = own_job if self.rejoin else self.team
            seconds = max(team.timeout, _RESET_SECONDS)
            if not any(team.gather(self._mark_if_broken(directory), seconds).values()):
                return
            if self.nixl:
                self.nixl.is_excused = True
                self.nixl.proxy.stop()
            for side in self.sides.values():
                side.group.members.reset()
                side.group.members.drain(lambda: False)
            if self.rejoin:
                self.rejoin(self, wait)
            else:
                self.reopen(keeps=True)

    def _mark_if_broken(self, directory: Directory) -> bool:
        """Looks for failures that the status page does not show yet. The marks end every wait."""
        assert self.team
        for index, side in self.sides.items():
            if side.group.members.failures():
                directory.mark(index, Presence.LOST)
            if self.team.has_lost_other_job() or (self.nixl and not self.nixl.proxy.is_answered()):
                directory.mark_if_here(1 - index, Presence.LOST)
        return any(directory.presence(side) != Presence.HERE for side in range(2))

    def reopen(self, *, keeps: bool) -> None:
        """For sides that share memory. Every process of the team calls it."""
        assert self.team
        directory, seconds = self.open_directory(), max(self.team.timeout, _RESET_SECONDS)
        self.team.gather(timeout=seconds)
        if 0 in directory.led.get(SOURCE, ()):
            directory.repair(keeps=keeps)
            directory.reopen()
        self.team.gather(timeout=seconds)

    def abort(self) -> None:
        for side in self.sides.values():
            side.group.members.interrupt()
        if nixl := self.nixl:
            nixl.is_excused = True
            nixl.abort()

    def close(self) -> None:
        nixl, self.directory, self.nixl, self.buffers = self.nixl, None, None, ()
        with nixl.raising_losses() if nixl else contextlib.nullcontext():
            close_together(*(side.group.members for side in self.sides.values()))
