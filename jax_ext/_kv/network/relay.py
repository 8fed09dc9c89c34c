"""What the two ends of a link between hosts have in common (docs/internals/kv_protocol.md).

Each job has a whole link of its own, in which a thread of its first process plays the other side.
The two threads talk over the jobs' TCP channel. A message is a list: its kind, then its arguments.
"""

import abc
import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from jax_ext._kv.directory import SIDE_NAMES, SOURCE, Directory, Presence
from jax_ext._kv.network.agent import Agent
from jax_ext._kv.terms import Terms
from jax_ext._kv.wiring import Buffer
from jax_ext._runtime import HostParty
from jax_ext._setup.members import between_waits
from jax_ext._setup.processes import ChannelClosed, Deadline, Message, TcpChannel
from jax_ext._spec.errors import CollectiveError

PATIENCE_SECONDS = 1.0
"""How long a caller waits for an answer that it can do without."""
POLL_SECONDS = 0.001
PROBE = b"jax_ext is here."
"""Set-up moves this from the start of each buffer to its twin."""

_IDLE_SECONDS = 0.02
_MOST_NUMBERS = 2**16  # In one message.


class Relay(abc.ABC):
    """Its methods for messages are named `_on_` and their kind, and run under its lock.

    Attributes:
      failure: why the other side was marked lost, if this marked it.
    """

    side: int

    def __init__(
        self, terms: Terms, slot_bytes: int, directory: Directory, channel: TcpChannel
    ) -> None:
        self._terms, self._slot_bytes = terms, slot_bytes
        self._directory, self._channel = directory, channel
        sources = directory.sources if self.side == SOURCE else 0
        self._lanes = [
            HostParty(segment, directory.board, lane, terms.capacity, sources, terms.timeout)
            for lane, segment in enumerate(directory.segments)
        ]
        self.failure: str | None = None
        self._lock, self._stopping = threading.RLock(), threading.Event()
        self._numbers: list[int] = []  # That have come ahead of their message.
        self._questions: deque[Callable[[Any], object]] = deque()  # They are answered in order.
        self._told = 0

    def start(self, buffers: Sequence[Buffer]) -> None:
        """Returns once a write has crossed to each buffer, or raises in both jobs."""
        started: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._run, args=[buffers, started], name="jax_ext relay", daemon=True
        )
        self._thread.start()
        started.result()

    def forget(self, lane: int, request: int, cancel: bool) -> None:
        """`release` or `cancel`, in both jobs. A job that is stalled does its part later."""
        answered, patience = threading.Event(), self._patience()
        with self._lock:
            found = self._drop(lane, request, cancel)

            def finish(found_there: bool) -> None:
                self._forgot(lane, request, cancel and not (found or found_there))
                answered.set()

            self._ask(finish, "forget", lane, request, cancel and not found)
        while not (patience.passed or self._stopping.is_set()):
            if answered.wait(POLL_SECONDS):
                if not self._is_moving(lane, request):
                    return
                self._stopping.wait(POLL_SECONDS)

    def abort(self) -> None:
        self._stopping.set()

    def close(self) -> None:
        """After this process's last call.

        The thread ends by itself when every replica has closed, and what can travel has.
        """
        if self.side == SOURCE or len(self._lanes) > 1:
            self._thread.join(self._terms.timeout + PATIENCE_SECONDS)
        self.abort()
        self._thread.join()
        self._questions.clear()  # They refer to this, and would keep its memory until a collection.

    def _run(self, buffers: Sequence[Buffer], started: Future[None]) -> None:
        error, agent = None, None
        try:
            self._channel.give_up_after(self._terms.timeout)
            on_loopback = self._channel.is_on_loopback
            agent = self._agent = Agent(buffers, self._directory.device, on_loopback=on_loopback)
            self._connect()
            started.set_result(None)
            error = self._serve()
            self._mark_other(Presence.CLOSED)
        except Exception as cause:
            has_left = isinstance(cause, ChannelClosed) and str(cause) == "has closed"
            self.failure = error = _explained(cause)
            self._mark_other(Presence.CLOSED if has_left else Presence.LOST)
        self._stopping.set()
        self._channel.close(error)
        if not started.done():
            started.set_exception(CollectiveError(f"could not link the hosts: {error}"))
        if agent:
            between_waits(agent.close)

    def _serve(self) -> str | None:
        """Until this side ends. Returns what went wrong with it."""
        while self._is_well() and self._directory.presence(self.side) == Presence.HERE:
            self._turn()
        if self._directory.presence(self.side) == Presence.LOST:
            return f"a rank of its {SIDE_NAMES[self.side]} stopped answering"
        self._finish()
        return None

    def _is_well(self) -> bool:
        return not self._stopping.is_set()

    def _turn(self) -> None:
        """Does what can be done, and then waits a moment for a message."""
        with self._lock:
            is_busy = self._advance()
        try:
            body = self._channel.receive(Deadline(POLL_SECONDS if is_busy else _IDLE_SECONDS)).body
        except TimeoutError:
            return
        kind, *arguments = body
        with self._lock:
            getattr(self, f"_on_{kind}")(*arguments)

    def _mark_other(self, presence: Presence) -> None:
        if self._directory.presence(1 - self.side) == Presence.HERE:
            self._directory.mark(1 - self.side, presence)

    def _patience(self) -> Deadline:
        return Deadline(min(self._terms.timeout, PATIENCE_SECONDS))

    def _tell(self, *message: Any, numbers: Sequence[int] = ()) -> None:
        """It never waits, since `forget` needs the lock even while the other job is stalled.

        The other end gets `numbers`, which may be many, from `_take_numbers`.
        """
        starts = range(0, len(numbers), _MOST_NUMBERS)
        ahead = (("numbers", numbers[at : at + _MOST_NUMBERS]) for at in starts)
        for body in itertools.chain(ahead, [message]):
            self._channel.post(Message(body), self._terms.timeout)
        self._told += 1

    def _hear(self) -> Any:
        """For set-up."""
        deadline = Deadline(self._terms.timeout)
        while self._is_well() and not deadline.passed:
            with contextlib.suppress(TimeoutError):
                return self._channel.receive(Deadline(_IDLE_SECONDS)).body
        raise TimeoutError

    def _on_numbers(self, numbers: list[int]) -> None:
        self._numbers += numbers
        if len(self._numbers) > self._terms.capacity:
            raise ValueError("a request has more pages than the link")

    def _take_numbers(self) -> list[int]:
        numbers, self._numbers = self._numbers, []
        return numbers

    def _ask(self, on_answer: Callable[[Any], object], *message: Any) -> None:
        self._questions.append(on_answer)
        self._tell(*message)

    def _on_answer(self, answer: Any) -> None:
        self._questions.popleft()(answer)

    @abc.abstractmethod
    def _connect(self) -> None:
        """Introduces the agents, and proves that a write crosses."""

    @abc.abstractmethod
    def _advance(self) -> bool:
        """Acts on what has changed in this job. True if that may soon happen again."""

    @abc.abstractmethod
    def _drop(self, lane: int, request: int, cancel: bool) -> bool:
        """True if this job had the request."""

    @abc.abstractmethod
    def _forgot(self, lane: int, request: int, is_yet_to_come: bool) -> None:
        """The other job has done its part of `forget`."""

    def _is_moving(self, lane: int, request: int) -> bool:
        """Whether NIXL still keeps its id from being sent again."""
        return False

    def _finish(self) -> None:
        """This side has closed."""
        return


def _explained(cause: Exception) -> str:
    if isinstance(cause, ChannelClosed):
        return f"the other job {cause}"
    if isinstance(cause, TimeoutError):
        return "the other job did not answer in time"
    return f"{type(cause).__name__}: {cause}"
