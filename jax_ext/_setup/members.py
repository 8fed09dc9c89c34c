"""A group's native members in this process, from set-up to their end.

The devices' queues own a call from its dispatch on, whatever becomes of its results. So `reset` and
`close` are markers in those queues, and the memory is freed when the last marker has run. A caller
waits for that, unless a kernel of another group is waiting: that may hold the queue for a whole
timeout, and may be waiting for this very caller.
"""

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

from jax_ext import _runtime
from jax_ext._runtime import Failure, JaxDevice, Member
from jax_ext._setup import markers
from jax_ext._setup.failures import CLOSE, RESET
from jax_ext._setup.processes import ProcessTeam
from jax_ext._setup.tasks import Task
from jax_ext._setup.waits import Selection, is_waiting, keeps_waiting
from jax_ext._spec.errors import CollectiveError

# A reset often follows a stall longer than the timeout, and a death is seen at once anyway.
_RESET_SECONDS = 60.0
# The collector may run on any thread, with any lock held.
_COLLECTOR_SECONDS = 1.0
# A peer's call that has waited this long for a process in `reset` is not another thread's.
_UNJOINED_SECONDS = 1.0

_living: set["Members"] = set()  # Until their memory is freed.
_put_off: list[Task] = []  # By `between_waits`. An exit waits for them.


class Members:
    """Every method may be called from any thread.

    Attributes:
      lone: the CPU devices that can be a program's only local one.
      reported: the present failure has been raised.
      last_failures: the failures that the members had when they closed.
      explain: gives the error of a device's failure. None unless such errors are raised.
      before_close, after_close: callbacks, each run once however the group ends.
      at_exit: callbacks that end its waits, which could hold up another group's closing.
    """

    def __init__(self, team: ProcessTeam) -> None:
        self.team, self.key, self.closed = team, 0, False
        self.by_device: dict[JaxDevice, Member] = {}
        self.ranks: dict[JaxDevice, int] = {}
        self.lone: list[JaxDevice] = []
        self.reported = False
        self.last_failures: dict[JaxDevice, Failure] = {}
        self.explain: Callable[..., CollectiveError] | None = None
        self.before_close: list[Callable[[], object]] = []
        self.after_close: list[Callable[[], object]] = []
        self.at_exit: list[Callable[[], object]] = []
        self._changing = threading.RLock()  # Held by a reset or a close, and by nothing else.
        self._reset: Any = None  # The result of the last reset's marker.
        _living.add(self)

    def is_resetting(self) -> bool:
        """Whether a reset is queued, and has yet to run."""
        return (reset := self._reset) is not None and not markers.has_run(reset)

    def failures(self) -> dict[JaxDevice, Failure]:
        """None that a queued reset is about to clear."""
        if self.is_resetting():
            return {}
        return {d: failure for d, each in self.by_device.items() if (failure := each.failure())}

    def drain(self, gives_up: Callable[[], bool]) -> bool:
        """Waits for the calls that are queued. False if it gave up."""
        return not _runtime.has_sites(self.key) or Task(self._await_queued).wait(gives_up)

    def reset(self) -> None:
        """Calls that are well are left alone, since other threads may be making more."""
        if not self.team.alone:
            return self._reset_with_team()
        theirs, ours = keeps_waiting(others_than([self])), self.by_device.values
        is_needed = bool(self.failures())
        if not is_needed and not self.drain(theirs):
            # A queued call may yet fail. But on a GPU the marker joins the devices' queues, and
            # so could hold back the very call that the other group waits for.
            is_needed = is_waiting(ours) or all(d.platform == "cpu" for d in self.by_device)
        with self._changing:
            self.require_open()
            if not is_needed and not self.failures():
                return None
            self._reset = reset = markers.enqueue("reset", list(self.by_device), self.key)
            self.reported = False
        Task(reset.block_until_ready).wait(keeps_waiting(others_than([self])))
        return None

    def _reset_with_team(self) -> None:
        """No buffer is cleared while a peer may write to it, nor written before it is clear."""
        gather = functools.partial(self.team.gather, timeout=max(self.team.timeout, _RESET_SECONDS))
        with self._changing:
            self.require_open()
            self._await_queued()
            try:
                with self._refusing_calls() as refused:
                    gather()
                if any(gather(bool(refused or self.failures())).values()):
                    for member in self.by_device.values():
                        member.reset()
                    self.reported = False
                    gather()
            except BaseException as error:
                # Some buffers may be clear and others not, so no call may run again.
                self.finish_closing(str(error) or type(error).__name__)
                raise

    @contextlib.contextmanager
    def _refusing_calls(self) -> Iterator[list[Member]]:
        """Meanwhile, a peer's call that no thread here joins fails before its timeout.

        Gives the members that have refused one.
        """
        members, refused, over = list(self.by_device.values()), [], threading.Event()

        def watch() -> None:
            awaited: dict[Member, int | None] = {}
            while not over.wait(_UNJOINED_SECONDS):
                before, awaited = awaited, {each: each.awaited_epoch() for each in members}
                for member, epoch in awaited.items():
                    if epoch is not None and epoch == before.get(member):
                        member.announce(RESET)
                        refused.append(member)

        watcher = Task(watch, if_exiting=lambda: None)
        try:
            yield refused
        finally:
            over.set()
            watcher.wait(lambda: False)

    def interrupt(self) -> None:
        """Fails every call that waits for long, from now on."""
        for device, member in self.by_device.items():
            member.stop(self.ranks[device])

    def require_open(self) -> None:
        if self.closed:
            raise CollectiveError("the workspace is closed")

    def take_unreported(self) -> CollectiveError | None:
        """After closing, a failure that nothing has raised. It then counts as raised."""
        if self.reported or not self.last_failures or not self.explain:
            return None
        self.reported = True
        return self.explain(*next(iter(self.last_failures.items())), closed=True)

    def close_unasked(self) -> None:
        """For the collector and the exit, where there is nobody to raise to."""
        self.finish_closing()
        if error := self.take_unreported():
            print(f"jax_ext: {error}", file=sys.stderr, flush=True)

    def abandon(self) -> None:
        """For the collector. A queued receive may still get its request, unlike after `close`."""

        def finish() -> None:
            if self.before_close and _runtime.has_sites(self.key):
                self._await_queued()
            self.close_unasked()

        if not self.closed:
            self.closed, deadline = True, time.monotonic() + _COLLECTOR_SECONDS
            Task(finish).wait(lambda: time.monotonic() > deadline)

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
                self.last_failures |= self.failures()
                if not error:
                    for member in self.by_device.values():
                        member.announce(CLOSE)
            finally:
                self.team.close(error)
            while self.after_close:
                self.after_close.pop(0)()
            members, self.by_device, self.at_exit = self.by_device, {}, []
            for member in members.values():
                member.release()
            _living.discard(self)

    def _end_calls(self) -> None:
        # A failed workspace holds back sends (see `gates`) until a marker closes it.
        if self._reset is not None or self.failures() or not _runtime.hide_if_unused(self.key):
            self._await_queued("close")

    def _await_queued(self, step: markers.MarkerStep = "pass") -> None:
        members = self.by_device
        for device in self.lone:
            markers.await_lone_programs(device)
        for device in set(self.lone) & set(members):
            members[device].drain()
        if members:
            markers.enqueue(step, list(members), self.key).block_until_ready()


