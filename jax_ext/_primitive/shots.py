"""The choice between one-shot and two-shot. Both give the same bits."""

from jax_ext._primitive.workspace import require_room
from jax_ext._runtime import AllReduce
from jax_ext._setup.group import Group

# Two-shot waits for the link twice, so it must save at least these many bytes a rank.
_SECOND_WAIT_BYTES = 256 << 10


def _bytes_sent(shots: int, ranks: int, nbytes: int) -> int:
    return (ranks - 1) * nbytes if shots == 1 else 2 * (ranks - 1) * nbytes // ranks


def shots_for(ranks: int, nbytes: int) -> int:
    saved = _bytes_sent(1, ranks, nbytes) - _bytes_sent(2, ranks, nbytes)
    return 2 if saved > _SECOND_WAIT_BYTES else 1


def link_bytes(ranks: int, nbytes: int) -> int:
    """The data that one rank sends for a message of `nbytes`."""
    return _bytes_sent(shots_for(ranks, nbytes), ranks, nbytes)


def require_row_fits(op: str, group: Group, shots: int, row_bytes: int) -> None:
    require_room(op, group, words=AllReduce.bytes_for_row(group.size, shots == 2, row_bytes))
