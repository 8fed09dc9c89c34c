"""The choice between one-shot and two-shot. Both give the same bits.

The model: a wait for the link costs its latency, and a rank's bytes leave at its bandwidth.
"""

import math

from jax_ext._primitive.workspace import require_room
from jax_ext._runtime import AllReduce, region_bytes
from jax_ext._setup.group import Group

# NVLink between H100s.
_LATENCY_SECONDS, _BYTES_A_SECOND = 1.5e-6, 360e9


def default_one_shot_bytes(ranks: int) -> float:
    """The message size at which the bytes that two-shot saves take as long as its second wait."""
    if ranks <= 2:
        return math.inf
    return _LATENCY_SECONDS * _BYTES_A_SECOND / ((ranks - 1) - 2 * (ranks - 1) / ranks)


def shots_for(group: Group, nbytes: int, row_bytes: int = 0) -> int:
    """One-shot needs room for every rank's copy of a row, and between two ranks it always wins."""
    ranks = len(group.hosts[0]) if group.hosts else group.size
    most = default_one_shot_bytes(ranks) if group.one_shot_bytes is None else group.one_shot_bytes
    return 1 if ranks <= 2 or (nbytes <= most and rows_fit(group, 1, row_bytes)) else 2


def link_bytes(group: Group, nbytes: int) -> int:
    """The data that one rank sends for a message of `nbytes`."""
    to_all = (group.size - 1) * nbytes
    return to_all if shots_for(group, nbytes) == 1 else 2 * to_all // group.size


def rows_fit(group: Group, shots: int, row_bytes: int, rows: int = 1) -> bool:
    lamport, _ = region_bytes(group.nbytes)
    return AllReduce.bytes_for_rows(group.size, shots == 2, rows, row_bytes) <= lamport


def require_row_fits(op: str, group: Group, shots: int, row_bytes: int, rows: int = 1) -> None:
    require_room(
        op, group, lamport=AllReduce.bytes_for_rows(group.size, shots == 2, rows, row_bytes)
    )
