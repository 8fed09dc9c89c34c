"""Residuals that stay sharded by rows."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from rewrite_model import (
    BF16,
    B,
    D,
    array,
    block,
    check,
    check_decoder,
    mesh_with,
    rms,
    workspace,
)

import jax_ext as jx


def explained(make, mesh):
    with jax.set_mesh(mesh):
        function, args = make(mesh)
        return jx.jit(function, workspace(mesh)).explain(*args)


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
    matmuls = {"matmul_chain": 2} if "dtype" in options else {}
    assert check_decoder(style, (2, 2), **options) == {"all_reduce_norm_scattered": 3} | matmuls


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
        function, (x, w, _, norm_weight) = block(mesh)
        return function, (x, w, array(mesh, (B, D), P("tp")), norm_weight)

    assert check(make, mesh_with()) == {"all_reduce_norm_scattered": 1}
    assert "and scatter_residual" in explained(make, mesh_with())


@pytest.mark.parametrize("tiled", [True, False])
def test_psum_scatter(tiled):
    def make(mesh):
        @jax.shard_map(in_specs=(P(None, "tp"), P("tp"), P()), out_specs=P("tp"))
        def function(x, w, norm_weight):
            parts = x @ w if tiled else (x @ w).reshape(lax.axis_size("tp"), -1, D)
            return rms(lax.psum_scatter(parts, "tp", tiled=tiled), norm_weight)

        x, w, _, norm_weight = block(mesh)[1]
        return function, (x, w, norm_weight)

    assert check(make, mesh_with()) == {"reduce_scatter": 1}
