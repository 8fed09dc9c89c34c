"""Which kernels are in a long wait. Each shows that in its rank's mailbox, every few ms."""

import itertools
import time
from collections.abc import Callable, Iterable

from jax_ext._runtime import Member

Selection = Callable[[], Iterable[Member]]

_PULSE_SECONDS = 0.05


def _pulses(members: Selection) -> set[int]:
    return {member.waited_at for member in members()}


def is_waiting(members: Selection) -> bool:
    """It takes a moment, unless there are no members."""
    if before := _pulses(members):
        time.sleep(_PULSE_SECONDS)
    return not _pulses(members) <= before


def keeps_waiting(members: Selection) -> Callable[[], bool]:
    """For `Task.wait`: whether one of them has been waiting at each of the last few polls."""
    seen = [_pulses(members)]

    def has_lasted() -> bool:
        seen[:] = *seen[-4:], _pulses(members)
        return len(seen) == 5 and all(now - then for then, now in itertools.pairwise(seen))

    return has_lasted
