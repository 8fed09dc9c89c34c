"""`sample` draws the token that the reference draws, whatever the settings and the sharding."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from logits_model import (
    KINDS,
    NAMES,
    ORDERS,
    VOCAB,
    batch,
    best_first,
    log_distribution,
    log_softmax,
)

import jax_ext as jx


def sampler(group, vocab=VOCAB, **options):
    return group.program(
        lambda x, keys, settings: jx.sample(
            x, keys, group.ws, vocab_size=vocab, **settings, **options
        )
    )


@functools.cache
def _wanted(vocab, dtype, **options):
    logits, keys, settings = batch(vocab, dtype)
    with jax.default_device(jax.devices("cpu")[0]):
        reference = jax.jit(functools.partial(jx.reference.sample, axis_name=(), **options))
        return jax.device_get(reference(logits, keys, **settings))


def wanted(vocab=VOCAB, dtype=np.float32, order="min_p_first", **options):
    return _wanted(vocab, dtype, order=order, **options)


def assert_same_draws(got, want):
    np.testing.assert_array_equal(got.token, want.token)
    np.testing.assert_allclose(got.logprob, want.logprob, rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_every_group_draws_the_tokens_of_the_reference(ranks, size):
    got = sampler(ranks(size))(*batch())
    assert_same_draws(got, wanted())
    assert got.top_ids is got.top_logprobs is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "vocab", "dtype"),
    [
        (2, 2048, jnp.bfloat16),
        (3, 1500, jnp.float16),
        (4, 3, np.float32),
        pytest.param(1, 128_256, np.float32, marks=pytest.mark.slow),
        pytest.param(1, 262_144, jnp.bfloat16, marks=pytest.mark.slow),
        pytest.param(8, 50_257, jnp.float16, marks=pytest.mark.slow),
    ],
)
def test_other_vocabularies_and_dtypes(ranks, size, vocab, dtype):
    assert_same_draws(sampler(ranks(size), vocab)(*batch(vocab, dtype)), wanted(vocab, dtype))


@pytest.mark.parametrize(("size", "rows"), [(1, 1), (1, 18), (2, 1), (4, 6)])
def test_a_row_draws_the_same_token_in_any_batch_and_position(ranks, size, rows):
    draw, arguments = sampler(ranks(size)), batch()
    for chosen in np.random.default_rng(0).permutation(len(arguments[0])).reshape(-1, rows):
        got = draw(*jax.tree.map(lambda x, at=chosen: x[at], arguments))
        np.testing.assert_array_equal(got.token, wanted().token[chosen])


@pytest.mark.parametrize(("size", "listed"), [(1, 32), (3, 5), (2, 1024)])
def test_the_best_log_probabilities_are_listed_and_change_no_draw(ranks, size, listed):
    logits, keys, settings = batch()
    got = sampler(ranks(size), num_logprobs=listed)(logits, keys, settings)
    assert_same_draws(got, wanted())
    ids = best_first(logits)[:, :listed]
    np.testing.assert_array_equal(got.top_ids, ids)
    logprobs = np.take_along_axis(log_softmax(logits), ids, axis=1)
    np.testing.assert_allclose(got.top_logprobs, logprobs, rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize("size", [1, 3])
def test_a_constant_temperature_of_0_gives_the_bits_of_a_traced_one(ranks, size):
    (logits, keys, settings), group = batch(), ranks(size)
    logits[0, -1], logits[1], settings["top_p"][2] = np.nan, -np.inf, np.nan
    traced = sampler(group)(logits, keys, settings | {"temperature": np.zeros(len(keys), "f4")})
    del settings["temperature"]
    got = sampler(group, temperature=0)(logits, keys, settings)
    assert got.token.tolist() == [-1] * 3 + logits[3:].argmax(axis=1).tolist()
    jax.tree.map(np.testing.assert_array_equal, got, traced)


@pytest.mark.parametrize(("size", "order"), [(1, "joint"), (3, "min_p_last")])
def test_each_order_draws_the_tokens_of_the_reference(ranks, size, order):
    assert_same_draws(sampler(ranks(size), order=order)(*batch()), wanted(order=order))
    assert (wanted(order=order).token != wanted().token).any()


@pytest.mark.parametrize(
    ("size", "order", "vocab", "dtype"),
    [
        (1, "min_p_first", VOCAB, np.float32),
        (2, "joint", VOCAB, np.float32),
        (4, "min_p_last", VOCAB, np.float32),
        *(pytest.param(1, order, 128_256, np.float32, marks=pytest.mark.slow) for order in ORDERS),
        pytest.param(3, "joint", 50_257, jnp.bfloat16, marks=pytest.mark.slow),
    ],
)
def test_sampled_log_probabilities_are_those_of_the_exact_distribution(
    ranks, size, order, vocab, dtype
):
    logits, keys, settings = arguments = batch(vocab, dtype)
    draw = sampler(ranks(size), vocab, order=order, logprobs="sampled", num_logprobs=30)
    got = draw(*arguments)
    np.testing.assert_array_equal(got.token, wanted(vocab, dtype, order=order).token)
    np.testing.assert_array_equal(got.top_ids, best_first(logits)[:, :30])
    columns = (column.tolist() for column in settings.values())
    exact = [
        log_distribution(*row, order) for row in zip(np.float32(logits), *columns, strict=True)
    ]
    exact = np.take_along_axis(np.array(exact), np.c_[got.token, got.top_ids], axis=1)
    # Among the most tokens, rounding decides whether the nucleus has one more.
    tolerance = 3e-6 if vocab == VOCAB else 3e-5
    np.testing.assert_allclose(np.c_[got.logprob, got.top_logprobs], exact, 1e-6, tolerance)
    assert not got.logprob[settings["temperature"] == 0].any()
    if size == 1:  # With few rows, a GPU gives each several blocks.
        for rows in np.arange(len(keys)).reshape(-1, len(KINDS)):
            few = draw(*jax.tree.map(lambda x, at=rows: x[at], arguments))
            assert_same_draws(few, jax.tree.map(lambda x, at=rows: x[at], got))


def test_the_reference_has_the_same_sampled_log_probabilities_and_bad_rows(ranks):
    logits, keys, settings = batch(300)
    logits[0, 7], logits[1], settings["min_p"][20] = np.nan, -np.inf, np.nan
    options = {"logprobs": "sampled", "num_logprobs": 3}
    got = sampler(ranks(2), 300, **options)(logits, keys, settings)
    reference = functools.partial(jx.reference.sample, axis_name=(), **options)
    want = jax.jit(reference)(logits, keys, **settings)
    assert np.flatnonzero(got.token < 0).tolist() == [0, 1, 20]
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-6, atol=3e-6), got, want)


def test_softcap_comes_first_and_leaves_minus_infinity(ranks):
    logits, keys, settings = batch()
    got = sampler(ranks(2), softcap=50.0)(logits, keys, settings)
    capped = np.where(logits == -np.inf, logits, 50 * np.tanh(np.float64(logits) / 50))
    np.testing.assert_array_equal(got.token, wanted(softcap=50.0).token)
    logprobs = np.take_along_axis(log_softmax(capped), got.token[:, None], axis=1)[:, 0]
    np.testing.assert_allclose(got.logprob, logprobs, atol=1e-5)


@pytest.mark.parametrize("size", [1, 4])
def test_a_bad_row_gives_minus_one_and_disturbs_no_other(ranks, size):
    logits, keys, settings = batch()
    logits[0::10, -1], logits[1::10] = np.nan, -np.inf
    settings["temperature"][[2, 12]] = -1, np.nan
    settings["top_p"][22] = settings["min_p"][32] = np.nan
    bad = np.arange(len(logits)) % 10 < 2
    bad[[2, 12, 22, 32]] = True
    got = sampler(ranks(size), num_logprobs=2)(logits, keys, settings)
    np.testing.assert_array_equal(got.token, np.where(bad, -1, wanted().token))
    np.testing.assert_array_equal(np.isnan(got.logprob), bad)
    assert (got.top_ids[bad] == -1).all()
    assert np.isnan(got.top_logprobs[bad]).all()


def test_infinite_and_huge_logits_are_drawn_like_any_others(ranks):
    logits, keys, settings = batch()
    logits[0::2, [7, 4000]] = np.inf
    logits[1::2, [7, 4000]] = 1e38
    got = sampler(ranks(2))(logits, keys, settings)
    calm = settings["temperature"] < 10
    assert set(got.token[calm]) == {7, 4000}
    np.testing.assert_allclose(got.logprob[calm], -np.log(2), rtol=1e-6)


@pytest.mark.parametrize(
    ("logits", "vocab", "token"),
    [([-3, -2, -4, -1, -5, 0], 5, 3), ([1, 9, 9, 2], 4, 1), ([-1, -0.0, 0.0, -1], 4, 1)],
    ids=["padding", "ties", "zeros"],
)
def test_padding_never_wins_and_ties_go_to_the_lowest_id(ranks, logits, vocab, token):
    group = ranks(2)
    settings = {"temperature": np.float32([0, 1, 1]), "top_k": np.int32([0, 1, 0])}
    settings["top_p"] = np.float32([1, 1, 0.01])
    got = sampler(group, vocab)(np.array([logits] * 3, jnp.bfloat16), jax.random.key(0), settings)
    assert got.token.tolist() == [token] * 3


def test_changing_the_settings_does_not_retrace(ranks):
    group, traces = ranks(2), itertools.count()

    def draw(x, keys, settings):
        next(traces)
        return jx.sample(x, keys, group.ws, vocab_size=VOCAB, **settings).token

    program, (logits, keys, settings) = group.program(draw), batch()
    for start in range(0, len(logits), len(KINDS)):
        rows = slice(start, start + len(KINDS))
        got = program(logits[rows], keys[rows], {name: settings[name][start] for name in NAMES})
        np.testing.assert_array_equal(got, wanted().token[rows])
    assert next(traces) == 1


@pytest.mark.parametrize("impl", ["threefry2x32", pytest.param("rbg", marks=pytest.mark.slow)])
def test_a_single_key_is_split(ranks, impl):
    logits, key = np.zeros((2, 3, 100), np.float32), jax.random.key(5, impl=impl)
    got = ranks(2).run(jx.sample, logits, key).token
    want = jax.jit(jx.reference.sample, static_argnums=2)(logits, jax.random.split(key, (2, 3)), ())
    np.testing.assert_array_equal(got, want.token)
    assert len(set(got.flat)) > 1
