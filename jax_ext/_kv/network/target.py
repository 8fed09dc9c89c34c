"""The target's end of a link between hosts. Its directory follows the source's: see `source`."""

import platform
from collections import OrderedDict
from concurrent.futures import Future

import numpy as np

from jax_ext._kv.directory import TARGET
from jax_ext._kv.network.agent import spans_of
from jax_ext._kv.network.proxy import Key, Proxy
from jax_ext._kv.wiring import TAIL_BYTES
from jax_ext._runtime import machine_of, native

_MOST_AGES = 2**12  # In one message.


class TargetProxy(Proxy):
    side = TARGET

    def forget(self, queue: int, request: int, cancel: bool) -> bool:
        """The source has the requests that are still travelling, and keeps the marks."""
        answer: Future[bool] = Future()
        with self._lock:
            dropped = self._drop(queue, request)

            def finish(dropped_there: bool) -> None:
                self._queues[queue].set_evicted(request, False)  # The news may have crossed.
                answer.set_result(dropped_there)

            self._ask(finish, "forget", queue, request, cancel and not dropped)
        return bool(self._await(answer) or dropped)

    def _connect(self, with_rdma: bool) -> None:
        # An offer has a record and positions. It waits only while a receive or a write still has
        # slots that the source has freed.
        self._waiting: list[OrderedDict[int, tuple[list[int], list[int]]]] = [
            OrderedDict() for _ in self._queues
        ]
        self._granted: dict[Key, tuple[list[int], list[int]]] = {}  # The record, and slots.
        self._is_closing = False
        self._closed: set[int] = set()  # The replicas whose closing the source has been told of.
        self._to_flush: list[int] = []
        self._tell(self._agent.introduction(), with_rdma and self._plan_flushes())
        probe, self.rate = self._hear()
        buffers = self._agent.regions[:-1]
        self._flush()
        self._agent.take(range(len(buffers)), np.array([[self._tail, TAIL_BYTES]]))
        for segment, ordinal in buffers:
            if native(self._directory.device).read(segment, self._tail, TAIL_BYTES).hex() != probe:
                raise RuntimeError(f"a write by NIXL never reached device {ordinal}")
        with self._lock:
            self._directory.repair(keeps=True)
            for queue, client in enumerate(self._queues):
                for age, record, slots, _ in client.survey()[0]:
                    self._tell(queue, age, record[0], len(slots))
        self._tell()

    def _plan_flushes(self) -> bool:
        """Finds the GPUs that RDMA writes must be flushed to. True if that is not enough, so that
        the source has to read each write back.

        On Grace, a write by PCIe is not ordered with the directory in host memory, whatever the
        driver reports.
        """
        if not (machine := machine_of(self._directory.device)):
            return False
        ordinals = sorted({region.ordinal for region in self._agent.regions})
        unordered = [each for each in ordinals if not machine.orders_rdma_writes(each)]
        self._to_flush = list(filter(machine.can_flush_rdma_writes, unordered))
        return self._to_flush != unordered or platform.machine() == "aarch64"

    def _flush(self) -> None:
        if self._to_flush and (machine := machine_of(self._directory.device)):
            for ordinal in self._to_flush:
                machine.flush_rdma_writes(ordinal)

    def _advance(self) -> bool:
        self._survey_changes()
        if 0 < len(closed := self._directory.finished(TARGET)) < len(self._queues):
            for queue in set(closed) - self._closed:
                self._closed.add(queue)
                self._tell("closed", queue)
        for queue, offers in enumerate(self._waiting):
            while offers and not self._is_closing:
                age, (record, positions) = next(iter(offers.items()))
                if not (slots := self._queues[queue].reserve(age, record[0], positions)):
                    break
                del offers[age]
                self._granted[queue, age] = record, slots
                self._tell("grant", queue, age, numbers=slots)
        return any(self._waiting)

    def _survey(self, queue: int) -> None:
        _, taken, _ = self._queues[queue].survey()
        for at in range(0, len(taken), _MOST_AGES):
            self._tell("taken", queue, taken[at : at + _MOST_AGES])

    def _on_offer(self, queue: int, age: int, record: list[int]) -> None:
        self._queues[queue].set_evicted(record[0], False)
        self._waiting[queue][age] = record, self._take_numbers()

    def _on_landed(self, queue: int, age: int) -> None:
        record, slots = self._granted.pop((queue, age))
        self._flush()
        self._agent.take(self._regions_of(queue), spans_of(slots, slots, self._slot_bytes))
        self._queues[queue].publish(age, record)
        self._changes[queue] += 1  # This change needs no survey.
        self._tell("whole", queue, age)

    def _on_gone(self, queue: int, age: int) -> None:
        self._waiting[queue].pop(age, None)
        self._granted.pop((queue, age), None)
        self._queues[queue].free(age)

    def _on_evicted(self, queue: int, request: int) -> None:
        self._queues[queue].set_evicted(request, True)

    def _on_recall(self, queue: int, request: int) -> None:
        self._tell("answer", self._drop(queue, request))

    def _drop(self, queue: int, request: int) -> bool:
        dropped = self._queues[queue].forget(request, False)
        self._survey(queue)
        return dropped

    def _finish(self) -> None:
        """Lets the writes that are under way end, before their memory is deregistered."""
        self._is_closing, patience = True, self._patience()
        while self._granted and self._is_well() and not patience.passed:
            self._turn()
