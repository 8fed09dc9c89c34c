"""Links over NIXL, with both jobs in this process. tests/processes has them in two."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from kv import model
from kv.lanes import statuses_of
from kv.rig import DIMS, ONE_CONNECTION, Side, status_of

import jax_ext as jx
from jax_ext import Status
from jax_ext._kv import wiring
from jax_ext._kv.network import relay
from jax_ext._kv.network.agent import Agent, spans_of
from jax_ext._setup import memory
from jax_ext._setup.members import others_than
from jax_ext._setup.processes import TcpChannel, jobs
from jax_ext._setup.waits import is_waiting

pytestmark = pytest.mark.nixl
KEY, OK = b"a secret", Status.OK


@contextmanager
def meeting(source, target, *, far=True, timeout=20, **options):
    """The futures of the source's link and the target's."""
    listener = jx.KVListener(
        ("127.0.0.1", 0), authkey=KEY, target=target.layout, timeout=timeout, **options
    )
    with listener, pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as pool:
        if far:
            patch.setattr(jobs, "dial", lambda *arguments: None)
        given = {"authkey": KEY, "source": source.layout, "timeout": timeout}
        yield pool.submit(jx.connect_kv, listener.address, **given), pool.submit(listener.accept)


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Hosts:
    """Request r is always the source's pages from r on, and is checked when it is received."""

    def __init__(self, source=None, target=None, **options):
        self.source, self.target = source or Side(1), target or Side(1, 1, seed=1)
        with meeting(self.source, self.target, **options) as futures:
            self.sender, self.receiver = (future.result() for future in futures)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.receiver.close()
        self.sender.close()

    def send(self, request, size=1):
        pages = [(request + i) % 8 for i in range(size)]
        return status_of(self.sender.send(self.source.cache, pages, request=request))

    def recv(self, request, size=1, wait=True):
        target, pages = self.target, list(range(size))
        target.cache, status = self.receiver.recv(target.cache, pages, request=request, wait=wait)
        if status_of(status) == OK:
            for got, sent in zip(target.twin.views, self.source.twin.views, strict=True):
                got[pages] = sent[(request + np.arange(size)) % 8]
        target.check()
        return status_of(status)

    def settle(self, at_source, at_target):
        """Waits until each side holds so many pages."""
        links, wanted = (self.sender, self.receiver), [at_source, at_target]
        until(lambda: [link.stats().pages_in_use for link in links] == wanted)


@pytest.fixture(scope="module")
def hosts():
    with Hosts(capacity=3) as hosts:
        yield hosts


