"""Real JAX processes on loopback, which run a test's functions on request.

    job = Job([2, 1])          # Two processes, with two devices and one.
    def count(n): return n * jax.local_device_count()
    assert job.run(count, 10) == [20, 10]

A function travels as source, so it sees its module's names and its arguments, but no closure.
Arguments and results are pickled. What must last from one function to the next goes into `state`.
"""

import atexit
import contextlib
import functools
import inspect
import os
import pickle
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import traceback
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import helpers
import jax
import numpy as np
import pytest
from jax._src.lib import _jax
from jax.sharding import Mesh, NamedSharding

DEADLINE = 120
state = types.SimpleNamespace()


class Raised(NamedTuple):
    kind: str
    message: str


class Job:
    """`counts` has each process's number of devices. With one process, there is no coordinator.

    Processes with different `hosts` are told that they cannot share memory. With `collectives`,
    XLA's work between them on GPUs too, where each must then have one device.
    """

    def __init__(self, counts, *, hosts=None, env=None, collectives=False):
        helpers.devices_of(max(counts))
        address, self.processes = free_address(), []
        for index, count in enumerate(counts):
            changes = job_environment()
            changes |= {"JAX_NUM_CPU_DEVICES": count, "JAX_EXT_HOST": hosts and hosts[index]}
            if collectives and helpers.on_gpu():
                assert count == 1
                changes |= nccl_environment(index)
            visible = local_device_ids(sum(counts[:index]), count)
            self.processes.append(Process(changes | (env or {})))
            self.processes[-1].start(_join, address, len(counts), index, visible)
        try:
            for process in self.processes:
                assert "result" in (reply := process.finish()), reply["traceback"]
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in reversed(self.processes):
            process.kill()

    def start(self, function, *arguments, on=None):
        """Returns a function that waits for the results."""
        chosen = self.processes if on is None else [self.processes[index] for index in on]
        for process in chosen:
            process.start(function, *arguments)

        def finish(may_raise=False):
            replies = [process.finish() for process in chosen]
            for reply in replies:
                if "raised" in reply and not may_raise:
                    pytest.fail(reply["traceback"], pytrace=False)
            return [Raised(*r["raised"]) if "raised" in r else r["result"] for r in replies]

        return finish

    def run(self, function, *arguments, on=None):
        """The result in each process, or in those listed."""
        return self.start(function, *arguments, on=on)()

    def errors(self, function, *arguments, on=None, kind="CollectiveError"):
        """The message of the error that each process must raise."""
        outcomes = self.start(function, *arguments, on=on)(may_raise=True)
        assert all(isinstance(each, Raised) and each.kind == kind for each in outcomes), outcomes
        return [outcome.message for outcome in outcomes]


@contextlib.contextmanager
def jobs_at_once(*counts):
    """Jobs that start side by side, since starting is most of their time."""
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(len(counts)) as pool:
            started = list(pool.map(lambda each: stack.enter_context(Job(each)), counts))
        yield started


class Process:
    def __init__(self, environment):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._child = subprocess.Popen(
            [sys.executable, "-c", "from processes.jobs import serve; serve()"],
            env=helpers.child_environment(**environment),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )

    def start(self, function, *arguments):
        source = textwrap.dedent(inspect.getsource(function))
        request = [inspect.getfile(function), source, function.__name__, arguments]
        pickle.dump(request, self._child.stdin)
        self._child.stdin.flush()

    def finish(self):
        ready, _, _ = select.select([self._child.stdout], [], [], DEADLINE)
        if not (ready and self._child.stdout.peek(1)):
            pytest.fail(f"a process {'died' if ready else 'hangs'}:\n{self.log()}", pytrace=False)
        return pickle.load(self._child.stdout)

    def log(self):
        return os.pread(self._log.fileno(), 1 << 20, 0).decode(errors="replace")

    @contextlib.contextmanager
    def paused(self):
        self._child.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._child.send_signal(signal.SIGCONT)

    def leave(self):
        """Lets it return from main. `exit_code` waits for that."""
        self._child.stdin.close()

    def exit_code(self):
        return self._child.wait(DEADLINE)

    def kill(self):
        self._child.kill()
        self._child.wait()
        for file in self._child.stdin, self._child.stdout, self._log:
            with contextlib.suppress(BrokenPipeError):
                file.close()


def local_device_ids(first, count):
    """On the split GPU all memory seems to be device 0's, and XLA aborts a process without it."""
    first = 0 if helpers.on_split_gpu() else first
    return sorted((first + i) % jax.device_count() for i in range(count))


def job_environment():
    changes = {name: None for name in os.environ if name.lower().endswith("_proxy")}
    return changes | {"JAX_DISABLE_MOST_OPTIMIZATIONS": not helpers.on_gpu()}  # It compiles sooner.


def nccl_environment(index):
    """NCCL refuses two ranks on one GPU of one host. So each is a host, and they use loopback.

    A process with one device needs no split, so it gets the real driver.
    """
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    real = [folder for folder in folders if not Path(folder, "libcuda_real.so").exists()]
    # Tuning would wait for processes that do not compile a program, or give them other schedules.
    untuned = "--xla_gpu_autotune_level=0 --xla_gpu_shard_autotuning=false"
    return {
        "NCCL_HOSTID": f"process{index}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": 1,
        "SPLIT_GPU": None,
        "LD_LIBRARY_PATH": os.pathsep.join(real),
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {untuned}".strip(),
    }


def free_address():
    """The port stays bound, or Linux could give it away before a child listens on it."""
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # As the child's server does.
    holder.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{holder.getsockname()[1]}"


# The rest runs in the children.


def keep_to_loopback():
    """Gloo would listen at the address of the machine's name."""
    gloo = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")


def _join(address, processes, index, visible):
    if processes == 1:
        return jax.config.update("jax_cuda_visible_devices", ",".join(map(str, visible)))
    keep_to_loopback()
    jax.distributed.initialize(address, processes, index, visible, coordinator_bind_address=address)
    jax.devices()


def serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    names_of = functools.cache(runpy.run_path)
    while sys.stdin.buffer.peek(1):
        path, source, name, arguments = pickle.load(sys.stdin.buffer)
        try:
            names = dict(names_of(path))
            exec(source, names)
            reply = {"result": names[name](*arguments)}
        except Exception as error:
            raised = [type(error).__name__, str(error)]
            reply = {"raised": raised, "traceback": traceback.format_exc()}
        pickle.dump(reply, replies)
        replies.flush()


def mesh_of(order=None, names=("tp",)):
    """`order` is an array of positions in `jax.devices()`, by default all of them."""
    return Mesh(np.array(jax.devices())[slice(None) if order is None else np.array(order)], names)


def put(array, mesh, spec):
    """Unlike `jax.device_put`, it needs none of XLA's collectives."""
    return jax.make_array_from_callback(
        array.shape, NamedSharding(mesh, spec), array.__getitem__, array.dtype
    )


def shards(array):
    """What each local device holds."""
    return [np.asarray(shard.data) for shard in array.addressable_shards]
