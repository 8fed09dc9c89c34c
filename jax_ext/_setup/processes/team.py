"""The processes that set something up together, and the steps that they take in unison."""

import contextlib
import functools
import hashlib
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from jax_ext._runtime import JaxDevice
from jax_ext._setup.processes.message import Channel, ChannelClosed, Deadline, Message
from jax_ext._setup.processes.sockets import SocketChannel
from jax_ext._spec.errors import CollectiveError

# A process that exits right after its last call has done its part. Its peers get this long to
# finish theirs.
_GRACE_SECONDS = 0.5


class Process(NamedTuple):
    number: int
    foreign: bool = False

    def __str__(self) -> str:
        return f"process {self.number}{' of the other job' * self.foreign}"


class ForeignDevice(NamedTuple):
    """Stands for a device of another job."""

    process_index: int
    name: str

    def __str__(self) -> str:
        return f"{self.name} of the other job"


def process_of(device: JaxDevice) -> Process:
    return Process(device.process_index, isinstance(device, ForeignDevice))


def is_local(device: JaxDevice) -> bool:
    return (
        not isinstance(device, ForeignDevice)
        and device.process_index == device.client.process_index()
    )


class ProcessTeam:
    """This process and a channel to each of the others. With none, every step is trivial."""

    def __init__(self, me: Process, channels: Mapping[Process, Channel], timeout: float) -> None:
        self.me, self.timeout, self._channels = me, timeout, dict(channels)
        self.alone = not channels

    @property
    def neighbours(self) -> list[Process]:
        """The processes on this host, this one included."""
        return [self.me, *(p for p, c in self._channels.items() if isinstance(c, SocketChannel))]

    def admit(self, process: Process, channel: Channel) -> None:
        self._channels[process], self.alone = channel, False

    def trade(
        self, message_for: Callable[[Process], Message], timeout: float | None = None
    ) -> dict[Process, Message]:
        """Sends each other process its message, and returns theirs."""
        timeout = timeout or self.timeout
        deadline, received = Deadline(timeout), {}
        for process, channel in self._channels.items():
            channel.send(message_for(process), deadline)
        for process, channel in self._channels.items():
            try:
                received[process] = channel.receive(deadline)
            except TimeoutError:
                raise late(self.me, process, timeout) from None
            except ChannelClosed as why:
                raise CollectiveError(f"{process} {why}") from None
        return received

    def gather(self, value: Any = None, timeout: float | None = None) -> dict[Process, Any]:
        """Every process's JSON value, in order of process. It is a barrier."""
        received = self.trade(lambda _: Message(value), timeout)
        return dict(sorted({self.me: value, **{p: m.body for p, m in received.items()}}.items()))

    def first(self, complaint: str | None) -> str | None:
        """The first complaint that any process has. It is a barrier."""
        return next(filter(None, self.gather(complaint).values()), None)

    def agree(self, **config: object) -> None:
        """Raises in every process unless all have the same config, compared in order."""
        gathered = self.gather({name: _brief(value) for name, value in config.items()})
        for name in config:
            values = {process: theirs.get(name) for process, theirs in gathered.items()}
            if len(set(values.values())) > 1:
                listed = ", ".join(f"{process} has {value}" for process, value in values.items())
                raise CollectiveError(f"the processes disagree on {name}: {listed}")

    def on_death(self, callback: Callable[[Process], None]) -> None:
        """Calls back, on another thread, for each process of this host that dies."""
        for process, channel in self._channels.items():
            if isinstance(channel, SocketChannel):
                delay = min(_GRACE_SECONDS, self.timeout / 2)
                channel.on_death(functools.partial(callback, process), delay)

    def has_lost_other_job(self) -> bool:
        """Whether one of its processes has died. `on_death` may not have called back yet."""
        return any(channel.has_died() for channel in self._to_other_job().values())

    def await_other_job_to_leave(self, deadline: Deadline) -> Process | None:
        """Returns one of its processes that has neither closed nor died by the deadline."""
        return next((p for p, c in self._to_other_job().items() if not c.await_end(deadline)), None)

    def replace_with(self, other: "ProcessTeam") -> None:
        """Closes this team's channels, and takes over the other's."""
        self.close()
        self._channels, other._channels = other._channels, {}

    def _to_other_job(self) -> dict[Process, SocketChannel]:
        channels = self._channels.items()
        return {p: c for p, c in channels if p.foreign and isinstance(c, SocketChannel)}

    def close(self, error: str | None = None) -> None:
        """Waits for nobody. No callback runs after it."""
        channels, self._channels = self._channels, {}
        for channel in channels.values():
            channel.close(error)

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """If the block fails here, it fails in the other processes, at their next step."""
        try:
            yield
        except BaseException as error:
            self.close(str(error) or type(error).__name__)
            traceback.clear_frames(error.__traceback__)  # Or it would keep memory mapped.
            raise


def late(me: Process, other: Process, timeout: float) -> CollectiveError:
    return CollectiveError(
        f"{me} waited {timeout:g} s for {other}. Every process with a device in the mesh must "
        "make, reset and close the same things, in one order."
    )


def _brief(value: object) -> str:
    text = str(value)
    if len(text) <= 200:
        return text
    return f"{text[:180]}... ({hashlib.blake2b(text.encode(), digest_size=8).hexdigest()})"
