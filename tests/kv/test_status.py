"""Every status, on both transports. After each call the rig compares the link with the model."""

import jax
import numpy as np
import pytest
from kv.rig import Side, checked, ints, status_of
from kv.two_jobs import both_transports, until

import jax_ext as jx
from jax_ext import Status

both_modes = pytest.mark.parametrize("mode", ["put", "get"])


def test_the_numbers_are_fixed():
    names = "OK NOT_READY TIMEOUT EVICTED FULL TOO_LARGE DUPLICATE BAD_INDEX BROKEN CANCELLED"
    assert [(status.name, int(status)) for status in Status] == [
        (name, number) for number, name in enumerate(names.split())
    ]


@both_modes
@both_transports
def test_requests_are_received_in_any_order_and_once(mode, transport):
    with checked(capacity=5, mode=mode, transport=transport) as rig:
        assert rig.recv([0], 7) == Status.NOT_READY
        assert rig.send([3, 1], 7) == rig.send([5], 2**31 - 1) == rig.send([0, 0], 0) == Status.OK
        rig.source.refill()
        assert rig.recv([2], 2**31 - 1) == rig.recv([7, 6], 0) == Status.OK
        assert rig.recv([0, 4], 7, wait=True) == Status.OK
        assert rig.recv([1, 3], 7) == Status.NOT_READY
        assert rig.send([4], 7) == rig.recv([1], 7) == Status.OK


@both_modes
@both_transports
def test_a_late_writer_spares_the_pages_of_a_receive_that_timed_out(mode, transport):
    with checked(capacity=4, mode=mode, timeout=1, transport=transport) as rig:
        assert rig.recv([1, 2], 5, wait=True) == Status.TIMEOUT
        rig.target.load([np.full_like(array, 9) for array in rig.target.twin.arrays])
        assert rig.send([3, 4], 5) == Status.OK
        assert all((np.asarray(array) == 9).all() for array in rig.target.cache)
        assert rig.recv([6, 7], 5, wait=True) == Status.OK


@both_transports
def test_full_keeps_what_waits(transport):
    with checked(capacity=4, transport=transport) as rig:
        assert rig.send([0, 1, 2], 1) == Status.OK
        assert rig.send([3, 4], 2) == Status.FULL
        assert rig.recv([0, 1], 2) == Status.NOT_READY
        assert rig.send([-1, -1, 5, -1], 2) == Status.OK
        assert rig.send([-1], 3) == Status.FULL  # An empty request takes a page too.
        assert rig.recv([5, 6, 7], 1) == rig.recv([-1, -1, 0], 2) == Status.OK


@both_modes
@both_transports
def test_an_oversized_request_evicts_nothing(mode, transport):
    with checked(capacity=4, mode=mode, transport=transport) as rig:
        assert rig.send([6, 7], 1) == Status.OK
        assert rig.send([0, 1, 2, 3, 4], 2) == Status.TOO_LARGE
        assert rig.recv([0, 1], 1) == Status.OK
        assert rig.send([0, 1, 2, 3], 2) == rig.recv([4, 5, 6, 7], 2) == Status.OK


@both_modes
@both_transports
def test_a_duplicate_leaves_the_first(mode, transport):
    with checked(capacity=2, mode=mode, transport=transport) as rig:
        assert rig.send([0, 1], 1) == Status.OK
        assert rig.send([2], 1) == Status.DUPLICATE
        assert rig.recv([4, 5], 1) == Status.OK


@both_transports
def test_an_id_that_the_target_holds_is_refused_until_its_release(transport):
    with checked(capacity=4, transport=transport) as rig:
        assert [rig.send([0], 7), rig.send([1], 7)] == [Status.OK, Status.DUPLICATE]
        rig.release(7)
        assert rig.send([1], 7) == rig.recv([2], 7) == Status.OK


@both_modes
@both_transports
def test_a_bad_index_consumes_nothing(mode, transport):
    with checked(capacity=3, mode=mode, transport=transport) as rig:
        for pages, request in ([0, 8], 1), ([-2], 1), ([-(2**31)], 1), ([0], -1):
            assert rig.send(pages, request) == Status.BAD_INDEX
        assert rig.send([-1, 1, 2], 1) == Status.OK
        for pages in [-1, 0, 8], [-1, -2, 0], [-1, 3, 3], [0, 1, 2], [-1, 0, 1, 2]:
            assert rig.recv(pages, 1) == Status.BAD_INDEX
        assert rig.recv([0], -1, wait=True) == rig.recv([8], 9, wait=True) == Status.BAD_INDEX
        assert rig.recv([-1, 7, 0], 1) == Status.OK


