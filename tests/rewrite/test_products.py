"""Products that go into their exchange, and residuals that stay split by rows."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from rewrite_model import (
    BF16,
    F32,
    B,
    D,
    F,
    array,
    block,
    check,
    check_decoder,
    decoder,
    mesh_with,
    rms,
    workspace,
)

import jax_ext as jx


def explained(make, mesh):
    with jax.set_mesh(mesh):
        function, args = make(mesh)
        return jx.jit(function, workspace(mesh)).explain(*args)


@pytest.mark.parametrize("style", ["auto", "explicit", "manual"])
def test_a_decoder_s_products_are_fused(style):
    first = {} if style == "manual" else {"all_reduce_norm": 1}
    assert check_decoder(style, dtype=BF16, layers=1) == first | {"matmul_all_reduce_norm": 2}


def test_explain_names_the_op():
    text = explained(lambda mesh: block(mesh, BF16), mesh_with())
    assert "a matmul became matmul_all_reduce_norm, with its residual and RMS norm" in text


def test_the_weights_of_a_scan_are_not_copied_for_our_kernel():
    text = explained(lambda mesh: decoder(mesh, dtype=BF16, loop="scan"), mesh_with())
    assert "its matmul is left to XLA, because our kernel would need a copy of its weights" in text
    assert "matmul_all_reduce" not in text


def _in_a_loop(x, w):
    return lax.fori_loop(
        0, 2, lambda i, y: y + (x * (i + 1).astype(BF16)) @ w, jnp.zeros((B, D), BF16)
    )


PRODUCTS = {
    "alone": (jnp.matmul, (B, F), (F, D), True),
    "by heads": (lambda x, w: jnp.einsum("bhd,hdo->bo", x, w), (B, 4, 8), (4, 8, D), True),
    "reshaped": (lambda x, w: x @ w.reshape(F, D), (B, F), (4, 8, D), True),
    "in a loop": (_in_a_loop, (B, F), (F, D), True),
    "heads last": (lambda x, w: jnp.einsum("bhd,hod->bo", x, w), (B, 4, 8), (4, D, 8), False),
    "computed weights": (lambda x, w: x @ jnp.tanh(w), (B, F), (F, D), False),
    "in float32": (lambda x, w: jnp.dot(x, w, preferred_element_type=F32), (B, F), (F, D), False),
    "many rows": (jnp.matmul, (34, F), (F, D), False),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_which_products_are_fused(name):
    function, x, w, fused = PRODUCTS[name]

    def make(mesh):
        return function, (array(mesh, x, P("dp", "tp"), BF16), array(mesh, w, P("tp"), BF16))

    assert check(make, mesh_with(shape=(2, 2))) == {"matmul_" * fused + "all_reduce": 1}


@pytest.mark.parametrize(
    ("style", "loop", "dim", "options"),
    [
        ("auto", "unrolled", 0, {"dtype": BF16}),
        ("auto", "scan", 1, {"bias": True}),
        ("explicit", "unrolled", 1, {"post": True}),
        ("explicit", "scan", 0, {}),
    ],
)
def test_a_residual_that_is_split_by_rows_stays_so(style, loop, dim, options):
    options |= {"loop": loop, "split_rows": dim, "rows": (B, 6), "layers": 1 + (loop == "scan")}
    assert check_decoder(style, (2, 2), **options) == {"all_reduce_norm_scattered": 3}


@pytest.mark.parametrize("style", ["auto", "explicit"])
def test_a_sum_that_is_needed_only_by_rows(style):
    def function(x, w):
        if style == "explicit":
            return jnp.tanh(jnp.dot(x, w, out_sharding=P("tp")))
        return jnp.tanh(lax.with_sharding_constraint(x @ w, P("tp")))

    def make(mesh):
        return function, block(mesh)[1][:2]

    assert check(make, mesh_with(style)) == {"reduce_scatter": 1}


def test_arguments_that_are_split_by_rows():
    def make(mesh):
        function, (x, w, _, gain) = block(mesh)
        return function, (x, w, array(mesh, (B, D), P("tp")), gain)

    assert check(make, mesh_with()) == {"all_reduce_norm_scattered": 1}
    assert "and scatter_residual" in explained(make, mesh_with())


@pytest.mark.parametrize("tiled", [True, False])
def test_psum_scatter(tiled):
    def make(mesh):
        @jax.shard_map(in_specs=(P(None, "tp"), P("tp"), P()), out_specs=P("tp"))
        def function(x, w, gain):
            parts = x @ w if tiled else (x @ w).reshape(lax.axis_size("tp"), -1, D)
            return rms(lax.psum_scatter(parts, "tp", tiled=tiled), gain)

        x, w, _, gain = block(mesh)[1]
        return function, (x, w, gain)

    assert check(make, mesh_with()) == {"reduce_scatter": 1}
