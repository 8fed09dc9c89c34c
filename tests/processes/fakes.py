"""A job whose CUDA back end talks to fake_driver.c. CPU devices stand in for GPUs."""

import contextlib
import ctypes
import gc
import os
import shutil
import subprocess
import warnings
from pathlib import Path

import jax
import pytest
from processes import pages, steps
from processes.jobs import Job, state

import jax_ext as jx
from jax_ext import _runtime

DESCRIPTOR, FABRIC = 1, 8
OUT_OF_MEMORY = 2
NO_ACCESS, PCIE, NVLINK = range(3)
DEFAULTS = {
    "failing_call": 0,
    "refused_creation": 0,
    "refused_import": 0,
    "losing_device": -1,
    "free_mib": 1024,
    "link": NVLINK,
    "one_card": 0,
    "hidden": -1,
    "in_container": 0,
}


def cuda_headers():
    roots = [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    if nvcc := shutil.which("nvcc"):
        roots.insert(0, Path(nvcc).resolve().parents[1])
    folders = [Path(root, "include") for root in roots if root]
    return next((folder for folder in folders if (folder / "cuda.h").exists()), None)


def use_the_fake():
    gc.disable()  # Device memory must not wait for the collector.
    _runtime.backends["cpu"] = _runtime.backends["cuda"]
    _runtime.Device.load_kernels = lambda device: None
    state.driver = ctypes.CDLL("libcuda.so.1")
    # The first group on a device allocates a table that is never freed, and so does the first link.
    jx.Workspace(jax.local_devices(), "tp", nbytes=1).close()
    layout = pages.layout_of([jax.devices().index(each) for each in jax.local_devices()])
    jx.KVLink(layout, layout, capacity=1).close()


def driver(name, value=None):
    """Reads or sets one of the fake's variables."""
    variable = ctypes.c_int.in_dll(state.driver, f"fake_{name}")
    if value is not None:
        variable.value = value
    return variable.value


def held():
    return driver("live"), steps.resources()


def make(order=None):
    """The transport, the warning if any, and how many fabric handles were imported."""
    driver("fabric_imports", 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        transport = steps.make({}, order)
    return transport, "".join(str(each.message) for each in caught), driver("fabric_imports")


def restore():
    for name, value in DEFAULTS.items():
        driver(name, value)
    return held(), driver("broken_rules")


def build(folder):
    """Puts the libraries into `folder`."""
    if "cuda" not in _runtime.backends or not cuda_headers():
        pytest.skip("needs the CUDA back end and cuda.h, but no GPU")
    source = Path(__file__).with_name("fake_driver.c")
    flags = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{cuda_headers()}"
    subprocess.run(["cc", *flags, source, "-o", folder / "libcuda.so.1"], check=True)
    (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")


@contextlib.contextmanager
def job(folder):
    """Devices 0 and 1 are on one host in one process, and 2 and 3 on another in two."""
    with Job([2, 1, 1], hosts=["a", "b", "b"], env={"LD_LIBRARY_PATH": folder}) as started:
        started.run(use_the_fake)
        yield started
