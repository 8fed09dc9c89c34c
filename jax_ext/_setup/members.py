"""A group's native members in this process, from set-up to their end.

The devices' queues own a call from its dispatch on, whatever becomes of its results. So `reset` and
`close` are markers in those queues, and the memory is freed when the last marker has run. A caller
waits for that, unless a kernel of another group is waiting: that may hold the queue for a whole
timeout, and may be waiting for this very caller.
"""

import atexit
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

from jax_ext import _runtime
from jax_ext._runtime import Failure, JaxDevice, Member
from jax_ext._setup import markers
from jax_ext._setup.failures import CLOSE, RESET
from jax_ext._setup.processes import ProcessTeam
from jax_ext._setup.tasks import Task
from jax_ext._spec.errors import CollectiveError

# A reset often follows a stall longer than the timeout, and a death is seen at once anyway.
_RESET_SECONDS = 60.0
# The collector may run on any thread, with any lock held.
_COLLECTOR_SECONDS = 1.0
# A kernel that waits shows it more often than this.
_PULSE_SECONDS = 0.05

_living: set["Members"] = set()  # Until their memory is freed.


class Members:
    """Every method may be called from any thread.

    Attributes:
      lone: the CPU devices that can be a program's only local one.
      before_close, after_close: callbacks, each run once however the group ends.
    """

    def __init__(self, team: ProcessTeam) -> None:
        self.team, self.key, self.closed = team, 0, False
        self.by_device: dict[JaxDevice, Member] = {}
        self.ranks: dict[JaxDevice, int] = {}
        self.lone: list[JaxDevice] = []
        self.before_close: list[Callable[[], object]] = []
        self.after_close: list[Callable[[], object]] = []
        self._changing = threading.RLock()  # Held by a reset or a close, and by nothing else.
        self._reset: Any = None  # The result of the last reset's marker.
        _living.add(self)

    def failures(self) -> dict[JaxDevice, Failure]:
        """None that a queued reset is about to clear."""
        if (reset := self._reset) is not None and not reset.is_ready():
            return {}
        return {d: failure for d, each in self.by_device.items() if (failure := each.failure())}

    def drain(self) -> None:
        """Waits for the calls that are queued."""
        if self.by_device and _runtime.has_sites(self.key):
            Task(self._await_queued).wait(_another_waits([self]))

    def reset(self) -> None:
        if not self.team.alone:
            return self._reset_with_team()
        if not self.failures():
            self.drain()
        with self._changing:
            self.require_open()
            if not self.failures():
                return None
            self._reset = reset = markers.enqueue("reset", list(self.by_device), self.key)
        return Task(reset.block_until_ready).wait(_another_waits([self]))

    def _reset_with_team(self) -> None:
        """No buffer is cleared while a peer may write to it, nor written before it is clear."""
        patience = max(self.team.timeout, _RESET_SECONDS)
        with self._changing:
            self.require_open()
            self._await_queued()
            try:
                self._announce(RESET)
                self.team.gather(timeout=patience)
                for member in self.by_device.values():
                    member.reset()
                self.team.gather(timeout=patience)
            except BaseException as error:
                # Some buffers may be clear and others not, so no call may run again.
                self.finish_closing(str(error) or type(error).__name__)
                raise

    def interrupt(self) -> None:
        """Fails every call that waits for long, from now on."""
        for device, member in self.by_device.items():
            member.stop(self.ranks[device])

    def require_open(self) -> None:
        if self.closed:
            raise CollectiveError("the workspace is closed")

    def abandon(self) -> None:
        """For the collector."""
        if not self.closed:
            self.closed, deadline = True, time.monotonic() + _COLLECTOR_SECONDS
            Task(self.finish_closing).wait(lambda: time.monotonic() > deadline)

    def finish_closing(self, error: str | None = None) -> None:
        """Waits for no other process: a peer's own mapping keeps a buffer alive for it."""
        self.closed = True
        if self not in _living:
            return
        with self._changing:
            while self.before_close:
                self.before_close.pop(0)()
            try:
                self._end_calls()
                if not error:
                    self._announce(CLOSE)
            finally:
                self.team.close(error)
            while self.after_close:
                self.after_close.pop(0)()
            members, self.by_device = self.by_device, {}
            for member in members.values():
                member.release()
            _living.discard(self)

    def _end_calls(self) -> None:
        if self._reset is not None:
            self._reset.block_until_ready()
        if self.by_device and not _runtime.hide_if_unused(self.key):
            self._await_queued("close")

    def _await_queued(self, step: markers.MarkerStep = "pass") -> None:
        members = self.by_device
        for device in self.lone:
            markers.await_lone_programs(device)
        for device in set(self.lone) & set(members):
            members[device].drain()
        if members:
            markers.enqueue(step, list(members), self.key).block_until_ready()

    def _announce(self, step: int) -> None:
        for member in self.by_device.values():
            member.announce(step)


def close_together(*together: Members, error: str | None = None) -> None:
    """Closes these in order. If it is interrupted, the closing goes on."""

    def finish() -> None:
        for members in together:
            members.finish_closing(error)

    for members in together:
        members.closed = True
    if _living.intersection(together):
        Task(finish).wait(_another_waits(together))
    free_pinned_memory()


def free_pinned_memory() -> None:
    """Of closed links. That would wait for every kernel, so it is put off while one is waiting."""
    if not _runtime.has_set_aside():
        return
    if before := _pulses(()):
        time.sleep(_PULSE_SECONDS)
    if _pulses(()) == before:
        Task(_runtime.free_set_aside).wait(_another_waits(()))


def _pulses(ours: Collection[Members]) -> list[int]:
    """They change for as long as a kernel of another group is waiting."""
    others = (members for members in list(_living) if members not in ours)
    return [member.waited_at for members in others for member in members.by_device.values()]


def _another_waits(ours: Collection[Members]) -> Callable[[], bool]:
    """For `Task.wait`: whether another group has been waiting at each of the last few polls."""
    seen = [set(_pulses(ours))]

    def has_lasted() -> bool:
        seen[:] = *seen[-4:], set(_pulses(ours))
        return len(seen) == 5 and all(now - then for then, now in itertools.pairwise(seen))

    return has_lasted


@atexit.register
def _close_all() -> None:
    everything = list(_living)
    for members in everything:
        members.closed = True
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            members.interrupt()
    # A receive that waits would hold up the others, until its link's closing ends it.
    for members in sorted(everything, key=lambda members: not members.before_close):
        members.finish_closing()


def _disown() -> None:
    """A forked child has none of the memory, threads or sockets, and no say in their end."""
    while _living:
        members = _living.pop()
        members.closed, members.by_device = True, {}


os.register_at_fork(after_in_child=_disown)
