"""Several requests in a call, and cancellation."""

import time

import jax
import numpy as np
import pytest
from kv.queues import queues, random_recv, random_send
from kv.rig import Side, checked

import jax_ext as jx
from jax_ext import Status

OK, NOT_READY, FULL = Status.OK, Status.NOT_READY, Status.FULL


@pytest.fixture(scope="module")
def rig():
    with queues(Side(2), Side(2, 2, seed=1), capacity=4, timeout=0.5) as rig:
        yield rig


@pytest.mark.parametrize(
    ("mode", "capacity", "host_capacity", "count", "ids"),
    [
        ("put", 9, 4, 5, 8),
        ("get", 6, 3, 5, 8),
        # More entries than one scan serves, with few ids twice.
        ("get", 400, 0, 300, 6000),
        pytest.param("put", 300, 200, 300, 400, marks=pytest.mark.slow),
        pytest.param("get", 40, 30, 600, 900, marks=pytest.mark.slow),
    ],
)
def test_a_call_does_what_its_entries_would_one_by_one(mode, capacity, host_capacity, count, ids):
    random, seen = np.random.default_rng(count), set()
    sides = Side(2, head=2, token=2), Side(2, 2, seed=1, head=2, token=3)
    with queues(*sides, mode=mode, capacity=capacity, host_capacity=host_capacity) as rig:
        for _ in range(max(3, 200 // count)):
            seen.update(*random_send(random, rig, count, 4, ids))
            rig.source.refill()
            rig.forget(random.choice(["release", "cancel", "cancel"]), random.integers(ids), 0)
            seen.update(*random_recv(random, rig, count, 4, ids))
        assert {OK, NOT_READY, Status.BAD_INDEX, Status.DUPLICATE} <= seen
        assert ids > 8 or {Status.CANCELLED, Status.EVICTED if mode == "get" else FULL} <= seen
        waiting = list(rig.twins[0].waiting)[:count]
        request = waiting + [-1] * (count - len(waiting))
        assert rig.recv(np.full((1, count, 4), -1), [request])[0].count(OK) == len(waiting)


def test_entries_are_served_in_order(rig):
    pages = [[0, 1], [99, 99], [2, 3], [4, 5], [6, -1]]
    assert rig.send([pages], [[1, -1, 1, 2, 3]]) == [[OK, NOT_READY, Status.DUPLICATE, OK, FULL]]
    # Both requests go to page 7, where the later one stays.
    pages = [[7, 0], [99, 99], [1, 2], [3, 7], [4, -1]]
    assert rig.recv([pages], [[1, -1, 1, 2, 3]]) == [[OK, NOT_READY, NOT_READY, OK, NOT_READY]]


def test_one_timeout_covers_a_call(rig):
    pages = np.zeros((1, 5, 1), int)
    rig.recv(pages, [[-1] * 5], wait=True)
    assert rig.send(pages, [[-1, -1, -1, -1, 9]])[0][-1] == OK
    start, late = time.monotonic(), Status.TIMEOUT
    # An id that is there twice is waited for twice.
    assert rig.recv(pages, [[7, 7, 7, 7, 9]], wait=True) == [[late, late, late, late, OK]]
    assert 0.5 <= time.monotonic() - start < 1.9


def test_a_waiting_call_takes_requests_as_they_come():
    with queues(Side(1), Side(1, 1, seed=1), capacity=4) as rig:
        rig.send([[[0]]], [[3]])
        rig.target.cache, status = rig.link.recv(
            rig.target.cache, [[1], [2], [3]], request=[1, 2, 3]
        )
        for request in 2, 1:
            assert rig.link.send(rig.source.cache, [[request]], request=[request]).tolist() == [OK]
        assert status.tolist() == [OK] * 3
        for got, sent in zip(rig.target.cache, rig.source.twin.arrays, strict=True):
            assert np.asarray(got)[1:4].tobytes() == sent[[1, 2, 0]].tobytes()


def test_any_number_of_entries_is_one_custom_call(rig):
    for count in 0, 32:

        def body(cache, count=count):
            lists = np.zeros((count, 2), np.int32)
            return jx.send_kv(cache, lists, rig.link, request=np.arange(count))

        traced = rig.source.program(body).trace(rig.source.cache)
        assert traced.out_info[1].shape == (count,)
        assert traced.lower().as_text().count("custom_call @jax_ext") == bool(count)


@pytest.mark.parametrize("grid", [{"tp": 2}, {"dp": 2, "tp": 1}])
def test_a_call_may_have_no_entries(grid):
    both = Side(2, grid=grid)
    ids = np.zeros((2, 0) if both.replicas > 1 else 0, np.int32)
    pages = np.zeros((*ids.shape, 3), np.int32)

    def step(cache):
        cache, sent = jx.send_kv(cache, pages, link, request=ids, to=0)
        return jx.recv_kv(cache, pages, link, request=sent)

    with jx.KVLink(both.layout, both.layout, capacity=1) as link:
        sent = link.send(both.cache, pages, request=ids, to=0)
        both.cache, received = link.recv(both.cache, pages, request=ids)
        both.cache, inside = jax.jit(step, donate_argnums=0)(both.cache)
    assert {(x.shape, x.dtype) for x in (sent, received, inside)} == {(ids.shape, ids.dtype)}
    both.check()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pages": [[0], [1]], "request": [1]}, r"shape \(2, 1\), and request has shape \(1,\)"),
        ({"pages": [[[0]]], "request": [[1]]}, r"or \[n, m\] with request of shape \[n\]"),
        ({"pages": [[0], [1, 2]], "request": [1, 2]}, "lists of different lengths"),
        ({"pages": np.zeros((4097, 1), int), "request": np.arange(4097)}, "at most 4096"),
        ({"pages": [[0]], "request": [1], "to": [0, 0]}, r"to has shape \(2,\)"),
        ({"pages": [0], "request": 1, "to": 0.5}, "to has dtype float"),
    ],
)
def test_bad_entries(rig, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rig.link.send(rig.source.cache, **arguments)


def test_idle_entries_stay_idle_on_a_closed_link():
    with queues(Side(1), Side(1, 1), capacity=1) as rig:
        pass
    status = rig.link.send(rig.source.cache, [[0], [0]], request=[-1, 1])
    assert jax.device_get(status).tolist() == [NOT_READY, Status.BROKEN]


def test_a_cancelled_request_never_takes_room():
    with checked(capacity=2) as rig:
        assert rig.send([0], 1) == OK
        for request in 1, 2, 2:
            rig.cancel(request)
        assert rig.link.stats().pages_in_use == 0
        assert rig.recv([0], 1) == rig.recv([0], 2) == NOT_READY
        assert [rig.send([0], request) for request in (2, 2, 1)] == [Status.CANCELLED, OK, OK]
        for request in 1, 2, 3, 4, 5:
            rig.cancel(request)
        assert [rig.send([0], request) for request in (3, 4, 5)] == [OK, *[Status.CANCELLED] * 2]
        with pytest.raises(ValueError, match="cancel: request is -1"):
            rig.link.cancel(-1)
