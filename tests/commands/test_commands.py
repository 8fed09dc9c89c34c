"""`python -m jax_ext`, as a user runs it: with nothing in the environment that makes devices."""

import json
import re

import jax
import pytest
from helpers import devices_of, on_gpu, on_split_gpu, run_python, run_script

import jax_ext as jx
from jax_ext._commands import one_shot_threshold

BARE = {"JAX_NUM_CPU_DEVICES": None, "PJRT_NPROC": None}
RANKS = min(2, jax.device_count())


def command(*arguments):
    return run_python("-m", "jax_ext", *arguments, env=BARE, deadline=300).stdout


def broken_command(patch, *arguments):
    source = "import runpy, jax, jax_ext as jx\n" + patch
    source += "\nrunpy.run_module('jax_ext', run_name='__main__')"
    return run_script(source, *arguments, f"--ranks={RANKS}", returncode=1, deadline=300).stdout


def test_check_passes_and_describes_the_machine():
    lines = dict(line.split(":", 1) for line in command("check").splitlines())
    assert f"jax_ext {jx.__version__}, jax {jax.__version__}" in lines["versions"]
    assert jax.devices()[0].device_kind in lines["devices"]
    assert "peer" in lines["transport"]
    if not on_gpu():
        assert lines["links"].strip() == "host memory, kernels promised: 0-1 0-2 0-3 1-2 1-3 2-3"
    elif on_split_gpu():
        assert lines["links"].strip().startswith("same GPU, kernels promised: 0-1")
    families = "all-reduce", "matmuls", "experts", "logits", "KV transfer"
    assert [lines[name].strip() for name in families] == ["ok"] * 5


def test_check_fails_on_one_wrong_element_and_runs_the_other_families():
    patch = "right = jx.all_reduce; jx.all_reduce = lambda *a: right(*a).at[1, 5].add(1)"
    output = broken_command(patch, "check")
    assert f"all-reduce:  FAILED: all_reduce: {RANKS} of" in output
    assert 'use transport="xla"' in output
    assert output.count(" ok\n") == 4


def test_soak_passes():
    *_, count, _, verdict = command("soak", "--calls=600", f"--ranks={RANKS}").splitlines()
    assert int(count.split()[0]) >= 600
    assert count.endswith(": 0 wrong")
    assert verdict == "ok"


@pytest.mark.slow
@pytest.mark.cpu_only
def test_an_interrupted_soak_reports_its_calls_so_far():
    source = """
        import runpy, signal, tqdm
        tqdm.tqdm.update = lambda *_: signal.raise_signal(signal.SIGINT)
        runpy.run_module("jax_ext", run_name="__main__")
    """
    output = run_script(source, "soak", "--calls=10000000", "--ranks=1", deadline=300).stdout
    *_, count, _, verdict = output.splitlines()
    assert 1000 < int(count.split()[0]) < 10000
    assert verdict == "ok"


@pytest.mark.slow
def test_soak_names_a_call_that_goes_wrong():
    patch = "right = jx.merge_logits; jx.merge_logits = lambda *a: right(*a).at[0, 0].set(-1)"
    faults = [line for line in broken_command(patch, "soak").splitlines() if "wrong in" in line]
    assert faults
    assert all("wrong in merge_logits on " in line for line in faults)


@pytest.mark.cpu_only
def test_a_negative_seed_is_named():
    done = run_python("-m", "jax_ext", "soak", "--seed=-1", returncode=2)
    assert "--seed: -1 is not a whole number" in done.stderr


def test_the_threshold_is_not_decided_by_one_noisy_pair():
    times = {1: [3.0, 5.0], 2: [5.1, 5.0], 4: [4.0, 5.0], 8: [7.0, 6.0], 16: [7.9, 8.0]}
    assert one_shot_threshold.best(times) == 4
    assert one_shot_threshold.best({1: [2.0, 1.0]}) == 0


@pytest.mark.slow
def test_bench_gives_a_threshold_that_a_workspace_takes():
    devices_of(3)
    *_, verdict, setting = command("bench", "--ranks=3").splitlines()
    assert "The default threshold is 810000 bytes" in verdict
    assert int(re.fullmatch(r".*Workspace\(\.\.\., one_shot_bytes=(\d+)\)", setting)[1]) % 8192 == 0


def test_bench_reports_each_family_as_a_table_and_as_json(tmp_path):
    output = command("bench", f"--ranks={RANKS}", "--json", tmp_path / "bench.json")
    record = json.loads((tmp_path / "bench.json").read_text())
    assert record["hardware"] in output
    assert {row["op"].split()[0] for row in record["rows"]} == {
        "all-reduce",
        "MLP",
        "sample,",
        "KV",
    }
    for row in record["rows"]:
        assert f"{row['jax_ext_us']:.2f}" in output
        if row["op"].startswith("KV") or not on_split_gpu():
            assert row["speedup"] == row["plain_jax_us"] / row["jax_ext_us"]
