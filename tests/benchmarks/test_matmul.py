"""The matmul benchmark runs, and compares programs that compute the same thing."""

import json
import os

import pytest
from helpers import ROOT, run_python

pytestmark = pytest.mark.cpu_only


def test_a_layer_and_a_matmul_are_timed_beside_xla(tmp_path, monkeypatch):
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")  # The sources would hide a wheel.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    options = ["--rows=2", "--dtypes=int8", "--seconds=0", "--json", tmp_path / "rows.json"]
    run_python("-m", "benchmarks.matmul", "tiny/2", "64x128+norm", *options)

    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert [row["case"] for row in rows] == ["tiny/2", "64x128+norm"]
    for row in rows:
        assert row["speed-up"] == row["xla us"] / row["ours us"]
        assert row["% off"] < 3 and row["notes"] == "in L2"
