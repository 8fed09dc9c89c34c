"""Measures the size of message from which two-shot is faster than one-shot."""

from collections.abc import Callable, Sequence

from jax.sharding import Mesh

import jax_ext as jx
from jax_ext._commands.ranks import AXIS
from jax_ext._primitive.shots import default_one_shot_bytes

# Microseconds for a call on this workspace, with so many rows.
Timer = Callable[[jx.Workspace, int], float]


def measure(mesh: Mesh, time: Timer, rows: Sequence[int], row_bytes: int) -> dict[int, list[float]]:
    """For each size of message, the times of one shot and of two."""
    times: dict[int, list[float]] = {count * row_bytes: [] for count in rows}
    for most in max(times), 0:
        with jx.Workspace(mesh, AXIS, transport="peer", one_shot_bytes=most) as ws:
            for count in rows:
                times[count * row_bytes].append(time(ws, count))
            ws.check()
    return times


def best(times: dict[int, list[float]]) -> int:
    """The `one_shot_bytes` that loses least over all sizes, so that no one noisy pair decides."""

    def loss(most: int) -> float:
        return sum(pair[size > most] / min(pair) for size, pair in times.items())

    return min([0, *times], key=loss)


def advice(ranks: int, times: dict[int, list[float]]) -> str:
    most = best(times)
    found = f"up to {most} bytes" if most else "at no size"
    return (
        f"One shot is faster {found}{', the largest size tried' * (most == max(times))}. The "
        f"default threshold is {default_one_shot_bytes(ranks):.0f} bytes.\n"
        f"To use what was measured: jx.Workspace(..., one_shot_bytes={most})"
    )
