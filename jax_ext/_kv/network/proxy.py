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

from jax_ext._kv.config import LinkConfig
from jax_ext._kv.directory import SIDE_NAMES, Directory, Presence
from jax_ext._kv.network.agent import POLL_SECONDS, Agent
from jax_ext._kv.network.interfaces import interfaces_at
from jax_ext._kv.network.staging import Memory
from jax_ext._runtime import HostClient
from jax_ext._setup.members import between_waits
from jax_ext._setup.processes import ChannelClosed, Deadline, Message, TcpChannel
from jax_ext._spec.errors import CollectiveError

PATIENCE_SECONDS = 1.0
"""How long a caller waits for an answer that it can do without."""

Key = tuple[int, int]
"""A request's queue, and its age."""

_IDLE_SECONDS = 0.02
_MOST_NUMBERS = 2**16  # In one message.


class Proxy(abc.ABC):
    """Its methods for messages are named `_on_` and their kind, and run under `lock`.

    Attributes:
      failure: why the other side was marked lost, if this marked it.
      rate: the bytes a second that set-up measured.
      is_loopback: whether the jobs met on a loopback address.
      let_go: it is set once NIXL can no longer touch the buffers.
    """

    side: int
    rate: float
    is_loopback: bool

    def __init__(
        self,
        config: LinkConfig,
        slot_bytes: int,
        directory: Directory,
        channel: TcpChannel,
        lock: threading.RLock,
    ) -> None:
        self._config, self._slot_bytes, self._tail = (
            config,
            slot_bytes,
            config.capacity * slot_bytes,
        )
        self._directory, self._channel, self._lock = directory, channel, lock
        self._queues = [HostClient(queue, 1 - self.side) for queue in directory.queues]
        self._changes = [0] * config.queues
        self.failure: str | None = None
        self._stopping, self.let_go = threading.Event(), threading.Event()
        self._numbers: list[int] = []  # That have come ahead of their message.
        self._questions: deque[Callable[[Any], object]] = deque()  # They are answered in order.

    def start(self, memory: Memory) -> None:
        """Returns once a write has crossed to each buffer, or raises in both jobs."""
        started: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._run, args=[memory, started], name="jax_ext proxy", daemon=True
        )
        self._thread.start()
        started.result()

    def is_answered(self) -> bool:
        """Whether the other job answers a question now."""
        return self._answer_to("sync") is not None

    def abort(self) -> None:
        self._stopping.set()

    def stop(self, seconds: float = 0) -> None:
        """Gives the thread so long to end by itself, which it does once its side has closed."""
        self._thread.join(min(seconds, threading.TIMEOUT_MAX))
        self.abort()
        self._thread.join()
        self._questions.clear()  # They refer to this, and would keep its memory until a collection.

    @abc.abstractmethod
    def forget(self, queue: int, request: int, cancel: bool) -> bool:
        """`release` or `cancel`, in both jobs. A job that is stalled does its part later."""

    def _run(self, memory: Memory, started: Future[None]) -> None:
        error, agent = None, None
        try:
            self._channel.give_up_after(self._config.timeout)
            interfaces = interfaces_at(self._channel.own_host)
            self._tell(bool(interfaces.rdma))
            (theirs,) = self._hear()
            with_rdma, self.is_loopback = theirs and bool(interfaces.rdma), interfaces.is_loopback
            options = interfaces.options(with_rdma)
            agent = self._agent = Agent(memory, options, is_staged=not with_rdma)
            self._connect(with_rdma)
            self._directory.reopen()
            started.set_result(None)
            error = self._serve()
            self._directory.mark_if_here(1 - self.side, Presence.CLOSED)
        except Exception as cause:
            has_left = isinstance(cause, ChannelClosed) and str(cause) == "has closed"
            self.failure = error = _explained(cause)
            presence = Presence.CLOSED if has_left else Presence.LOST
            self._directory.mark_if_here(1 - self.side, presence)
        self._stopping.set()
        if agent:
            agent.drain(self._patience())
        self._channel.close(error)
        if not started.done():
            started.set_exception(CollectiveError(f"could not link the hosts: {error}"))

        def let_go() -> None:
            if agent:
                agent.close()
            self.let_go.set()

        between_waits(let_go)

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

    def _survey_changes(self) -> None:
        for queue, client in enumerate(self._queues):
            if (changes := client.changes) != self._changes[queue]:
                self._changes[queue] = changes
                self._survey(queue)

    def _regions_of(self, queue: int) -> range:
        return range(queue * self._config.owners, (queue + 1) * self._config.owners)

    def _patience(self) -> Deadline:
        return Deadline(min(self._config.timeout, PATIENCE_SECONDS))

    def _tell(self, *message: Any, numbers: Sequence[int] = ()) -> None:
        """It never waits, since `forget` needs the lock even while the other job is stalled.

        The other end gets `numbers`, which may be many, from `_take_numbers`.
        """
        if not self._is_well():
            return
        starts = range(0, len(numbers), _MOST_NUMBERS)
        ahead = (("numbers", numbers[at : at + _MOST_NUMBERS]) for at in starts)
        for body in itertools.chain(ahead, [message]):
            self._channel.post(Message(body), self._config.timeout)

    def _hear(self) -> Any:
        """For set-up."""
        deadline = Deadline(self._config.timeout)
        while self._is_well() and not deadline.passed:
            with contextlib.suppress(TimeoutError):
                return self._channel.receive(Deadline(_IDLE_SECONDS)).body
        raise TimeoutError

    def _on_numbers(self, numbers: list[int]) -> None:
        self._numbers += numbers
        if len(self._numbers) > self._config.capacity:
            raise ValueError("a request has more pages than the link")

    def _take_numbers(self) -> list[int]:
        numbers, self._numbers = self._numbers, []
        return numbers

    def _ask(self, on_answer: Callable[[Any], object], *message: Any) -> None:
        if self._is_well():
            self._questions.append(on_answer)
            self._tell(*message)

    def _answer_to(self, *message: Any) -> bool | None:
        """For a user's thread. None if the other job is stalled or gone."""
        answer: Future[bool] = Future()
        with self._lock:
            self._ask(answer.set_result, *message)
        return self._await(answer)

    def _await(self, answer: Future[bool]) -> bool | None:
        patience = self._patience()
        while self._is_well() and not patience.passed:
            with contextlib.suppress(TimeoutError):
                return answer.result(_IDLE_SECONDS)
        return answer.result() if answer.done() else None

    def _on_answer(self, answer: Any) -> None:
        self._questions.popleft()(answer)

    def _on_sync(self) -> None:
        """The answer follows all of this job's news."""
        for queue in range(len(self._queues)):
            self._survey(queue)
        self._tell("answer", True)

    @abc.abstractmethod
    def _connect(self, with_rdma: bool) -> None:
        """Introduces the agents, tests the path, and makes the two directories agree."""

    @abc.abstractmethod
    def _advance(self) -> bool:
        """Acts on what has changed in this job. True if that may soon happen again."""

    @abc.abstractmethod
    def _survey(self, queue: int) -> None:
        """Tells the other job what has changed in a queue's directory."""

    @abc.abstractmethod
    def _finish(self) -> None:
        """This side has closed."""


def _explained(cause: Exception) -> str:
    if isinstance(cause, ChannelClosed):
        return f"the other job {cause}"
    if isinstance(cause, TimeoutError):
        return "the other job did not answer in time"
    return f"{type(cause).__name__}: {cause}"
