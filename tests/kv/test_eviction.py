"""Sends that evict many requests at once."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kv.queues import queues
from kv.rig import Side, checked, status_of

import jax_ext as jx
from jax_ext import Status

TINY = {"leaves": [("page token head dim", jnp.int32)], "token": 1, "head": 1, "dim": 1}


def each_request(side, call, requests):
    """The status of `call(cache, pages, request)` for one page of each request, in one program."""

    def body(cache, requests):
        return jax.lax.scan(lambda c, r: call(c, jnp.zeros(1, jnp.int32), r), cache, requests)

    side.cache, statuses = side.program(body)(side.cache, np.asarray(requests, np.int32))
    return np.asarray(statuses)


def test_evicting_twenty_thousand_leaves_the_link_whole_and_the_ring_in_order():
    count, rotated = 20_000, 700
    source, target = Side(1, **TINY), Side(1, 1, **TINY)
    ids = np.random.default_rng(0).permutation(count + rotated)
    big, absent, everything = 10**6, 2 * 10**6, np.zeros(count, np.int32)
    with jx.KVLink(source.layout, target.layout, capacity=count, mode="get", timeout=0.1) as link:

        def send(cache, pages, request):
            return jx.send_kv(cache, pages, link, request=request)

        def recv(cache, pages, request):
            return jx.recv_kv(cache, pages, link, request=request, wait=False)

        def poll():
            target.cache, status = link.recv(target.cache, [0], request=absent, wait=False)
            return status_of(status)

        # The youngest requests end up in the first slots.
        assert not each_request(source, send, ids).any()
        polls = {poll()}
        with ThreadPoolExecutor(1) as pool:
            sent = pool.submit(lambda: status_of(link.send(source.cache, everything, request=big)))
            while not sent.done():
                polls.add(poll())
        assert (sent.result(), polls) == (Status.OK, {Status.NOT_READY})
        stats = link.stats()
        assert (stats.requests, stats.pages_in_use, stats.evictions) == (1, count, len(ids))

        # 1,001 more evictions push the oldest 1,001 of those out of the ring.
        assert not each_request(source, send, big + 1 + np.arange(1000)).any()
        assert status_of(link.send(source.cache, everything, request=big)) == Status.OK
        statuses = each_request(target, recv, [*ids[rotated:][:2000], *ids[-100:]])
        assert statuses.tolist() == [Status.NOT_READY] * 1001 + [Status.EVICTED] * 1099


@pytest.mark.parametrize("as_one", [False, True], ids=["many requests", "one long request"])
def test_a_send_scans_the_directory_a_few_times_however_many_it_evicts(as_one):
    """A scan for each request that goes would make the work quadratic."""
    count = 256  # A GPU takes so many requests in one window.
    source, target = Side(1, **TINY), Side(1, 1, **TINY)
    pages, ids = np.zeros((count, 1), np.int32), np.arange(count)
    with jx.KVLink(source.layout, target.layout, capacity=4 * count, mode="get") as link:
        (queue,) = link._state.directory.queues

        def scans(pages, request):
            before = queue.slots_scanned()
            assert not np.asarray(link.send(source.cache, pages, request=request)).any()
            return (queue.slots_scanned() - before) / (4 * count)

        without_eviction = [scans(pages, ids + turn * count) for turn in range(4)][-1]
        late = ids + 4 * count
        evicting = scans(pages[:, 0], late[0]) if as_one else scans(pages, late)
        assert link.stats().evictions == count
        assert 1 <= without_eviction <= 4
        assert evicting <= 8


@pytest.mark.parametrize(("capacity", "host_capacity"), [(24, 0), (5, 24), (20, 20)])
def test_small_and_large_sends_evict_as_the_model_does(capacity, host_capacity):
    """Receives leave gaps among the ages, and the host can lose more than the ring holds."""
    random = np.random.default_rng(capacity)
    sides = Side(2, **TINY | {"head": 2}), Side(1, 2, seed=1, **TINY | {"head": 2})
    with checked(*sides, capacity=capacity, host_capacity=host_capacity, mode="get") as rig:
        most = 0
        for request in range(120):
            size = random.integers(8, 21) if request % 20 == 19 else random.integers(3)
            before = rig.twin.counts["evictions"]
            assert rig.send(random.integers(8, size=size), request) == Status.OK
            most = max(most, rig.twin.counts["evictions"] - before)
            if random.random() < 0.2:
                rig.recv([], int(random.choice(list(rig.twin.waiting))))
            if size > 2:
                for old in set(range(max(0, request - 60), request)) - set(rig.twin.waiting):
                    rig.recv([], old)
        assert most > 5


@pytest.mark.parametrize(("capacity", "host_capacity"), [(400, 0), (60, 90), (7, 0)])
def test_a_call_of_many_requests_evicts_as_so_many_calls_would(capacity, host_capacity):
    """Its entries evict in batches. Idle entries leave gaps among the ages, and ids come again."""
    random, sides = np.random.default_rng(capacity), (Side(1, **TINY), Side(1, 1, **TINY))
    options = {"capacity": capacity, "host_capacity": host_capacity, "metadata_size": 1}
    with queues(*sides, mode="get", **options) as rig:
        for idle in 0.0, 0.1, 0.9, 0.95, 0.0, 0.5, 0.0:
            request = np.where(random.random(300) < idle, -1, random.integers(4000, size=300))
            pages = np.where(random.random((300, 3)) < 0.5, -1, random.integers(8, size=(300, 3)))
            rig.forget("cancel", int(request.max()), 0)
            rig.send([pages], [request])
            asked = random.choice([*filter(None, rig.twins[0].evicted), *request], 300)
            rig.recv(np.full((1, 300, 1), -1), [np.where(random.random(300) < 0.7, -1, asked)])
        assert rig.link.stats().evictions > 400
