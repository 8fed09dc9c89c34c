"""Who owns a queued call, and what a waiting receive may hold up.

Every link here has one rank a side, so on the split GPU these pass with a single connection too.
Promptness shows in a status: a receive that had held something up would give TIMEOUT.
"""

import gc
import os
import signal
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jax
import numpy as np
import pytest
from all_reduce_model import F32, MIB, Ranks
from helpers import devices_of, mesh_of, on_split_gpu, run_python, run_script, slowly
from jax import lax
from kv.rig import ONE_CONNECTION, Side, checked, status_of

import jax_ext as jx
from jax_ext import Status


@pytest.fixture
def rig():
    devices_of(2)
    with checked(Side(1, 2), Side(1, 1), capacity=2, timeout=20) as rig:
        assert rig.send([0], 1) == rig.recv([0], 1, wait=True) == Status.OK
        yield rig


@contextmanager
def a_waiting_receive(rig):
    """The block must end while the receive still waits."""
    cache, status = rig.link.recv(rig.target.cache, [0], request=5)
    time.sleep(0.1)
    yield
    assert not status.is_ready()
    if on_split_gpu() and ONE_CONNECTION:  # No send could pass the receive.
        rig.link.close()
        assert status_of(status) == Status.BROKEN
    else:
        rig.link.send(rig.source.cache, [0], request=5)
        assert status_of(status) == Status.OK
    rig.target.cache = cache


def two_ends(source, target):
    """As two jobs would have them: the source's, and a list that holds the target's."""
    address = uuid.uuid4().hex
    listener = jx.KVListener(address, target=target.layout, capacity=2, timeout=20)
    with listener, ThreadPoolExecutor(1) as pool:
        accepted = pool.submit(listener.accept)
        return jx.connect_kv(address, source=source.layout), [accepted.result()]


def test_check_and_stats_pass_a_waiting_receive(rig):
    with a_waiting_receive(rig):
        rig.link.check()
        assert rig.link.stats().bytes_received == rig.link.stats().bytes_sent > 0


def test_close_ends_a_waiting_receive(rig):
    _, status = rig.link.recv(rig.target.cache, [0], request=5)
    time.sleep(0.1)
    rig.link.close()
    assert status.is_ready()
    assert status_of(status) == Status.BROKEN


@pytest.mark.parametrize("host_capacity", [0, 2])
def test_another_link_closes_beside_a_waiting_receive(rig, host_capacity):
    with checked(Side(1), Side(1, 1), capacity=2, host_capacity=host_capacity) as other:
        assert other.send([0], 1) == other.recv([0], 1) == Status.OK
        with a_waiting_receive(rig):
            other.link.close()
            with pytest.raises(jx.CollectiveError, match="closed"):
                other.link.stats()
    assert status_of(other.link.send(other.source.cache, [0], request=2)) == Status.BROKEN


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_workspace_is_reset_and_closed_beside_a_waiting_receive(rig, has_failed):
    def body(x, skips):
        return lax.cond(skips, lambda x: x, lambda x: jx.all_reduce(x, ranks.ws), x)

    devices_of(3)  # The source has one of its own: clearing a failure joins a workspace's queues.
    ranks, x = Ranks(2, timeout=1 if has_failed else 20), np.ones((2, 8), F32)
    ranks.program(body, check_vma=False)(x, np.array([False, has_failed])).block_until_ready()
    if has_failed:
        with pytest.raises(jx.CollectiveError, match="timed out"):
            ranks.ws.check()
    idle = Ranks(2)
    kept = idle.program(lambda x: jx.all_reduce(x, idle.ws))
    kept(x).block_until_ready()
    with a_waiting_receive(rig):
        ranks.ws.reset()
        ranks.ws.check()
        idle.ws.close()
    assert (ranks.run(lambda x: jx.all_reduce(x, ranks.ws), x) == 2).all()
    ranks.ws.close()


@pytest.mark.skipif(ONE_CONNECTION, reason="the workspace's kernels would queue behind the receive")
def test_reset_beside_a_waiting_receive_forgets_a_call_that_has_yet_to_fail():
    def body(x, skips):
        return lax.cond(skips, lambda x: x, lambda x: jx.all_reduce(x, ranks.ws), x)

    devices_of(4)
    ranks, x = Ranks(2, timeout=3), np.ones((2, 8), F32)
    program = ranks.program(body, check_vma=False)
    program(x, np.array([False, False])).block_until_ready()
    with checked(Side(1, 2), Side(1, 3), capacity=2) as rig:
        assert rig.send([0], 1) == rig.recv([0], 1, wait=True) == Status.OK
        with a_waiting_receive(rig):
            program(x, np.array([False, True]))
            ranks.ws.reset()
    assert (np.asarray(program(2 * x, np.array([False, False]))) == 4).all()


@pytest.mark.skipif(ONE_CONNECTION, reason="the second receive would queue behind the first")
def test_links_each_way_close_while_both_receive(rig):
    with checked(Side(1, 1), Side(1, 2), capacity=2) as back:
        assert back.send([0], 1) == back.recv([0], 1, wait=True) == Status.OK
        statuses = [each.link.recv(each.target.cache, [0], request=5)[1] for each in (rig, back)]
        rig.link.close()
    assert [status_of(status) for status in statuses] == [Status.BROKEN] * 2


@pytest.mark.gpu_only
def test_programs_of_many_requests_are_collected_beside_a_waiting_receive(rig):
    other = Side(1)
    with jx.KVLink(other.layout, other.layout, capacity=2) as link:
        assert link.send(other.cache, [[0], [1]], request=[1, 2]).tolist() == [Status.OK] * 2
    gc.collect()  # The programs of other tests may have kernels.
    with a_waiting_receive(rig):
        del link
        gc.collect()


