import jax
import numpy as np
import pytest
from all_reduce_model import BF16, F16, F32, MIB, ranks_of
from helpers import mesh_of, put, raises_at_start
from jax.sharding import PartitionSpec as P

import jax_ext as jx

X, WEIGHT = np.ones((2, 3, 48), BF16), np.ones(48, BF16)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weight": WEIGHT[:5]}, ValueError, r"weight has shape \(5,\): it must be \(48,\)"),
        (
            {"weight": WEIGHT.astype(F16)},
            TypeError,
            "weight has dtype float16: cast it to bfloat16",
        ),
        ({"residual": X[0].astype(np.float16)}, TypeError, "residual has dtype float16"),
        ({"residual": WEIGHT}, ValueError, "residual has shape"),
        ({"norm": "batch"}, ValueError, "norm='batch'"),
        ({"eps": -1.0}, ValueError, "eps=-1.0"),
        ({"format": "fp6"}, ValueError, "format='fp6'"),
        ({"format": "mxfp8"}, ValueError, "group_size=32.*divide"),
        ({"group_size": 5}, ValueError, "group_size=5.*divide"),
        ({"scale": 0.0}, ValueError, "scale=0.0 must be positive"),
        ({"scale": 1.0, "group_size": 8}, ValueError, "pass only one"),
        ({"ws": "tp"}, TypeError, "ws is 'tp'"),
        ({"epsilon": 1.0}, TypeError, "unexpected keyword argument 'epsilon'"),
    ],
)
def test_a_bad_argument_is_named(options, error, message):
    options = {"weight": WEIGHT, "ws": ranks_of(2).ws, "format": "fp8"} | options
    with pytest.raises(error, match=message):
        ranks_of(2).run(lambda x: jx.all_reduce_norm_quant(x, **options), X)


def test_integers_are_refused():
    with pytest.raises(TypeError, match="x has dtype int32"):
        ranks_of(2).run(lambda x: jx.all_reduce(x, ranks_of(2).ws), X.astype(np.int32))


def test_only_x_may_differ_between_ranks():
    with pytest.raises(TypeError, match="residual varies over"):
        ranks_of(2).run(lambda x: jx.all_reduce_norm(x, WEIGHT, ranks_of(2).ws, residual=x), X)


def test_a_call_under_plain_jit_asks_for_shard_map():
    with pytest.raises(ValueError, match=r"Call it inside jax\.shard_map"):
        jax.jit(jx.all_reduce)(X, ranks_of(2).ws)


def test_a_row_that_cannot_fit_names_the_size_needed():
    x, weight = np.ones((2, 1, 300_000), F32), np.ones(300_000, F32)

    def run(ranks):
        return ranks.run(lambda x, w: jx.all_reduce_norm(x, w, ranks.ws).residual, x, w=weight)

    with pytest.raises(ValueError, match=f"nbytes={4 * MIB} or more"):
        run(ranks_of(2, nbytes=2 * MIB))
    assert (run(ranks_of(2, nbytes=4 * MIB)) == 2).all()


@pytest.mark.parametrize("order", [[1, 0], [0, 2]])
def test_another_mesh_is_refused(order):
    ws = ranks_of(2).ws
    mapped = jax.jit(jax.shard_map(jx.all_reduce, in_specs=(P("tp"), P()), out_specs=P()))

    def run(mesh):
        with jax.set_mesh(mesh):
            return mapped(put(np.ones(mesh.size, F32), mesh, P("tp")), ws).tolist()

    assert run(ranks_of(2).mesh) == [2]
    for _ in range(2):
        with raises_at_start("Use the mesh that the workspace"):
            run(mesh_of(len(order), order=order))
    assert run(ranks_of(2).mesh) == [2]


def test_a_group_of_another_size_is_refused():
    with pytest.raises(ValueError, match="set up for 2 ranks"):
        ranks_of(3).run(lambda x: jx.all_reduce(x, ranks_of(2).ws), np.ones(3, F32))
