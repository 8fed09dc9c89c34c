"""Patterns as real code bases write them, which once cost a collective more than they need."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from rewrite_model import EPS, B, D, F, V, array, block, check, mesh_with, rms

STYLES = pytest.mark.parametrize("style", ["auto", "explicit"])


def typed(style, *spec):
    return P(*spec) if style == "explicit" else None


@STYLES
def test_a_scale_that_is_broadcast_and_transposed(style):
    def function(x, w, residual, weight):
        h = residual + jnp.dot(x, w, out_sharding=typed(style))
        scale = lax.rsqrt(jnp.mean(h * h, -1) + EPS)
        return h.T.T * jnp.broadcast_to(scale, (D, B)).T * weight

    assert check(lambda mesh: (function, block(mesh)[1]), mesh_with(style)) == {
        "all_reduce_norm": 1
    }


@pytest.mark.parametrize("einsum", ["btd,d->btd", "d,btd->btd"])
def test_a_sharded_norm_weight_that_an_einsum_applies(einsum):
    def function(x, layers):
        for weight, up, down in layers:
            operands = (rms(x, 1), weight)[:: 1 if einsum[0] == "b" else -1]
            x += jax.nn.silu(jnp.einsum(einsum, *operands) @ up) @ down
            x = lax.with_sharding_constraint(x, P(None, None, "tp"))
        return rms(x, 1) @ layers[0][1]

    def make(mesh):
        shapes = ((D,), P("tp")), ((D, F), P(None, "tp")), ((F, D), P("tp"))
        layers = [[array(mesh, *each, seed=i) for each in shapes] for i in range(2)]
        return function, (array(mesh, (B, 3, D)), layers)

    assert check(make, mesh_with()) == {"all_gather": 1, "all_reduce_norm": 2}


@STYLES
@pytest.mark.parametrize("check_vma", [False, True])
def test_a_psum_scatter_along_the_hidden_axis_before_a_norm(style, check_vma):
    specs = {"in_specs": (P("dp", "tp"), P("tp")), "out_specs": P("dp", "tp")}

    def scattered(x, w):
        return lax.psum_scatter(x @ w, "tp", scatter_dimension=1, tiled=True)

    def function(x, w, residual, weight):
        return rms(residual + jax.shard_map(scattered, check_vma=check_vma, **specs)(x, w), weight)

    assert check(lambda mesh: (function, block(mesh)[1]), mesh_with(style)) == {
        "all_reduce_norm": 1
    }


def test_replicated_weights_in_a_loop_and_sibling_sums():
    def generate(table, ids, weight, q, k, out):
        def step(carry):
            x = table[carry[1]]
            y = rms(x, weight)
            x += (jnp.tanh(y @ q) * (y @ k)) @ out
            return carry[0] + 1, (rms(x, 1) @ table.T).argmax(-1)

        return lax.while_loop(lambda carry: carry[0] < 2, step, (0, ids))[1]

    def make(mesh):
        q, k = (array(mesh, (D, F), P("tp"), seed=i) for i in range(2))
        table, out = array(mesh, (V, D), P("tp")), array(mesh, (F, D), P("tp"))
        return generate, (table, jnp.arange(B), array(mesh, (D,)), q, k, out)

    assert check(make, mesh_with()) == {"all_reduce_norm": 2, "all_reduce": 1, "top_k": 1}


def test_a_sum_is_not_batched_with_one_that_needs_its_result():
    def function(x, w):
        y = jnp.tanh(x)
        first = y @ w
        return y @ lax.with_sharding_constraint(w * first.mean(), P("tp"))

    assert check(lambda mesh: (function, block(mesh)[1][:2]), mesh_with()) == {"all_reduce": 2}
