"""The ops that `jx.jit` puts in place of an argmax and of a sort, against NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_ext._logits.cutoff import argmax, cutoff

VOCAB = 3 * 1500


def rows(dtype=np.float32, vocab=VOCAB):
    """Flat, peaked, tied, mostly masked and constant."""
    x = np.random.default_rng(0).standard_normal((5, vocab))
    x[1] *= 5
    x[2] = np.round(x[2])
    x[3, x[3] < 1] = -np.inf
    x[4] = 0
    return x.astype(dtype)


@pytest.mark.parametrize(("size", "dtype"), [(1, np.float32), (3, jnp.bfloat16), (4, np.float32)])
def test_argmax_takes_the_first_nan_or_else_the_first_maximum(ranks, size, dtype):
    group, x = ranks(size), np.tile(rows(dtype, VOCAB + 1), (2, 1))
    x[4, :7] = -0.0
    x[5, [3000, 3001, 4400]], x[5, 2] = np.nan, np.inf
    x[6, -1], x[7], x[8, [1600, 700]], x[9] = -np.nan, -np.inf, np.inf, np.nan
    got = group.program(lambda shard: argmax(shard, group.ws, vocab=VOCAB + 1))(x)
    assert got.tolist() == x.astype(np.float32).argmax(-1).tolist()


@pytest.mark.parametrize(("size", "highest_id_first"), [(1, False), (3, False), (3, True)])
def test_the_cutoff_is_the_last_token_that_a_sort_would_keep(ranks, size, highest_id_first):
    group, x = ranks(size), rows()
    ids = np.broadcast_to(np.arange(VOCAB), x.shape)
    order = np.lexsort((-ids if highest_id_first else ids, -x))
    ordered = np.take_along_axis(x, order, -1)
    options = {"vocab": VOCAB, "highest_id_first": highest_id_first}
    find = group.program(lambda shard, limit: cutoff(shard, limit, group.ws, **options))

    for k in -3, 1, 50, 1024, 1025, 3000, VOCAB, VOCAB + 1:
        place = np.clip(k, 1, VOCAB) - 1
        values, last = find(x, np.full(5, k, np.int32))
        assert (values.tolist(), last.tolist()) == (
            ordered[:, place].tolist(),
            order[:, place].tolist(),
        )

    weights = np.exp(ordered.astype(np.float64) - ordered[:, :1])
    through = weights.cumsum(-1) / weights.sum(-1, keepdims=True)
    for p in 0, 0.0123, 0.5123, 0.9123:
        place = (through < p).sum(-1)
        values, last = find(x, np.full(5, p, np.float32))
        assert last.tolist() == order[range(5), place].tolist()
        assert values.tolist() == ordered[range(5), place].tolist()

    x[0, 9], x[1] = np.nan, -np.inf
    np.testing.assert_array_equal(find(x, np.ones(5, np.float32))[0], [np.nan] * 2 + [-np.inf] * 3)
    np.testing.assert_array_equal(find(x, np.ones(5, np.int32))[0][:2], [np.nan, -np.inf])