@both_transports
def test_eviction_is_oldest_first_and_reported(transport):
    with checked(capacity=4, mode="get", transport=transport) as rig:
        for request in 1, 2, 3, 4:
            assert rig.send([request], request) == Status.OK
        assert rig.recv([0], 1) == rig.send([5], 5) == Status.OK  # The newest, in the first slot.
        assert rig.send([6, 7], 6) == Status.OK
        assert rig.recv([1], 2) == rig.recv([1], 3, wait=True) == rig.recv([1], 2) == Status.EVICTED
        assert rig.recv([1], 4) == rig.recv([2], 5) == rig.recv([3, 4], 6) == Status.OK
        assert rig.send([0], 2) == rig.recv([5], 2) == Status.OK
        rig.release(3)
        assert rig.recv([1], 2) == rig.recv([1], 3) == Status.NOT_READY


@both_transports
def test_the_last_capacity_evictions_are_remembered(transport):
    with checked(capacity=2, mode="get", transport=transport) as rig:
        for request in range(5):
            rig.send([request], request)
        want = [Status.NOT_READY, Status.EVICTED, Status.EVICTED, Status.OK, Status.OK]
        assert [rig.recv([request], request) for request in range(5)] == want


@both_modes
def test_the_host_takes_a_whole_request_before_anything_is_lost(mode):
    with checked(capacity=3, host_capacity=5, mode=mode) as rig:
        assert rig.send([0, 1], 1) == rig.send([2, 3], 2) == rig.send([4], 3) == Status.OK
        stats = rig.link.stats()
        assert (stats.pages_in_use, stats.host_pages_in_use, stats.overflows) == (3, 2, 1)
        assert rig.recv([7, 6], 2) == Status.OK
        assert rig.send(range(6), 4) == Status.TOO_LARGE
        assert rig.send(range(5), 4) == Status.OK
        assert rig.send([7], 5) == (Status.FULL if mode == "put" else Status.OK)
        assert rig.recv([4, 3, 2, 1, 0], 4) == Status.OK
        assert rig.recv([5, 6], 1) == (Status.OK if mode == "put" else Status.EVICTED)


@both_modes
@both_transports
def test_release_frees_the_room_and_the_id(mode, transport):
    with checked(capacity=2, mode=mode, transport=transport) as rig:
        rig.release(1)
        rig.release(1)  # Over NIXL it is now the source's turn.
        getattr(rig.link, "sender", rig.link).send(rig.source.cache, [0, 1], request=1)
        rig.link.release(1)  # Follows the send, although nobody waited for that.
        until(lambda: not rig.link.stats().requests)  # NIXL's write may still have to end.
        assert rig.recv([0, 1], 1) == Status.NOT_READY
        assert rig.send([2, 3], 1) == rig.recv([0, 1], 1) == Status.OK
        assert rig.link.stats().evictions == 0


@both_modes
@both_transports
def test_an_id_and_its_room_are_free_as_soon_as_it_is_received(mode, transport):
    with checked(capacity=1, mode=mode, transport=transport) as rig:
        for page in range(8):
            assert [rig.send([page], 7), rig.send([0], 7)] == [Status.OK, Status.DUPLICATE]
            assert rig.recv([page], 7) == Status.OK
        for request in range(8):
            assert rig.send([request], request) == rig.recv([0], request) == Status.OK
        assert rig.link.stats().evictions == 0


@both_transports
def test_cancel_says_what_it_did_and_release_lifts_its_mark(transport):
    with checked(capacity=2, transport=transport) as rig:
        for _ in range(2):  # An odd number of calls, so that each is made by each job.
            assert rig.send([0], 1) == Status.OK
            assert [rig.cancel(1), rig.send([1], 1), rig.recv([0], 1)] == [True, 0, 0]
            assert rig.cancel(1) is False  # It has lost the race with the receive.
            rig.release(1)
            assert rig.send([2], 1) == rig.recv([0], 1) == Status.OK
            assert [rig.cancel(2), rig.cancel(2)] == [False, False]
            assert [rig.send([3], 2), rig.send([3], 2)] == [Status.CANCELLED, Status.OK]
            assert rig.recv([0], 2) == Status.OK


