"""A plain-jit SmolLM2, which is downloaded, gives the tokens of Hugging Face transformers."""

import json

import numpy as np
import pytest
from helpers import TESTS, mesh_of
from rewrite_model import census, workspace

import jax_ext as jx

pytestmark = pytest.mark.cpu_only
GOLDEN = json.loads((TESTS / "examples" / "smollm2_greedy.json").read_text())


def test_the_golden_tokens():
    from sharded_smollm2 import SmolLM2

    assert "jax_ext" not in (TESTS / "support" / "sharded_smollm2.py").read_text()
    mesh = mesh_of(3)
    model = SmolLM2(GOLDEN[0]["model"], mesh)
    step = jx.jit(model.step, workspace(mesh), donate_argnames="cache")
    rows = [list(case["prompt_ids"]) for case in GOLDEN]
    length = max(len(case["prompt_ids"] + case["generated_ids"]) for case in GOLDEN)
    cache = model.empty_cache(len(rows), length)
    for position in range(length - 1):
        tokens = np.array([row[position] for row in rows], np.int32)
        best, cache = step(model.weights, cache, tokens, position)
        for row, token in zip(rows, best.tolist(), strict=True):
            row += [token] * (len(row) == position + 1)

    for row, case in zip(rows, GOLDEN, strict=True):
        assert row[len(case["prompt_ids"]) :][:24] == case["generated_ids"]
    calls = census(step.lower(model.weights, cache, tokens, 0).compile())
    assert calls == {"all_gather": 1, "all_reduce_norm": 3, "top_k": 1}
