"""KV links between independent jobs."""

import itertools
import os
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from processes import pages, steps
from processes.jobs import Job, state

import jax_ext as jx
from jax_ext import Status
from jax_ext._setup import memory, processes


def listen(address, side="target", options=None):
    options = {side: pages.layout_of(), "capacity": 4, "timeout": 1000} | (options or {})
    state.listener, state.links = jx.KVListener(address, **options), {}
    pages.fill_target() if side == "target" else pages.fill_source()


def accept(name, timeout=60):
    state.links[name] = state.listener.accept(timeout)


def connect(address, side="source", start=0, shape=pages.SHAPE, timeout=60):
    options = {side: pages.layout_of(None, shape), "timeout": timeout}
    state.links = {"link": jx.connect_kv(address, **options)}
    pages.fill_target() if side == "target" else pages.fill_source(None, start)


def close_all():
    for each in (*state.links.values(), state.listener):
        each.close()


def join(listening, name, calling, *arguments):
    connected = calling.start(connect, *arguments)
    listening.run(accept, name)
    connected()


@pytest.fixture
def address():
    return f"test-{uuid.uuid4().hex}"


@pytest.fixture(scope="module")
def two_jobs():
    with Job([1, 1]) as decode, Job([1]) as prefill:
        yield decode, prefill


@pytest.fixture
def decode(two_jobs, address):
    """A job of two processes that listens as the target."""
    two_jobs[0].run(listen, address)
    yield two_jobs[0]
    two_jobs[0].run(close_all)


@pytest.fixture
def prefill(two_jobs):
    return two_jobs[1]


@pytest.mark.slow
def test_a_killed_job_breaks_only_its_link_and_can_connect_again(decode, prefill, address):
    join(decode, "steady", prefill, address)
    with Job([1]) as doomed:
        join(decode, "doomed", doomed, address, "source", 10_000)
        assert doomed.run(pages.send, "link", [1], 1) == [Status.OK]
        assert decode.run(pages.receive, "doomed", [0], 9, False) == [Status.NOT_READY] * 2
        waiting = decode.start(pages.receive, "doomed", [0], 2)
        time.sleep(0.5)
    assert waiting() == [Status.BROKEN] * 2
    assert all("source stopped answering" in m for m in decode.errors(pages.do, "doomed", "check"))
    assert decode.run(pages.receive, "doomed", [0], 1) == [Status.OK] * 2
    decode.run(pages.do, "doomed", "close")

    assert prefill.run(pages.send, "link", [2], 1) == [Status.OK]
    assert decode.run(pages.receive, "steady", [1], 1) == [Status.OK] * 2
    with Job([1, 1]) as restarted:
        join(decode, "again", restarted, address, "source", 20_000)
        assert restarted.run(pages.send, "link", [3], 1) == [Status.OK] * 2
        assert decode.run(pages.receive, "again", [2], 1) == [Status.OK] * 2
    sent = {page: pages.numbered(start)[page + 1] for page, start in enumerate([10_000, 0, 20_000])}
    pages.assert_target_has(decode, sent)
    prefill.run(pages.do, "link", "close")


def test_a_kill_amid_sends_tears_no_request(decode, address):
    def send_for_ever():
        for request in itertools.count():
            while pages.send("link", [request % 8], request) == Status.FULL:
                pass

    def receive_until_broken(first, most):
        for request in range(first, most):
            if (status := pages.receive("link", [0], request)) != Status.OK:
                return status
            want = pages.numbered()[request % 8]
            for shard in state.target.addressable_shards:
                np.testing.assert_array_equal(np.asarray(shard.data)[0], want[shard.index[1:]])

    with Job([1, 1]) as doomed:
        join(decode, "link", doomed, address)
        doomed.start(send_for_ever)
        assert decode.run(receive_until_broken, 0, 10) == [None] * 2
        finish = decode.start(receive_until_broken, 10, 2**31)
        doomed.processes[1].kill()
        assert finish() == [Status.BROKEN] * 2


def test_a_kill_during_set_up_leaves_the_listener_working(decode, prefill, address):
    def die_with_the_memory_mapped(address):
        memory.probe = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
        connect(address)

    before = decode.run(steps.resources)
    with Job([1]) as doomed:
        doomed.start(die_with_the_memory_mapped, address)
        for message in decode.errors(accept, "link"):
            assert "process 0 of the other job died" in message
    assert decode.run(steps.resources) == before
    join(decode, "link", prefill, address)
    prefill.run(pages.do, "link", "close")


def test_a_killed_listener_breaks_the_link_and_frees_its_address(prefill, address):
    def send_until_broken():
        while (status := pages.send("link", [0], 1)) in (Status.OK, Status.DUPLICATE):
            time.sleep(0.01)
        return status

    for _ in range(2):
        with Job([1]) as doomed:
            doomed.run(listen, address)
            join(doomed, "link", prefill, address)
            assert prefill.run(pages.send, "link", [0], 1) == [Status.OK]
        assert prefill.run(send_until_broken) == [Status.BROKEN]
        assert "target stopped answering" in prefill.errors(pages.do, "link", "check")[0]
        prefill.run(pages.do, "link", "close")


