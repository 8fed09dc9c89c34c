"""A send that follows a failed call on its devices delivers nothing."""

import contextlib
import gc

import jax
import numpy as np
import pytest
from helpers import devices_of
from jax.experimental import serialize_executable
from kv.rig import Side, checked, ints
from kv.two_jobs import both_transports, until

import jax_ext as jx
from jax_ext import Status


def spoil(cache, ws, absent):
    """Writes a sum into page 0. The sum fails if rank `absent` exists, since it skips the call."""
    page = jax.lax.cond(
        jax.lax.axis_index("tp") == absent,
        lambda x: x,
        lambda x: jx.all_reduce(x, ws),
        cache[0][0],
    )
    return [cache[0].at[0].set(page), *cache[1:]]


def after_the_sum(cache, ws, link, absent, request):
    return jx.send_kv(spoil(cache, ws, absent), ints(0), link, request=request)


def in_the_next_turn_of_a_loop(cache, ws, link, absent, request):
    """The send is lowered before the workspace has been seen."""

    def turn(cache, request):
        cache, status = jx.send_kv(cache, ints(0), link, request=request)
        return spoil(cache, ws, absent), status

    cache, statuses = jax.lax.scan(turn, cache, request * ints(0, 1) + ints(-2, 0))
    return cache, statuses[1]


def workspace(first=0):
    return jx.Workspace(Side(2, first).mesh, "tp", nbytes=1, timeout=30)


@pytest.fixture
def ws():
    with workspace() as ws:
        yield ws


def end_waits(ws):
    """Until a reset, a wait for an absent rank fails at once. So no call needs a short timeout."""
    ws._group.members.interrupt()


def fail_a_step(side, ws, absent=0):
    """In a program with no send. It returns without waiting, and so before the failure."""
    step = side.program(lambda cache, absent: (spoil(cache, ws, absent), 0), check_vma=False)
    side.cache, _ = jax.block_until_ready(step(side.cache, np.int32(-1)))
    end_waits(ws)
    side.cache, _ = step(side.cache, np.int32(absent))


def statuses(array):
    return {Status(int(shard.data)) for shard in array.addressable_shards}


def assert_holds_back(step, rig, ws, absent):
    def run(absent, request):
        rig.source.cache, status = step(rig.source.cache, np.int32(absent), np.int32(request))
        return statuses(status)

    link = getattr(rig.link, "sender", rig.link)
    assert [run(-1, request) for request in range(3)] == [{Status.OK}] * 3  # Into a CUDA graph.
    end_waits(ws)
    assert run(absent, 3) == {Status.BROKEN}
    assert statuses(link.send(rig.source.cache, [0], request=3)) == {Status.BROKEN}
    with pytest.raises(jx.CollectiveError, match=r"refuses sends.*all_reduce.*interrupted"):
        link.check()
    ws.reset()
    link.check()
    assert run(-1, 4) == {Status.OK}
    rig.target.cache, status = rig.link.recv(rig.target.cache, [0], request=4)
    assert statuses(status) == {Status.OK}
    assert [each.request for each in rig.link.pending()] == [0, 1, 2]


@both_transports
@pytest.mark.parametrize(
    ("body", "absent"), [(after_the_sum, 0), (after_the_sum, 1), (in_the_next_turn_of_a_loop, 0)]
)
def test_the_request_never_arrives_and_the_link_goes_on(ws, body, absent, transport):
    with checked(capacity=8, transport=transport) as rig:
        link = getattr(rig.link, "sender", rig.link)
        step = rig.source.program(lambda c, *rest: body(c, ws, link, *rest), check_vma=False)
        assert_holds_back(step, rig, ws, absent)


def test_a_stored_program_holds_back_too(ws):
    with checked(capacity=8) as rig:
        step = rig.source.program(
            lambda cache, *rest: after_the_sum(cache, ws, rig.link, *rest), check_vma=False
        )
        stored = serialize_executable.serialize(
            step.lower(rig.source.cache, np.int32(0), np.int32(0)).compile()
        )
        devices = list(rig.source.mesh.devices.flat)
        step = serialize_executable.deserialize_and_load(*stored, execution_devices=devices)
        assert_holds_back(step, rig, ws, 0)


