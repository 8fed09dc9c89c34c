import jax
import jax.numpy as jnp
import numpy as np
import pytest
from all_reduce_model import BF16, F16, F32, MIB, add, assert_normed, normal, quantised, ranks_of
from helpers import assert_same_bits
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P

import jax_ext as jx


def check(ranks, shape, dtype, residual_dtype, post, **options):
    """Each stage against NumPy. The post-norm's rows come from a call with no residual."""
    x, residual = normal(0, (ranks.size, *shape), dtype), normal(1, shape, residual_dtype)
    vectors = {name: normal(i, shape[-1], dtype) for i, name in enumerate(["weight", "bias"])}
    vectors["norm_bias"] = normal(4, shape[-1], F32)
    if post:
        vectors["post_weight"] = normal(5, shape[-1], dtype)

    def body(x, residual, **vectors):
        return [
            jx.all_reduce_norm(x, ws=ranks.ws, residual=r, **vectors, **options)
            for r in (None, residual)
        ]

    bare, got = ranks.run(body, x, residual=residual, **vectors)
    total = add(add(*x), vectors["bias"])
    if post:
        assert_normed(bare.residual, total, vectors["post_weight"], **options)
    else:
        assert_same_bits(bare.residual, total)
    assert_same_bits(got.residual, add(residual, bare.residual))
    assert_normed(got.normed, got.residual, **vectors, **options, dtype=dtype)


@pytest.mark.parametrize("shape", [(1, 4096), (5, 2304), (70, 2048), (3, 4097)])
@pytest.mark.parametrize(
    ("size", "dtype", "residual_dtype", "post", "options"),
    [
        (4, BF16, BF16, True, {"weight_offset": 1.0}),
        (2, BF16, F32, False, {}),
        (3, F16, F32, True, {"norm": "layer", "eps": 0.5}),
        (2, F32, F32, True, {"norm": "layer"}),
    ],
)
def test_each_stage(size, shape, dtype, residual_dtype, post, options):
    check(ranks_of(size), shape, dtype, residual_dtype, post, **options)


def test_in_pieces():
    check(ranks_of(2, nbytes=2 * MIB), (301, 4096), BF16, F32, True)


@pytest.mark.xla_collectives
def test_the_reference():
    check(ranks_of(2, transport="xla"), (5, 264), BF16, F32, True, weight_offset=1.0)


def arrays(rows=6, dtype=BF16, hidden=256):
    vectors = {"weight": normal(1, hidden, dtype), "post_weight": normal(2, hidden, dtype)}
    return normal(0, (2, rows, hidden), dtype), vectors | {
        "residual": normal(3, (rows, hidden), F32)
    }


def test_a_row_does_not_depend_on_its_batch():
    ranks, (x, given) = ranks_of(2), arrays(200, hidden=4096)

    def body(x, residual, **vectors):
        return [
            jx.all_reduce_norm(x[-n:], ws=ranks.ws, residual=residual[-n:], **vectors)
            for n in (200, 20, 1)
        ]

    whole, *tails = ranks.run(body, x, **given)
    for tail in tails:
        assert_same_bits(tail.normed, whole.normed[-len(tail.normed) :])
        assert_same_bits(tail.residual, whole.residual[-len(tail.normed) :])


def test_quantisation_experts_and_vmap_take_them():
    ranks, (x, given) = ranks_of(2), arrays()

    def body(x, weight, **given):
        def one(x, residual, post_weight):
            options = {"residual": residual, "post_weight": post_weight}
            return jx.all_reduce_norm(x, weight, ranks.ws, **options)

        rows, gates = jnp.arange(6)[:, None], jnp.ones((6, 1))
        return (
            one(x, **given),
            jax.vmap(one)(x, given["residual"], jnp.tile(given["post_weight"], (6, 1))),
            jx.moe_all_reduce_norm(x, rows, gates, weight, ranks.ws, **given),
            jx.all_reduce_norm_quant(x, weight, ranks.ws, format="fp8", **given),
        )

    want, mapped, experts, codes = ranks.run(body, x, **given)
    jax.tree.map(assert_same_bits, (mapped, experts), (want, want))
    assert_same_bits(codes.residual, want.residual)
    assert_same_bits(codes.values, quantised(want.normed, "fp8")[0])


@pytest.mark.parametrize(("dtype", "post"), [(F32, True), (BF16, True), (BF16, False)])
def test_gradients_are_those_of_plain_jax(dtype, post):
    ranks, (x, given) = ranks_of(2), arrays(dtype=dtype)
    given["bias"] = normal(7, 256, dtype)
    if not post:
        del given["post_weight"]
    weights = normal(8, (2, 6, 256), F32)

    def loss(normed, residual):
        return (normed * weights[0] + residual * weights[1]).sum()

    def rms(x, norm_weight):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * norm_weight

    def plain(total, given):
        total = total + given["bias"]
        h = (rms(total, given["post_weight"]) if post else total) + given["residual"]
        return loss(rms(h, given["weight"]), h)

    def body(x, **given):
        ours = jax.grad(lambda x, g: loss(*jx.all_reduce_norm(x, ws=ranks.ws, **g)), (0, 1))
        by_x, by_given = ours(x, given)
        return jx.all_reduce(by_x, ranks.ws) / 2, by_given

    wide = jax.tree.map(lambda a: a.astype(F32), (add(*x), given))
    got, want = ranks.run(body, x, **given), jax.grad(plain, (0, 1))(*wide)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        error = np.linalg.norm(a.astype(F32) - b) / np.linalg.norm(b)
        assert error < (1e-5 if dtype == F32 else 2e-2)


def test_remat_with_a_policy_does_not_reduce_again():
    """Two calls in the forward pass, because a post-norm's derivative needs the bare sum too."""
    ranks, (x, given) = ranks_of(2), arrays()
    policy = jax.checkpoint_policies.save_only_these_names("normed")

    def layer(x, given):
        normed = jx.all_reduce_norm(x[0], ws=ranks.ws, **given).normed
        return jnp.sin(checkpoint_name(normed, "normed").astype(F32)).sum()

    def gradient(f):
        mapped = jax.shard_map(f, mesh=ranks.mesh, in_specs=(P("tp"), P()), out_specs=P())
        return jax.jit(jax.value_and_grad(mapped))

    saving = gradient(jax.checkpoint(layer, policy=policy))
    assert saving.lower(x, given).as_text().count("custom_call @jax_ext_") == 2
    jax.tree.map(assert_same_bits, saving(x, given), gradient(layer)(x, given))
