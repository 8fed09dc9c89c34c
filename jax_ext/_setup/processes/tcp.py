"""Channels over TCP, between two processes that have proved to each other that they hold a key.

1. The listener sends a banner and a random challenge.
2. The caller sends a challenge of its own, and an HMAC of its role and both challenges.
3. If that is right, the listener sends the same for its role. If not, it sends zeros and hangs up.

These have fixed sizes, and nothing else is sent or parsed before them. What follows is not
encrypted or signed.
"""

import contextlib
import hmac
import queue
import secrets
import socket
import threading
from typing import Any

from jax_ext._setup.processes.message import ChannelClosed, Deadline, Descriptor, Message, encode
from jax_ext._setup.processes.sockets import GREETING_SECONDS, SocketChannel, framed, own
from jax_ext._spec.errors import CollectiveError

TcpAddress = tuple[str, int]

_BANNER = b"jax_ext link\r\n"
_BYTES = 32  # Of a challenge, and of a proof.
_PROBE_SECONDS, _LEAST_SILENCE_SECONDS = 2, 10  # A few lost packets must not end a link.
_FLUSH_SECONDS = 1.0
_QUEUE_SECONDS = 0.1
_MOST_UNPROVED = 64  # Callers at once. One more takes the place of the oldest.


class TcpChannel(SocketChannel):
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.own_host: str = connection.getsockname()[0]
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._writer: threading.Thread | None = None
        super().__init__(connection)

    def post(self, message: Message, seconds: float) -> None:
        """`send`, but left to a thread, so it never waits. No `send` may follow.

        The connection ends if the other end takes nothing for so many seconds.
        """
        self._outbox.put(encode(message.body))
        if not self._writer:
            self._writer = threading.Thread(
                target=self._write_all, args=[seconds], name="jax_ext writer", daemon=True
            )
            self._writer.start()

    def close(self, error: str | None = None) -> None:
        if self._writer:
            self._outbox.put(None)
            self._writer.join(_FLUSH_SECONDS)
            if self._writer.is_alive():  # A goodbye could land inside a message.
                _hang_up(self._socket)
                self._writer.join()
        super().close(error)

    def give_up_after(self, seconds: float) -> None:
        """A host that loses its power or its network closes nothing. This has the kernel probe it,
        and end the connection once it has been silent so long. A stopped process's host answers.
        """
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_KEEPIDLE, _PROBE_SECONDS),
            (socket.TCP_KEEPINTVL, _PROBE_SECONDS),
            (socket.TCP_USER_TIMEOUT, min(max(seconds, _LEAST_SILENCE_SECONDS) * 1000, 2**31 - 1)),
        ):
            self._socket.setsockopt(socket.IPPROTO_TCP, option, int(value))

    def _write_all(self, seconds: float) -> None:
        while (data := self._outbox.get()) is not None:
            self._write(data, Deadline(seconds))

    def _write(self, data: bytes, deadline: Deadline, *descriptors: Descriptor) -> None:
        try:
            self._limit_sends(deadline)
            self._socket.sendall(framed(data))
        except OSError:
            # No message may follow one that was lost. The other end takes this for a death.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)


