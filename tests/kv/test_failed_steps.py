"""A send that follows a failed call in its program delivers nothing."""

import jax
import numpy as np
import pytest
from jax.experimental import serialize_executable
from kv.rig import Side, checked, ints
from kv.two_jobs import both_transports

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


@pytest.fixture
def ws():
    with jx.Workspace(Side(2).mesh, "tp", nbytes=1, timeout=0.3) as ws:
        yield ws


def statuses(array):
    return {Status(int(shard.data)) for shard in array.addressable_shards}


def assert_holds_back(step, rig, ws, absent):
    def run(absent, request):
        rig.source.cache, status = step(rig.source.cache, np.int32(absent), np.int32(request))
        return statuses(status)

    link = getattr(rig.link, "sender", rig.link)
    assert [run(-1, request) for request in range(3)] == [{Status.OK}] * 3  # Into a CUDA graph.
    assert run(absent, 3) == {Status.BROKEN}
    assert statuses(link.send(rig.source.cache, [0], request=3)) == {Status.BROKEN}
    with pytest.raises(jx.CollectiveError, match=r"refuses sends.*all_reduce.*timed out"):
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
        group = rig.link._state.sides[0].group  # As in a process that has lowered nothing.
        group.gates.clear()
        jx._runtime.Kv.set_gates(group.key, [])
        devices = list(rig.source.mesh.devices.flat)
        step = serialize_executable.deserialize_and_load(*stored, execution_devices=devices)
        assert_holds_back(step, rig, ws, 0)


def test_a_workspace_that_shares_no_program_with_the_link_does_not_stop_it(ws):
    with checked(capacity=8) as rig:
        step = rig.source.program(lambda c: (spoil(c, ws, 0), 0), donate=False, check_vma=False)
        jax.block_until_ready(step(rig.source.cache))
        with pytest.raises(jx.CollectiveError):
            ws.check()
        assert rig.send([0], 1) == rig.recv([0], 1) == Status.OK
        rig.link.check()


def test_under_jx_jit_the_send_gives_broken_and_an_earlier_receive_keeps_its_status(ws):
    source = Side(2)
    with checked(source, source, capacity=8) as rig:
        assert rig.send([1], 1) == Status.OK

        def body(cache):
            cache, received = jx.recv_kv(cache, ints(2), rig.link, request=1)
            cache, sent = after_the_sum(cache, ws, rig.link, 0, 2)
            return cache, (received, sent)

        specs = {"in_specs": (source.specs,), "out_specs": (source.specs, jax.P())}
        step = jx.jit(jax.shard_map(body, mesh=source.mesh, check_vma=False, **specs), ws)
        _, (received, sent) = step(source.cache)
        assert (statuses(received), statuses(sent)) == ({Status.OK}, {Status.BROKEN})
        assert rig.link.pending() == []
        with pytest.raises(jx.CollectiveError, match="timed out"):
            ws.check()
