"""Sharded norm weights, a split residual, and other small arrays."""

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from rewrite_model import F32, B, D, F, array, check, check_decoder, decoder, mesh_with, workspace

import jax_ext as jx


@pytest.mark.parametrize("loop", ["unrolled", "scan"])
@pytest.mark.parametrize("style", ["auto", "explicit", "manual"])
def test_all_norm_weights_come_in_one_call(style, loop):
    settings = {"norm": "gpt2", "bias": True, "post": True, "shard_norms": True}
    found = check_decoder(style, (2, 2), loop=loop, **settings)
    assert found.pop("all_gather") == 1
    assert set(found) <= {"all_reduce_norm", "all_reduce"}


@pytest.mark.parametrize("style", ["auto", "explicit", "manual"])
def test_no_gather_is_left_in_a_scan(style):
    mesh = mesh_with(style)
    with jax.set_mesh(mesh):
        function, args = decoder(mesh, style, loop="scan", norm="gemma", shard_norms=True)
        pending, scans = [jx.jit(function, workspace(mesh)).trace(*args).jaxpr.jaxpr], []
    while pending:
        jaxpr = pending.pop()
        scans += [str(eqn.params["jaxpr"]) for eqn in jaxpr.eqns if eqn.primitive.name == "scan"]
        pending += jax.extend.core.subjaxprs(jaxpr)
    (scan,) = scans
    assert "all_reduce_norm" in scan
    assert "all_gather" not in scan


@pytest.mark.parametrize(("loop", "calls"), [("unrolled", 5), ("scan", 3)])
@pytest.mark.parametrize("style", ["auto", "explicit"])
def test_a_split_residual(style, loop, calls):
    found = check_decoder(style, (2, 2), loop=loop, split_stream=True, shard_norms=True)
    assert found == {"all_reduce_norm": calls, "all_gather": 1}


def test_a_split_result_stays_split():
    mesh = mesh_with()
    with jax.set_mesh(mesh):
        function, args = decoder(mesh, split_stream=True)
        result = jx.jit(function, workspace(mesh))(*args)
    assert result.sharding.shard_shape(result.shape)[-1] == D // 2


def test_the_bias_of_a_split_matmul_is_not_gathered():
    def make(mesh):
        def function(x, up, bias, down):
            return jax.nn.relu(x @ up + bias) @ down

        up, down = array(mesh, (D, F), P(None, "tp")), array(mesh, (F, D), P("tp"))
        return function, (array(mesh, (B, D)), up, array(mesh, (F,), P("tp")), down)

    assert check(make, mesh_with()) == {"all_reduce": 1}


@pytest.mark.parametrize("by", ["constraint", "out_shardings", "matmul", "all_gather"])
def test_an_activation_that_is_needed_whole(by):
    def make(mesh):
        def function(x, w):
            y = jax.nn.relu(x @ w)
            if by == "all_gather":
                specs = {"in_specs": P(None, "tp"), "out_specs": P(), "check_vma": False}
                return jax.shard_map(
                    lambda y: lax.all_gather(y, "tp", axis=1).reshape(B, D), **specs
                )(y)
            if by == "matmul":
                return y @ w
            return lax.with_sharding_constraint(y, P()) if by == "constraint" else y

        return function, (array(mesh, (B, D)), array(mesh, (D, D), P(None, "tp")))

    options = {"out_shardings": P()} if by == "out_shardings" else {}
    assert check(make, mesh_with(), **options) == {"all_gather": 1}


def test_a_batch_of_gathers_keeps_to_max_bytes():
    def make(mesh):
        norm_weights = [array(mesh, (D,), P("tp"), seed=seed) for seed in range(5)]
        return lambda x, norm_weights: [x * g for g in norm_weights], (
            array(mesh, (B, D)),
            norm_weights,
        )

    shard = D // 2 * np.dtype(F32).itemsize
    assert check(make, mesh_with(), max_bytes=2 * shard) == {"all_gather": 3}


@pytest.mark.parametrize(("loop", "calls"), [("unrolled", 4), ("scan", 3)])
def test_a_tied_table_that_is_split_by_columns(loop, calls):
    def make(mesh):
        forward, (weights, tokens) = decoder(mesh, loop=loop)
        weights["table"] = array(mesh, weights["table"].shape, P(None, "tp"))
        return lambda w, tokens: forward(w, tokens)[:, -1] @ w["table"].T, (weights, tokens)

    assert check(make, mesh_with()) == {"all_gather": 1, "all_reduce_norm": calls, "all_reduce": 1}
