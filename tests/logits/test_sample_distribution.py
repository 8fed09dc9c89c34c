"""Seeded chi-square tests of `sample` against distributions worked out in float64 NumPy."""

import functools

import jax
import numpy as np
import pytest
from logits_model import ORDERS, assert_fits, distribution, logits_of

import jax_ext as jx

VOCAB, ROWS, TURNS = 6000, 250, 16
DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


@functools.cache
def many_draws(group, order):
    def draws(shard, key, settings):
        rows = jax.numpy.broadcast_to(shard, (ROWS, *shard.shape))
        return jax.lax.map(
            lambda key: jx.sample(rows, key, group.ws, order=order, **settings).token,
            jax.random.split(key, TURNS),
        )

    return group.program(draws)


@pytest.mark.parametrize(
    ("kind", "settings", "least_support"),
    [
        ("flat", {"temperature": 0.6}, VOCAB),
        ("peaked", {}, VOCAB),
        ("flat", {"top_p": 0.9}, 3000),
        ("flat", {"top_p": 0.03}, 5),
        ("peaked", {"temperature": 1.5, "top_p": 0.8}, 20),
        ("tied", {"top_p": 0.5}, 500),
        ("flat", {"top_k": 50, "top_p": 0.9}, 30),
        ("tied", {"top_k": 100}, 100),
        ("flat", {"top_k": 4000, "top_p": 0.9}, 2000),
        ("equal", {"top_k": 2001, "top_p": 0.5}, 1001),
        ("flat", {"min_p": 0.1, "top_p": 0.7}, 50),
        ("masked", {"temperature": 2.0, "top_k": 1000}, 30),
    ],
)
def test_draws_fit_the_exact_distribution(ranks, kind, settings, least_support):
    row = logits_of(kind, 1, VOCAB)[0]
    exact = distribution(row, **settings)
    assert np.count_nonzero(exact) >= least_support
    draws = many_draws(ranks(2), "min_p_first")(row, jax.random.key(1), DEFAULTS | settings)
    assert_fits(draws.ravel(), exact)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "settings",
    [{"top_k": 60, "top_p": 0.3, "min_p": 0.45}, {"top_k": 1500, "top_p": 0.3, "min_p": 0.08}],
    ids=["listed", "searched"],
)
def test_each_order_fits_its_own_distribution_and_no_other(ranks, order, settings):
    row = logits_of("flat", 1, VOCAB)[0]
    arguments = row, jax.random.key(2), DEFAULTS | settings
    draws = many_draws(ranks(2), order)(*arguments).ravel()
    assert_fits(draws, distribution(row, order=order, **settings))
    for other in set(ORDERS) - {order}:
        with pytest.raises(AssertionError):
            assert_fits(draws, distribution(row, order=other, **settings))


def test_the_chi_square_test_tells_a_nucleus_that_is_too_small():
    row = logits_of("flat", 1, VOCAB)[0]
    draws = np.random.default_rng(0).choice(VOCAB, ROWS * TURNS, p=distribution(row, top_p=0.85))
    with pytest.raises(AssertionError):
        assert_fits(draws, distribution(row, top_p=0.9))