def test_a_source_can_listen_and_its_requests_outlive_it(two_jobs, address):
    target = two_jobs[0]
    connected = target.start(connect, address, "target")  # Before anybody listens.
    with Job([1]) as source:
        source.run(listen, address, "source", {"mode": "get", "capacity": 2, "host_capacity": 2})
        source.run(accept, "link")
        connected()
        assert source.run(pages.send, "link", [4, 5], 1) == [Status.OK]
        assert source.run(pages.send, "link", [6], 2) == [Status.OK]
        source.processes[0].leave()
        assert source.processes[0].exit_code() == 0
    assert target.run(pages.receive, "link", [0, 1], 1) == [Status.OK] * 2
    assert target.run(pages.receive, "link", [2], 2) == [Status.OK] * 2
    assert target.run(pages.receive, "link", [3], 3) == [Status.BROKEN] * 2
    assert all("source has closed" in m for m in target.errors(pages.do, "link", "check"))
    pages.assert_target_has(target, {page: pages.numbered()[4 + page] for page in range(3)})
    target.run(pages.do, "link", "close")


def close_while_receiving(name):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(pages.receive, name, [0], 2)
        time.sleep(0.5)
        state.links[name].close()
        return waiting.result()


def test_a_target_that_closes_ends_its_own_waiting_receive(decode, prefill, address):
    join(decode, "link", prefill, address)
    assert prefill.run(pages.send, "link", [4], 1) == [Status.OK]
    assert decode.run(pages.receive, "link", [0], 1) == [Status.OK] * 2
    assert decode.run(close_while_receiving, "link") == [Status.BROKEN] * 2
    assert prefill.run(pages.send, "link", [4], 2) == [Status.BROKEN]
    prefill.run(pages.do, "link", "close")


def connect_as_another_build(address):
    version, processes.jobs.BUILD = processes.jobs.BUILD, 0
    try:
        connect(address)
    finally:
        processes.jobs.BUILD = version


@pytest.mark.parametrize(
    ("attempt", "arguments", "kind", "cause"),
    [
        (connect, ("source", 0, (8, 4, 4, 32)), "ValueError", "Axis 'dim' of cache has length 32"),
        (connect, ("target",), "ValueError", "both jobs gave their layout as the target"),
        (connect_as_another_build, (), "CollectiveError", "disagree on the build"),
    ],
)
def test_both_jobs_are_told_of_a_mismatch(
    decode, prefill, address, attempt, arguments, kind, cause
):
    before = decode.run(steps.resources)
    finish = prefill.start(attempt, address, *arguments)
    assert all(cause in message for message in decode.errors(accept, "link", kind=kind))
    (error,) = finish(may_raise=True)
    assert error.kind == kind
    assert cause in error.message
    assert decode.run(steps.resources) == before

    join(decode, "link", prefill, address)
    prefill.run(pages.do, "link", "close")


def test_a_job_that_gave_up_waiting_is_passed_over(decode, prefill, address):
    (message,) = prefill.errors(
        connect, address, "source", 0, pages.SHAPE, 0.2, kind="TimeoutError"
    )
    assert f"no job on this host accepted at '{address}' within 0.2 s" == message
    for message in decode.errors(accept, "link", 0, kind="TimeoutError"):
        assert "no job connected" in message
    join(decode, "link", prefill, address)
    prefill.run(pages.do, "link", "close")


def test_an_address_has_one_listener_at_a_time(address):
    layout = pages.layout_of([0])
    listener = jx.KVListener(address, target=layout, capacity=1)
    with listener, pytest.raises(OSError, match=f"listen at '{address}': Address already in use"):
        jx.KVListener(address, target=layout, capacity=1)
    with pytest.raises(ValueError, match="the listener is closed"):
        listener.accept()
    jx.KVListener(address, target=layout, capacity=1).close()


def test_mistakes_are_named(address):
    layout = pages.layout_of([0])
    with pytest.raises(TypeError, match="either source or target"):
        jx.connect_kv(address, source=layout, target=layout)
    with pytest.raises(TypeError, match="source is 3"):
        jx.connect_kv(address, source=3)
    with pytest.raises(TypeError, match="address is 8000"):
        jx.connect_kv(8000, source=layout)
    with pytest.raises(ValueError, match="1 to 80 bytes"):
        jx.KVListener("x" * 81, source=layout, capacity=1)
    with pytest.raises(ValueError, match="capacity is 0"):
        jx.KVListener(address, source=layout, capacity=0)
    listener = jx.KVListener(address, source=layout, capacity=1)
    with listener, pytest.raises(ValueError, match="timeout is -1"):
        listener.accept(-1)
