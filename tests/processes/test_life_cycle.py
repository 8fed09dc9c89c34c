"""Resets with work in flight, forks, and callers that stall."""

import multiprocessing
import os
import signal
import threading
import time
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from helpers import slowly
from jax import lax
from jax.sharding import PartitionSpec as P
from processes import pages, steps
from processes.jobs import Job, put, state

import jax_ext as jx
from jax_ext import Status
from jax_ext._setup import members


def test_reset_waits_for_a_step_whose_result_was_dropped(job):
    def prepare():
        def step(x):
            is_last = lax.axis_index("tp") == state.mesh.size - 1
            return jx.all_reduce(lax.cond(is_last, slowly, lambda x: x, x), state.ws)

        state.step = steps.mapped(step, P(), check_vma=False)
        state.value = lambda value: put(np.full(8, value, np.float32), state.mesh, P())
        return float(state.step(state.value(1)).addressable_data(0)[0])

    def go_on():
        state.step(state.value(1000))
        state.ws.reset()
        return [float(state.step(state.value(v)).addressable_data(0)[0]) for v in (1, 2, 3)]

    job.run(steps.make)
    assert set(job.run(prepare)) == {4}
    assert job.run(go_on) == [[4, 8, 12]] * len(job.processes)
    job.run(steps.check)
    job.run(steps.close)


def test_reset_of_a_healthy_workspace_beside_callers(job):
    def step_while_resetting():
        step = steps.mapped(lambda x: jx.all_reduce(x, state.ws), P(), check_vma=False)

        def call(i):
            return float(
                step(put(np.full(8, i, np.float32), state.mesh, P())).addressable_data(0)[0]
            )

        call(0)
        with ThreadPoolExecutor(1) as pool:
            sums = pool.map(call, range(100))
            for _ in range(10):
                time.sleep(0.01 * jax.process_index())
                state.ws.reset()
            return list(sums)

    job.run(steps.make)
    assert job.run(step_while_resetting) == [list(range(0, 400, 4))] * len(job.processes)
    job.run(steps.check)
    job.run(steps.close)


def fork(child):
    """The child's exit code, after it has left as a program does."""
    with warnings.catch_warnings(action="ignore"):
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    signal.alarm(60)
    code = 255
    try:
        returned = child()
        members._close_all()  # Our part of an exit. JAX crashes in its own.
        code = returned
    finally:
        os._exit(code)


def test_a_forked_child_has_no_part_in_a_workspace(job):
    def use_it_in_a_child():
        def child():
            with pytest.raises(jx.CollectiveError, match="closed"):
                state.ws.check()
            with pytest.raises(RuntimeError, match="forked"):
                jx.Workspace(state.mesh.local_devices, "tp")
            state.ws.close()
            with open("/proc/self/maps") as maps:
                return maps.read().count("memfd:jax_ext")

        return fork(child)

    job.run(steps.make)
    job.run(steps.prepare)
    assert set(job.run(steps.call)) == {"[6.0]"}
    assert job.run(use_it_in_a_child, on=[0]) == [0]
    assert set(job.run(steps.call)) == {"[6.0]"}
    job.run(steps.reset)
    job.run(steps.close)


def listen(address):
    state.listener = jx.KVListener(address, source=pages.layout_of(), capacity=4, timeout=1000)


def connect(address):
    pages.fill_target()
    state.links = {"link": jx.connect_kv(address, target=pages.layout_of(), timeout=100)}


def accept(timeout):
    state.links = {"link": state.listener.accept(timeout)}


@pytest.fixture(scope="module")
def decode():
    with Job([1]) as started:
        yield started


def test_a_forked_child_hides_no_death(decode):
    def start_a_helper():
        with warnings.catch_warnings(action="ignore"):
            helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=[200])
            helper.start()
        return helper.pid

    address = uuid.uuid4().hex
    with Job([1]) as prefill:
        prefill.run(listen, address)
        connected = decode.start(connect, address)
        prefill.run(accept, 60)
        connected()
        (helper,) = prefill.run(start_a_helper)
    try:
        assert decode.run(pages.receive, "link", [0], 1) == [Status.BROKEN]
        jx.KVListener(address, source=pages.layout_of([0]), capacity=1).close()
    finally:
        os.kill(helper, signal.SIGKILL)
        decode.run(pages.do, "link", "close")


def test_accept_passes_over_a_caller_that_is_stopped(decode):
    address = uuid.uuid4().hex
    with jx.KVListener(address, source=pages.layout_of([0]), capacity=1, timeout=100) as listener:
        connected = decode.start(connect, address)
        time.sleep(1)
        with decode.processes[0].paused(), pytest.raises(TimeoutError):
            listener.accept(timeout=0)
        with listener.accept(timeout=20):
            connected()
    decode.run(pages.do, "link", "close")


def test_ctrl_c_ends_a_wait_for_another_process(job):
    def interrupted(step, *arguments):
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            getattr(steps, step)(*arguments)
        except KeyboardInterrupt:
            return state.ws.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None) or "interrupted"
        finally:
            signal.signal(signal.SIGINT, previous)

    last = [len(job.processes) - 1]
    for step in ("reset",), ("call",), ("make", {"timeout": 1000}):
        job.run(steps.make, {"timeout": 1000})
        job.run(steps.prepare)
        assert job.run(interrupted, *step, on=last) == ["interrupted"]
        job.run(steps.close)
