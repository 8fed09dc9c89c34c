"""Channels between the hosts of one job, through the key-value store of `jax.distributed`."""

import contextlib
import itertools
import time

from jax.errors import JaxRuntimeError

from jax_ext._compat import coordinator
from jax_ext._setup.processes.message import (
    Deadline,
    Message,
    decode,
    encode,
    encode_goodbye,
)

_LONGEST_PAUSE_SECONDS = 0.05


def post(key: str, data: bytes) -> None:
    coordinator().key_value_set_bytes(f"jax_ext/{key}", data, allow_overwrite=True)


def take(key: str, deadline: Deadline) -> Message:
    """Waits for a message and removes it. It polls, because Ctrl-C cannot end the store's wait."""
    pause = 1e-3
    while True:
        try:
            data = coordinator().key_value_try_get_bytes(f"jax_ext/{key}")
            break
        except JaxRuntimeError as error:
            if "NOT_FOUND" not in str(error):
                raise
        if deadline.passed:
            raise TimeoutError
        time.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
    withdraw(key)
    return Message(decode(data))


def withdraw(key: str) -> None:
    """Removes a key, and all under it."""
    with contextlib.suppress(JaxRuntimeError):
        coordinator().key_value_delete(f"jax_ext/{key}")


class StoreChannel:
    """It carries no descriptors, and cannot tell a dead peer from a slow one."""

    def __init__(self, own_name: str, other_name: str) -> None:
        self._outgoing = (f"{other_name}/{own_name}/{i}" for i in itertools.count())
        self._incoming = (f"{own_name}/{other_name}/{i}" for i in itertools.count())

    def send(self, message: Message, deadline: Deadline) -> None:
        assert not message.descriptors
        post(next(self._outgoing), encode(message.body))

    def receive(self, deadline: Deadline) -> Message:
        return take(next(self._incoming), deadline)

    def close(self, error: str | None = None) -> None:
        if error:
            with contextlib.suppress(JaxRuntimeError):
                post(next(self._outgoing), encode_goodbye(error))
