"""What processes send each other: JSON of a limited size, and on one host file descriptors."""

import json
import os
import time
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

MAX_BYTES = 1 << 20


class Descriptor:
    """Owns a file descriptor, until `close()` or collection."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.close = weakref.finalize(self, os.close, number)
        _descriptors.add(self)


_descriptors: weakref.WeakSet[Descriptor] = weakref.WeakSet()


def _disown() -> None:
    """A forked child's copy of a descriptor would keep its parent's memory allocated."""
    for descriptor in list(_descriptors):
        descriptor.close()


os.register_at_fork(after_in_child=_disown)


class Message(NamedTuple):
    body: Any
    descriptors: Sequence[Descriptor] = ()


class ChannelClosed(Exception):
    """The other end has closed the channel. The text says why."""


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def remaining(self) -> float:
        """Never zero, which to a socket means something else, nor more than a lock accepts."""
        return min(max(self._end - time.monotonic(), 1e-3), 1e6)

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self._end


class Channel(Protocol):
    """Messages to and from one other process, in order."""

    def send(self, message: Message, deadline: Deadline) -> None: ...

    def receive(self, deadline: Deadline) -> Message:
        """Raises `TimeoutError` or `ChannelClosed`."""

    def close(self, error: str | None = None) -> None:
        """Leaves. The other end is told `error`."""


def require_small(nbytes: int) -> None:
    if nbytes > MAX_BYTES:
        raise ValueError(f"a set-up message has {nbytes} bytes, and the limit is {MAX_BYTES}")


def encode(body: Any) -> bytes:
    data = json.dumps({"body": body}).encode()
    require_small(len(data))
    return data


def encode_goodbye(error: str | None) -> bytes:
    return json.dumps({"goodbye": f"failed: {error[:4096]}" if error else "has closed"}).encode()


def decode(data: bytes) -> Any:
    """The body, or `ChannelClosed` for a goodbye, or `ValueError`."""
    require_small(len(data))
    try:
        envelope = json.loads(data)
    except RecursionError:
        envelope = None
    match envelope:
        case {"body": body}:
            return body
        case {"goodbye": str(why)}:
            raise ChannelClosed(why)
    raise ValueError("the message is not one of jax_ext's")