def close_together(*together: Members, error: str | None = None) -> None:
    """Closes these in order. If it is interrupted, the closing goes on."""

    def finish() -> None:
        for members in together:
            members.finish_closing(error)

    for members in together:
        members.closed = True
    if _living.intersection(together):
        Task(finish).wait(keeps_waiting(others_than(together)))
    free_pinned_memory()


def free_pinned_memory() -> None:
    """Of closed links. That would wait for every kernel, so it is put off while one is waiting."""
    if _runtime.has_set_aside() and not is_waiting(others_than(())):
        Task(_runtime.free_set_aside).wait(keeps_waiting(others_than(())))


def between_waits(work: Callable[[], object]) -> None:
    """For work that may wait for every kernel. While one is waiting, it is left to a thread."""

    def when_none_waits() -> None:
        while is_waiting(others_than(())):
            pass
        work()

    _put_off.append(task := Task(when_none_waits))
    if task.wait(keeps_waiting(others_than(()))):
        _put_off.remove(task)


def others_than(ours: Collection[Members], on: Collection[JaxDevice] | None = None) -> Selection:
    """The members of every other group, or those `on` some devices."""
    return lambda: [
        member
        for members in list(_living)
        if members not in ours
        for device, member in members.by_device.items()
        if on is None or device in on
    ]


@atexit.register
def _close_all() -> None:
    everything = list(_living)
    for members in everything:
        members.closed = True
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            members.interrupt()
        for end_waits in members.at_exit:
            end_waits()
    with contextlib.ExitStack() as stack:  # An error in one does not spare the others.
        stack.callback(_runtime.retire_marker_hooks)
        for members in everything:
            stack.callback(members.close_unasked)
    for task in list(_put_off):
        task.wait(lambda: False)


def _disown() -> None:
    """A forked child has none of the memory, threads or sockets, and no say in their end."""
    _put_off.clear()
    while _living:
        members = _living.pop()
        members.closed, members.by_device = True, {}


os.register_at_fork(after_in_child=_disown)