@pytest.mark.parametrize(
    ("source", "target", "mode"),
    [
        ({"dp": 2, "tp": 1}, {"dp": 2, "tp": 2}, "put"),
        ({"dp": 1, "tp": 4}, {"dp": 3, "tp": 1}, "get"),
    ],
)
def test_replicas_heads_parts_and_pages_of_another_size(source, target, mode, monkeypatch):
    monkeypatch.setattr(relay, "_MOST_NUMBERS", 2)
    random, leaves = np.random.default_rng(0), ((DIMS, np.int16), ("dim page token", np.int8))
    source = Side(
        source["dp"] * source["tp"], grid=source, leaves=leaves, heads=[1, 0, 0, -1], dim=5
    )
    options = {"leaves": leaves, "head": 2, "token": 2, "part": {"dim": slice(1, 6)}, "seed": 1}
    target = Side(target["dp"] * target["tp"], 4, grid=target, **options)
    twins = [model.Link(24) for _ in range(target.replicas)]
    with Hosts(source, target, capacity=24, mode=mode) as hosts:
        assert (hosts.sender.transport, hosts.receiver.transport) == ("nixl", "nixl")
        for _ in range(4):
            source.refill()
            # Each replica sends two requests to each of the target's.
            shape = source.replicas, 2 * target.replicas
            to = np.broadcast_to(np.arange(shape[1]) // 2, shape)
            request = np.arange(shape[1]) % 2 + 2 * np.arange(shape[0])[:, None]
            pages = np.where(
                random.random((*shape, 3)) < 0.3, -1, random.integers(0, 8, (*shape, 3))
            )
            for at in np.ndindex(shape):
                cache = source.twin.replica(at[0], source.replicas)
                assert twins[to[at]].send(cache, pages[at].tolist(), request[at]) == OK
            pages, request, to = (x if source.replicas > 1 else x[0] for x in (pages, request, to))
            assert not statuses_of(
                hosts.sender.send(source.cache, pages, request=request, to=to)
            ).any()

            shape = target.replicas, 2 * source.replicas
            request = np.array([random.permutation(shape[1]) for _ in twins])
            pages = np.full((*shape, 6), -1)
            for at in np.ndindex(shape):
                sent = twins[at[0]].positions(request[at], target.twin)
                pages[at][sent] = random.permutation(8)[: len(sent)]
                cache = target.twin.replica(at[0], target.replicas)
                assert twins[at[0]].recv(cache, pages[at].tolist(), request[at]) == OK
            target.cache, status = hosts.receiver.recv(target.cache, pages, request=request)
            assert not statuses_of(status).any()
            target.check()
        hosts.settle(0, 0)
        assert hosts.sender.stats().bytes_sent == hosts.receiver.stats().bytes_sent > 0


def test_requests_wait_at_the_source_for_room_and_for_their_id(hosts):
    assert hosts.send(1, 2) == OK
    hosts.settle(0, 2)
    assert [hosts.send(1), hosts.send(2, 2)] == [OK, OK]
    assert [hosts.send(2), hosts.send(3), hosts.send(3, 4)] == [6, Status.FULL, Status.TOO_LARGE]
    assert hosts.recv(2, 2, wait=False) == Status.NOT_READY
    assert [hosts.recv(1, 2), hosts.recv(2, 2), hosts.recv(1)] == [OK] * 3
    hosts.settle(0, 0)


@pytest.mark.parametrize("caller", ["sender", "receiver"])
def test_either_job_can_release_and_cancel(hosts, caller):
    link = getattr(hosts, caller)
    for forget in link.release, link.cancel:
        assert hosts.send(1, 3) == OK
        hosts.settle(0, 3)
        assert hosts.send(2) == OK  # It waits at the source.
        forget(2)
        forget(1)
        hosts.settle(0, 0)
        assert hosts.recv(1, wait=False) == hosts.recv(2, wait=False) == Status.NOT_READY
        for _ in range(10):  # Wherever it has got to, its id is then free.
            assert hosts.send(2, 2) == OK
            link.release(2)
            hosts.settle(0, 0)
    link.cancel(3)
    assert [hosts.send(3), hosts.send(3), hosts.recv(3)] == [Status.CANCELLED, OK, OK]


def test_in_get_mode_the_oldest_requests_make_room_at_the_target():
    with Hosts(capacity=3, mode="get") as hosts:
        for request, size, held in (1, 1, 1), (2, 1, 2), (3, 1, 3), (4, 2, 3):
            assert hosts.send(request, size) == OK
            hosts.settle(0, held)
        assert [hosts.recv(1), hosts.recv(2), hosts.recv(3)] == [Status.EVICTED] * 2 + [OK]
        assert hosts.receiver.stats().evictions == 2
        assert hosts.send(2) == OK
        hosts.settle(0, 3)
        assert [hosts.recv(2), hosts.recv(4, 2)] == [OK, OK]
        assert hosts.recv(2, wait=False) == Status.NOT_READY


def test_in_get_mode_the_target_hears_of_evictions_at_the_source():
    with Hosts(capacity=1, mode="get") as hosts:
        statuses = hosts.sender.send(hosts.source.cache, [[1], [2]], request=[1, 2])
        assert statuses.tolist() == [OK, OK]
        assert [hosts.recv(1), hosts.recv(2)] == [Status.EVICTED, OK]


@pytest.mark.parametrize("mode", ["put", "get"])
@pytest.mark.parametrize("count", [40, pytest.param(1500, marks=pytest.mark.slow)])
def test_sends_receives_and_cancels_that_cross_leave_nothing_behind(mode, count):
    """A request that nobody cancels arrives, unless it is evicted."""
    fates = np.random.default_rng(0).choice(["", "", "sender", "receiver"], count)

    ahead = threading.Semaphore(4)  # Or an eviction could be forgotten before it is asked about.

    def produce():
        for request, fate in enumerate(fates):
            assert ahead.acquire(timeout=20)
            while (status := hosts.send(request, 1 + request % 3)) == Status.FULL:
                time.sleep(0.001)
            assert status == OK or (fate, status) == ("receiver", Status.CANCELLED)
            if fate == "sender":
                hosts.sender.cancel(request)

    with Hosts(capacity=6, mode=mode) as hosts, ThreadPoolExecutor() as pool:
        assert hosts.send(count) == hosts.recv(count) == OK  # Both programs are loaded.
        producing, seen = pool.submit(produce), set()
        for request, fate in enumerate(fates):
            if fate == "receiver":
                hosts.receiver.cancel(request)
            elif not fate:
                seen.add(hosts.recv(request, 1 + request % 3))
            ahead.release()
        producing.result()
        assert seen - {Status.EVICTED} == {OK} and (mode == "get" or seen == {OK})
        hosts.settle(0, 0)


@pytest.mark.parametrize("resumes", [True, False])
def test_cancel_does_not_wait_for_a_job_that_has_stopped_reading(resumes, monkeypatch):
    reading, read = threading.Event(), TcpChannel._read
    monkeypatch.setattr(TcpChannel, "_read", lambda self: (read(self), reading.wait(30))[0])
    monkeypatch.setattr(relay, "PATIENCE_SECONDS", 0.05)
    reading.set()
    with Hosts(capacity=1, mode="get") as hosts, ThreadPoolExecutor() as pool:
        source = hosts.sender._relay

        def fill_the_connection_and_cancel():
            with source._lock:
                for _ in range(32):  # A withdrawal of what was never offered is ignored.
                    source._tell("withdrawn", 0, "x" * 2**19)
            hosts.sender.cancel(1)

        reading.clear()
        try:
            pool.submit(fill_the_connection_and_cancel).result(10)
            if not resumes:
                source.abort()
                until(lambda: not source._channel._writer.is_alive())
        finally:
            reading.set()
        if resumes:
            until(lambda: not source._questions)
            assert [hosts.send(1), hosts.send(1), hosts.recv(1)] == [Status.CANCELLED, OK, OK]
        else:
            assert hosts.recv(1) == Status.BROKEN


def test_a_source_that_closes_delivers_what_there_is_room_for():
    with Hosts(capacity=2) as hosts:
        assert hosts.send(1) == OK
        hosts.settle(0, 1)
        assert [hosts.send(2), hosts.send(3)] == [OK, OK]
        hosts.sender.close()
        assert [hosts.recv(3), hosts.recv(2), hosts.recv(1)] == [Status.BROKEN, OK, OK]
        with pytest.raises(jx.CollectiveError, match="source has closed"):
            hosts.receiver.check()


def test_a_target_that_closes_breaks_the_sends():
    with Hosts(capacity=100) as hosts:
        hosts.receiver.close()
        until(lambda: hosts.send(1) == Status.BROKEN)
        hosts.sender.cancel(1)
        with pytest.raises(jx.CollectiveError, match="target has closed"):
            hosts.sender.check()


@pytest.mark.skipif(ONE_CONNECTION, reason="the send would queue behind the receive")
def test_a_link_that_ends_does_not_hold_up_a_receive_on_another(monkeypatch):
    """NIXL's end may wait for every kernel, with the GIL held, so it has to come afterwards."""
    ended, close = [], Agent.close
    monkeypatch.setattr(Agent, "close", lambda agent: (close(agent), ended.append(agent)))
    with Hosts(capacity=1, timeout=10) as steady, Hosts(capacity=1) as ending:
        for hosts in steady, ending:
            assert hosts.send(1) == hosts.recv(1) == OK
        with ThreadPoolExecutor() as pool:
            receiving = pool.submit(steady.recv, 2)
            until(lambda: is_waiting(others_than(())))
            ending.sender.close()
            time.sleep(0.3)  # For the target to hear of it.
            ended_early = len(ended)
            assert steady.send(2) == receiving.result() == OK
        assert ended_early == 0
        until(lambda: len(ended) == 2)


@pytest.mark.parametrize("shares", [True, False])
def test_jobs_on_one_host_share_memory_if_they_can(shares, monkeypatch):
    def refuse(*arguments, **options):
        raise memory.Unreachable("a GPU is hidden")

    if not shares:
        allocate = wiring._allocate
        monkeypatch.setattr(
            wiring, "_allocate", lambda *given: (allocate if given[2].alone else refuse)(*given)
        )
    with Hosts(capacity=1, far=False) as hosts:
        assert {hosts.sender.transport, hosts.receiver.transport} == {"peer" if shares else "nixl"}
        assert hosts.send(1) == hosts.recv(1) == OK


def test_both_jobs_are_told_what_is_missing(monkeypatch):
    sides = Side(1), Side(1, 1)
    with meeting(*sides, capacity=1, host_capacity=1) as futures:
        for future in futures:
            with pytest.raises(ValueError, match="host_capacity is 1, but the jobs cannot share"):
                future.result()
    monkeypatch.setitem(sys.modules, "nixl", None)
    with meeting(*sides, capacity=1) as futures:
        for future in futures:
            with pytest.raises(ImportError, match="pip install --no-deps nixl nixl-cu13"):
                future.result()


def test_slots_that_follow_each_other_at_both_ends_are_one_span():
    spans = spans_of([0, 1, 2, 4, 5], [7, 8, 10, 11, 12], 10)
    assert spans.tolist() == [[0, 70, 20], [20, 100, 10], [40, 110, 20]]
