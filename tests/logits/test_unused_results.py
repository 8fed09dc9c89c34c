"""A call whose log-probabilities are unused does less work, and draws the same tokens."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from logits_model import batch, mixed_logits

import jax_ext as jx
from jax_ext.reference._noise import gumbel


def both_ways(group, logits, keys, temperature, **options):
    """The tokens from one launch, drawn, greedy and with top-p, and from two."""
    top_p = np.resize(
        np.float32([0.9013, 0.0507, 0.9013, 1, 0.5013, 0.2013, 0.9013, 0, 0.7013, 0.9713, 0.5013]),
        len(keys),
    )

    def draw(x, keys, temperature):
        call = functools.partial(
            jx.sample, x, keys, group.ws, vocab_size=logits.shape[-1], **options
        )
        every = [
            {"temperature": temperature},
            {"temperature": 0},
            {"temperature": temperature, "top_p": top_p},
        ]
        return [call(**each).token for each in every], [call(**each) for each in every]

    got, want = group.program(draw)(logits, keys, temperature)
    return np.array(got), np.array([each.token for each in want])


def keys_for(rows):
    return np.random.default_rng(1).integers(2**32, size=(rows, 2), dtype=np.uint32)


@pytest.mark.parametrize(
    ("options", "used", "sampler"),
    [
        ({"num_logprobs": 2}, "token", "one_pass"),
        ({"temperature": 0, "top_p": 0.5}, "token", "one_pass"),
        ({"logprobs": "sampled", "top_p": 0.5}, "token", "nucleus_pass"),
        ({"logprobs": "sampled", "min_p": 0.5}, "token", "from_stats"),
        ({"num_logprobs": 2}, "logprob", "from_stats"),
        ({"logprobs": "sampled"}, "logprob", "from_support"),
    ],
)
def test_what_is_unused_is_not_asked_for(ranks, options, used, sampler):
    group = ranks(2)

    def draw(x):
        return getattr(jx.sample(x, jax.random.key(0), group.ws, **options), used)

    def on_global_arrays(x):
        return jax.lax.map(draw, x)

    for program in group.map(draw), jax.jit(on_global_arrays):
        text = program.lower(np.zeros((3, 8), np.float32)).as_text()
        [results] = re.findall(r"results = {(.*?)}", text)
        stats = set() if sampler.endswith("_pass") else {"maxima", "noise_bounds", "summaries"}
        assert set(re.findall(r"(\w+) =", results)) == {"token", used} | stats
        assert re.findall(r'sampler = "(\w+)"', text) == [sampler]


@pytest.mark.parametrize(
    ("size", "rows", "vocab", "dtype", "softcap"),
    [
        (1, 36, 70_001, np.float32, None),
        (3, 36, 5003, jnp.bfloat16, 20.0),
        (4, 7000, 3, jnp.float16, None),  # More rows than the workspace has slots for.
        *(
            pytest.param(*case, np.float32, None, marks=pytest.mark.slow)
            for case in [
                (1, 1, 128_256),
                (1, 6, 128_256),
                (1, 600, 128_256),
                (2, 2, 262_144),
                (3, 80, 524_286),
                (1, 2, 524_289),
                (8, 2, 50_257),
                (8, 70, 128_256),
            ]
        ),
    ],
)
def test_one_launch_draws_the_tokens_of_two(ranks, size, rows, vocab, dtype, softcap):
    logits = mixed_logits(rows, vocab).astype(dtype)
    temperature = np.resize(np.float32([0.8, 1, 0, 1e-20, 3, 1e20, 0.3]), rows)
    got, want = both_ways(ranks(size), logits, keys_for(rows), temperature, softcap=softcap)
    np.testing.assert_array_equal(got, want)
    assert got.min() >= 0


@pytest.mark.parametrize(("size", "vocab"), [(1, 3000), (4, 6000)])
def test_top_p_is_exact_where_bounds_on_the_mass_decide(ranks, size, vocab):
    """Rows go from flat to peaked, and slope, so that each part has another bar."""
    group, random, rows = ranks(size), np.random.default_rng(2), 600
    spread, slope = random.choice([0.1, 1, 2, 6], (2, rows, 1))
    logits = spread * random.standard_normal((rows, vocab)) + slope * np.linspace(-1, 1, vocab)

    def draw(x, keys, top_p):
        call = functools.partial(jx.sample, x, keys, group.ws, top_p=top_p)
        return call().token, call()

    top_p = random.uniform(0.2, 1, rows).astype(np.float32)
    got, want = group.program(draw)(logits.astype(np.float32), keys_for(rows), top_p)
    np.testing.assert_array_equal(got, want.token)


def test_top_p_counts_a_long_tail_of_tiny_weights(ranks):
    """Each is under half a unit in the last place of the mass before it."""
    group, weights = ranks(1), np.full(1 << 19, 5.5e-8)
    weights[:2] = 1, 0.5
    top_p = 1.001 / weights.sum()  # The second token is just inside the nucleus.

    def draw(x, keys):
        return jx.sample(x, keys, group.ws, top_p=top_p).token

    logits, keys = np.tile(np.log(weights, dtype=np.float32), (12, 1)), keys_for(12)
    want = np.argmax(logits[:, :2] + jax.jit(gumbel, static_argnums=1)(keys, 2), axis=1)
    assert set(want.tolist()) == {0, 1}
    np.testing.assert_array_equal(group.program(draw)(logits, keys), want)


def test_bad_and_extreme_rows(ranks):
    logits, temperature = mixed_logits(60, 3000), np.ones(60, np.float32)
    logits[0, -1], logits[1, 0], logits[2], temperature[3:5] = (
        np.nan,
        -np.nan,
        -np.inf,
        [-1, np.nan],
    )
    logits[5:15, [7, 2000]], logits[15:25, [7, 2000]] = np.inf, 3e38
    logits[25:40] -= 1e9
    logits[40:50, :1500] = -np.inf
    got, want = both_ways(ranks(2), logits, keys_for(60), temperature)
    np.testing.assert_array_equal(got, want)
    assert np.flatnonzero(got[0] < 0).tolist() == [0, 1, 2, 3, 4]


def test_a_tie_that_rounding_decides_goes_the_same_way(ranks):
    """Two tokens of one rank score the same, and the row's best logit is on the other rank."""
    keys, logits = keys_for(300), np.full((300, 64), -30, np.float32)
    noise = np.asarray(jax.jit(gumbel, static_argnums=1)(keys, 64))
    logits[:, :2] = 1.5 - noise[:, :2]
    logits[np.arange(300), 32 + noise[:, 32:].argmin(axis=1)] = logits.max(axis=1) + 0.37
    got, want = both_ways(ranks(2), logits, keys, np.ones(300, np.float32))
    np.testing.assert_array_equal(got, want)
    assert min(np.sum(got[0] == 0), np.sum(got[0] == 1)) > 20


@pytest.mark.parametrize("order", ["min_p_first", "joint"])
def test_filtered_rows_keep_their_tokens(ranks, order):
    group, (logits, keys, settings) = ranks(2), batch(2000)
    logits[::7, 1234], logits[1::7] = np.nan, -np.inf

    def draw(x, keys, settings):
        call = functools.partial(jx.sample, x, keys, group.ws, order=order, **settings)
        return call().token, call()

    got, want = group.program(draw)(logits, keys, settings)
    np.testing.assert_array_equal(got, want.token)


@pytest.mark.parametrize("top_p", [1, 0.9])
def test_a_row_whose_key_differs_between_ranks_gives_minus_one(ranks, top_p):
    group = ranks(2)

    def draw(x):
        keys = jnp.zeros((3, 2), jnp.uint32).at[1].set(jnp.uint32(jax.lax.axis_index("tp")))
        return jx.sample(x, keys, group.ws, temperature=0.01, top_p=top_p).token

    got = group.map(draw, check_vma=False)(np.eye(3, 8, 3, np.float32))
    assert got.tolist() == [[3, -1, 5]] * 2
    group.ws.check()
