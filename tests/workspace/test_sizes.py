"""Sizes past the machine are refused before anything is allocated."""

import re

import jax
import numpy as np
import pytest
from helpers import mesh_of

import jax_ext as jx
from jax_ext import _runtime
from jax_ext._setup import memory as _memory
from jax_ext._setup import room

MIB = 1 << 20


@pytest.fixture(autouse=True)
def allocating_fails(monkeypatch):
    """So a refusal that is missing fails the test, and does not fill the machine."""

    def create(self):
        raise AssertionError("it allocates")

    monkeypatch.setattr(_memory._Attempt, "_create", create)


def sizes(refused):
    found = re.search(r"needs (\d+) bytes .* only (\d+) bytes", str(refused.value))
    return int(found[1]), int(found[2])


def machine(monkeypatch, root, files):
    for name, text in ({"proc/meminfo": "MemAvailable: 102400 kB"} | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    monkeypatch.setattr(room, "_ROOT", root)


@pytest.mark.parametrize("transport", ["auto", "peer"])
@pytest.mark.parametrize("nbytes", [2**44, 2**70, 2**2000], ids=["2**44", "2**70", "2**2000"])
def test_a_workspace(nbytes, transport):
    with pytest.raises(RuntimeError) as refused:
        jx.Workspace(mesh_of(1), "tp", nbytes=nbytes, transport=transport)
    needed, free = sizes(refused)
    assert 0 < free < needed == nbytes


@pytest.mark.parametrize("tiers", [{"capacity": 2**24}, {"capacity": 1, "host_capacity": 2**24}])
def test_a_link(tiers):
    layout = jx.KVLayout(jax.ShapeDtypeStruct((4, 256, 8, 128), np.float32), mesh_of(1), "tp")
    with pytest.raises(RuntimeError, match="KVLink with capacity=") as refused:
        jx.KVLink(layout, layout, **tiers)
    needed, free = sizes(refused)
    assert free < 2**24 * MIB <= needed < 2**24 * MIB * 1.001


@pytest.mark.cpu_only
def test_ranks_that_each_fit_are_added_up(monkeypatch, tmp_path):
    machine(monkeypatch, tmp_path, {})
    with pytest.raises(RuntimeError) as refused:
        jx.Workspace(mesh_of(8), "tp", nbytes=16 * MIB)
    assert sizes(refused) == (128 * MIB, 100 * MIB)
    with pytest.raises(AssertionError, match="it allocates"):
        jx.Workspace(mesh_of(6), "tp", nbytes=16 * MIB)


VERSION_2 = {
    "proc/self/cgroup": "0::/pod/job",
    "sys/fs/cgroup/pod/job/memory.max": "max",
    "sys/fs/cgroup/pod/memory.max": 50 * MIB,
    "sys/fs/cgroup/pod/memory.current": 30 * MIB,
    "sys/fs/cgroup/pod/memory.stat": f"active_file {MIB}\ninactive_file {2 * MIB}",
}
# A container has its own group at the root of the mount.
VERSION_1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 50 * MIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 30 * MIB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {3 * MIB}",
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_cgroup_limit_counts_and_its_file_cache_does_not(monkeypatch, tmp_path, files):
    machine(monkeypatch, tmp_path, files)
    with pytest.raises(RuntimeError, match="under the limit in") as refused:
        jx.Workspace(mesh_of(2), "tp", nbytes=16 * MIB)
    assert sizes(refused) == (32 * MIB, 23 * MIB)


@pytest.mark.parametrize("region", [0, 1])
@pytest.mark.parametrize("wanted", [MIB // 4 + 1, 3 * MIB, 2**55 + 1])
def test_the_least_buffer_is_found_for_any_size(region, wanted):
    least = room.least_nbytes(**{("lamport", "bulk")[region]: wanted})
    assert _runtime.region_bytes(least)[region] >= wanted
    assert least == 2 * MIB or _runtime.region_bytes(least - 2 * MIB)[region] < wanted
