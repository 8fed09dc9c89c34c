"""Gradients, vmap, scan and remat round the ops on global arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from global_arrays.rig import (
    assert_close,
    grid,
    logits_arguments,
    on_one_device,
    partly_manual,
    without_collectives,
    workspace,
)
from helpers import put
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_ext as jx

LOGITS, _, TARGETS = logits_arguments(4, 24)


def placed(mesh, rows="dp"):
    return put(LOGITS, mesh, P(rows, None, "tp")), put(TARGETS, mesh, P(rows))


def slope(f):
    return jax.grad(lambda *a: f(*a).sum())


def plain_log_probs(logits, targets):
    return jx.reference.log_probs(logits, targets, ())


@pytest.mark.parametrize("kinds", ["AA", "EE"])
@pytest.mark.parametrize(
    "wrap",
    [pytest.param(lambda f: f, marks=pytest.mark.slow), jax.checkpoint],
    ids=["plain", "remat"],
)
def test_the_gradient_of_log_probs(kinds, wrap):
    mesh, want = grid(kinds), jax.jit(slope(plain_log_probs))(LOGITS, TARGETS)
    with workspace(mesh, batch_axes="dp") as ws, jax.set_mesh(mesh):
        f = slope(wrap(lambda *a: jx.log_probs(*a, ws)))
        assert_close(without_collectives(f, *placed(mesh))[0], want)
        assert_close(f(*placed(mesh)), want)


@pytest.mark.xla_collectives
@pytest.mark.parametrize("kinds", ["AA", "EE"])
def test_the_gradient_of_a_padded_vocabulary_on_a_second_mesh(kinds):
    own, logits = grid(kinds), LOGITS[..., :23]
    mesh = grid(kinds, own.axis_sizes, ("data", "tensor"))
    want = jax.jit(slope(plain_log_probs))(logits, TARGETS % 23)
    with workspace(own, batch_axes="dp") as ws, jax.set_mesh(mesh):
        f = jax.jit(slope(lambda *a: jx.log_probs(*a, ws)))
        assert_close(f(*put((logits, TARGETS % 23), mesh, P("data"))), want)


def draws(ws, logits, targets):
    token = jx.sample(logits, jax.random.key(targets[0]), ws).token
    return token, jx.log_probs(logits, targets, ws), jx.top_k(logits, 2, ws)


@pytest.mark.parametrize(
    ("kinds", "rows", "options"),
    [("EE", "dp", {}), ("EE", None, {}), ("AA", "dp", {"spmd_axis_name": "dp"})],
)
def test_vmap_keeps_the_batch_split(kinds, rows, options):
    mesh = grid(kinds)
    want = on_one_device(jax.vmap(draws, (None, 0, 0)), LOGITS, TARGETS)
    with workspace(mesh, batch_axes="dp") as ws, jax.set_mesh(mesh):
        f = jax.vmap(lambda *a: draws(ws, *a), **options)
        assert_close(partly_manual(f, *placed(mesh, rows)), want)


@pytest.mark.parametrize("order", ["grad of vmap", "vmap of grad"])
def test_gradients_and_vmap_over_an_explicit_axis(order):
    mesh, want = grid("EE"), jax.jit(slope(plain_log_probs))(LOGITS, TARGETS)
    with workspace(mesh) as ws, jax.set_mesh(mesh):

        def f(*arguments):
            return jx.log_probs(*arguments, ws)

        both = slope(jax.vmap(f)) if order == "grad of vmap" else jax.vmap(slope(f))
        assert_close(partly_manual(both, *placed(mesh)), want)


@pytest.mark.parametrize("rows", [None, "dp"])
def test_vmap_of_an_unreduced_product(rows):
    mesh, x, w = grid("EE"), np.round(LOGITS * 2), np.ones((24, 3), np.float32)

    def total(x, w):
        return jx.all_reduce(jnp.dot(x, w, out_sharding=P(unreduced={"tp"})), ws)

    with workspace(mesh) as ws, jax.set_mesh(mesh):
        arguments = put(x, mesh, P(rows, None, "tp")), put(w, mesh, P("tp"))
        got = partly_manual(jax.vmap(total, (0, None)), *arguments)
        np.testing.assert_array_equal(got, x @ w)
        got = partly_manual(jax.vmap(slope(lambda *a: total(*a) ** 2), (0, None)), *arguments)
        np.testing.assert_array_equal(got, 2 * x @ w @ w.T)


def test_a_custom_derivative_is_per_rank_under_a_vmap_over_an_explicit_axis():
    mesh = grid("EE")

    @jax.custom_jvp
    def total(x):
        return jx.all_reduce(x, ws)

    total.defjvp(lambda x, t: (jx.all_reduce(*x, ws), jx.all_reduce(*t, ws)))
    with workspace(mesh) as ws, jax.set_mesh(mesh):
        f = jax.vmap(jax.shard_map(jax.jit(total), in_specs=P(None, "tp"), out_specs=P()))
        got = partly_manual(slope(lambda x: f(x) ** 2), placed(mesh)[0])
        np.testing.assert_array_equal(got, np.tile(2 * (LOGITS[..., :12] + LOGITS[..., 12:]), 2))


@pytest.mark.parametrize("kinds", ["AA", "EE"])
def test_a_scan_carries_tokens(kinds):
    mesh = grid(kinds)

    def decode(ws, logits, tokens):
        def step(tokens, key):
            tokens = jx.sample(logits * (1 + tokens[..., None] % 3), key, ws).token
            return tokens, tokens

        return lax.scan(step, tokens, jax.random.split(jax.random.key(0), 3))[1]

    want = on_one_device(decode, LOGITS, TARGETS)
    with workspace(mesh, batch_axes="dp") as ws, jax.set_mesh(mesh):
        assert_close(without_collectives(decode, ws, *placed(mesh))[0], want)
