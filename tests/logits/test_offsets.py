"""An offset that a row's logits have in common, such as a mask, changes no probability."""

import jax
import numpy as np
import pytest
from logits_model import log_softmax

import jax_ext as jx

LOWEST = np.finfo(np.float32).min
OFFSETS = np.float32([0, 1e6, -1e9, 1e9, LOWEST])


@pytest.fixture(params=["peer", pytest.param("xla", marks=pytest.mark.xla_collectives), "one"])
def run(request, ranks):
    """Runs `function(ops, ws, logits)` on each transport, and as the reference on one device."""
    if request.param == "one":
        return lambda function, logits: jax.jit(lambda x: function(jx.reference, (), x))(logits)
    group = ranks(2, transport=request.param)
    return lambda function, logits: group.program(lambda x: function(jx, group.ws, x))(logits)


def test_log_probabilities_keep_their_normaliser(run):
    logits = np.repeat(OFFSETS[:, None], 8, axis=1)

    def everything(ops, ws, x):
        drawn = ops.sample(x, jax.random.key(0), ws, num_logprobs=2)
        return (
            ops.beam_step(x[:, None], np.zeros((5, 1)), ws).scores,
            ops.log_probs(x, np.arange(5), ws),
            drawn.logprob,
            drawn.top_logprobs,
        )

    for got in run(everything, logits):
        np.testing.assert_allclose(got, -np.log(8), rtol=1e-6)


def test_a_masked_beam_does_not_win(run):
    live = np.float32([3, 2, 0, 0, 0, 0, 0, 0])
    logits = np.stack([[np.full(8, offset), live] for offset in OFFSETS])
    got = run(lambda ops, ws, x: ops.beam_step(x, np.zeros((5, 2)), ws, k=3), logits)
    assert (got.parents.tolist(), got.tokens.tolist()) == ([[1, 1, 0]] * 5, [[0, 1, 0]] * 5)
    np.testing.assert_allclose(got.scores, [[*log_softmax(live)[:2], -np.log(8)]] * 5, rtol=1e-6)


def test_the_gradient_keeps_it_too(run):
    def slope_at_the_target(ops, ws, x):
        slope = jax.grad(lambda x: ops.log_probs(x, np.arange(5), ws).sum())(x)
        return ops.merge_logits(slope, ws)

    got = run(slope_at_the_target, np.repeat(OFFSETS[:, None], 8, axis=1))
    np.testing.assert_allclose(got, np.eye(5, 8) - 1 / 8, rtol=1e-6)


@pytest.mark.parametrize(("min_p", "kept"), [(0.6, {0}), (0.5, {0, 1, 2, 3})])
def test_min_p_is_not_rounded_to_the_next_logit(run, min_p, kept):
    """At 1e9 floats are 64 apart, and these tokens are 0.53 times as likely as the first."""
    logits = np.tile(np.float32(1e9) - np.float32([0, 64, 64, 64]), (100, 1))

    def tokens(ops, ws, x):
        return ops.sample(x, jax.random.key(0), ws, temperature=100.0, min_p=min_p).token

    assert set(run(tokens, logits).tolist()) == kept
