"""The generate example on SmolLM2, which is downloaded.

smollm2_greedy.json holds what Hugging Face transformers 5.27.1 generates from the raw prompts:
float32, greedy, 24 tokens, with end-of-text not a stop.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import run_python
from plain_llama import PlainLlama
from processes.jobs import free_address

from jax_ext.examples import _checkpoint, _options
from jax_ext.examples.generate import generate

pytestmark = pytest.mark.cpu_only
GOLDEN = json.loads((Path(__file__).parent / "smollm2_greedy.json").read_text())


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [(3, 2), *(pytest.param(*pair, marks=pytest.mark.slow) for pair in [(1, 3), (3, 1), (2, 4)])],
)
def test_the_command_reproduces_transformers(prefill, decode):
    assert_golden(run_command(f"--prefill-tp={prefill}", f"--decode-tp={decode}"))


@pytest.mark.nixl
def test_two_hosts_reproduce_transformers(tmp_path):
    (tmp_path / "key").write_text("a secret\n")
    both = "--prefill-tp=1", "--decode-tp=2", f"--address={free_address()}"
    with ThreadPoolExecutor() as pool:
        prefill = pool.submit(
            run_command, "--role=prefill", *both, JAX_EXT_HOST="a", JAX_EXT_AUTHKEY="a secret"
        )
        key = f"--authkey-file={tmp_path / 'key'}"
        assert_golden(run_command("--role=decode", *both, key, JAX_EXT_HOST="b"))
    assert prefill.result().stdout == ""


def run_command(*arguments, **environment):
    arguments += "--max-new-tokens=24", "--ignore-eos", "--json"
    arguments += tuple(f"--prompt={case['prompt']}" for case in GOLDEN)
    bare = {"JAX_NUM_CPU_DEVICES": None, "PJRT_NPROC": None} | environment
    return run_python("-m", "jax_ext.examples.generate", *arguments, env=bare, deadline=600)


def assert_golden(done):
    for got, want in zip(json.loads(done.stdout), GOLDEN, strict=True):
        np.testing.assert_allclose(got.pop("logprobs"), want["logprobs"], atol=2e-4, rtol=0)
        assert got == {name: want[name] for name in ("prompt", "generated_ids", "text")}
    assert "tokens a second" in done.stderr


@pytest.mark.slow
def test_beam_search_equals_a_plain_search():
    cases, widths, steps = [GOLDEN[0], GOLDEN[3]], [4, 2], 10
    arguments = [f"--prompt={case['prompt']}" for case in cases]
    arguments += [f"--max-new-tokens={steps}", "--beams", *map(str, widths)]
    results = generate(_options.parse(arguments))
    checkpoint = _checkpoint.load(_checkpoint.DEFAULT_MODEL)
    model = PlainLlama(checkpoint, rows=4, length=24)
    for result, case, width in zip(results, cases, widths, strict=True):
        expected = model.search(case["prompt_ids"], width, steps, checkpoint.config.eos_ids)
        for got, (ids, logprobs) in zip(result["beams"], expected, strict=True):
            assert got["generated_ids"] == ids
            np.testing.assert_allclose(got["logprobs"], logprobs, atol=2e-4, rtol=0)


def test_the_built_in_architecture_is_the_default_model_s():
    folder = _checkpoint.fetch(_checkpoint.DEFAULT_MODEL, _checkpoint.CONFIG_FILES)
    assert _checkpoint.read_config(folder) == _checkpoint.Config()
