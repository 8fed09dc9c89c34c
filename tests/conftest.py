"""Chooses the back end that the whole suite runs on, and which tests may skip.

The back end also goes into the environment, so that subprocesses inherit it.
"""

import importlib.util
import os
import re
import signal
import sys
from pathlib import Path

import helpers
import hypothesis
import jax
import pytest

CPU_DEVICES = 8
SPLIT_GPU_LAUNCHER = Path(__file__).parent / "split_gpu" / "split-gpu"

hypothesis.settings.register_profile(
    "quick",
    max_examples=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--gpu", action="store_true", help="run on this machine's GPUs")
    parser.addoption("--split-gpu", type=int, metavar="N", help="run on one GPU shown as N devices")


def pytest_configure(config):
    split = config.getoption("--split-gpu")
    if split is not None and config.getoption("--gpu"):
        raise pytest.UsageError("give --gpu or --split-gpu, not both")
    if split is not None and "SPLIT_GPU" not in os.environ:
        # The loader reads its search path when a process starts, so this one starts again.
        command = [str(SPLIT_GPU_LAUNCHER), str(split), sys.executable, *sys.orig_argv[1:]]
        os.execvp("bash", ["bash", *command])

    # A shell's background job ignores Ctrl-C, and so would the children in the tests of it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    on_gpu = split is not None or config.getoption("--gpu")
    os.environ.update(
        JAX_PLATFORMS="cuda,cpu" if on_gpu else "cpu",
        JAX_NUM_CPU_DEVICES=str(CPU_DEVICES),
        # With fewer threads, dozens of queued multi-device programs hang jax 0.10 and 0.11.
        PJRT_NPROC=str(2 * CPU_DEVICES),
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
        # NIXL keeps to loopback, and moves bytes as it would between hosts without RDMA.
        UCX_NET_DEVICES="lo",
        UCX_TLS="tcp,self" + ",cuda_copy" * on_gpu,
    )
    jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
    jax.config.update("jax_num_cpu_devices", CPU_DEVICES)
    if on_gpu:
        require_gpu()
    else:
        # Most of the suite's time is compiling. This turns off LLVM's optimiser.
        quick = os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "1"
        jax.config.update("jax_disable_most_optimizations", quick)


def require_gpu():
    try:
        jax.devices("cuda")
    except RuntimeError as error:
        raise pytest.UsageError(f"a GPU was asked for, but JAX finds none: {error}") from error


@pytest.fixture(params=["Shardy", "GSPMD"])
def each_partitioner(request):
    previous = jax.config.jax_use_shardy_partitioner
    jax.config.update("jax_use_shardy_partitioner", request.param == "Shardy")
    yield
    jax.config.update("jax_use_shardy_partitioner", previous)


def pytest_report_header():
    devices = jax.devices()
    split = ", split GPU" if helpers.on_split_gpu() else ""
    return f"jax {jax.__version__}: {len(devices)} x {devices[0].device_kind}{split}"


def pytest_runtest_setup(item):
    collectives = item.get_closest_marker("xla_collectives")
    if collectives and not collectives.kwargs.get("between_processes") and helpers.on_split_gpu():
        pytest.skip("XLA's collectives do not run inside one process on the split GPU")
    if item.get_closest_marker("cpu_only") and helpers.on_gpu():
        pytest.skip("for the CPU back end")
    if item.get_closest_marker("gpu_only") and not helpers.on_gpu():
        pytest.skip("needs --gpu or --split-gpu")
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")
    if item.get_closest_marker("nixl") and not importlib.util.find_spec("nixl"):
        pytest.skip("needs NIXL")


def fail_unexpected_skip(report):
    """With JAX_EXT_MAY_SKIP set, a skip fails unless that pattern is found in "TEST: REASON"."""
    allowed = os.environ.get("JAX_EXT_MAY_SKIP")
    if allowed and report.skipped and not hasattr(report, "wasxfail"):
        skip = f"{report.nodeid}: {report.longrepr[2].removeprefix('Skipped: ')}"
        if not re.search(allowed, skip):
            report.outcome, report.longrepr = "failed", f"This run must not skip {skip}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_unexpected_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_unexpected_skip((yield))
