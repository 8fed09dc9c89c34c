"""`link.reset()`, in one job and between two. tests/processes has peers that are killed."""

import contextlib
import time

import jax
import numpy as np
import pytest
from kv import model, two_jobs
from kv.queues import Queues, random_recv, random_send
from kv.rig import Checked, Side, checked, ints, status_of
from kv.two_jobs import TwoJobs, both_transports, threads, until

import jax_ext as jx
from jax_ext import Status
from jax_ext._kv.directory import SOURCE, TARGET, Presence
from jax_ext._kv.network import peer
from jax_ext._runtime import native
from jax_ext._setup.processes import jobs

OK = Status.OK


def skip_a_call(side, link, op):
    """Breaks the link: rank 1 makes no call."""

    def body(cache):
        return jax.lax.cond(
            jax.lax.axis_index("tp") == 0,
            lambda: op(cache, ints(3), link, request=9),
            lambda: (cache, np.int32(Status.BROKEN)),
        )

    side.cache, status = side.program(body, check_vma=False)(side.cache)
    assert status_of(status) == Status.BROKEN


def is_broken(link):
    try:
        link.check()
    except jx.CollectiveError:
        return True
    return False


@contextlib.contextmanager
def two(transport, source=None, target=None, *, rig=Checked, timeout=20, **options):
    source, target = source or Side(2), target or Side(2, 2, seed=1)
    with TwoJobs(source, target, far=transport == "nixl", timeout=timeout, **options) as link:
        assert link.sender.transport == transport
        if rig is Checked:
            yield Checked(link, model.Link(**options), source, target)
        else:
            yield Queues(link, source, target, options)


def replace_source(link, source, transport):
    link.sender.close()
    with threads(far=transport == "nixl") as pool:
        calling = pool.submit(two_jobs.connect, link.address, source)
        until(lambda: is_broken(link.receiver))
        link.receiver.reset(20)
        link.sender = calling.result()


@pytest.mark.parametrize("op", [jx.send_kv, jx.recv_kv])
def test_in_one_job_programs_and_whole_requests_outlive_a_missing_rank(op):
    with checked(capacity=3, host_capacity=2, timeout=0.3, metadata_size=2) as rig:
        assert rig.send([0, 1], 1) == rig.send([2, 3], 2) == OK
        rig.cancel(3)
        rig.link.reset()  # It is well, so this changes nothing.
        assert [rig.send([4], 3), rig.cancel(3)] == [Status.CANCELLED, False]
        skip_a_call(rig.source if op is jx.send_kv else rig.target, rig.link, op)
        with pytest.raises(jx.CollectiveError, match=r"rank 1.*Call reset\(\)"):
            rig.link.check()
        rig.link.reset(), rig.twin.reset(), rig.link.check()
        assert [rig.send([4], 3), rig.send([4], 1), rig.send([4], 4)] == [OK, 6, Status.FULL]
        assert rig.recv([0, 1], 2) == rig.recv([2, 3], 1) == rig.recv([4], 3) == OK


def test_a_directory_that_was_left_in_the_middle_of_a_change_is_rebuilt():
    """A source has died with the lock, and the target has given up a receive."""
    free, writing, ready, reading = range(4)
    with checked(Side(1), Side(1, 1, seed=1), capacity=8) as rig:
        assert [rig.send([2 * i, 2 * i + 1], i) for i in range(4)] == [OK] * 4
        directory = rig.link._state.directory
        segment, device = directory.queues[0].directory, native(directory.device)
        slots_at = jx._runtime.Kv.directory_bytes(0, 0)
        for slot, state in {1: free, 2: writing, 4: reading, 5: reading}.items():
            at = slots_at + 16 * slot + 8
            (stamp,) = np.frombuffer(device.read(segment, at, 8), np.uint64).tolist()
            assert stamp & 7 == ready
            age = 77 if state == reading else stamp >> 3
            device.write(segment, at, np.uint64(age << 3 | state).tobytes())
        device.write(segment, 8, ints(1).tobytes())
        for side in SOURCE, TARGET:
            directory.mark(side, Presence.LOST)
        rig.link.reset()
        rig.twin.release(0), rig.twin.release(1), rig.check()
        assert [rig.send([0, 1, 2, 3], 0), rig.send([0], 1)] == [OK, Status.FULL]
        assert rig.recv([0, 1], 2) == rig.recv([2, 3], 3) == rig.recv([4, 5, 6, 7], 0) == OK