@both_transports
def test_a_send_that_comes_after_a_timeout_and_a_cancel_takes_no_room(transport):
    with checked(capacity=1, timeout=0.5, transport=transport) as rig:
        assert [rig.recv([0], 1, wait=True), rig.cancel(1)] == [Status.TIMEOUT, False]
        assert [rig.send([0], 1), rig.send([0], 2)] == [Status.CANCELLED, Status.OK]


@both_transports
def test_bytes_are_counted_as_they_move(transport):
    with checked(Side(2), Side(2, 2, token=2), capacity=4, transport=transport) as rig:
        page = 2 * 4 * 4 * 8 * 2  # Leaves, tokens, heads, dim, bytes.
        rig.send([0, -1, 1], 1)
        rig.send([8], 2)
        assert (rig.link.stats().bytes_sent, rig.link.stats().bytes_received) == (2 * page, 0)
        rig.recv([0, 1, -1, -1, 2], 1)
        assert rig.link.stats().bytes_received == 3 * page // 2


@pytest.mark.parametrize(("call", "missing"), [("send", 1), ("recv", 1), ("send", 0)])
def test_a_missing_rank_breaks_the_link_for_both_sides_and_moves_nothing(call, missing):
    with checked(capacity=4, timeout=1) as rig:
        assert rig.send([0], 1) == Status.OK
        side = rig.source if call == "send" else rig.target
        op, request = (jx.send_kv, 2) if call == "send" else (jx.recv_kv, 1)

        def body(cache, absent):
            return jax.lax.cond(
                jax.lax.axis_index("tp") != absent,
                lambda: op(cache, ints(3), rig.link, request=request),
                lambda: (cache, np.int32(Status.BROKEN)),
            )

        program = side.program(body, check_vma=False)
        for absent in missing, -1:  # It stays broken when the rank is back.
            side.cache, status = program(side.cache, absent)
            assert status_of(status) == Status.BROKEN
            rig.check()
        if call == "send":
            assert rig.recv([0], 1) == Status.OK
            _, status = rig.link.recv(rig.target.cache, [0], request=2, wait=False)
        else:
            status = rig.link.send(rig.source.cache, [0], request=2)
        assert status_of(status) == Status.BROKEN
        with pytest.raises(jx.CollectiveError, match=f"rank {missing}"):
            rig.link.check()


def test_ranks_with_different_pages_break_the_link():
    with checked(capacity=4) as rig:

        def body(cache):
            return jx.send_kv(cache, jax.lax.axis_index("tp")[None], rig.link, request=1)

        rig.source.cache, status = rig.source.program(body, check_vma=False)(rig.source.cache)
        assert status_of(status) == Status.BROKEN
        rig.target.cache, status = rig.link.recv(rig.target.cache, [0], request=1, wait=False)
        assert status_of(status) == Status.BROKEN
        rig.check()
        with pytest.raises(jx.CollectiveError, match="disagree"):
            rig.link.check()


def test_a_graph_of_a_closed_link_gives_broken_at_new_addresses():
    with checked(capacity=32) as rig:

        def sends(cache, first):
            statuses = []
            for request in range(6):  # XLA makes no graph of fewer than five calls.
                cache, status = jx.send_kv(cache, ints(1), rig.link, request=first + request)
                statuses.append(status)
            return cache, statuses

        source, program = rig.source, rig.source.program(sends)
        kept = []  # So that no result takes the address of an earlier one.

        def run():
            source.cache, statuses = program(source.cache, np.int32(6 * len(kept)))
            kept.append(statuses)
            return set(map(status_of, statuses))

        assert [run() for _ in range(3)] == [{Status.OK}] * 3
    assert [run() for _ in range(3)] == [{Status.BROKEN}] * 3


def test_programs_of_a_closed_link_spare_a_new_one():
    source, target = Side(2), Side(2, 2, seed=1)
    with checked(source, target, capacity=4) as old:
        send = source.program(lambda cache: jx.send_kv(cache, ints(1), old.link, request=1))
        recv = target.program(lambda cache: jx.recv_kv(cache, ints(2), old.link, request=1))
        for _ in range(3):  # Often enough to be replayed as graphs.
            source.cache, _ = jax.block_until_ready(send(source.cache))
            target.cache, status = recv(target.cache)
            assert status_of(status) == Status.OK
    target.refill()
    with checked(source, target, capacity=4) as new:
        assert new.send([5], 1) == Status.OK
        for side, program in (source, send), (target, recv):
            side.cache, status = program(side.cache)
            assert status_of(status) == Status.BROKEN
        assert new.recv([0], 1) == Status.OK
