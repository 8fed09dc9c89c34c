"""Jobs that are killed and replaced, while the other job keeps its link and its programs."""

import itertools
import threading
import time
import uuid
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from kv.two_jobs import KEY, threads, until
from processes import pages, steps
from processes.jobs import Job, free_address, jobs_at_once, mesh_of, state

import jax_ext as jx
from jax_ext import Status

OK = Status.OK


def decode_for_ever(name):
    """Receives each request as it comes, into pages 0 and 1, and checks them by its metadata."""
    link, cache = state.links[name], pages.put(pages.numbered(), mesh_of(), pages.SPEC)

    @jax.jit(donate_argnums=0)
    @jax.shard_map(mesh=mesh_of(), in_specs=(pages.SPEC, P()), out_specs=(pages.SPEC, P()))
    def step(cache, request):
        return jx.recv_kv(cache, np.int32([[0, 1]]), link, request=request, wait=False)

    while not state.stop.is_set():
        arrived = link.pending()[:1]
        cache, status = step(cache, np.int32([arrived[0].request if arrived else -1]))
        status, held = status.tolist(), np.array(cache.addressable_shards[0].data)
        state.steps[name] += 1
        if arrived and status != [Status.BROKEN]:  # A source may have died with the lock.
            start, page = arrived[0].metadata
            want = [*pages.numbered(start)[[page, 7 - page]], *pages.numbered()[2:]]
            assert status == [OK] and arrived[0].pages == 2
            np.testing.assert_array_equal(held, np.array(want)[:, :, : held.shape[2]])
            state.received[name].add(start)
        time.sleep(0.001)


def listen(transports):
    options = {"target": pages.layout_of(), "capacity": 6, "metadata_size": 2, "timeout": 60}
    state.listeners = {
        name: jx.KVListener(("127.0.0.1", 0), authkey=KEY, **options) for name in transports
    }
    return {name: listener.address for name, listener in state.listeners.items()}


def accept_and_decode():
    def count(event, *given, **more):
        state.compiles += "backend_compile" in event

    state.links = {name: listener.accept() for name, listener in state.listeners.items()}
    assert [link.transport for link in state.links.values()] == list(state.links)
    state.stop, state.compiles, state.errors = threading.Event(), 0, []
    state.steps = dict.fromkeys(state.links, 0)
    state.received = {name: set() for name in state.links}
    jax.monitoring.register_event_duration_secs_listener(count)
    threading.excepthook = lambda failure: state.errors.append(repr(failure.exc_value))
    for name in state.links:
        threading.Thread(target=decode_for_ever, args=[name], daemon=True).start()


def reset():
    for link in state.links.values():
        link.reset()


def connect_and_send_for_ever(addresses, start):
    def send(link):
        for request in itertools.count(start):
            page = request % 8
            given = [page, 7 - page]
            while int(link.send(state.source, given, request=request, metadata=[start, page])):
                time.sleep(0.001)

    pages.fill_source(None, start)
    for name, address in addresses.items():
        with threads(far=name == "nixl"):
            link = jx.connect_kv(address, authkey=KEY, source=pages.layout_of(), timeout=60)
        threading.Thread(target=send, args=[link], daemon=True).start()


def await_requests_of(start):
    until(lambda: state.errors or all(start in each for each in state.received.values()))
    assert not state.errors
    time.sleep(0.3)  # For the threads of set-up to end.
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * 4096
    return state.compiles, steps.resources(), resident


def count_steps():
    return dict(state.steps)


@pytest.mark.nixl
def test_prefill_is_killed_and_replaced_three_times_while_decode_goes_on():
    """Each prefill job has a link of each transport, and is killed in the middle of its sends."""
    with jobs_at_once([2], *[[1]] * 4) as (decode, *prefills):
        (addresses,), seen = decode.run(listen, ["peer", "nixl"]), []
        for life, prefill in enumerate(prefills):
            joining = decode.start(reset if life else accept_and_decode)
            with prefill:
                prefill.run(connect_and_send_for_ever, addresses, life * 10**6)
                joining()
                seen += decode.run(await_requests_of, life * 10**6)
            (before,) = decode.run(count_steps)
            until(lambda: all(n > before[k] + 2 for k, n in decode.run(count_steps)[0].items()))  # noqa: B023
    compiles, resources, resident = zip(*seen, strict=True)
    assert compiles[0] > 0 and len(set(compiles)) == 1
    assert resources[1:] == resources[:1] * 3
    assert resident[3] - resident[1] < 8 << 20, resident


@pytest.mark.parametrize(
    "transport", ["peer", pytest.param("nixl", marks=[pytest.mark.nixl, pytest.mark.slow])]
)
def test_decode_is_killed_and_replaced_and_each_job_has_two_processes(transport):
    def listen_and_accept(address):
        key = {} if isinstance(address, str) else {"authkey": KEY}
        with jx.KVListener(address, target=pages.layout_of(), capacity=1, **key) as listener:
            state.links = {"link": listener.accept(60)}
        pages.fill_target()
        return state.links["link"].transport

    def connect(address):
        key = {} if isinstance(address, str) else {"authkey": KEY}
        state.links = {"link": jx.connect_kv(address, source=pages.layout_of(), timeout=60, **key)}
        pages.fill_source()

    address = uuid.uuid4().hex
    if transport == "nixl":
        host, port = free_address().split(":")
        address = host, int(port)
    hosts = "aa" if transport == "peer" else "bb"
    with Job([1, 1], hosts="aa") as prefill:
        for life in range(2):
            joining = prefill.start(*(pages.do, "link", "reset") if life else (connect, address))
            with Job([1, 1], hosts=hosts) as decode:
                assert decode.run(listen_and_accept, address) == [transport] * 2
                joining()
                assert prefill.run(pages.send, "link", [life], 1) == [OK] * 2
                assert decode.run(pages.receive, "link", [5], 1) == [OK] * 2
                pages.assert_target_has(decode, {5: pages.numbered()[life]})
                assert decode.run(pages.do, "link", "cancel", 2) == [False] * 2
                sent = [prefill.run(pages.send, "link", [3], 2) for _ in range(2)]
                assert sent == [[Status.CANCELLED] * 2, [OK] * 2]
                assert prefill.run(pages.do, "link", "cancel", 2) == [True] * 2
                assert prefill.run(pages.send, "link", [3], 1) == [OK] * 2  # The link is full.
