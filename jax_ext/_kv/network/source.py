"""The source's end of a link between hosts.

The source's directory decides every send's status, as the one directory of a link on one host does.
It keeps a request until the target has *taken* it, so the target always has room. The source
*offers* each request that is ready, and the target *grants* it slots. NIXL writes it there, and the
source says that it has *landed*. Only then does the target publish it, and answer that it is
*whole*. A request that leaves the source's directory in another way is *gone*.

A request is not locked while NIXL reads it. If it is still ready afterwards, no send has
overwritten it.
"""

import functools
import secrets
import time
from collections import Counter
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from jax_ext._kv.directory import SOURCE, TARGET
from jax_ext._kv.network.agent import POLL_SECONDS, spans_of
from jax_ext._kv.network.proxy import Key, Proxy
from jax_ext._kv.network.staging import TIMED_BYTES
from jax_ext._kv.wiring import TAIL_BYTES
from jax_ext._runtime import Kv, native
from jax_ext._setup.processes import Deadline

_TIMINGS = 3
_SPIN_SECONDS = 0.02  # A sleep would be longer than a timed write on a fast network.


class _Write(NamedTuple):
    request: int
    transfer: int | None  # NIXL's, until it has ended.
    read_back: np.ndarray | None  # The span that is still to be read back.


class SourceProxy(Proxy):
    side = SOURCE

    def forget(self, queue: int, request: int, cancel: bool) -> bool:
        """The target drops its copy first, since it may be receiving the request."""
        outcome: Future[bool] = Future()

        def finish(dropped_there: bool) -> None:
            if not outcome.done():
                self._recalled -= Counter([(queue, request)])
                dropped = self._forget(queue, request, cancel and not dropped_there)
                outcome.set_result(dropped or dropped_there)

        with self._lock:
            self._survey(queue)
            self._recalled[queue, request] += 1
            self._ask(finish, "recall", queue, request)
        try:
            self._await(outcome)
        finally:
            with self._lock:
                finish(False)
        return outcome.result()

    def _connect(self, with_rdma: bool) -> None:
        self._offered: dict[Key, tuple[int, list[int]]] = {}  # The id, and the slots.
        self._writes: dict[Key, _Write] = {}
        self._recalled: Counter[tuple[int, int]] = Counter()  # Queues and ids that must not land.
        self._is_on_round_trip = False
        introduction, self._reads_back = self._hear()
        self._agent.meet(introduction)
        buffers, probe = self._agent.regions[:-1], secrets.token_bytes(TAIL_BYTES)
        for buffer in buffers:
            native(self._directory.device).write(buffer.segment, self._tail, probe)
        self._timed_write(range(len(buffers)), self._tail, TAIL_BYTES)
        timed = range(len(buffers), len(buffers) + 1)
        seconds = min(self._timed_write(timed, 0, TIMED_BYTES) for _ in range(_TIMINGS))
        self.rate = TIMED_BYTES / seconds
        self._tell(probe.hex(), self.rate)
        with self._lock:
            self._directory.repair(keeps=False)
        while kept := self._hear():  # By a target that has outlived another source.
            queue, age, request, size = kept
            with self._lock:
                self._queues[queue].reserve(age, request, [0] * size)
                self._queues[queue].publish(age, [])

    def _timed_write(self, regions: range, offset: int, nbytes: int) -> float:
        start, deadline = time.perf_counter(), Deadline(self._config.timeout)
        transfer = self._agent.write(regions, np.array([[offset, offset, nbytes]]))
        while not self._agent.has_ended(transfer):
            if deadline.passed or not self._is_well():
                raise RuntimeError("NIXL did not reach the other job. Check UCX_NET_DEVICES.")
            time.sleep(POLL_SECONDS * (time.perf_counter() > start + _SPIN_SECONDS))
        return time.perf_counter() - start

    def _advance(self) -> bool:
        status_page = self._directory.status_page
        asked = None if self._is_on_round_trip else Kv.round_trips_wanted(status_page)
        self._survey_changes()
        if asked:
            self._is_on_round_trip = True
            self._ask(functools.partial(self._end_round_trip, asked), "sync")
        # Writes end in about their order, so the first that goes on ends the search.
        ended = []
        for key in self._writes:
            if not self._has_ended(key):
                break
            if (key[0], self._writes[key].request) not in self._recalled:
                ended.append(key)
        for queue, age in ended:
            del self._writes[queue, age]
            self._tell("landed" if self._queues[queue].is_ready(age) else "gone", queue, age)
        return True  # Nothing tells the host of a send.

    def _has_ended(self, key: Key) -> bool:
        request, transfer, read_back = self._writes[key]
        if transfer is not None and self._agent.has_ended(transfer):
            regions = self._regions_of(key[0])
            transfer = None if read_back is None else self._agent.read(regions, read_back)
            self._writes[key] = _Write(request, transfer, None)
        return transfer is None

    def _end_round_trip(self, asked: list[int], _: bool) -> None:
        Kv.end_round_trips(self._directory.status_page, asked)
        self._is_on_round_trip = False

    def _survey(self, queue: int) -> None:
        arrived, gone, evicted = self._queues[queue].survey()
        for age in gone:
            self._offered.pop((queue, age), None)
            if (queue, age) not in self._writes:  # The target keeps its slots while NIXL writes.
                self._tell("gone", queue, age)
        for request in evicted:
            self._tell("evicted", queue, request)
        for age, record, slots, positions in arrived:
            self._offered[queue, age] = record[0], slots
            self._tell("offer", queue, age, record, numbers=positions)

    def _on_grant(self, queue: int, age: int) -> None:
        theirs = self._take_numbers()
        if (queue, age) not in self._offered:
            return
        request, own = self._offered.pop((queue, age))
        spans = spans_of(own, theirs, self._slot_bytes)
        last = spans[-1, 1] + spans[-1, 2] - TAIL_BYTES
        read_back = np.array([[self._tail, last, TAIL_BYTES]]) if self._reads_back else None
        transfer = self._agent.write(self._regions_of(queue), spans)
        self._writes[queue, age] = _Write(request, transfer, read_back)

    def _on_whole(self, queue: int, age: int) -> None:
        self._queues[queue].unlist(age)

    def _on_taken(self, queue: int, ages: list[int]) -> None:
        for age in ages:
            self._queues[queue].free(age)

    def _on_closed(self, queue: int) -> None:
        self._directory.finish(TARGET, queue)

    def _on_forget(self, queue: int, request: int, cancel: bool) -> None:
        self._survey(queue)
        self._tell("answer", self._forget(queue, request, cancel))

    def _forget(self, queue: int, request: int, cancel: bool) -> bool:
        dropped = self._queues[queue].forget(request, cancel)
        self._survey(queue)
        return dropped

    def _finish(self) -> None:
        """Goes on until every request is whole at the target."""
        deadline = Deadline(self._config.timeout)
        while self._is_well() and not deadline.passed and self._directory.stats(0, 0).requests:
            pause = Deadline(10 * POLL_SECONDS)  # Counting takes time with many requests.
            while not pause.passed:
                self._turn()
