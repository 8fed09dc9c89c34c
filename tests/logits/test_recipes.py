"""The recipes of docs/logits.md, run as they stand there, and agreement with Transformers."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, mesh_of
from jax.sharding import PartitionSpec as P
from logits_model import NAMES, log_softmax, logits_of

import jax_ext as jx

PAGE = (ROOT / "docs/logits.md").read_text()
TRANSFORMERS = json.loads(Path(__file__).with_name("transformers.json").read_text())
VOCAB = 70  # Three ranks split it inside the words of a bitmask, and have padding.


@pytest.fixture(scope="module")
def recipes():
    section = PAGE.split("\n## Penalties")[1].split("\n## ")[0]
    names = {"jnp": jnp, "lax": jax.lax, "jx": jx}
    exec("\n".join(re.findall(r"```python\n(.*?)```", section, re.S)), names)
    return SimpleNamespace(**names)


def merged(group, recipe, logits, *rest):
    def run(x, *rest):
        return jx.merge_logits(recipe(x, *rest), group.ws, vocab_size=logits.shape[-1])

    return group.program(run)(logits, *rest)


def test_min_p_last_keeps_what_transformers_keeps(ranks):
    kinds, *columns, kept, best = zip(*TRANSFORMERS["filters"], strict=True)
    logits = np.concatenate([logits_of(kind, 1, TRANSFORMERS["vocab"]) for kind in kinds])
    settings = dict(zip(NAMES, map(np.array, columns), strict=True))
    options = {"logprobs": "sampled", "num_logprobs": 1024, "order": "min_p_last"}
    got = ranks(3).run(jx.sample, logits, jax.random.key(0), **options, **settings).top_logprobs
    np.testing.assert_array_equal(np.isfinite(got).sum(axis=1), np.minimum(kept, 1024))
    np.testing.assert_allclose(got[:, 0], best, rtol=0, atol=3e-6)


def test_the_repetition_penalty_is_that_of_transformers(ranks, recipes):
    ids, penalty, want = TRANSFORMERS["repetition"].values()
    prompt, output = np.int32([ids[:2]]), np.int32([ids[2:]])
    got = merged(
        ranks(3), recipes.penalise, logits_of("flat", 1, 10), prompt, output, penalty, 0, 0
    )
    np.testing.assert_allclose(got, [want], rtol=0, atol=2e-7)


def test_penalties_and_bias(ranks, recipes):
    logits = np.tile(np.float32([4, -4]), (2, VOCAB // 2))
    prompt = np.int32([[0, 23, -1], [69, -1, -1]])
    output = np.int32([[24, 24, 23, -1], [48, 47, 47, 47]])
    ids, bias = np.int32([[5, 68], [-1, 48]]), np.float32([[100, -np.inf], [100, 1]])

    def recipe(x):
        penalised = recipes.penalise(x, prompt, output, np.float32([[2], [4]]), 0.5, 0.25)
        return recipes.add_at(penalised, ids, bias)

    want = logits.copy()
    want[0, [0, 23, 24, 5, 68]] = 2, -8.75, 1, 96, -np.inf
    want[1, [69, 47, 48]] = -16, -17.25, 1.25
    np.testing.assert_array_equal(merged(ranks(3), recipe, logits), want)


def test_a_packed_bitmask(ranks, recipes):
    logits, allowed = logits_of("flat", 4, VOCAB), np.random.default_rng(0).random((4, 96)) < 0.5
    bitmask = np.packbits(allowed, axis=1, bitorder="little").view("<i4")
    got = merged(ranks(3), recipes.allow, logits, bitmask)
    np.testing.assert_array_equal(got, np.where(allowed[:, :VOCAB], logits, -np.inf))


def test_a_masked_beam_step_scores_as_if_it_masked_after_the_log_softmax(ranks, recipes):
    group, logits = ranks(3), logits_of("flat", 3, 72)[None]
    allowed = np.arange(72) % np.array([[2], [36], [5]]) == 0
    scores = np.float32([[-1, -1.5, -1.2]])

    def step(both):
        ours = jx.beam_step(both[1], scores, group.ws)
        return recipes.masked_beam_step(*both, scores, group.ws), ours

    got, plain = group.program(step)(np.stack([logits, np.where(allowed, logits, -np.inf)]))
    totals = np.where(allowed, scores[..., None] + log_softmax(logits), -np.inf).ravel()
    best = np.argsort(-totals)[:3]
    assert (72 * got.parents + got.tokens).tolist() == [best.tolist()]
    np.testing.assert_allclose(got.scores[0], totals[best], rtol=1e-6)
    assert plain.parents.tolist() != got.parents.tolist()


def test_replicas_draw_the_same_noise_from_one_key_until_it_is_folded():
    mesh = mesh_of((2, 2), ("dp", "tp"))
    [remedy] = re.findall(r"`(jax.random.fold_in.*?)`", PAGE)
    with jx.Workspace(mesh, "tp", timeout=20) as ws:

        @jax.jit
        @jax.shard_map(mesh=mesh, in_specs=(P("dp", "tp"), P()), out_specs=P("dp"))
        def draw(x, key):
            own = eval(remedy, {"jax": jax, "lax": jax.lax, "key": key})
            return jx.sample(x, key, ws).token, jx.sample(x, own, ws).token

        shared, folded = jax.device_get(draw(np.zeros((8, 5000), np.float32), jax.random.key(0)))
    assert (len(set(shared)), len(set(folded))) == (4, 8)
