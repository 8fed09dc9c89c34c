"""The matmul ops under plain `jit`, against the same stages on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from all_reduce_model import BF16, F32
from helpers import assert_same_bits, mesh_of, put
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jax_ext as jx


def signs(seed, *shape, dtype=BF16):
    return np.random.default_rng(seed).integers(-1, 2, shape).astype(dtype)


@pytest.fixture(scope="module", params=[AxisType.Auto, AxisType.Explicit], ids=str)
def ws(request):
    mesh = Mesh(mesh_of((2, 2), ("dp", "tp")).devices, ("dp", "tp"), (request.param,) * 2)
    with jx.Workspace(mesh, "tp", batch_axes="dp", timeout=30) as ws:
        yield ws


def layer(ws, module, x, residual, i, out, scale, gate_up, down, q, q_bias, k, norm_weights):
    """Every sum is a small integer, so that no result depends on how it is split."""
    first = [
        jx.RowParallel(jx.Weight(out, contract=(0, 1), layer=i, layer_axis=1, scale=scale)),
        jx.Gated(
            *(jx.Weight(gate_up, index=np.s_[:, j], scale=0.5) for j in (0, 1)), activation="relu"
        ),
    ]
    hidden, residual = module.matmul_chain(x, first, ws, residual=residual)
    second = [
        jx.RowParallel(jx.Weight(down, contract=1), norm=jx.Norm(norm_weights, layer=-1)),
        jx.ColumnParallel(jx.Weight(q, layer=1, bias=q_bias), k, dtype=F32),
    ]
    flat = module.matmul_all_reduce(
        x.reshape(2, 3, 16), jx.Weight(out, contract=(0, 1), layer=0, layer_axis=1), ws
    )
    return hidden, module.matmul_chain(jnp.sign(hidden), second, ws, residual=residual), flat


def test_weights_stay_where_they_are_and_results_are_split_like_them(ws):
    one_hot = np.eye(24, 32, dtype=F32).astype(BF16)  # It leaves no sum after the norm.
    arrays = [
        (signs(0, 2, 3, 2, 8), P("dp", None, "tp")),
        (signs(1, 2, 3, 24), P("dp")),
        (np.int32(2), P()),
        (signs(2, 2, 3, 8, 24, dtype=np.int8), P("tp")),
        (signs(3, 3, 24, dtype=F32), P()),
        (signs(4, 24, 2, 32), P(None, None, "tp")),
        (signs(5, 24, 32), P(None, "tp")),
        (np.stack([0 * one_hot, one_hot]).reshape(2, 24, 4, 8), P(None, None, "tp")),
        (signs(6, 2, 4, 8), P(None, "tp")),
        (one_hot, P(None, "tp")),
        (signs(7, 2, 24), P()),
    ]
    want = jax.jit(lambda *a: layer((), jx.reference, *a))(*(array for array, _ in arrays))
    with jax.set_mesh(ws._mesh):
        placed = [put(array, ws._mesh, spec) for array, spec in arrays]
        program = jax.jit(lambda *a: layer(ws, jx, *a)).lower(*placed).compile()
        got = program(*placed)
    jax.tree.map(assert_same_bits, got, want)
    assert "all-gather" not in program.as_text()
    shards = [y.sharding.shard_shape(y.shape) for y in jax.tree.leaves(got)]
    assert shards == [(1, 3, 16), (1, 3, 2, 8), (1, 3, 16), (1, 3, 24), (1, 3, 24)]


W = np.ones((16, 16), BF16)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([jx.RowParallel(W), jx.RowParallel(W)], "leaves rows that are whole.* that are split"),
        ([jx.Gated(W, W), jx.ColumnParallel(W)], "leaves rows that are split.* that are whole"),
        ([jx.ColumnParallel(W[:, :9])], "2 ranks cannot share axis 1 equally"),
        ([jx.ColumnParallel(jx.Weight(W, index=np.s_[:, :8]))], "a slice of axis 1"),
        ([jx.ColumnParallel(jx.Weight(W[None], layer=1))], "the stack has 1 layers"),
        ([jx.RowParallel(W[:8])], r"x has shape \(2, 16\) and w has shape \(8, 16\)"),
    ],
)
def test_what_cannot_be_split_is_refused(ws, stages, message):
    with jax.set_mesh(ws._mesh), pytest.raises(ValueError, match=message):
        jx.matmul_chain(W[:2], stages, ws)
