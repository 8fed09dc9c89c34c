"""Workspaces over the processes of one host."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from processes import ops, steps
from processes.jobs import Job, mesh_of, put, shards, state

import jax_ext as jx
from jax_ext import _runtime
from jax_ext._setup import group, memory, processes


@pytest.fixture
def made(job):
    assert set(job.run(steps.make, {"transport": "peer"})) == {"peer"}
    yield job
    job.run(steps.close)


def last(job):
    """The process of rank 3."""
    return len(job.processes) - 1


def others(job):
    return range(last(job))


@pytest.mark.parametrize("rows", [3, 600])
def test_sums(made, rows):
    ops.check_sums(made, rows)


def test_logits(made):
    ops.check_logits(made)


@pytest.mark.gpu_only
@pytest.mark.parametrize("devices_each", [1, 2])
def test_two_processes(devices_each):
    with Job([devices_each] * 2) as job:
        assert job.run(steps.make) == ["peer"] * 2
        ops.check_sums(job, 3)
        ops.check_sums(job, 600)
        ops.check_logits(job)
        job.run(ops.independent_calls, 3)


def test_independent_calls_pair_up_whatever_else_a_process_has_compiled(made):
    made.run(steps.prepare, [2048], on=[1])

    def compile_an_equal_call():
        x = jax.ShapeDtypeStruct((4, 2048), jnp.float32)
        state.extra = steps.mapped(lambda x: jx.all_reduce(x[0], state.ws)).lower(x).compile()

    made.run(compile_an_equal_call, on=[0])
    made.run(ops.independent_calls, 10)


def test_buffers_are_reused_safely(made):
    def stamps():
        def step(wrong, i):
            for rows in 1, 70, 3:
                stamp = (i % 31 + jax.lax.axis_index("tp")).astype(jnp.bfloat16)
                total = jx.all_reduce(jnp.full((rows, 2048), stamp), state.ws)
                wrong += jnp.sum(total != 4 * (i % 31) + 6)
            return wrong, None

        return shards(steps.mapped(lambda: jax.lax.scan(step, 0, jnp.arange(40))[0], ())())

    assert np.concatenate(made.run(stamps)).tolist() == [0] * 4


def test_a_workspace_on_each_axis_of_a_permuted_mesh(job):
    def both():
        mesh = state.mesh = mesh_of([[2, 0], [1, 3]], ("dp", "tp"))
        x, spec = np.float32([[1, 2], [4, 8]]), P("dp", "tp")
        with jx.Workspace(mesh, "tp", nbytes=1) as rows, jx.Workspace(mesh, "dp") as columns:
            sums = steps.mapped(
                lambda x: jnp.stack([jx.all_reduce(x, rows), jx.all_reduce(x, columns)], -1),
                spec,
                spec,
            )(put(x, mesh, spec))
            return [each.ravel().tolist() for each in shards(sums)]

    found = [pair for process in job.run(both) for pair in process]
    assert sorted(found) == [[3, 5], [3, 10], [12, 5], [12, 10]]


def test_only_members_take_part(job):
    members = [last(job) - 1, last(job)]
    for _ in range(2):
        assert job.run(steps.make, {}, [3, 2], on=members) == ["peer"] * 2
        job.run(steps.prepare, on=members)
        assert job.run(steps.call, on=members) == ["[1.0]"] * 2
        job.run(steps.close, on=members)

    # A script that all processes run may make it where there is no member.
    job.run(steps.make, {}, [3, 2], on=[0])
    job.run(steps.close, on=[0])

    def program_text():
        x = jax.ShapeDtypeStruct((4, 8), jnp.float32)
        text = steps.mapped(lambda x: jx.all_reduce(x, state.ws)).lower(x).as_text()
        return text.split("key = ")[1].split()[0]

    job.run(steps.make)
    assert len(set(job.run(program_text))) == 1
    job.run(steps.close)


def test_a_first_signal_is_not_lost_to_a_late_rank(job):
    def make_and_call(late):
        join = _runtime.Backend.join
        with pytest.MonkeyPatch.context() as patch:
            # Compiling would outlast the delay, so it is done first, for a workspace of this key.
            patch.setattr(group, "_agreed_key", lambda team, config: 2**60)
            steps.make()
            steps.prepare()
            steps.close()
            if jax.process_index() == late:
                patch.setattr(_runtime.Backend, "join", lambda *a: time.sleep(0.2) or join(*a))
            steps.make({"timeout": 10})
        with state.ws:
            return steps.call()

    assert set(job.run(make_and_call, last(job))) == {"[6.0]"}


def test_making_and_closing_leaks_nothing(job):
    def cycle(times):
        for _ in range(times):
            steps.make()
            steps.close()
        return steps.resources()

    assert job.run(cycle, 1) == job.run(cycle, 10)


def test_a_failure_half_way_fails_all_and_leaks_nothing(job):
    def make(failing):
        def fail(*arguments):
            raise RuntimeError("half way")

        with pytest.MonkeyPatch.context() as patch:
            if jax.process_index() == failing:
                patch.setattr(memory, "probe", fail)
            try:
                steps.make()
            except RuntimeError as error:
                return str(error), steps.resources()

    job.run(steps.make)
    job.run(steps.close)
    before = job.run(steps.resources)
    messages, after = zip(*job.run(make, 1), strict=True)
    assert all(message.endswith("half way") for message in messages)
    assert "process 1 failed" in messages[0]
    assert list(after) == before


def test_processes_that_disagree_on_size_are_all_told(job):
    finish = job.start(steps.make, {"nbytes": 4 << 20}, on=[1])
    rest = [index for index in range(len(job.processes)) if index != 1]
    for message in (*job.errors(steps.make, on=rest), finish(may_raise=True)[0].message):
        assert "disagree on nbytes: process 0 has 2097152, process 1 has 4194304" in message


def test_processes_that_disagree_on_version_are_all_told(job):
    def make_as_another_build():
        version = processes.bootstrap.BUILD
        processes.bootstrap.BUILD = 0 if jax.process_index() == 1 else version
        try:
            steps.make()
        finally:
            processes.bootstrap.BUILD = version

    for message in job.errors(make_as_another_build):
        assert "disagree on the build" in message
        assert "process 1 has 0" in message


def test_processes_that_disagree_on_rank_order_are_all_told(job):
    def make():
        steps.make({}, [0, 1, 3, 2] if jax.process_index() else [0, 1, 2, 3])

    assert all("disagree on the ranks' devices" in message for message in job.errors(make))


def test_a_process_that_never_comes_is_named_and_all_can_try_again(job):
    for message in job.errors(steps.make, {"timeout": 1}, on=others(job)):
        assert f"waited 1 s for process {last(job)}" in message
    assert set(job.run(steps.make)) == {"peer"}
    job.run(steps.close)


def test_a_skipped_call_times_out_and_reset_mends_it(job):
    job.run(steps.make, {"timeout": 2})
    job.run(steps.prepare)
    assert set(job.run(steps.call, on=others(job))) == {"[nan]"}
    for message in job.errors(steps.check, on=others(job)):
        assert "all_reduce" in message
        assert "waited 2 s for rank 3" in message
    job.run(steps.reset)
    assert set(job.run(steps.call)) == {"[6.0]"}
    job.run(steps.close)


@pytest.mark.parametrize("construct", ["cond", "while_loop"])
def test_a_rank_that_skips_a_call_never_pairs_its_next_run_with_its_peers(job, construct):
    def prepare(construct):
        def step(x, absent):
            calls = jax.lax.axis_index("tp") != absent
            if construct == "cond":
                return jax.lax.cond(calls, lambda: jx.all_reduce(x, state.ws), lambda: x)
            once = lambda carry: (False, jx.all_reduce(carry[1], state.ws))  # noqa: E731
            return jax.lax.while_loop(lambda carry: carry[0], once, (calls, x))[1]

        program = steps.mapped(step, (P(), P()), check_vma=False)
        state.step = program.lower(np.float32(0), np.int32(0)).compile()

    def run(x, absent=-1):
        return str(shards(state.step(np.float32(x), np.int32(absent)))[0])

    job.run(steps.make)
    job.run(prepare, construct)
    assert set(job.run(run, 1)) == {"4.0"}
    waiting = job.start(run, 10, 3, on=others(job))
    assert job.run(run, 10, 3, on=[last(job)]) == ["10.0"]
    assert job.run(run, 100, on=[last(job)]) == ["nan"]
    assert set(waiting()) == {"nan"}
    assert all("or in another run" in message for message in job.errors(steps.check))
    job.run(steps.reset)
    assert set(job.run(run, 2)) == {"8.0"}
    job.run(steps.close, on=[last(job)])  # It has counted one run less than the others will have.
    assert set(job.run(run, 3, on=others(job))) == {"nan"}
    assert all("called close()" in each for each in job.errors(steps.check, on=others(job)))
    job.run(steps.close, on=others(job))


@pytest.mark.parametrize("construct", ["scan", "function"])
def test_a_rank_that_skips_one_of_a_site_s_calls_fails_in_that_run(job, construct):
    def prepare(construct):
        total = jax.jit(lambda x: jx.all_reduce(x, state.ws))

        def step(x, absent):
            def turn(x, is_first):
                skips = is_first & (jax.lax.axis_index("tp") == absent)
                return jax.lax.cond(skips, lambda x: x, lambda x: total(x), x), None

            if construct == "function":
                return turn(turn(x, True)[0], False)[0]
            return jax.lax.scan(turn, x, jnp.array([True, False]))[0]

        lowered = steps.mapped(step, (P(), P()), check_vma=False).lower(np.float32(1), np.int32(0))
        state.step = lowered.compile()
        return lowered.as_text().count("@jax_ext_all_reduce"), "jax_ext.body" in lowered.as_text()

    def run(absent):
        return shards(state.step(np.float32(1), np.int32(absent)))[0].item()

    job.run(steps.make, {"timeout": 2})
    job.run(steps.prepare)  # JAX does not reuse the first trace that a process makes of a call.
    assert set(job.run(prepare, construct)) == {(2, True)}  # One site, and the barrier.
    assert set(job.run(run, -1)) == {16}
    job.run(run, 3)
    # Every process raises, rank 3's too. On CPU the first to give up decides which cause is named.
    for message in job.errors(steps.check):
        assert "the ranks disagree" in message or ") timed out" in message
    job.run(steps.reset)
    assert set(job.run(run, -1)) == {16}
    job.run(steps.close)


def test_an_error_names_a_call_that_only_another_process_compiled(job):
    job.run(steps.make, {"timeout": 2})
    job.run(steps.prepare, [8, 4096], on=[last(job)])
    job.run(steps.prepare, [16, 2048], on=others(job))
    assert set(job.run(steps.call)) == {"[nan]"}
    for message in job.errors(steps.check):
        assert "the ranks disagree" in message
        assert "[8, 4096]" in message
        assert "[16, 2048]" in message
    job.run(steps.close)


@pytest.mark.parametrize("leaver", [0, -1])
def test_nobody_waits_for_a_process_that_has_closed(job, leaver):
    leaver %= len(job.processes)
    rest = [index for index in range(len(job.processes)) if index != leaver]
    job.run(steps.make, {"timeout": 1000})
    job.run(steps.prepare)
    assert set(job.run(steps.call)) == {"[6.0]"}
    job.run(steps.close, on=[leaver])
    assert set(job.run(steps.call, on=rest)) == {"[nan]"}
    assert all("called close()" in message for message in job.errors(steps.check, on=rest))
    for message in job.errors(steps.reset, on=rest):
        assert f"process {leaver} has closed" in message


def test_nobody_waits_for_a_process_that_is_resetting(job):
    job.run(steps.make, {"timeout": 1000})
    job.run(steps.prepare)
    resetting = job.start(steps.reset, on=[last(job)])
    # Rank 2 has come to the call, but is paused. It must not get the blame.
    *early, paused = others(job)
    finish = job.start(steps.call, on=[paused])
    time.sleep(0.3)
    with job.processes[paused].paused():
        assert set(job.run(steps.call, on=early)) == {"[nan]"}
    assert finish() == ["[nan]"]
    for message in job.errors(steps.check, on=others(job)):
        assert "called reset()" in message
    job.run(steps.reset, on=others(job))
    resetting()
    assert set(job.run(steps.call)) == {"[6.0]"}
    job.run(steps.close)
