"""The two ends of a link between hosts. A request is known by its lane and its age at the source.

The source *offers* each request that is ready. The target *grants* it slots once it has room, or in
get mode has made some. The source claims it, has NIXL write it there, frees it, and says that it
has *landed*. Only then does the target publish it. A request that leaves the source's buffer in
another way is *withdrawn*.
"""

import threading
import time
from collections import defaultdict
from typing import Any

import numpy as np

from jax_ext._kv.directory import SOURCE, TARGET
from jax_ext._kv.network.agent import spans_of
from jax_ext._kv.network.relay import POLL_SECONDS, PROBE, Relay
from jax_ext._kv.status import Status
from jax_ext._runtime import native
from jax_ext._setup.processes import Deadline

Key = tuple[int, int]


class SourceRelay(Relay):
    side = SOURCE

    def _connect(self) -> None:
        self._sends = [0] * len(self._lanes)
        self._offered: defaultdict[int, dict[int, int]] = defaultdict(dict)  # Age to id, by lane.
        self._moving: dict[Key, tuple[int, int]] = {}  # The id, and NIXL's transfer.
        buffers = self._agent.buffers
        for buffer in buffers:
            native(self._directory.device).write(buffer.segment, 0, PROBE)
        self._agent.meet(*self._hear())
        transfer = self._agent.write(range(len(buffers)), np.array([[0, 0, len(PROBE)]]))
        deadline = Deadline(self._terms.timeout)
        while not self._agent.has_landed(transfer):
            if deadline.passed or not self._is_well():
                raise RuntimeError("NIXL did not reach the other job. Check UCX_NET_DEVICES.")
            time.sleep(POLL_SECONDS)
        self._tell()
        self._hear()

    def _advance(self) -> bool:
        for (lane, age), (_, transfer) in list(self._moving.items()):
            if self._agent.has_landed(transfer):
                self._lanes[lane].free(age)
                del self._moving[lane, age]
                self._tell("landed", lane, age)
        for lane, party in enumerate(self._lanes):
            if (sends := party.sends) != self._sends[lane]:
                self._sends[lane] = sends
                self._survey(lane)
        return True  # Nothing tells the host of a send.

    def _survey(self, lane: int) -> None:
        party, before = self._lanes[lane], self._offered[lane]
        ready, evicted = party.survey()
        now = self._offered[lane] = dict(ready)
        for age in before.keys() - now.keys():
            self._tell("withdrawn", lane, age)
        for request in evicted:
            self._tell("evicted", lane, request)
        for age, request in ready:
            if age not in before and (positions := party.positions(age)):
                self._tell("offer", lane, age, request, numbers=positions)

    def _on_grant(self, lane: int, age: int) -> None:
        theirs = self._take_numbers()
        if not (own := self._lanes[lane].claim(age)):
            return self._tell("withdrawn", lane, age)
        holders = range(lane * self._terms.holders, (lane + 1) * self._terms.holders)
        transfer = self._agent.write(holders, spans_of(own, theirs, self._slot_bytes))
        self._moving[lane, age] = self._offered[lane].pop(age), transfer
        return None

    def _drop(self, lane: int, request: int, cancel: bool) -> bool:
        found = self._lanes[lane].drop(request, cancel)
        self._survey(lane)
        return found

    def _forgot(self, lane: int, request: int, is_yet_to_come: bool) -> None:
        if is_yet_to_come:
            self._lanes[lane].cancel(request)
            self._survey(lane)

    def _on_forget(self, lane: int, request: int, cancel: bool) -> None:
        if cancel:
            self._forgot(lane, request, True)
        else:
            self._drop(lane, request, False)
        self._tell("answer", None)

    def _is_moving(self, lane: int, request: int) -> bool:
        with self._lock:
            return any(
                key[0] == lane and each == request for key, (each, _) in self._moving.items()
            )

    def _finish(self) -> None:
        """Goes on until the target has all that it has room for, and has said so."""
        deadline, told, synced = Deadline(self._terms.timeout), None, threading.Event()
        while told != self._told and self._is_well() and not deadline.passed:
            with self._lock:
                self._advance()
                synced.clear()
                self._ask(lambda _: synced.set(), "sync")
                told, is_idle = self._told, not (self._moving or any(self._offered.values()))
            patience = self._patience() if is_idle else deadline
            while (self._moving or not synced.is_set()) and self._is_well() and not patience.passed:
                self._turn()


class TargetRelay(Relay):
    side = TARGET

    def _connect(self) -> None:
        # The id and positions of each offer that waits, by lane and age, oldest first.
        self._waiting: defaultdict[int, dict[int, tuple[int, list[int]]]] = defaultdict(dict)
        self._granted: dict[Key, int] = {}  # Its age here.
        self._tell(self._agent.introduction())
        self._hear()
        for buffer in self._agent.buffers:
            if native(self._directory.device).read(buffer.segment, 0, len(PROBE)) != PROBE:
                raise RuntimeError(f"a write by NIXL never reached {buffer.device}")
        self._tell()

    def _advance(self) -> bool:
        """No request passes one that waits for room, or a large one might wait for ever."""
        evicts = self._terms.mode == "get"
        for lane, offers in self._waiting.items():
            for age, (request, positions) in list(offers.items()):
                status, own_age, slots = self._lanes[lane].reserve(request, positions, evicts)
                if status == Status.FULL:
                    break
                if status == Status.OK:
                    del offers[age]
                    self._granted[lane, age] = own_age
                    self._tell("grant", lane, age, numbers=slots)
        return any(self._waiting.values())

    def _on_offer(self, lane: int, age: int, request: int) -> None:
        self._lanes[lane].set_evicted(request, False)
        self._waiting[lane][age] = request, self._take_numbers()

    def _on_landed(self, lane: int, age: int) -> None:
        self._lanes[lane].publish(self._granted.pop((lane, age)))

    def _on_withdrawn(self, lane: int, age: int) -> None:
        self._waiting[lane].pop(age, None)
        if (lane, age) in self._granted:
            self._lanes[lane].free(self._granted.pop((lane, age)))

    def _on_evicted(self, lane: int, request: int) -> None:
        self._lanes[lane].set_evicted(request, True)

    def _on_sync(self) -> None:
        self._tell("answer", None)

    def _drop(self, lane: int, request: int, cancel: bool) -> bool:
        return self._lanes[lane].drop(request, True)

    def _forgot(self, lane: int, request: int, is_yet_to_come: bool) -> None:
        self._lanes[lane].set_evicted(request, False)  # The news may have crossed.

    def _on_forget(self, lane: int, request: int, cancel: bool) -> None:
        self._tell("answer", self._drop(lane, request, cancel))


RELAYS: dict[int, Any] = {SOURCE: SourceRelay, TARGET: TargetRelay}
