"""`reduce_scatter`, and the norms with `scatter_residual`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from all_reduce_model import BF16, F16, F32, MIB, Ranks, add, agreed, copies, normal, ranks_of
from helpers import assert_same_bits
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import jax_ext as jx


def joined(ranks, body, *own, axis=0, **common):
    """Of a body whose results are all shards."""
    shards = ranks.program(body, out_specs=P(*[None] * axis, "tp"))(*own, **common)
    shards = jax.device_get(shards)
    ranks.ws.check()
    return shards


def check_sum(ranks, shape, dtype=BF16, axis=0):
    x = normal(0, (ranks.size, *shape), dtype)
    body = functools.partial(jx.reduce_scatter, ws=ranks.ws, axis=axis)
    assert_same_bits(joined(ranks, body, x, axis=axis % len(shape)), add(*x))


def check_norm(
    ranks, shape, dtype=BF16, *, op=jx.all_reduce_norm, extras=("residual",), wide=False, **options
):
    """The same bits as with a whole residual."""
    x = normal(0, (ranks.size, *shape), dtype)
    arrays = {name: normal(len(name), shape[-1], dtype) for name in ("weight", *extras)}
    shards = None
    if "residual" in extras:
        arrays["residual"] = normal(1, shape, F32 if wide else dtype)
        shards = np.stack(np.split(arrays["residual"], ranks.size))

    def body(x, share, **arrays):
        got = op(x, ws=ranks.ws, **arrays | {"residual": share}, scatter_residual=True, **options)
        got = got._replace(residual=jx.all_gather(got.residual, ranks.ws))
        return got, op(x, ws=ranks.ws, **arrays, **options)

    jax.tree.map(assert_same_bits, *ranks.run(body, x, shards, **arrays))


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_shares_have_the_bits_of_the_whole(size):
    check_sum(ranks_of(size), (size * 5, 1000))
    check_sum(ranks_of(size), (3, size * 7), F32, axis=-1)
    check_norm(ranks_of(size), (size * 3, 2880))


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_many_rows_for_each_block(size):
    check_sum(ranks_of(size), (1200, 4096))
    for shape, dtype in ((1200, 4096), BF16), ((240, 16384), BF16), ((600, 4104), F16):
        check_norm(ranks_of(size), shape, dtype)


def test_in_pieces():
    ranks = ranks_of(3, nbytes=2 * MIB)
    check_sum(ranks, (3, 250001))
    check_norm(ranks, (51, 2, 4096), extras=("residual", "bias"))


@settings(max_examples=6)
@given(
    size=st.sampled_from([2, 3, 4]),
    shape=st.sampled_from([(12, 9), (12, 2, 264), (24, 5120)]),
    dtype=st.sampled_from([BF16, F16, F32]),
    extras=st.lists(st.sampled_from(["residual", "bias", "norm_bias", "post_weight"]), unique=True),
    wide=st.booleans(),
    norm=st.sampled_from(["rms", "layer"]),
)
def test_every_option_of_the_norm(size, shape, dtype, **options):
    check_norm(ranks_of(size), shape, dtype, **options)


def test_with_codes_and_with_experts():
    def experts(x, **options):
        rows, gates = np.arange(8).reshape(4, 2) % 4, np.full((4, 2), 0.5, F32)
        return jx.moe_all_reduce_norm(x, rows, gates, **options)

    check_norm(ranks_of(2), (4, 256), op=jx.all_reduce_norm_quant, format="fp8", group_size=128)
    check_norm(ranks_of(2), (4, 256), op=experts)


def test_vmap_with_a_gain_for_each():
    ranks = ranks_of(2)

    def body(x, residual, weight):
        def one(x, weight):
            normed, h = jx.all_reduce_norm(
                x, weight, ranks.ws, residual=residual, scatter_residual=True
            )
            return (
                normed,
                jx.all_gather(h, ranks.ws),
                jx.all_gather(jx.reduce_scatter(x, ranks.ws), ranks.ws),
            )

        each = jax.tree.map(lambda *results: jnp.stack(results), *map(one, x, weight))
        return jax.vmap(one)(x, weight), each

    results = ranks.run(
        body, normal(0, (2, 3, 4, 16)), normal(1, (2, 2, 16)), weight=normal(2, (3, 16))
    )
    jax.tree.map(assert_same_bits, *results)


@pytest.mark.parametrize("check_vma", [True, False])
def test_gradients(check_vma):
    ranks, weight, probes = ranks_of(2), normal(1, 16, F32), normal(2, (3, 4, 16), F32)
    x, residual = normal(0, (2, 4, 16), F32), normal(3, (2, 2, 16), F32)

    def ours(x, residual):
        out = jx.all_reduce_norm(x, weight, ranks.ws, residual=residual, scatter_residual=True)
        return *out, jx.reduce_scatter(x, ranks.ws)

    def plain(x, residual):
        total = x.sum(0)
        return *jx.reference.all_reduce_norm(
            total, weight, (), residual=residual.reshape(4, 16)
        ), total

    def gradient(f):
        return jax.jit(lambda *at: jax.vjp(f, *at)[1](tuple(probes)))(x, residual)

    got = gradient(ranks.program(ours, check_vma, (P(), P("tp"), P("tp"))))
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-5), got, gradient(plain)
    )


def test_ranks_that_disagree_get_nan_everywhere():
    ranks, x = Ranks(2, timeout=2), normal(0, (2, 4, 64))

    def body(x, odd):
        def norm(eps):
            return jx.all_reduce_norm(x, x[0], ranks.ws, eps=eps, scatter_residual=True)

        return jax.lax.cond(odd, lambda: norm(1.0), lambda: norm(2.0))

    for result in ranks.program(body, False)(x, np.array([False, True])):
        assert np.isnan(np.array(copies(result), F32)).all()
    with pytest.raises(jx.CollectiveError, match="all_reduce_norm_scattered"):
        ranks.ws.check()


@pytest.mark.xla_collectives
def test_the_reference():
    ranks, x = ranks_of(2, transport="xla"), normal(0, (2, 4, 8))
    check_sum(ranks, (3, 4), axis=1)
    check_norm(ranks, (4, 8))
    body = functools.partial(jx.all_reduce_norm, ws=ranks.ws, weight=x[0, 0], scatter_residual=True)
    normed, h = ranks.program(body, out_specs=jx.Normed(P(), P("tp")))(x)
    assert_same_bits(h, add(*x))
    assert agreed(normed).shape == (4, 8)


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((3, 8), {}, ValueError, "2 ranks cannot share axis 0 equally"),
        ((8,), {}, ValueError, "needs rows to share"),
        ((4, 8), {"residual": np.ones((4, 8), F32)}, ValueError, r"it must be \(2, 8\)"),
        ((4, 8), {"scatter_residual": "yes"}, TypeError, "must be True or False"),
    ],
)
def test_mistakes(shape, options, error, message):
    ranks, options = ranks_of(2), {"scatter_residual": True} | options
    with pytest.raises(error, match=message):
        ranks.run(
            lambda x: jx.all_reduce_norm(x, np.ones(8, F32), ranks.ws, **options),
            x=np.ones(shape, F32),
        )


def test_a_length_that_cannot_be_shared():
    ranks = ranks_of(2)
    with pytest.raises(ValueError, match="2 ranks cannot share axis 1 equally"):
        ranks.run(lambda x: jx.reduce_scatter(x, ranks.ws, axis=-1), x=np.ones((2, 3), F32))
