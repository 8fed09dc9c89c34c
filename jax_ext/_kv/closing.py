"""The order in which a link's sides close, and when a waiting receive is ended.

Either side's mark on the status page ends such a receive. The target's mark also refuses sends, so
the source's comes first. It normally follows the last queued send, which a receive may be waiting
for. It comes sooner where those sends could be queued behind a wait.

A side is marked once all its replicas have closed. The target is marked sooner if one of them
closes while its receive waits, since nothing else would end that.
"""

import functools
import math
import threading
import time
from collections.abc import Collection

from jax_ext._kv.directory import SOURCE, TARGET, Directory, Presence
from jax_ext._runtime import JaxDevice
from jax_ext._setup.members import Members, others_than
from jax_ext._setup.processes import ProcessTeam
from jax_ext._setup.tasks import POLL_SECONDS, Task
from jax_ext._setup.topology import gpu_of
from jax_ext._setup.waits import is_waiting, keeps_waiting

_SHARED_GPU_SECONDS = 2.0


def plan_closing(directory: Directory, sides: dict[int, Members], team: ProcessTeam) -> None:
    for side, members in sides.items():
        members.after_close += [functools.partial(directory.close, side), team.close]
    if TARGET not in sides:
        return
    source, target = sides.get(SOURCE), sides[TARGET]

    def before_target_closes() -> None:
        if source and source.closed and SOURCE in directory.led:
            source.finish_closing()
        else:
            _end_receives(directory, target)

    target.before_close.append(before_target_closes)
    target.at_exit.append(functools.partial(_end_receives, directory, target))
    if source:
        source.before_close.append(functools.partial(_watch_sends, directory, source, target))


def _end_receives(directory: Directory, target: Members) -> None:
    if len(directory.led.get(TARGET, ())) in (0, len(directory.queues)):
        return directory.close(TARGET)
    # Replicas in other processes go on, unless a receive here has to be ended.
    ended, ours = threading.Event(), target.by_device.values
    target.after_close.append(ended.set)

    def watch() -> None:
        waits = keeps_waiting(ours)
        while not ended.wait(POLL_SECONDS):
            if waits():
                return directory.mark_if_here(TARGET, Presence.CLOSED)
        return None

    def look_once() -> None:
        if is_waiting(ours):
            directory.mark_if_here(TARGET, Presence.CLOSED)

    watcher = Task(watch, if_exiting=look_once)
    target.after_close.append(lambda: watcher.wait(lambda: False))
    return None


def _watch_sends(directory: Directory, source: Members, target: Members) -> None:
    sent, mark = threading.Event(), functools.partial(directory.close, SOURCE)
    source.after_close.append(sent.set)
    deadline = time.monotonic() + _grace(source.by_device, target.by_device)
    held_up = keeps_waiting(others_than([source, target], on=list(source.by_device)))

    def watch() -> None:
        while time.monotonic() < deadline and not held_up():
            if sent.wait(POLL_SECONDS):
                return
        mark()

    watcher = Task(watch, if_exiting=mark)
    source.after_close.append(lambda: watcher.wait(lambda: False))


def _grace(sources: Collection[JaxDevice], targets: Collection[JaxDevice]) -> float:
    """How long queued sends may run before they are taken to be behind the link's own receive."""
    gpus = [set(filter(None, map(gpu_of, devices))) for devices in (sources, targets)]
    # XLA:CPU has one queue for all programs of several devices.
    if set(sources) & set(targets) or (not gpus[0] and min(len(sources), len(targets)) > 1):
        return 0.0
    # Parts of one GPU may share a connection.
    return _SHARED_GPU_SECONDS if gpus[0] & gpus[1] else math.inf
