"""Processes of one host draw on the same memory."""

import pytest
from processes import steps

from jax_ext._setup import room


@pytest.mark.cpu_only
def test_ranks_that_fit_in_each_process_but_not_in_all_are_refused_alike(job, tmp_path):
    def make(root):
        real, room._ROOT = room._ROOT, root
        try:
            steps.make({"nbytes": 4 << 20})
        finally:
            room._ROOT = real

    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text("MemAvailable: 12288 kB\n")
    (message,) = set(job.errors(make, tmp_path, kind="OutOfMemory"))
    assert f"needs {16 << 20} bytes" in message
    assert f"only {12 << 20} bytes" in message
    assert job.run(steps.make) == ["peer"] * 3
    job.run(steps.close)
