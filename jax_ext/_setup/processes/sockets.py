"""Channels between the processes of one user on one host.

They are Unix sockets in Linux's abstract namespace, so nothing is left behind by a kill. Such a
name has no permissions: each end asks the kernel who the other is.
"""

import contextlib
import hashlib
import os
import queue
import select
import socket
import struct
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from jax_ext._setup.processes.message import (
    ChannelClosed,
    Deadline,
    Descriptor,
    Message,
    decode,
    encode,
    encode_goodbye,
    require_small,
)

_LENGTH = struct.Struct("<I")
_CREDENTIALS = struct.Struct("iII")
_MAX_DESCRIPTORS = 253  # Linux's limit for one message.
GREETING_SECONDS = 5.0

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _disown() -> None:
    """A forked child's copy of a socket would hide its parent's death, and keep its address."""
    for inherited in _sockets:
        inherited.close()


os.register_at_fork(after_in_child=_disown)


def own(connection: socket.socket) -> socket.socket:
    """Keeps it from a forked child."""
    _sockets.add(connection)
    return connection


def framed(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


class SocketChannel:
    """A thread reads all that arrives, so a sender never blocks and a death is seen at once."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = own(connection)
        self._socket.settimeout(None)
        self._inbox: queue.SimpleQueue[Message | str] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._last_word: Future[bool] = Future()  # Whether it was a goodbye.
        self._died: Future[None] = Future()
        self._reader = threading.Thread(target=self._read_all, name="jax_ext peer", daemon=True)
        self._reader.start()

    def send(self, message: Message, deadline: Deadline) -> None:
        self._write(encode(message.body), deadline, *message.descriptors)

    def receive(self, deadline: Deadline) -> Message:
        try:
            item = self._inbox.get(timeout=deadline.remaining)
        except queue.Empty:
            raise TimeoutError from None
        if isinstance(item, str):
            self._inbox.put(item)
            raise ChannelClosed(item)
        return item

    def on_death(self, callback: Callable[[], None], delay: float) -> None:
        """Calls back `delay` seconds after the other end has gone without a goodbye."""
        closing = self._closing  # A cycle through self would keep the callback's memory mapped.

        def notify(_: object) -> None:
            if not closing.wait(delay):
                callback()

        self._died.add_done_callback(notify)

    def has_died(self) -> bool:
        """Whether the other end has gone without a goodbye, even a moment ago."""
        if not self._last_word.done():
            poll = select.poll()
            poll.register(self._socket, select.POLLRDHUP)
            if not poll.poll(0):
                return False
        return not self._last_word.result()

    def await_end(self, deadline: Deadline) -> bool:
        """Until the other end has gone, and `on_death` has called back. False at the deadline."""
        self._reader.join(deadline.remaining)
        return not self._reader.is_alive()

    def close(self, error: str | None = None) -> None:
        if self._closing.is_set():
            return
        self._closing.set()
        self._write(encode_goodbye(error), Deadline(1))
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.join()
        self._socket.close()
        self._inbox = queue.SimpleQueue()  # Closes the descriptors that nobody received.

    def _write(self, data: bytes, deadline: Deadline, *descriptors: Descriptor) -> None:
        # If the other end has gone or stopped, the next `receive` says so.
        with contextlib.suppress(BlockingIOError, ConnectionError):
            self._limit_sends(deadline)
            numbers = [descriptor.number for descriptor in descriptors]
            socket.send_fds(self._socket, [_LENGTH.pack(len(data))], numbers)
            self._socket.sendall(data)

    def _limit_sends(self, deadline: Deadline) -> None:
        limit = struct.pack("ll", *divmod(int(deadline.remaining * 1e6), 10**6))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)

    def _read_all(self) -> None:
        try:
            while True:
                self._inbox.put(self._read())
        except ChannelClosed as goodbye:
            self._inbox.put(str(goodbye))
            self._last_word.set_result(True)
        except (EOFError, OSError, ValueError) as error:
            self._inbox.put(f"is unusable: {error}" if isinstance(error, ValueError) else "died")
            self._last_word.set_result(False)
            self._died.set_result(None)

    def _read(self) -> Message:
        start, numbers, flags, _ = socket.recv_fds(self._socket, 1, _MAX_DESCRIPTORS)
        descriptors = [Descriptor(number) for number in numbers]
        for number in numbers:
            os.set_inheritable(number, False)
        if flags & socket.MSG_CTRUNC:
            raise ValueError("this process has too many open files to take its descriptors")
        (nbytes,) = _LENGTH.unpack(self._fill(start, _LENGTH.size))
        require_small(nbytes)
        return Message(decode(self._fill(b"", nbytes)), descriptors)

    def _fill(self, data: bytes, nbytes: int) -> bytes:
        while len(data) < nbytes:
            if not (more := self._socket.recv(nbytes - len(data))):
                raise EOFError
            data += more
        return data


class Listener:
    """Listens at a name."""

    def __init__(self, name: str) -> None:
        self.name = name
        with contextlib.ExitStack() as stack:
            self._socket = stack.enter_context(own(socket.socket(socket.AF_UNIX)))
            self._socket.bind(_address(name))
            self._socket.listen()
            stack.pop_all()

    def accept(self, deadline: Deadline) -> tuple[SocketChannel, Any]:
        """The next caller and its greeting. Other users, noise and silence are dropped."""
        while True:
            self._socket.settimeout(deadline.remaining)
            connection, _ = self._socket.accept()
            if _user_of(connection) == os.geteuid():
                channel = SocketChannel(connection)
                with contextlib.suppress(ChannelClosed, TimeoutError):
                    patience = Deadline(min(deadline.remaining + 0.1, GREETING_SECONDS))
                    return channel, channel.receive(patience).body
                channel.close()
            connection.close()
            if deadline.passed:
                raise TimeoutError

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Wakes a thread that is in `accept`.
        self._socket.close()


def dial(name: str, greeting: Any, deadline: Deadline) -> SocketChannel | None:
    """A channel to whoever listens at `name` on this host, or None."""
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(deadline.remaining)
        try:
            connection.connect(_address(name))
        except (BlockingIOError, ConnectionRefusedError):
            return None
        if (user := _user_of(connection)) != os.geteuid():
            raise PermissionError(
                f"{name!r} belongs to user {user}. Run every process as one user."
            )
        channel = SocketChannel(connection)
        stack.callback(channel.close)
        channel.send(Message(greeting), deadline)
        stack.pop_all()
    return channel


def _address(name: str) -> str:
    # Processes that differ in JAX_EXT_HOST cannot reach each other, as if on different hosts.
    host = hashlib.blake2b(os.environb.get(b"JAX_EXT_HOST", b""), digest_size=4).hexdigest()
    return f"\0jax_ext/{host}/{name}"


def _user_of(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])