@both_transports
@pytest.mark.parametrize("absent", [0, 1])
def test_link_send_after_a_separate_step_holds_back_until_the_reset(ws, absent, transport):
    with checked(capacity=8, transport=transport) as rig:
        link = getattr(rig.link, "sender", rig.link)
        assert rig.send([0], 0) == Status.OK
        fail_a_step(rig.source, ws, absent)
        assert statuses(link.send(rig.source.cache, [0], request=1)) == {Status.BROKEN}
        with pytest.raises(jx.CollectiveError, match=r"refuses sends.*all_reduce.*interrupted"):
            link.check()
        assert statuses(link.send(rig.source.cache, [0], request=1)) == {Status.BROKEN}
        ws.reset()
        rig.source.refill()
        assert rig.send([0], 1) == rig.recv([0], 1) == Status.OK


def test_a_program_of_sends_watches_any_number_of_workspaces_made_after_it():
    with checked(capacity=32) as rig, contextlib.ExitStack() as stack:

        def send_six(cache, first):  # Enough for a CUDA graph.
            for i in range(6):
                cache, status = jx.send_kv(cache, ints(0), rig.link, request=first + i)
            return cache, status

        def run(first):
            rig.source.cache, status = program(rig.source.cache, np.int32(first))
            return statuses(status)

        program = rig.source.program(send_six)
        assert [run(first) for first in (0, 6, 12)] == [{Status.OK}] * 3
        *_, last = [stack.enter_context(workspace()) for _ in range(40)]
        fail_a_step(rig.source, last)
        assert run(18) == {Status.BROKEN}
        last.reset()
        assert run(24) == {Status.OK}
        assert [each.request for each in rig.link.pending()] == [*range(18), *range(24, 30)]


@pytest.mark.parametrize("keeps_programs", [False, True])
def test_closing_a_failed_workspace_lets_later_sends_through(keeps_programs):
    with checked(capacity=8) as rig:
        assert rig.send([0], 0) == Status.OK
        with pytest.raises(jx.CollectiveError, match="interrupted"), workspace() as ws:
            if keeps_programs:
                kept = rig.source.program(lambda c: (spoil(c, ws, -1), 0), check_vma=False)
                rig.source.cache, _ = kept(rig.source.cache)
            fail_a_step(rig.source, ws)
            assert statuses(rig.link.send(rig.source.cache, [0], request=1)) == {Status.BROKEN}
            gc.collect()
            until(lambda: jx._runtime.has_sites(ws._group.key) == keeps_programs)
        rig.source.refill()
        assert rig.send([0], 1) == Status.OK
        rig.link.check()


def test_a_workspace_on_other_devices_does_not_stop_the_link():
    devices_of(4)
    with checked(capacity=8) as rig, workspace(first=2) as ws:
        fail_a_step(rig.target, ws)
        jax.block_until_ready(rig.target.cache)
        with pytest.raises(jx.CollectiveError):
            ws.check()
        rig.target.refill()
        assert rig.send([0], 1) == rig.recv([0], 1) == Status.OK
        rig.link.check()


def test_under_jx_jit_the_send_gives_broken_and_an_earlier_receive_keeps_its_status(ws):
    source = Side(2)
    with checked(source, source, capacity=8) as rig:

        def body(cache, absent, request):
            cache, received = jx.recv_kv(cache, ints(2), rig.link, request=1)
            cache, sent = after_the_sum(cache, ws, rig.link, absent, request)
            return cache, (received, sent)

        def run(absent, request):
            _, both = step(source.cache, np.int32(absent), np.int32(request))
            return tuple(map(statuses, both))

        specs = {"in_specs": (source.specs, jax.P(), jax.P()), "out_specs": (source.specs, jax.P())}
        step = jx.jit(jax.shard_map(body, mesh=source.mesh, check_vma=False, **specs), ws)
        assert rig.send([1], 1) == Status.OK
        assert run(-1, 1) == ({Status.OK}, {Status.OK})
        end_waits(ws)
        assert run(0, 2) == ({Status.OK}, {Status.BROKEN})
        assert rig.link.pending() == []
        with pytest.raises(jx.CollectiveError, match="interrupted"):
            ws.check()
