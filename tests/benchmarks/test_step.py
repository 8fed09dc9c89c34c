"""The whole-step benchmark runs, and compares programs that compute the same thing."""

import json
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import ROOT, mesh_of, put, run_python
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from jax_ext import _native

pytestmark = pytest.mark.cpu_only


def test_the_step_is_timed_beside_stock_jax_and_another_checkout(tmp_path, monkeypatch):
    other = tmp_path / "other"
    shutil.copytree(Path(jx.__file__).parent, other / "jax_ext")
    shutil.copy(_native.__file__, other / "jax_ext")  # An editable install keeps it elsewhere.
    for name in "benchmarks", "tests":  # Without the sources, which would hide an installed wheel.
        (tmp_path / name).symlink_to(ROOT / name)
    cases = ["llama+int8:1", "layers+scan+nk:2", "dispatch"]
    options = ["--tiny", "--layers=1", "--ranks=2", "--rounds=1", "--seconds=0", "--turns=6"]
    files = ["--other", other, "--json", tmp_path / "rows.json"]
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    run_python("-m", "benchmarks.step", *cases, *options, *files)

    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    steps, calls = rows[:2], rows[2:]
    assert [f"{row['case']}:{row['rows']}" for row in steps] == cases[:2]
    for row in steps:
        assert row["speed-up on jax.jit"] == row["jax.jit ms"] / row["jx.jit ms"]
        assert row["% off jax.jit"] < 3 and row["% off other"] == 0
    assert [row["case"] for row in calls] == ["dispatch", "tiny step", "tiny step, set_mesh"]
    assert all(row["other us"] > 0 and "±" in row["% over other"] for row in calls)


def test_the_gathers_of_the_split_gpu_are_exact(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.step import by_psum

    mesh, x = mesh_of(2), np.random.default_rng(0).standard_normal((16, 10), np.float32)
    logits, table, tokens = put(x, mesh, P(None, "tp")), put(x, mesh, P("tp")), np.array([15, 0, 8])

    @jax.jit
    def all_three(logits, table):
        gathered = by_psum.all_gather(mesh, logits)
        return gathered, by_psum.argmax(mesh, logits), by_psum.lookup(mesh, table, tokens)

    for got, want in zip(all_three(logits, table), (x, x.argmax(-1), x[tokens]), strict=True):
        np.testing.assert_array_equal(got, want)