class TcpListener:
    """Each caller is tested on a thread of its own, so that none can hold up another."""

    def __init__(self, address: TcpAddress, key: bytes) -> None:
        found = socket.getaddrinfo(
            address[0] or "0.0.0.0", address[1], type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        # A name with both kinds of address means its IPv4 one, which more callers can reach.
        family, *_, place = min(found, key=lambda each: each[0] != socket.AF_INET)
        self._socket = own(socket.create_server(place, family=family))
        self.port: int = self._socket.getsockname()[1]
        self._key, self._closed, self._lock = key, threading.Event(), threading.Condition()
        self._unproved: dict[socket.socket, None] = {}  # Oldest first.
        self._proved: dict[TcpChannel, Any] = {}  # Likewise, with their greetings.
        threading.Thread(target=self._serve, name="jax_ext listener", daemon=True).start()

    def accept(self, deadline: Deadline) -> tuple[SocketChannel, Any]:
        """The next caller that has the key, and its greeting."""
        with self._lock:
            if not self._lock.wait_for(
                lambda: self._proved or self._closed.is_set(), deadline.remaining
            ):
                raise TimeoutError
            if self._closed.is_set():
                raise ValueError("the listener is closed")
            channel = next(iter(self._proved))
            return channel, self._proved.pop(channel)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            for connection in self._socket, *self._unproved:
                _hang_up(connection)
        self._socket.close()
        with self._lock:
            waiting, self._proved = self._proved, {}
            self._lock.notify_all()
        for channel in waiting:
            channel.close()

    def _serve(self) -> None:
        while not self._closed.is_set():
            try:
                connection = own(self._socket.accept()[0])
            except OSError:  # It is closed, the caller has gone, or descriptors have run out.
                self._closed.wait(0.05)
                continue
            with self._lock:
                if len(self._unproved) == _MOST_UNPROVED:
                    _hang_up(oldest := next(iter(self._unproved)))
                    del self._unproved[oldest]
                self._unproved[connection] = None
            threading.Thread(target=self._admit, args=[connection], daemon=True).start()

    def _admit(self, connection: socket.socket) -> None:
        deadline = Deadline(GREETING_SECONDS)
        try:
            has_key = _test_caller(connection, self._key, deadline)
        except OSError:
            has_key = False
        with self._lock:
            self._unproved.pop(connection, None)
        if not has_key:
            return connection.close()
        channel = TcpChannel(connection)
        try:
            greeting = channel.receive(deadline).body
        except (ChannelClosed, TimeoutError):
            return channel.close()
        return self._queue(channel, greeting)

    def _queue(self, channel: TcpChannel, greeting: Any) -> None:
        """Keeps a caller until it is accepted, and closes its channel if it gives up first."""
        channel.give_up_after(GREETING_SECONDS)
        with self._lock:
            self._proved[channel] = greeting
            self._lock.notify_all()
        while channel in self._proved and not self._closed.is_set():
            if channel.await_end(Deadline(_QUEUE_SECONDS)):
                break
        with self._lock:
            if channel not in self._proved:
                return
            del self._proved[channel]
        channel.close()


def dial_tcp(
    address: TcpAddress, key: bytes, greeting: Any, deadline: Deadline
) -> TcpChannel | None:
    """A channel to the listener at `address`, or None if none answers now."""
    patience = Deadline(min(deadline.remaining, GREETING_SECONDS))
    with contextlib.ExitStack() as stack:
        try:
            connection = own(socket.create_connection(address, patience.remaining))
            _test_listener(stack.enter_context(connection), key, patience, address)
        except socket.gaierror as error:
            raise OSError(error.errno, f"cannot find {address[0]!r}: {error.strerror}") from None
        except OSError:
            return None
        channel = TcpChannel(connection)
        stack.callback(channel.close)
        channel.send(Message(greeting), deadline)
        stack.pop_all()
    return channel


def _test_caller(connection: socket.socket, key: bytes, deadline: Deadline) -> bool:
    challenges = secrets.token_bytes(_BYTES)
    connection.sendall(_BANNER + challenges)
    challenges += _read(connection, _BYTES, deadline)
    proof = _read(connection, _BYTES, deadline)
    has_key = hmac.compare_digest(proof, _proof(key, b"caller", challenges))
    connection.sendall(_proof(key, b"listener", challenges) if has_key else bytes(_BYTES))
    return has_key


def _test_listener(
    connection: socket.socket, key: bytes, deadline: Deadline, address: TcpAddress
) -> None:
    if _read(connection, len(_BANNER), deadline) != _BANNER:
        raise CollectiveError(f"what listens at {address} is not a KVListener")
    challenges = _read(connection, _BYTES, deadline) + secrets.token_bytes(_BYTES)
    connection.sendall(challenges[_BYTES:] + _proof(key, b"caller", challenges))
    proof = _read(connection, _BYTES, deadline)
    if not hmac.compare_digest(proof, _proof(key, b"listener", challenges)):
        raise CollectiveError(f"the job at {address} has another authkey. Give both the same one.")


def _proof(key: bytes, role: bytes, challenges: bytes) -> bytes:
    return hmac.digest(key, _BANNER + role + challenges, "sha256")


def _read(connection: socket.socket, nbytes: int, deadline: Deadline) -> bytes:
    data = b""
    while len(data) < nbytes:
        connection.settimeout(deadline.remaining)
        if not (more := connection.recv(nbytes - len(data))):
            raise ConnectionResetError
        data += more
    return data


def _hang_up(connection: socket.socket) -> None:
    """Wakes the thread that waits on it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
