"""Gradients taken inside `jx.jit`, and of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from rewrite_model import (
    EPS,
    D,
    array,
    assert_close,
    block,
    census,
    check,
    decoder,
    mean,
    mesh_with,
    rms,
    workspace,
)

import jax_ext as jx

WEIGHTS = np.random.default_rng(1).standard_normal(D).astype(np.float32)
MODELS = [
    ("auto", {"loop": "scan", "wrap": jax.checkpoint, "shard_norms": True}),
    ("explicit", {"norm": "gpt2", "bias": True, "layers": 1}),
    ("manual", {"norm": "gemma", "post": True, "loop": "scan"}),
]


def loss_of(forward):
    return lambda *args: (forward(*args) * WEIGHTS).sum()


@pytest.mark.xla_collectives
@pytest.mark.parametrize(("style", "settings"), MODELS)
def test_of_the_function_inside(style, settings):
    def make(mesh):
        forward, args = decoder(mesh, style, **settings)
        return jax.value_and_grad(loss_of(forward)), args

    assert "all_reduce" in check(make, mesh_with(style), tolerance=1e-4)


@pytest.mark.xla_collectives
@pytest.mark.parametrize(("style", "settings"), MODELS)
def test_of_the_step_itself(style, settings):
    mesh = mesh_with(style)
    with jax.set_mesh(mesh):
        forward, args = decoder(mesh, style, **settings)
        step = jx.jit(forward, workspace(mesh))
        want = jax.jit(jax.grad(loss_of(forward)))(*args)
        assert_close(jax.grad(loss_of(step))(*args), want, 1e-4)


@pytest.mark.parametrize("outside", [False, True])
def test_custom_derivatives_and_stop_gradient_hold(outside):
    @jax.custom_jvp
    def tripled_slope(x):
        return x

    tripled_slope.defjvp(lambda primals, tangents: (primals[0], 3 * tangents[0]))

    def loss(r, x, w):
        h = tripled_slope(x @ w + r)
        frozen = h * lax.stop_gradient(lax.rsqrt(mean(h * h) + EPS))
        return (frozen * WEIGHTS).sum()

    mesh = mesh_with()
    ws, (x, w, r, _) = workspace(mesh), block(mesh)[1]
    gradient = jax.grad(jx.jit(loss, ws)) if outside else jx.jit(jax.grad(loss), ws)
    assert_close(gradient(r, x, w), jax.grad(loss)(*jax.device_get((r, x, w))))


def layers_of(wrap, mesh, depth=6, width=1024):
    def layer(x, w):
        return x + jnp.tanh(jnp.sin(rms(x, 1) @ w[0])) @ w[1]

    def loss(x, weights):
        return lax.scan(lambda x, w: (wrap(layer)(x, w), None), x, weights)[0].sum()

    up = array(mesh, (depth, 8, width), P(None, None, "tp"))
    return loss, (array(mesh, (64, 8)), (up, array(mesh, (depth, width, 8), P(None, "tp"))))


def test_remat_saves_memory_inside():
    mesh = mesh_with()

    def temporaries(wrap):
        loss, args = layers_of(wrap, mesh)
        compiled = jx.jit(jax.grad(loss), workspace(mesh)).lower(*args).compile()
        assert "all_reduce" in census(compiled)
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(jax.checkpoint) < temporaries(lambda layer: layer) / 2


def test_remat_saves_memory_outside():
    mesh = mesh_with()

    def saved(wrap):
        loss, (x, weights) = layers_of(wrap, mesh)
        step = functools.partial(jx.jit(loss, workspace(mesh)), weights=weights)
        return sum(leaf.nbytes for leaf in jax.tree.leaves(jax.vjp(step, x)[1]))

    assert saved(jax.checkpoint) < saved(lambda layer: layer) / 4