@both_transports
@pytest.mark.parametrize("mode", ["put", "get"])
def test_a_target_keeps_its_requests_and_their_ids_through_new_sources(transport, mode):
    source = Side(2, grid={"dp": 2, "tp": 1})
    target, random = Side(2, 2, grid={"dp": 2, "tp": 1}, token=3), np.random.default_rng(0)
    with two(transport, source, target, rig=Queues, capacity=6, mode=mode, metadata_size=2) as rig:
        for _ in range(2):
            random_send(random, rig, 4, 3, 6)
            random_recv(random, rig, 4, 24, 6)
            random_send(random, rig, 4, 3, 6)
            assert rig.link.stats().requests
            replace_source(rig.link, source, transport)
            for twin in rig.twins:
                twin.reset()
                if transport == "nixl":  # Those counts are the source's.
                    twin.counts.clear()
            rig.check()
        random_send(random, rig, 4, 3, 6)
        random_recv(random, rig, 4, 24, 6)


@both_transports
def test_a_source_outlives_its_target(transport):
    with two(transport, capacity=2) as rig:
        link = rig.link
        assert rig.send([0, 1], 1) == OK
        link.receiver.close()
        until(lambda: is_broken(link.sender))
        with pytest.raises(TimeoutError, match="no job accepted"):
            link.sender.reset(0)
        for options in {"capacity": 3}, {"capacity": 2}:
            listener = two_jobs.listen(rig.target, link.address[1], **options)
            with listener, threads(far=transport == "nixl") as pool:
                answering = pool.submit(listener.accept, 20)
                if options["capacity"] == 3:
                    for attempt in link.sender.reset, answering.result:
                        with pytest.raises(ValueError, match="being reset keeps its capacity"):
                            attempt()
                else:
                    link.sender.reset()
                    link.receiver = answering.result()
        rig.twin.release(1)
        assert rig.send([2, 3], 1) == rig.recv([0, 1], 1) == OK


@both_transports
def test_two_jobs_that_both_survive_meet_again(transport):
    with two(transport, capacity=2, timeout=1.5) as rig:
        link = rig.link
        assert rig.send([0], 1) == OK
        link.sender.reset(), link.receiver.reset()  # The link is well, so neither waits.
        skip_a_call(rig.source, link.sender, jx.send_kv)
        until(lambda: is_broken(link.receiver))
        with threads(far=transport == "nixl") as pool:
            calling = pool.submit(link.sender.reset, 20)
            link.receiver.reset(20)
            calling.result()
        assert rig.send([1], 2) == rig.recv([0], 1) == rig.recv([1], 2) == OK


@both_transports
def test_a_wrong_peer_is_refused_by_name_and_the_right_one_is_taken(transport, monkeypatch):
    with two(transport, Side(1), capacity=2) as rig, threads(far=transport == "nixl") as pool:
        link = rig.link
        assert rig.send([0], 1) == OK
        link.sender.close()
        until(lambda: is_broken(link.receiver))
        with pytest.raises(TimeoutError, match="no job connected"):
            link.receiver.reset(0)
        with pytest.raises(jx.CollectiveError, match="another authkey"):
            two_jobs.connect(link.address, rig.source, authkey=b"a guess")

        def refused(source, cause):
            calling = pool.submit(two_jobs.connect, link.address, source)
            for attempt in link.receiver.reset, calling.result:
                with pytest.raises((ValueError, jx.CollectiveError), match=cause):
                    attempt()

        refused(Side(2), "same layout as the last, but its ranks was 1 and is now 2")
        refused(Side(1, token=8), r"the shape of cache\[0\] was .*'token': 4.*'token': 8")
        with monkeypatch.context() as patch:
            alike = jobs._require_alike
            patch.setattr(jobs, "_require_alike", lambda a, b: alike(a, b | {"version": "other"}))
            refused(rig.source, "disagree on the build of jax_ext")
        replace_source(link, rig.source, transport)
        assert rig.send([1], 2) == rig.recv([0], 1) == rig.recv([1], 2) == OK


def test_a_new_peer_is_refused_while_the_old_one_still_has_the_memory(monkeypatch):
    monkeypatch.setattr(peer, "_DEPARTURE_SECONDS", 0.1)
    with two("peer", Side(1), Side(1, 1), capacity=2) as rig, threads(far=False) as pool:
        rig.link.receiver._state.directory.mark(SOURCE, Presence.LOST)  # As after a stall.
        calling = pool.submit(two_jobs.connect, rig.link.address, rig.source)
        for attempt in rig.link.receiver.reset, calling.result:
            with pytest.raises(jx.CollectiveError, match="still has the link's memory"):
                attempt()
        replace_source(rig.link, rig.source, "peer")
        assert rig.send([1], 2) == rig.recv([0], 2) == OK


def test_close_ends_a_reset_that_waits_and_frees_the_address():
    with two("peer", Side(1), Side(1, 1), capacity=1) as rig, threads(far=False) as pool:
        rig.link.sender.close()
        resetting = pool.submit(rig.link.receiver.reset, 300)
        time.sleep(0.3)
        rig.link.receiver.close()
        with pytest.raises(jx.CollectiveError, match="the link is closed"):
            resetting.result(20)
        two_jobs.listen(rig.target, rig.link.address[1], capacity=1).close()
        with pytest.raises(jx.CollectiveError, match="the link is closed"):
            rig.link.receiver.reset()
