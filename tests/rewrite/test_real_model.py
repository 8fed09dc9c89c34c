"""A plain-jit SmolLM2, which is downloaded, gives the tokens of Hugging Face transformers."""

import inspect
import json

import numpy as np
import plain_llama
import pytest
from helpers import TESTS, mesh_of, put
from jax.sharding import PartitionSpec as P
from rewrite_model import census, workspace

import jax_ext as jx
from jax_ext.examples import _checkpoint

pytestmark = pytest.mark.cpu_only
GOLDEN = json.loads((TESTS / "examples" / "smollm2_greedy.json").read_text())


def test_the_golden_tokens():
    assert "jax_ext" not in inspect.getsource(plain_llama)
    mesh, checkpoint = mesh_of(3), _checkpoint.load(GOLDEN[0]["model"])
    weights = plain_llama.read_weights(checkpoint, lambda array, spec: put(array, mesh, spec))

    def decode(weights, cache, tokens, position):
        y, cache = plain_llama.forward(checkpoint.config, weights, cache, tokens, position)
        return plain_llama.logits(weights, y).argmax(-1), cache

    step = jx.jit(decode, workspace(mesh), donate_argnames="cache")
    rows = [list(case["prompt_ids"]) for case in GOLDEN]
    length = max(len(case["prompt_ids"] + case["generated_ids"]) for case in GOLDEN)
    cache = plain_llama.empty_cache(checkpoint.config, len(rows), length)
    cache = put(cache, mesh, P(None, None, None, "tp"))
    for position in range(length - 1):
        tokens = np.array([row[position] for row in rows], np.int32)
        best, cache = step(weights, cache, tokens, position)
        for row, token in zip(rows, best.tolist(), strict=True):
            row += [token] * (len(row) == position + 1)

    for row, case in zip(rows, GOLDEN, strict=True):
        assert row[len(case["prompt_ids"]) :][:24] == case["generated_ids"]
    calls = census(step.lower(weights, cache, tokens, 0).compile())
    assert calls == {"all_gather": 1, "all_reduce_norm": 3, "top_k": 1}
