"""Runs the Spin model checker on a model in tests/protocols."""

import re
import shutil
import subprocess

import pytest
from helpers import TESTS


def first_error(model, folder, **defines):
    """Searches every state of `model`, built in `folder` with `-DNAME=value` for each define.

    Returns the checker's first complaint (a failed assertion or a deadlock), or None.
    """
    if not shutil.which("spin"):
        pytest.skip("needs the spin model checker")

    def run(*command):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    flags = [f"-D{name}={int(value)}" for name, value in defines.items()]
    run("spin", *flags, "-a", TESTS / "protocols" / model)
    run("cc", "-O1", "-w", "-DSAFETY", "-DMEMLIM=2048", "pan.c", "-o", "pan")
    output = run("./pan", "-m100000", "-n")
    if error := re.search(r"^pan:1: (.*?)( \(at depth \d+\))?$", output, re.MULTILINE):
        return error[1]
    assert "errors: 0" in output, output
    assert "too small" not in output and "Search not completed" not in output, output
    return None
