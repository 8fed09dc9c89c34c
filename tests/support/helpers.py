"""What tests share. Import it as `helpers`: pytest's `pythonpath` setting holds this folder."""

import contextlib
import importlib.util
import math
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding

SUPPORT = Path(__file__).parent
TESTS = SUPPORT.parent
ROOT = TESTS.parent


def on_gpu():
    return jax.default_backend() == "gpu"


def on_split_gpu():
    return on_gpu() and "SPLIT_GPU" in os.environ


def devices_of(count):
    """The first `count` devices. Skips the test where there are fewer."""
    if jax.device_count() < count:
        pytest.skip(f"needs {count} devices, and there are {jax.device_count()}")
    return jax.devices()[:count]


def mesh_of(shape, names="tp", *, order=None):
    """`mesh_of(4)`, or `mesh_of((2, 2), ("dp", "tp"), order=[2, 0, 3, 1])` to pick the devices."""
    shape = (shape,) if isinstance(shape, int) else shape
    order = list(range(math.prod(shape)) if order is None else order)
    devices = np.array(devices_of(max(order) + 1))[order]
    return Mesh(devices.reshape(shape), (names,) if isinstance(names, str) else names)


def put(tree, mesh, spec):
    """Host arrays, placed on `mesh`."""
    return jax.device_put(tree, NamedSharding(mesh, spec))


def assert_same_bits(got, want):
    """Equal shape, dtype and bytes: tells -0.0 from 0.0, and one NaN from another."""
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    bits = f"u{got.dtype.itemsize}"
    np.testing.assert_array_equal(got.view(bits), want.view(bits))


def raises_at_start(message):
    """For a run that jax_ext refuses. jit's fast path turns XLA's error into a `ValueError`."""
    return pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message)


def slowly(x):
    """`x`, after work that lasts long enough for the host to get ahead of it."""
    size = 2048 if on_gpu() else 256
    w = jnp.full((size, size), 1 / size)
    one = jax.lax.fori_loop(0, 300, lambda _, h: jnp.abs(h @ w), w)[0, 0] > 0
    return jnp.where(one, x, 0)


def native_threads():
    """How many threads of this process are jax_ext's."""
    count = 0
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            count += "jax_ext" in (task / "comm").read_text()
    return count


def child_environment(**changes):
    """For a child on this run's back end that imports this run's jax_ext, and `helpers`.

    A change of None removes the variable.
    """
    package = Path(importlib.util.find_spec("jax_ext").origin).parent
    folders = map(str, (SUPPORT, TESTS, package.parent))
    path = [*folders, *filter(None, [os.environ.get("PYTHONPATH")])]
    merged = os.environ | {"PYTHONPATH": os.pathsep.join(path), "PYTHONSAFEPATH": "1"} | changes
    return {name: str(value) for name, value in merged.items() if value is not None}


def run_python(*arguments, deadline=120, returncode=0, env=None):
    """Runs `python *arguments` in a child, which is killed at the deadline (in seconds).

    Fails the test, showing the child's output, unless it exits in time with `returncode` (None
    for any). Returns the `CompletedProcess`.
    """
    command = [sys.executable, *map(str, arguments)]
    environment = child_environment(**env or {})
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=deadline
        )
    except subprocess.TimeoutExpired as late:
        output = ((late.stdout or b"") + (late.stderr or b"")).decode(errors="replace")
        pytest.fail(f"still running after {deadline} s:\n{output}")
    if returncode is not None and done.returncode != returncode:
        pytest.fail(f"exit code {done.returncode}, not {returncode}:\n{done.stdout}{done.stderr}")
    return done


def run_script(source, *arguments, **options):
    """`run_python` for source text, which may be indented."""
    return run_python("-c", textwrap.dedent(source), *arguments, **options)