def test_a_receive_outlives_a_link_that_is_dropped():
    source, target = Side(1), Side(1, 1)
    link, links = two_ends(source, target)
    if ONE_CONNECTION or source.mesh == target.mesh:
        pytest.skip("the send would queue behind the receive")
    with link:
        assert status_of(link.send(source.cache, [0], request=1)) == Status.OK
        _, status = links.pop().recv(target.cache, [0], request=2)
        gc.collect()
        assert status_of(link.send(source.cache, [0], request=2)) == status_of(status) == Status.OK


@pytest.mark.skipif(ONE_CONNECTION, reason="filling a new buffer queues behind the receive")
def test_a_workspace_is_made_beside_a_waiting_receive(rig):
    dropped = Ranks(2, nbytes=MIB)
    dropped.run(lambda x, ws=dropped.ws: jx.all_reduce(x, ws), np.ones(2, F32))
    with a_waiting_receive(rig):
        del dropped
        gc.collect()
        jx.Workspace(mesh_of(1), "tp", nbytes=MIB).close()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("threaded", [False, True])
def test_close_waits_for_a_send_whose_results_were_dropped(ranks, threaded):
    if ranks > 1 and ONE_CONNECTION:
        pytest.skip("the ranks of the split GPU would share it")
    source, target = Side(ranks), Side(1, ranks, seed=1)
    link, links = two_ends(source, target)

    def prefill(cache, request):
        return jx.send_kv(cache, [1], link, request=slowly(request))

    program = source.program(prefill, donate=False)
    assert status_of(program(source.cache, 1)[1]) == Status.OK
    with ThreadPoolExecutor(1) as other:
        call = lambda: program(source.cache, 2) and None  # noqa: E731
        other.submit(call).result() if threaded else call()
        link.close()
    with links[0]:
        assert status_of(links[0].recv(target.cache, [1], request=2)[1]) == Status.OK


def test_close_lets_a_waiting_receive_get_a_send_that_is_queued(rig):
    def prefill(cache, request):
        return jx.send_kv(cache, [1], rig.link, request=slowly(request))

    program = rig.source.program(prefill, donate=False)
    jax.block_until_ready(program(rig.source.cache, 1))
    program(rig.source.cache, 2)
    _, status = rig.link.recv(rig.target.cache, [0], request=2)
    rig.link.close()
    assert status_of(status) == Status.OK


def test_the_caller_may_donate_all_that_it_gives_and_gets(rig):
    step = jax.jit(lambda *state: state, donate_argnums=(0, 1, 2))
    cache = jax.tree.map(lambda x: x.copy(), rig.target.cache)
    for turn in range(3):
        request = jax.device_put(np.int32(turn), rig.target.mesh.devices[0])
        sent = rig.link.send(rig.source.cache, [0], request=turn)
        jax.jit(lambda x: x + 1, donate_argnums=0)(sent)
        cache, status = rig.link.recv(cache, [0], request=request)
        cache, status, _ = step(cache, status, request)
        rig.link.release(turn)
        assert status_of(status) == Status.OK


def test_a_request_on_the_device_under_another_mesh(rig):
    request = jax.device_put(np.int32(1), rig.target.mesh.devices[0])
    assert rig.send([0], 1) == Status.OK
    with jax.set_mesh(rig.source.mesh):
        assert status_of(rig.link.recv(rig.target.cache, [0], request=request)[1]) == Status.OK


@pytest.mark.parametrize("place", ["host", "device", "deleted"])
def test_release_follows_a_queued_receive_of_its_request(rig, place):
    assert rig.send([0], 1) == Status.OK
    busy = rig.target.program(lambda cache: (jax.tree.map(slowly, cache), ()), donate=False)
    request = 1 if place == "host" else jax.device_put(np.int32(1), rig.target.mesh.devices[0])
    _, status = rig.link.recv(busy(rig.target.cache)[0], [0], request=request, wait=False)
    if place == "deleted":
        request.delete()
    rig.link.release(1)
    assert status_of(status) == Status.OK


def test_calls_race_with_close(rig):
    errors = []

    def repeat(action):
        try:
            for _ in range(2000):
                action()
        except Exception as error:
            errors.append(error)

    actions = rig.link.check, rig.link.stats, lambda: rig.link.release(3), *[rig.link.close] * 2
    threads = [threading.Thread(target=repeat, args=[action]) for action in actions]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert {type(error) for error in errors} <= {jx.CollectiveError}


@pytest.mark.parametrize("call", ["link.recv(target.cache, [0], request=1)", "step(target.cache)"])
def test_ctrl_c_ends_a_wait_for_a_receive(call):
    script = f"""
        import os, signal, threading
        import jax_ext as jx
        from kv.rig import Side
        source, target = Side(1), Side(1)
        link = jx.KVLink(source.layout, target.layout, capacity=1)
        step = target.program(lambda cache: jx.recv_kv(cache, [0], link, request=1))
        link.send(source.cache, [0], request=1)
        target.cache, _ = {call}
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        int({call}[1])
        """
    done = run_script(script, deadline=60, returncode=-signal.SIGINT)
    assert done.stderr.endswith("KeyboardInterrupt\n")


@pytest.mark.gpu_only
@pytest.mark.skipif(ONE_CONNECTION, reason="this is that run")
@pytest.mark.slow
def test_all_of_this_with_one_connection():
    option = ["--split-gpu", os.environ["SPLIT_GPU"]] if on_split_gpu() else ["--gpu"]
    environment = {"CUDA_DEVICE_MAX_CONNECTIONS": 1, "PYTEST_XDIST_WORKER": None}
    run_python("-m", "pytest", "-q", *option, __file__, env=environment, deadline=300)
