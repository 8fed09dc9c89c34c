"""The generate command as several processes, and as a prefill job beside a decode job."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import run_script
from plain_llama import PlainLlama
from processes.jobs import free_address, job_environment, local_device_ids

from jax_ext.examples import _checkpoint, _options
from jax_ext.examples._placement import meeting_place, start_jax

PROMPTS = ["a", "a prompt that fills more than one page"]
STEPS = 5
MAIN = """
    from processes.jobs import keep_to_loopback
    from jax_ext.examples.generate import main

    keep_to_loopback()
    main()
"""


def job(processes, *arguments, prompts=PROMPTS):
    """The arguments of each of its processes."""
    arguments = [*arguments, *(f"--prompt={prompt}" for prompt in prompts)]
    if processes == 1:
        return [arguments]
    arguments += ["--coordinator", free_address(), "--processes", processes]
    return [[*arguments, "--process-id", index] for index in range(processes)]


def run_together(folder, commands, **options):
    fixed = "--json", "--random-weights", "--model", folder, "--max-new-tokens", STEPS

    def run(index):
        env = job_environment() | {"JAX_LOCAL_DEVICE_IDS": local_device_ids(index, 1)[0]}
        return run_script(MAIN, *fixed, *commands[index], env=env, **options)

    with ThreadPoolExecutor(len(commands)) as pool:
        return list(pool.map(run, range(len(commands))))


def assert_one_prints_the_plain_result(folder, processes, beams=1):
    (printed,) = (process.stdout for process in processes if process.stdout)
    checkpoint = _checkpoint.random(_checkpoint.read_config(folder))
    model = PlainLlama(checkpoint, rows=beams, length=64)
    for prompt, result in zip(PROMPTS, json.loads(printed), strict=True):
        ids, logprobs = model.search(checkpoint.encode(prompt), beams, STEPS)[0]
        assert result["generated_ids"] == ids
        np.testing.assert_allclose(result["logprobs"], logprobs, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "prefill", "decode", "beams"),
    [(3, 1, 2, 1), pytest.param(2, 2, 2, 2, marks=pytest.mark.slow)],
)
def test_one_job_of_several_processes(tiny_model, processes, prefill, decode, beams):
    arguments = ["--prefill-tp", prefill, "--decode-tp", decode, *["--beams", beams] * (beams > 1)]
    done = run_together(tiny_model(), job(processes, *arguments))
    assert_one_prints_the_plain_result(tiny_model(), done, beams)


def side(role, processes, address, **options):
    return job(
        processes, "--role", role, f"--{role}-tp", processes, "--address", address, **options
    )


def test_a_prefill_job_and_a_decode_job(tiny_model):
    address = uuid.uuid4().hex
    done = run_together(tiny_model(), side("prefill", 2, address) + side("decode", 1, address))
    assert_one_prints_the_plain_result(tiny_model(), done)


def test_a_decode_job_does_not_take_the_pages_of_another_prompt(tiny_model):
    address = uuid.uuid4().hex
    jobs = side("prefill", 1, address, prompts=["yes"]) + side("decode", 1, address, prompts=["no"])
    _, decode = run_together(tiny_model(), jobs, returncode=None)
    assert (decode.returncode, decode.stdout) == (1, "")
    assert "could not receive prompt 0, which the prefill side must have too" in decode.stderr


def test_with_no_key_a_host_and_port_is_a_name(monkeypatch, capsys):
    monkeypatch.delenv("JAX_EXT_AUTHKEY", raising=False)
    monkeypatch.setattr("jax.config.update", lambda *setting: None)
    options = _options.parse(["--role=decode", "--address=localhost:7000"])
    start_jax(options)
    assert meeting_place(options) == {"address": "localhost:7000"}
    assert "localhost:7000 is a name on this host" in capsys.readouterr().err


def test_the_address_and_the_key(monkeypatch, tmp_path):
    def place(*arguments):
        return meeting_place(_options.parse(["--role=decode", *arguments]))

    monkeypatch.delenv("JAX_EXT_AUTHKEY", raising=False)
    (file := tmp_path / "key").write_text("in a file\n")
    assert place("--address=decode:1") == {"address": "decode:1"}
    with pytest.raises(ValueError, match="HOST:PORT, and the same secret"):
        place(f"--authkey-file={file}")
    monkeypatch.setenv("JAX_EXT_AUTHKEY", "set")
    assert place() == {"address": "generate"}
    assert place("--address=decode:1") == {"address": ("decode", 1), "authkey": b"set"}
    given = place("--address=[::1]:9", f"--authkey-file={file}")
    assert given == {"address": ("::1", 9), "authkey": b"in a file"}
