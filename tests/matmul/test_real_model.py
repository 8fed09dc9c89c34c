"""SmolLM2's own weights through the chain, in the example's model.

The model is downloaded, unless JAX_EXT_TEST_MODEL names a folder that holds it.
"""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import plain_llama
import pytest
from helpers import TESTS, devices_of, on_gpu

import jax_ext as jx
from jax_ext._matmul import primitive
from jax_ext.examples import _checkpoint, _engine

FOLDER = os.environ.get("JAX_EXT_TEST_MODEL")
TEXTS = json.loads((TESTS / "examples" / "smollm2_greedy.json").read_text())
TOKENS = np.array(
    [(text["prompt_ids"] + text["generated_ids"])[:32] for text in TEXTS[:4]], np.int32
)


@pytest.fixture(scope="module")
def checkpoint():
    if on_gpu() and not FOLDER:
        pytest.skip("on a GPU it needs JAX_EXT_TEST_MODEL")
    return _checkpoint.load(FOLDER or _checkpoint.DEFAULT_MODEL)


@pytest.fixture(scope="module")
def plain_logits(checkpoint):
    """XLA's on one device, in float32 and in bfloat16."""
    weights, config = plain_llama.read_weights(checkpoint), checkpoint.config

    def logits(dtype, weights):
        cache = plain_llama.empty_cache(config, *TOKENS.shape)
        weights, cache = jax.tree.map(lambda x: jnp.asarray(x, dtype), (weights, cache))
        y, _ = plain_llama.forward(config, weights, cache, TOKENS.ravel(), 0)
        return plain_llama.logits(weights, y).reshape(*TOKENS.shape, -1)

    program = jax.jit(logits, static_argnums=0)
    with jax.default_matmul_precision("highest"):
        exact = np.asarray(program(jnp.float32, weights))
    return exact, np.asarray(program(jnp.bfloat16, weights), np.float32)


def decoded_logits(checkpoint, ranks, at_once):
    """The logits after every token, and the calls of the kernel in a step."""
    table = _engine.page_table([TOKENS.shape[1]] * len(TOKENS))
    engine = _engine.Engine(checkpoint, devices_of(ranks), jnp.bfloat16, last_page=table.size)

    def step(weights, cache, position):
        tokens = jax.lax.dynamic_slice_in_dim(TOKENS, position, at_once, 1)
        positions = jnp.broadcast_to(position + jnp.arange(at_once), tokens.shape)
        logits, cache = engine.forward(weights, cache, tokens, positions, jnp.asarray(table), True)
        whole = jx.merge_logits(logits, engine.workspace, vocab_size=engine.config.vocab_size)
        return cache, position + at_once, whole

    position, steps = engine.replicate(np.int32(0)), []
    program = engine.compile(step, position)
    for _ in range(TOKENS.shape[1] // at_once):
        position, logits = engine.run(program, position)
        steps.append(logits.astype(np.float32))
    engine.workspace.close()
    return np.concatenate(steps, 1), program.as_text().count('target="jax_ext_matmul_chain"')


@pytest.mark.parametrize(
    ("ranks", "at_once"), [pytest.param(2, 1, marks=pytest.mark.slow), (3, 16)]
)
def test_logits_are_as_near_to_float32s_as_xlas_are(
    checkpoint, plain_logits, ranks, at_once, monkeypatch
):
    """Each step feeds `at_once` tokens of each text, so the kernel has 4 rows or 64.

    A position's error leaves out a shift of all its logits, which no softmax sees. A few positions
    have large errors, which depend on where partial sums are rounded. So the mean square is
    compared with XLA's matmuls on the same shards, and only the median with XLA on one device.
    """
    exact, on_one_device = plain_logits
    fused, calls = decoded_logits(checkpoint, ranks, at_once)
    monkeypatch.setattr(primitive, "why_not_fused", lambda *_: "XLA's matmuls are the peer")
    on_shards, no_calls = decoded_logits(checkpoint, ranks, at_once)
    assert (calls, no_calls) == (1 + checkpoint.config.layers, 0)

    errors = np.array([(x - exact).std(-1).ravel() for x in (fused, on_shards, on_one_device)])
    rms, median = np.sqrt((errors**2).mean(1)), np.median(errors, 1)
    print(f"Errors of ours, XLA on shards and XLA on one device: RMS {rms}, median {median}")
    assert rms[0] <= 1.1 * rms[1] and median[0] <= 1.1 * median[2] < 0.05 * exact.std()
