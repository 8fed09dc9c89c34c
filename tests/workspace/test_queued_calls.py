"""`reset`, `close` and collection, beside calls that are queued and threads that make more."""

import contextlib
import gc
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from all_reduce_model import F32, MIB, Ranks, agreed, stamp
from helpers import assert_same_bits, mesh_of, native_threads, put, slowly
from jax import lax
from jax.sharding import PartitionSpec as P
from kv.rig import Side

import jax_ext as jx


def skipping(ranks):
    def body(x, skips):
        return lax.cond(skips, lambda x: x, lambda x: jx.all_reduce(x, ranks.ws), slowly(x))

    return ranks.program(body, check_vma=False)


def test_reset_forgets_the_failure_of_a_call_whose_result_was_dropped():
    ranks = Ranks(2, timeout=3)
    program, (x, want) = skipping(ranks), stamp(1, 2, 64)
    assert_same_bits(program(x, np.array([False, False])), want)
    program(x, np.array([False, True]))
    ranks.ws.reset()
    assert_same_bits(agreed(program(x, np.array([False, False]))), want)
    ranks.ws.check()


@pytest.mark.parametrize("has_failed", [False, True])
def test_reset_beside_callers(has_failed):
    ranks, reset = Ranks(2, nbytes=MIB, timeout=3 if has_failed else 30), threading.Event()
    program = ranks.program(lambda x: jx.all_reduce(x, ranks.ws))
    program(stamp(0, 2, 64)[0]).block_until_ready()
    if has_failed:
        skipping(ranks)(stamp(0, 2, 64)[0], np.array([False, True])).block_until_ready()

    def call(first):
        for i in range(first, first + 100):
            (x, want), may_fail = stamp(i, 2, 64), has_failed and not reset.is_set()
            try:
                got = agreed(program(x))
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                assert may_fail and "timed out" in str(error)
            else:
                assert_same_bits(got, want)

    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(call, first) for first in (0, 7, 19)]
        while not all(caller.done() for caller in callers):
            ranks.ws.reset()
            reset.set()
        [caller.result() for caller in callers]
    ranks.ws.check()


def test_calls_race_with_close():
    def repeat(action):
        with contextlib.suppress(jx.CollectiveError):
            for _ in range(200):
                action()

    for _ in range(5):
        ranks = Ranks(4 if jax.device_count() > 3 else 2, nbytes=MIB)
        ws, program = ranks.ws, ranks.program(lambda x, ws=ranks.ws: jx.all_reduce(x, ws))
        program(np.ones(ranks.size, F32))
        with ThreadPoolExecutor(5) as pool:
            list(pool.map(repeat, [ws.check, ws.reset, ws.reset, ws.close, ws.close]))


def held():
    return Path("/proc/self/maps").read_text().count("jax_ext (deleted)"), native_threads()


def settles(condition):
    """What is collected may be closed a little later."""
    gc.collect()
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
        gc.collect()
    return condition()


def in_a_program(mesh, ws):
    body = jax.shard_map(lambda x: jx.all_reduce(x, ws), mesh=mesh, in_specs=P("tp"), out_specs=P())
    return jax.jit(body)(put(np.ones(2, F32), mesh, P("tp")))


def in_a_gradient_of_a_scan(mesh, ws):
    def loss(x):
        def layer(x, _):
            return x * jx.all_reduce(x, ws), None

        return jx.all_reduce(lax.scan(jax.checkpoint(layer), x, length=2)[0], ws).sum()

    specs = {"in_specs": P("tp"), "out_specs": P("tp"), "check_vma": False}
    return jax.jit(jax.shard_map(jax.grad(loss), mesh=mesh, **specs))(
        put(np.ones(2, F32), mesh, P("tp"))
    )


def as_an_argument(mesh, ws):
    body = jax.shard_map(jx.all_reduce, mesh=mesh, in_specs=(P("tp"), P()), out_specs=P())
    return jax.jit(body)(put(np.ones(2, F32), mesh, P("tp")), ws)


