"""Where two jobs meet: at a name on this host, or at a TCP port with a key."""

import numbers
from dataclasses import dataclass, field
from typing import Any

from jax_ext._setup.processes.message import Deadline
from jax_ext._setup.processes.sockets import Listener, SocketChannel, dial
from jax_ext._setup.processes.tcp import TcpAddress, TcpListener, dial_tcp

_MAX_NAME_BYTES = 80


@dataclass(frozen=True)
class Address:
    place: str | TcpAddress
    key: bytes = field(default=b"", repr=False)

    @staticmethod
    def checked(place: Any, authkey: Any, *, listens: bool) -> "Address":
        """From what a user gave. No message shows the key."""
        match place:
            case str():
                if not 0 < len(place.encode()) <= _MAX_NAME_BYTES:
                    raise ValueError(
                        f"address is {place!r}. Pass a name of 1 to {_MAX_NAME_BYTES} bytes."
                    )
                if authkey is not None:
                    raise ValueError(
                        f"address is {place!r}, a name on this host, which takes no authkey. For "
                        "TCP, pass (host, port)."
                    )
                return Address(place)
            case (str(host), numbers.Integral() as port) if not isinstance(port, bool):
                if not (least := int(not listens)) <= int(port) < 2**16:
                    raise ValueError(f"address is {place!r}. Pass a port from {least} to 65535.")
                if authkey is None or (isinstance(authkey, bytes) and not authkey):
                    raise ValueError(
                        f"address is {place!r}, which needs an authkey. Give both jobs the same "
                        "secret, such as secrets.token_bytes(32)."
                    )
                if not isinstance(authkey, bytes):
                    raise TypeError(f"authkey is a {type(authkey).__name__}. Pass bytes.")
                return Address((host, int(port)), authkey)
        raise TypeError(f"address is {place!r}. Pass a name, such as 'decode-0', or (host, port).")

    @property
    def is_tcp(self) -> bool:
        return not isinstance(self.place, str)

    def listen(self) -> Listener | TcpListener:
        try:
            if isinstance(self.place, str):
                return Listener(f"at/{self.place}")
            return TcpListener(self.place, self.key)
        except OSError as error:
            reason = f"cannot listen at {self.place!r}: {error.strerror}"
            raise OSError(error.errno, reason) from None

    def dial(self, greeting: Any, deadline: Deadline) -> SocketChannel | None:
        if isinstance(self.place, str):
            return dial(f"at/{self.place}", greeting, deadline)
        return dial_tcp(self.place, self.key, greeting, deadline)
