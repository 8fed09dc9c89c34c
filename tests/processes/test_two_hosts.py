"""KV links over NIXL, between jobs that are told that they are on different hosts."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from kv.two_jobs import until
from processes import pages
from processes.jobs import Job, mesh_of, put, shards, state

import jax_ext as jx
from jax_ext import Status
from jax_ext._kv.network.agent import Agent
from jax_ext._setup.members import others_than
from jax_ext._setup.waits import is_waiting

pytestmark = pytest.mark.nixl
KEY, OK = b"a secret", Status.OK
LARGE = 8, 16, 4, 2**15  # Pages of 8 MiB.


def listen(shape=pages.SHAPE, timeout=60):
    options = {"target": pages.layout_of(None, shape), "capacity": 8, "timeout": timeout}
    state.listener = jx.KVListener(("127.0.0.1", 0), authkey=KEY, **options)
    return state.listener.address


def listen_as_replicas():
    mesh = mesh_of([[0], [1]], ("dp", "tp"))
    state.halves = put(np.full(pages.SHAPE, -1, np.int32), mesh, P("dp", None, "tp"))
    options = {"target": jx.KVLayout(state.halves, mesh, "tp"), "capacity": 8, "timeout": 20}
    state.listener = jx.KVListener(("127.0.0.1", 0), authkey=KEY, **options)
    return state.listener.address


def accept(name):
    with state.listener:
        state.links = getattr(state, "links", {}) | {name: state.listener.accept(60)}
    return state.links[name].transport


def connect(address, name, shape=pages.SHAPE, key=KEY, timeout=60):
    layout = pages.layout_of(None, shape)
    link = jx.connect_kv(address, authkey=key, source=layout, timeout=timeout)
    state.links = getattr(state, "links", {}) | {name: link}
    return os.getpid()


def join(decode, prefill, name, shape=pages.SHAPE, timeout=60):
    (address,) = set(decode.run(listen, shape, timeout))
    refusals = prefill.errors(connect, address, name, shape, b"a guess")
    assert all("has another authkey" in each for each in refusals)
    connected = prefill.start(connect, address, name, shape)
    assert set(decode.run(accept, name)) == {"nixl"}
    return connected()[0]


@pytest.fixture(scope="module")
def decode():
    with Job([1, 1], hosts="bb") as job:
        yield job


@pytest.fixture(scope="module")
def prefill(decode):
    with Job([1], hosts="a") as job:
        join(decode, job, "steady")
        job.run(pages.fill_source)
        yield job


def test_pages_reach_every_process_of_the_other_job(decode, prefill):
    decode.run(pages.fill_target)
    decode.run(pages.do, "steady", "cancel", 1)
    sent = [prefill.run(pages.send, "steady", [5, -1, 2], 1) for _ in range(2)]
    assert sent == [[Status.CANCELLED], [OK]]
    assert decode.run(pages.receive, "steady", [7, -1, 0], 1) == [OK] * 2
    pages.assert_target_has(decode, {7: pages.numbered()[5], 0: pages.numbered()[2]})


def test_a_stall_and_a_kill_in_the_middle_of_a_transfer(decode, prefill):
    def fill(value):
        state.large = put(np.full(LARGE, value, np.int32), mesh_of(), pages.SPEC)

    def send(request):
        return int(state.links["doomed"].send(state.large, range(8), request=request))

    def stop_when_it_has_begun(sender):
        """Whether the request has room here, and is not whole."""
        link, deadline = state.links["doomed"], time.monotonic() + 60
        before = link.stats().bytes_sent
        while not link.stats().pages_in_use and time.monotonic() < deadline:
            time.sleep(0.0005)
        os.kill(sender, signal.SIGSTOP)
        time.sleep(0.2)
        return link.stats().bytes_sent == before

    def receive(request):
        state.large, status = state.links["doomed"].recv(state.large, range(8), request=request)
        (held,) = shards(state.large)
        return int(status), held.min(), held.max()

    with Job([1], hosts="c") as doomed:
        sender = join(decode, doomed, "doomed", LARGE, 2)
        doomed.run(fill, 7)
        decode.run(fill, -1)
        for request in range(10):
            stopped = decode.start(stop_when_it_has_begun, sender, on=[0])
            sending = doomed.start(send, request)
            if stopped() == [True]:
                break
            os.kill(sender, signal.SIGCONT)
            assert sending() == [OK]
            decode.run(pages.do, "doomed", "release", request)
        else:
            pytest.fail("every transfer ended before it could be stopped")
        assert decode.run(receive, request) == [(Status.TIMEOUT, -1, -1)] * 2

        decode.run(pages.fill_target)
        assert prefill.run(pages.send, "steady", [3], 2) == [OK]
        assert decode.run(pages.receive, "steady", [1], 2) == [OK] * 2
    assert decode.run(receive, request) == [(Status.BROKEN, -1, -1)] * 2
    assert all("source stopped answering" in m for m in decode.errors(pages.do, "doomed", "check"))
    decode.run(pages.do, "doomed", "close")
    assert prefill.run(pages.send, "steady", [4], 3) == [OK]
    assert decode.run(pages.receive, "steady", [2], 3) == [OK] * 2
    pages.assert_target_has(decode, {1: pages.numbered()[3], 2: pages.numbered()[4]})


def test_a_target_outlives_a_source_that_dies_with_writes_on_the_wire(decode):
    """UCX aborts a target that cannot acknowledge such writes to GPU memory."""

    def send_and_die(target):
        write = Agent.write

        def last_write(*given):
            os.kill(target, signal.SIGSTOP)
            time.sleep(0.1)
            for _ in range(4):
                write(*given)
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)

        Agent.write = last_write
        pages.send("dying", [0, 1], 1)

    def own_pid():
        return os.getpid()

    with Job([1], hosts="c") as doomed:
        source, target = join(decode, doomed, "dying"), decode.run(own_pid)[0]
        doomed.run(pages.fill_source)
        decode.run(pages.fill_target)
        doomed.start(send_and_die, target)
        try:
            until(lambda: os.waitid(os.P_PID, source, os.WEXITED | os.WNOHANG | os.WNOWAIT))
        finally:
            os.kill(target, signal.SIGCONT)
    assert decode.run(pages.receive, "dying", [0, 1], 1) == [Status.BROKEN] * 2
    decode.run(pages.do, "dying", "close")


@pytest.mark.slow
def test_a_target_that_stalls_goes_on_and_one_that_dies_breaks_the_sends(prefill):
    def send_until_broken():
        deadline = time.monotonic() + 30
        while pages.send("link", [0], 9) != Status.BROKEN:
            assert time.monotonic() < deadline

    with Job([1], hosts="d") as doomed:
        join(doomed, prefill, "link")
        doomed.run(pages.fill_target)
        with doomed.processes[0].paused():
            assert [prefill.run(pages.send, "link", [i], i) for i in (1, 2)] == [[OK]] * 2
            prefill.run(pages.do, "link", "cancel", 2)
        assert doomed.run(pages.receive, "link", [0], 1) == [OK]
        assert doomed.run(pages.receive, "link", [1], 2, False) == [Status.NOT_READY]
        pages.assert_target_has(doomed, {0: pages.numbered()[1]})
    prefill.run(send_until_broken)
    assert "the other job died" in prefill.errors(pages.do, "link", "check")[0]
    prefill.run(pages.do, "link", "close")


@pytest.mark.slow
def test_a_source_closes_in_time_though_its_write_is_stuck(prefill):
    def send():
        large = put(np.full(LARGE, 7, np.int32), mesh_of(), pages.SPEC)
        return int(state.links["stuck"].send(large, range(8), request=1))

    def stop_when_it_has_begun():
        while not state.links["stuck"].stats().pages_in_use:
            time.sleep(0.0005)
        os.kill(os.getpid(), signal.SIGSTOP)

    with Job([1], hosts="d") as stalled:
        connected = prefill.start(connect, *stalled.run(listen, LARGE), "stuck", LARGE, KEY, 3)
        stalled.run(accept, "stuck")
        connected()
        stalled.start(stop_when_it_has_begun)
        assert prefill.run(send) == [OK]
        start = time.monotonic()
        (message,) = prefill.errors(pages.do, "stuck", "close")
        assert "without delivering the requests [1]" in message
        assert time.monotonic() - start < 3 + 5


@pytest.mark.slow
def test_a_source_that_exits_without_closing_still_delivers(decode):
    with Job([1], hosts="e") as brief:
        join(decode, brief, "brief")
        brief.run(pages.fill_source)
        assert brief.run(pages.send, "brief", [6], 1) == [OK]
        brief.processes[0].leave()
        assert brief.processes[0].exit_code() == 0
    decode.run(pages.fill_target)
    assert decode.run(pages.receive, "brief", [0], 1) == [OK] * 2
    assert decode.run(pages.receive, "brief", [1], 2) == [Status.BROKEN] * 2
    assert all("source has closed" in m for m in decode.errors(pages.do, "brief", "check"))
    pages.assert_target_has(decode, {0: pages.numbered()[6]})


@pytest.mark.parametrize("host", ["a", pytest.param("b", marks=pytest.mark.slow)])
def test_replicas_in_processes_of_their_own_close_one_by_one(decode, prefill, host):
    """The job of two processes sends here. On host "b" the link shares memory."""

    def link_replicas(address):
        mesh = mesh_of([[0], [1]], ("dp", "tp"))
        state.halves = put(pages.numbered(), mesh, P("dp", None, "tp"))
        layout = jx.KVLayout(state.halves, mesh, "tp")
        state.links["halves"] = jx.connect_kv(address, authkey=KEY, source=layout, timeout=60)

    def send_and_close():
        with state.links["halves"] as link:
            link.cancel(5)
            time.sleep(0.3 * jax.process_index())
            return shards(
                link.send(state.halves, [[[1], [0]], [[2], [0]]], request=[[1, -1], [2, 5]])
            )

    with Job([1], hosts=host) if host == "b" else contextlib.nullcontext(prefill) as target:
        connected = decode.start(link_replicas, *target.run(listen))
        assert target.run(accept, "halves") == ["peer" if host == "b" else "nixl"]
        connected()
        target.run(pages.fill_target)
        sending = decode.start(send_and_close)
        assert [target.run(pages.receive, "halves", [i], i) for i in (2, 1)] == [[OK]] * 2
        assert np.ravel(sending()).tolist() == [OK, Status.NOT_READY, OK, Status.CANCELLED]
        assert target.run(pages.receive, "halves", [0], 3) == [Status.BROKEN]
        pages.assert_target_has(target, {1: pages.numbered()[1], 2: pages.numbered()[4 + 2]})


@pytest.mark.parametrize(
    ("host", "first", "waits"),
    [
        ("a", 0, False),
        ("a", 1, True),
        pytest.param("a", 1, False, marks=pytest.mark.slow),
        pytest.param("b", 0, False, marks=pytest.mark.slow),
        pytest.param("b", 0, True, marks=pytest.mark.slow),
    ],
)
def test_a_target_replica_that_closes_spares_the_other(decode, prefill, host, first, waits):
    """Unless its own receive waits. On host "b" the link shares memory."""

    def receive_and_close(first, waits):
        """Replica `first` is idle, unless it waits for a request that never comes."""
        link, request = state.links["halves"], np.roll([6 if waits else -1, 5], first)
        with ThreadPoolExecutor() as pool, link:
            receiving = pool.submit(
                link.recv, state.halves, [[[0]], [[0]]], request=request[:, None]
            )
            if waits and jax.process_index() == first:
                deadline = time.monotonic() + 20
                while not is_waiting(others_than(())):
                    assert time.monotonic() < deadline
            else:
                jax.block_until_ready(receiving.result())
        cache, status = receiving.result()
        return shards(status)[0].item(), shards(cache)[0][0]

    def send(to):
        return int(state.links["halves"].send(state.source, [3], request=5, to=to))

    def send_until_refused(to):
        """Sends from before the replica closed, or before the news of that, are in its queue."""
        link, deadline = state.links["halves"], time.monotonic() + 20
        while link.send(state.source, [0], request=6, to=to) in (OK, Status.DUPLICATE):
            assert time.monotonic() < deadline
        link.check()
        return link.send(state.source, [[0], [0]], request=[7, 8], to=[to, 1 - to]).tolist()

    def send_until_broken():
        deadline = time.monotonic() + 10
        while int(state.links["halves"].send(state.source, [0], request=9, to=0)) != Status.BROKEN:
            assert time.monotonic() < deadline

    with Job([1], hosts=host) if host == "b" else contextlib.nullcontext(prefill) as source:
        (address,) = set(decode.run(listen_as_replicas))
        connected = source.start(connect, address, "halves")
        assert set(decode.run(accept, "halves")) == {"peer" if host == "b" else "nixl"}
        connected()
        source.run(pages.fill_source)
        receiving = decode.start(receive_and_close, first, waits)
        if waits:
            assert [status for status, _ in receiving()] == [Status.BROKEN] * 2
        else:
            assert source.run(send_until_refused, first) == [[Status.BAD_INDEX, OK]]
            assert source.run(send, 1 - first) == [OK]
            (idle, _), (status, page) = receiving()[:: -1 if first else 1]
            assert (idle, status) == (Status.NOT_READY, OK)
            np.testing.assert_array_equal(page, pages.numbered()[3])
        source.run(send_until_broken)
        source.run(pages.do, "halves", "close")


@pytest.mark.slow
def test_a_target_replica_that_exits_spares_the_other(prefill):
    def send():
        return int(state.links["halves"].send(state.source, [3], request=5, to=1))

    def receive():
        _, status = state.links["halves"].recv(state.halves, [[[0]], [[0]]], request=[[-1], [5]])
        return shards(status)[0].item()

    with Job([1, 1], hosts="dd") as target:
        connected = prefill.start(connect, target.run(listen_as_replicas)[0], "halves")
        target.run(accept, "halves")
        connected()
        receiving = target.start(receive, on=[1])
        assert target.run(receive, on=[0]) == [Status.NOT_READY]
        target.processes[0].leave()
        time.sleep(2)  # For it to close the link.
        assert prefill.run(send) == receiving() == [OK]
        target.processes[1].leave()
        assert [process.exit_code() for process in target.processes] == [0, 0]
    prefill.run(pages.do, "halves", "close")