def eagerly(mesh, ws):
    body = jax.shard_map(lambda x: jx.all_reduce(x, ws), mesh=mesh, in_specs=P("tp"), out_specs=P())
    return body(put(np.ones(2, F32), mesh, P("tp")))


def eagerly_on_global_arrays(mesh, ws):
    return jx.merge_logits(put(np.ones((1, 2), F32), mesh, P(None, "tp")), ws)


def in_a_gradient_on_global_arrays(mesh, ws):
    gradient = jax.grad(lambda logits: jx.log_probs(logits, np.zeros(1, int), ws).sum())
    return jax.jit(gradient)(put(np.ones((1, 2), F32), mesh, P(None, "tp")))


@pytest.mark.parametrize(
    "use",
    [
        in_a_program,
        in_a_gradient_of_a_scan,
        as_an_argument,
        eagerly,
        eagerly_on_global_arrays,
        in_a_gradient_on_global_arrays,
    ],
)
def test_a_workspace_that_is_dropped_with_its_program_is_freed(use):
    mesh = mesh_of(2)
    jx.Workspace(mesh, "tp", nbytes=MIB).close()
    gc.collect()
    before = held()
    groups = []

    def workspace():
        ws = jx.Workspace(mesh, "tp", nbytes=MIB)
        groups.append(weakref.ref(ws._group))
        return ws

    results = [use(mesh, workspace()) for _ in range(2)]
    assert settles(lambda: not any(group() for group in groups) and held() <= before)
    assert_same_bits(*results)


def test_a_link_that_is_dropped_is_freed():
    source, target = Side(1), Side(1, 1)

    def use():
        link = jx.KVLink(source.layout, target.layout, capacity=1)
        link.send(source.cache, [0], request=1)
        target.cache, status = link.recv(target.cache, [0], request=1)
        assert status == jx.Status.OK
        return link

    use().close()
    gc.collect()
    before, link = held(), weakref.ref(use())
    assert settles(lambda: link() is None and held() <= before)


def test_a_program_keeps_its_workspace():
    mesh = mesh_of(2)
    x, ws = put(np.ones(2, F32), mesh, P("tp")), jx.Workspace(mesh, "tp", nbytes=MIB)
    mapped = jax.shard_map(
        lambda x, ws=ws: jx.all_reduce(x, ws), mesh=mesh, in_specs=P("tp"), out_specs=P()
    )
    program = jax.jit(mapped).lower(x).compile()
    del ws, mapped
    gc.collect()
    assert program(x).tolist() == [2]


@pytest.mark.cpu_only
def test_close_can_be_interrupted_and_called_again():
    jx.Workspace(mesh_of(2), "tp", nbytes=MIB).close()
    gc.collect()
    before, ranks = held(), Ranks(2, nbytes=MIB, timeout=2)
    waiting = skipping(ranks)(np.ones((2, 8), F32), np.array([False, True]))
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        ranks.ws.close()
    with pytest.raises(jx.CollectiveError, match="timed out"):
        ranks.ws.close()
    assert waiting.is_ready()
    assert held() <= before


@pytest.mark.cpu_only
def test_ctrl_c_in_a_with_block_ends_a_call_that_waits():
    ranks = Ranks(2, nbytes=MIB, timeout=1e6)
    with pytest.raises(KeyboardInterrupt), ranks.ws:
        waiting = skipping(ranks)(np.ones((2, 8), F32), np.array([False, True]))
        raise KeyboardInterrupt
    assert np.isnan(waiting.addressable_shards[0].data).all()


@pytest.mark.gpu_only
def test_no_rank_launches_while_another_builds_its_graph():
    """Building a large graph can wait for the kernels of every part of a split GPU."""
    ranks = Ranks(jax.device_count(), timeout=10)

    def body(x, calls):
        for _ in range(calls):
            x = jx.all_reduce(x, ranks.ws) - x * (ranks.size - 1)
        return jx.all_reduce(x, ranks.ws)

    for calls in 6, 300, 600:
        program = ranks.program(lambda x, calls=calls: body(x, calls))
        for _ in range(3):
            assert (agreed(program(np.ones((ranks.size, 4096), F32))) == ranks.size).all()
