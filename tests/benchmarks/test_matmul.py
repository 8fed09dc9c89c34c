"""The benchmarks of matmuls and experts run, and compare programs that compute the same thing."""

import json
import os

import pytest
from helpers import ROOT, run_python

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def benchmarks_alone(tmp_path, monkeypatch):
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")  # The sources would hide a wheel.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def test_a_layer_and_a_matmul_are_timed_beside_xla(tmp_path):
    options = ["--rows=2", "--dtypes=int8", "--seconds=0", "--json", tmp_path / "rows.json"]
    run_python("-m", "benchmarks.matmul", "tiny/2", "64x128+norm", *options)

    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert [row["case"] for row in rows] == ["tiny/2", "64x128+norm"]
    for row in rows:
        assert row["speed-up"] == row["xla us"] / row["ours us"]
        assert row["% off"] < 3 and row["notes"] == "in L2"


def test_experts_are_timed_beside_every_plain_spelling(tmp_path):
    options = ["--rows=3", "--seconds=0", "--json", tmp_path / "rows.json"]
    run_python("-m", "benchmarks.experts", "tiny-oss+int8+same", *options)

    (row,) = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert row["experts"] == 2 and 0 < row["% off"] < 3
    assert all(row[f"{name} us"] > 0 for name in ("ours", "jx.jit", "ragged", "gather", "dense"))
