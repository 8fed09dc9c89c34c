"""send_kv and recv_kv inside the user's own programs, with the sides running at once."""

import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_bits, devices_of, mesh_of, on_gpu, put
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P
from kv.rig import Side, checked, ints, status_of

import jax_ext as jx
from jax_ext import Status

both_modes = pytest.mark.parametrize("mode", ["put", "get"])


@pytest.fixture
def compilations():
    """An entry for each compilation."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def sender(rig, **options):
    def body(cache, pages, request):
        return jx.send_kv(cache, pages, rig.link, request=request)

    return rig.source.program(body, **options)


def receiver(rig, wait=True, **options):
    def body(cache, pages, request):
        return jx.recv_kv(cache, pages, rig.link, request=request, wait=wait)

    return rig.target.program(body, **options)


def expect(rig, sent, wanted):
    """Tells the model of a transfer that the test has made, and compares."""
    rig.twin.send(rig.source.twin, sent, 0)
    assert rig.twin.recv(rig.target.twin, wanted, 0) == Status.OK
    rig.source.check()
    rig.target.check()


@pytest.mark.parametrize("check_vma", [True, False])
def test_one_compilation_serves_every_request(check_vma, compilations):
    leaves = [("page token head dim", jnp.bfloat16), ("page token dim", jnp.float32)]
    with checked(Side(2, leaves=leaves), Side(2, 2, leaves=leaves, seed=1), capacity=3) as rig:
        send, recv = sender(rig, check_vma=check_vma), receiver(rig, check_vma=check_vma)
        for request, pages in enumerate([ints(1, -1, -1), ints(7, 0, 2), ints(-1, 4, 3)]):
            rig.source.cache, sent = jax.block_until_ready(send(rig.source.cache, pages, request))
            rig.target.cache, received = recv(rig.target.cache, pages, request)
            assert status_of(sent) == status_of(received) == Status.OK
            expect(rig, pages, pages)
            if request == 0:
                assert len(compilations) >= 2
                compilations.clear()
        assert not compilations


@pytest.mark.parametrize("kept", [0, 1])
def test_a_send_runs_if_either_result_is_used(kept):
    with checked(capacity=2) as rig:

        def body(cache):
            sent, status = jx.send_kv(cache, [5, 2], rig.link, request=1)
            return (cache, status) if kept else (sent, 0)

        rig.source.cache, _ = jax.block_until_ready(rig.source.program(body)(rig.source.cache))
        rig.target.cache, status = rig.link.recv(rig.target.cache, [0, 1], request=1, wait=False)
        assert status_of(status) == Status.OK
        expect(rig, [5, 2], [0, 1])


def test_a_write_follows_the_send_and_no_pool_is_copied():
    sizes = {"leaves": [("page token head dim", jnp.int16)] * 2, "page": 4096}
    with checked(Side(2, **sizes), Side(2, 2, seed=1, **sizes), capacity=2) as rig:

        def prefill(cache):
            cache, status = jx.send_kv(cache, [5], rig.link, request=1)
            zeros = jnp.zeros_like(cache[0][:1])
            return [lax.dynamic_update_slice_in_dim(x, zeros, 5, 0) for x in cache], status

        send = rig.source.program(prefill).lower(rig.source.cache).compile()
        recv = receiver(rig).lower(rig.target.cache, ints(0), 0).compile()
        for side, program in (rig.source, send), (rig.target, recv):
            memory = program.memory_analysis()
            assert memory.temp_size_in_bytes < 4096
            assert memory.alias_size_in_bytes == sum(x.nbytes for x in side.cache) // 2
        rig.source.cache, _ = jax.block_until_ready(send(rig.source.cache))
        rig.target.cache, _ = rig.link.recv(rig.target.cache, [9], request=1)
        rig.twin.send(rig.source.twin, [5], 1)
        rig.twin.recv(rig.target.twin, [9], 1)
        for array in rig.source.twin.arrays:
            array[5] = 0
        rig.check()


def test_a_cache_of_any_depth_takes_one_call():
    leaves = [("page token head dim", jnp.bfloat16)] * 40
    with checked(Side(2, leaves=leaves), Side(2, 2, leaves=leaves), capacity=1) as rig:
        text = sender(rig).lower(rig.source.cache, ints(0), 0).as_text()
        assert re.findall(r"custom_call @(jax_ext\w+)", text) == ["jax_ext_send_kv"]
        assert len(rig.link._state.plan.send) == len(rig.link._state.plan.recv) == 1


def test_a_receive_waits_for_a_later_send():
    devices_of(2)
    with checked(Side(1), Side(1, 1, seed=1), capacity=2) as rig, ThreadPoolExecutor() as pool:
        assert rig.send([0], 1) == rig.recv([0], 1, wait=True) == Status.OK
        waiting = pool.submit(rig.link.recv, rig.target.cache, [3], request=2)
        for page, request in (1, 3), (6, 2):
            assert status_of(rig.link.send(rig.source.cache, [page], request=request)) == Status.OK
        rig.target.cache, status = waiting.result()
        assert status_of(status) == Status.OK
        expect(rig, [6], [3])


@both_modes
def test_a_stream_of_requests_with_both_sides_running(mode):
    """Request i is a pool full of i. The sender never waits, so it is refused or evicts."""
    devices_of(2)
    count, half = 200, min(2, jax.device_count() // 2)
    # The link holds two requests, yet remembers every eviction, however far the sender gets ahead.
    capacity, pages = count, np.arange(count * 2 // 5, dtype=np.int32)
    sizes = {"leaves": [("page token head dim", jnp.int32)], "dim": 16, "page": len(pages)}
    # XLA:CPU runs programs of several devices one after the other, even on different devices.
    source, target = Side(half, **sizes), Side(half if on_gpu() else 1, half, **sizes)
    link = jx.KVLink(source.layout, target.layout, capacity=capacity, mode=mode, timeout=20)

    def prefill(cache, count):
        def step(state):
            (pool,), request, tries = state
            cache, status = jx.send_kv([pool * 0 + request], pages[::-1], link, request=request)
            return cache, request + (status == Status.OK), tries + 1

        start = cache, jnp.int32(0), jnp.int32(0)
        return lax.while_loop(lambda s: (s[1] < count) & (s[2] < 10**6), step, start)[:2]

    def decode(cache, requests):
        def step(state, request):
            cache, torn = state
            (pool,), status = jx.recv_kv([cache[0] * 0 - 1], pages, link, request=request)
            torn |= pool != jnp.where(status == Status.OK, request, -1)
            return ([pool], torn), status

        (_, torn), statuses = lax.scan(step, (cache, cache[0] != cache[0]), requests)
        return [torn.astype(jnp.int32)], statuses

    requests = np.arange(count, dtype=np.int32)
    with link, ThreadPoolExecutor() as pool:
        send, recv = source.program(prefill), target.program(decode)
        warm, _ = jax.block_until_ready(send(source.cache, 1))
        link.release(0)
        target.cache, _ = jax.block_until_ready(recv(target.cache, np.full_like(requests, -1)))
        sending = pool.submit(send, warm, count)
        (torn,), statuses = recv(target.cache, requests)
        assert sending.result()[1] == count
        counts = np.bincount(statuses, minlength=len(Status))
        assert not np.asarray(torn).any()
        assert counts[Status.OK] == count - link.stats().evictions
        assert counts[Status.OK] + counts[Status.EVICTED] == count


def test_independent_sends_behind_work_of_mixed_size():
    with checked(Side(2, page=12), Side(2, 2, page=12, seed=1), capacity=12) as rig:

        def body(cache):
            statuses = []
            for i, size in enumerate([8, 512, 32, 256] * 3):
                square = jnp.full((size, size), cache[0][0, 0, 0, 0] > i, jnp.float32)
                request = i + ((square @ square).sum() < 0)
                statuses.append(jx.send_kv(cache, [i], rig.link, request=request)[1])
            return cache, jnp.stack(statuses)

        _, statuses = rig.source.program(body, donate=False, check_vma=False)(rig.source.cache)
        assert np.asarray(statuses).tolist() == [Status.OK] * 12
        for i in range(12):
            rig.target.cache, _ = rig.link.recv(rig.target.cache, [11 - i], request=i)
        expect(rig, range(12), range(11, -1, -1))


def test_two_threads_send_on_one_link():
    with checked(Side(2, page=40), Side(2, 2, page=40, seed=1), capacity=40) as rig:
        with ThreadPoolExecutor(2) as pool:
            sends = pool.map(lambda i: rig.link.send(rig.source.cache, [i], request=i), range(40))
            assert set(map(status_of, list(sends))) == {Status.OK}
        for i in range(40):
            rig.target.cache, _ = rig.link.recv(rig.target.cache, [39 - i], request=i)
        expect(rig, range(40), range(39, -1, -1))


def test_two_prefill_groups_feed_two_decode_groups():
    prefills = [Side(2), Side(1, 2, seed=1)]
    decodes = [Side(1, 3, seed=2, page=16), Side(4, 4, seed=3, page=16, token=2)]
    with (
        checked(prefills[0], decodes[0], capacity=2) as a,
        checked(prefills[0], decodes[1], capacity=2, mode="get") as b,
        checked(prefills[1], decodes[0], capacity=2, mode="get") as c,
        checked(prefills[1], decodes[1], capacity=2) as d,
    ):
        for page, rig in enumerate([a, b, c, d]):
            assert rig.send([page, page + 4], 7) == Status.OK  # An id belongs to its link.
        assert d.recv([8, 9, 10, 11], 7) == a.recv([1, 0], 7) == Status.OK
        assert c.recv([2, 3], 7) == b.recv([3, 2, 1, 0], 7) == Status.OK


def test_both_sides_in_one_program_under_pmap():
    devices, host = devices_of(2), np.arange(2 * 4 * 3, dtype=np.float32).reshape(2, 4, 1, 3)
    shape = jax.ShapeDtypeStruct((4, 2, 3), np.float32)
    layout = jx.KVLayout(shape, devices, "i", dims="page head dim")
    swapped = jx.KVLayout(shape, devices, "i", dims="page head dim", heads=[1, 0])

    def body(cache, link):
        cache, _ = jx.send_kv(cache, [1], link, request=0)
        return jx.recv_kv(cache, [3], link, request=0)

    with jx.KVLink(layout, swapped, capacity=1, timeout=20) as link:
        got, status = jax.pmap(body, "i", devices=devices)(host.copy(), link)
        host[:, 3] = host[::-1, 1]
        assert np.asarray(status).tolist() == [Status.OK] * 2
        assert_same_bits(got, host)


def test_eager_shard_map_into_a_new_cache():
    with checked(capacity=1) as rig:
        assert rig.send([2], 1) == Status.OK

        def body():
            return jx.recv_kv([jnp.zeros((8, 4, 2, 8), jnp.bfloat16)] * 2, [0], rig.link, request=1)

        specs = {"in_specs": (), "out_specs": (rig.target.specs, P())}
        cache, _ = jax.shard_map(body, mesh=rig.target.mesh, **specs)()
        assert_same_bits(np.asarray(cache[1])[0], rig.source.twin.arrays[1][2])
        with pytest.raises(ValueError, match="replication"):
            jax.eval_shape(jax.shard_map(body, mesh=rig.target.mesh, in_specs=(), out_specs=P()))


def test_explicit_axes_a_tuple_of_axes_and_another_ambient_mesh():
    devices = np.array(devices_of(4))[[2, 0, 3, 1]].reshape(2, 2)
    square = Mesh(devices, ("a", "b"), axis_types=(AxisType.Explicit,) * 2)
    line, host = mesh_of((1, 2), ("dp", "tp")), np.arange(12, dtype=np.int32).reshape(3, 4)
    source, target = put(host, square, P(None, ("b", "a"))), put(0 * host, line, P(None, "tp"))
    layouts = [
        jx.KVLayout(source, square, ("b", "a"), dims="page head"),
        jx.KVLayout(target, line, "tp", dims="page head"),
    ]
    with jx.KVLink(*layouts, capacity=1, timeout=20) as link, jax.set_mesh(square):
        assert link.send(source, jnp.array([2]), request=jnp.int32(4)) == Status.OK
        target, _ = link.recv(target, jnp.array([0]), request=4)
    assert np.asarray(target).tolist() == [[8, 9, 10, 11], [0] * 4, [0] * 4]
