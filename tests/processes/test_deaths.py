"""A process is killed, or ends, while the others go on."""

import os
import signal
import time
from pathlib import Path

import jax
from helpers import raises_at_start
from processes import steps
from processes.jobs import Job, state

from jax_ext._setup import memory


def test_a_kill_during_a_call_is_named_long_before_the_timeout():
    with Job([1, 1, 1]) as job:
        job.run(steps.make, {"timeout": 1000}, [2, 0, 1])
        job.run(steps.prepare)
        assert set(job.run(steps.call)) == {"[3.0]"}

        def call_until_failure():
            while (values := steps.call()) == "[3.0]":
                pass
            with raises_at_start("whose process has died"):
                steps.call()
            return values

        survivors = job.start(call_until_failure, on=[0, 1])
        job.start(call_until_failure, on=[2])
        time.sleep(0.2)
        job.processes[2].kill()
        assert survivors() == ["[nan]"] * 2
        for message in job.errors(steps.check, on=[0, 1]):
            assert message.startswith("all_reduce(")
            assert "waited for rank 0" in message
            assert "whose process has died" in message
        assert all("process 2 died" in each for each in job.errors(steps.reset, on=[0, 1]))

        # The survivors can go on without it.
        job.run(steps.make, {}, [0, 1], on=[0, 1])
        job.run(steps.prepare, on=[0, 1])
        assert job.run(steps.call, on=[0, 1]) == ["[1.0]"] * 2


def test_a_kill_during_set_up_is_named_and_leaves_nothing(tmp_path):
    shared_before = set(Path("/dev/shm").iterdir())
    with Job([1, 1], env={"TMPDIR": tmp_path, "XDG_RUNTIME_DIR": tmp_path}) as job:
        job.run(steps.make)
        job.run(steps.close)
        before = job.run(steps.resources, on=[0])

        def die_with_the_memory_mapped():
            memory.probe = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
            steps.make()

        job.start(die_with_the_memory_mapped, on=[1])
        assert job.errors(steps.make, {"timeout": 1000}, on=[0]) == ["process 1 died"]
        (after,) = job.run(steps.resources, on=[0])
        assert after["mappings"] == before[0]["mappings"]
        assert after["threads"] == before[0]["threads"]
    assert not list(tmp_path.iterdir())
    assert not [p for p in set(Path("/dev/shm").iterdir()) - shared_before if "jax_ext" in p.name]


def test_processes_exit_cleanly_with_work_queued():
    with Job([1, 1]) as job:
        job.run(steps.make)
        job.run(steps.prepare)

        def dispatch():
            time.sleep(0.3 * jax.process_index())
            state.results = [state.program(state.x) for _ in range(20)]

        job.run(dispatch)
        for process in job.processes:
            process.leave()
        assert [process.exit_code() for process in job.processes] == [0, 0]
