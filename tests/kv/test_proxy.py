"""Links over NIXL, with both jobs in this process. tests/processes has them in two."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from kv import model
from kv.hosts import Hosts
from kv.queues import statuses_of
from kv.rig import DIMS, Side
from kv.two_jobs import meeting, until

from jax_ext import Status
from jax_ext._kv import wiring
from jax_ext._kv.network import proxy
from jax_ext._kv.network.agent import spans_of
from jax_ext._kv.network.target import TargetProxy
from jax_ext._setup import memory
from jax_ext._setup.processes import TcpChannel

pytestmark = pytest.mark.nixl
OK = Status.OK


@pytest.mark.parametrize(
    ("source", "target", "mode"),
    [
        ({"dp": 2, "tp": 1}, {"dp": 2, "tp": 2}, "put"),
        ({"dp": 1, "tp": 4}, {"dp": 3, "tp": 1}, "get"),
    ],
)
def test_replicas_heads_parts_and_pages_of_another_size(source, target, mode, monkeypatch):
    monkeypatch.setattr(proxy, "_MOST_NUMBERS", 2)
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


@pytest.mark.parametrize("caller", ["sender", "receiver"])
def test_either_job_can_drop_a_request_that_is_travelling(caller, writes_end):
    with Hosts(capacity=2) as hosts:
        link = getattr(hosts, caller)
        for forget, answer in (link.release, None), (link.cancel, True):
            writes_end.clear()
            assert hosts.send(1, 2) == OK
            hosts.settle(2, 2)
            assert hosts.receiver.pending() == []
            assert forget(1) is answer
            hosts.source.refill()
            assert hosts.send(1, 2) == OK  # Into the slots that NIXL is reading.
            writes_end.set()
            assert [hosts.recv(1, 2), hosts.recv(1, wait=False)] == [OK, Status.NOT_READY]
            hosts.settle(0, 0)


def test_a_request_that_is_evicted_while_it_travels_never_arrives(writes_end):
    with Hosts(capacity=1, mode="get") as hosts:
        writes_end.clear()
        assert hosts.send(1) == OK
        hosts.settle(1, 1)
        assert [hosts.send(2), hosts.recv(1, wait=False)] == [OK, Status.EVICTED]
        assert hosts.send(1) == OK
        assert hosts.recv(1, wait=False) == Status.NOT_READY  # No longer evicted.
        writes_end.set()
        assert [hosts.recv(1), hosts.recv(2)] == [OK, Status.EVICTED]


def test_a_cancel_that_races_with_a_receive_says_who_won():
    with Hosts(capacity=2) as hosts, ThreadPoolExecutor() as pool:
        for request in range(60):
            assert hosts.send(request) == OK
            time.sleep(request % 4 * 0.002)
            receiving = pool.submit(hosts.recv, request, wait=False)
            time.sleep(request % 5 * 0.0002)
            assert hosts.sender.cancel(request) == (receiving.result() != OK)


def test_a_full_link_is_idle(monkeypatch):
    """No request waits for room at the target, so nothing tries again and again."""
    with Hosts(capacity=8) as hosts:
        statuses = []
        for request in range(16):
            statuses.append(hosts.send(request))
            hosts.settle(0, min(request + 1, 8))
        assert statuses == [OK] * 8 + [Status.FULL] * 8
        is_busy, advance = [], TargetProxy._advance
        monkeypatch.setattr(TargetProxy, "_advance", lambda self: is_busy.append(advance(self)))
        until(lambda: len(is_busy) > 2)
        assert not any(is_busy)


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
    monkeypatch.setattr(proxy, "PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(TargetProxy, "_on_ignored", lambda *given: None, raising=False)
    reading.set()
    with Hosts(capacity=1, mode="get") as hosts, ThreadPoolExecutor() as pool:
        source = hosts.sender._state.nixl.proxy

        def fill_the_connection_and_cancel():
            with source._lock:
                for _ in range(32):
                    source._tell("ignored", "x" * 2**19)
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
    with meeting(*sides, capacity=1, host_capacity=1) as (*futures, _):
        for future in futures:
            with pytest.raises(ValueError, match="host_capacity is 1, but the jobs cannot share"):
                future.result()
    monkeypatch.setitem(sys.modules, "nixl", None)
    with meeting(*sides, capacity=1) as (*futures, _):
        for future in futures:
            with pytest.raises(ImportError, match="pip install --no-deps nixl nixl-cu13"):
                future.result()


def test_slots_that_follow_each_other_at_both_ends_are_one_span():
    spans = spans_of([0, 1, 2, 4, 5], [7, 8, 10, 11, 12], 10)
    assert spans.tolist() == [[0, 70, 20], [20, 100, 10], [40, 110, 20]]
