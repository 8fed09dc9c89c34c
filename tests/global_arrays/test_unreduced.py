"""The all-reduces on global arrays that are typed as unreduced."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from global_arrays.rig import (
    CONTEXTS,
    assert_close,
    grid,
    normal,
    on_one_device,
    without_collectives,
    workspace,
)
from helpers import put
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ext as jx

# Small integers, so that every order of adding gives the same sums.
X, W, RESIDUAL = (np.round(normal(*shape) * 2) for shape in [(4, 8), (8, 32), (4, 32)])
WEIGHT = np.linspace(1, 2, 32, dtype=np.float32)


def reductions(ws, x, residual, weight):
    return (
        jx.all_reduce({"x": x}, ws),
        jx.all_reduce_norm(x, weight, ws, residual=residual, bias=WEIGHT, norm="layer"),
        jx.all_reduce_norm_quant(x, weight, ws, residual=residual, format="int8", scale=0.05),
        jx.all_reduce_norm(x, weight, ws, residual=residual, post_weight=WEIGHT),
    )


@pytest.fixture(scope="module")
def want():
    return on_one_device(reductions, X @ W, RESIDUAL, WEIGHT)


def operands(mesh):
    specs = P("dp", "tp"), P("tp"), P("dp"), P()
    return [put(x, mesh, spec) for x, spec in zip((X, W, RESIDUAL, WEIGHT), specs, strict=True)]


def matmul(mesh, x, w):
    rows = "dp" if "dp" in mesh.explicit_axes else None
    return jnp.dot(x, w, out_sharding=NamedSharding(mesh, P(rows, None, unreduced={"tp"})))


def from_0_12(reason):
    return pytest.mark.skipif(jax.__version_info__ < (0, 12), reason=f"needs jax 0.12: {reason}")


@pytest.mark.parametrize(
    ("kinds", "context"),
    [
        ("EE", "set"),
        ("EE", "none"),
        pytest.param("AE", "set", marks=from_0_12("beside an Auto axis, XLA sums the matmul")),
    ],
)
def test_only_our_kernels_sum(want, kinds, context):
    mesh = grid(kinds)
    with workspace(mesh, batch_axes="dp") as ws, CONTEXTS[context](mesh):
        got, _ = without_collectives(
            lambda x, w, *rest: reductions(ws, matmul(mesh, x, w), *rest), *operands(mesh)
        )
        assert_close(got, want)
    for result in jax.tree.leaves(got):
        assert result.sharding.is_equivalent_to(NamedSharding(mesh, P("dp")), 2)


@pytest.mark.parametrize(
    "transport", ["peer", pytest.param("xla", marks=pytest.mark.xla_collectives)]
)
def test_eagerly(want, transport):
    mesh = grid("EE")
    with workspace(mesh, transport=transport) as ws, jax.set_mesh(mesh):
        x, w, *rest = operands(mesh)
        assert_close(reductions(ws, matmul(mesh, x, w), *rest), want)


@from_0_12("XLA cannot compile an unreduced matmul in a partly manual shard_map")
def test_in_a_shard_map_over_the_rows(want):
    mesh = grid("EE")

    def body(x, w, *rest):
        return reductions(ws, jnp.dot(x, w, out_sharding=P(unreduced={"tp"})), *rest)

    specs = {"in_specs": (P("dp"), P(), P("dp"), P()), "out_specs": P("dp")}
    with workspace(mesh) as ws, jax.set_mesh(mesh):
        f = jax.shard_map(body, axis_names={"dp"}, **specs)
        assert_close(without_collectives(f, *operands(mesh))[0], want)


def test_a_tuple_of_axes_in_another_order():
    mesh, both = grid("EE"), ("dp", "tp")

    def total(x, w):
        return jx.all_reduce(jnp.dot(x, w, out_sharding=P(unreduced=set(both))), ws)

    with workspace(mesh, both[::-1]) as ws, jax.set_mesh(mesh):
        got, _ = without_collectives(total, put(X, mesh, P(None, both)), put(W, mesh, P(both)))
        np.testing.assert_array_equal(got, X @ W)


def test_a_sum_keeps_any_split():
    mesh = grid("EE")

    def total(x, w):
        return jx.all_reduce(jnp.dot(x, w, out_sharding=P(None, "dp", unreduced={"tp"})), ws)

    with workspace(mesh) as ws, jax.set_mesh(mesh):
        got, _ = without_collectives(
            total, put(X, mesh, P(None, "tp")), put(W, mesh, P("tp", "dp"))
        )
        assert got.sharding.spec == P(None, "dp")
        np.testing.assert_array_equal(got, X @ W)


@pytest.mark.xla_collectives
def test_a_sum_stays_unreduced_over_other_axes():
    mesh, both = grid("EE"), ("dp", "tp")

    def total(x, w):
        part = jx.all_reduce(jnp.dot(x, w, out_sharding=P(unreduced=set(both))), ws)
        assert jax.typeof(part).sharding.spec.unreduced == {"dp"}
        return jax.reshard(part, P())

    with workspace(mesh) as ws, jax.set_mesh(mesh):
        got = jax.jit(total)(put(X, mesh, P(None, both)), put(W, mesh, P(both)))
        np.testing.assert_array_equal(got, X @ W)


@pytest.mark.xla_collectives
def test_xla_gathers_what_a_norm_needs_whole(want):
    mesh = grid("EE")
    with workspace(mesh) as ws, jax.set_mesh(mesh):
        x, w, _, _ = operands(mesh)
        split = put(RESIDUAL, mesh, P("dp", "tp")), put(WEIGHT, mesh, P("tp"))
        got = jax.jit(lambda x, w, *rest: reductions(ws, matmul(mesh, x, w), *rest))(x, w, *split)
        assert_close(got, want)


@pytest.mark.xla_collectives
def test_gradients_through_scan_and_remat():
    mesh = grid("EE")

    def loss(layer, x, w, residual, weight):
        @jax.checkpoint
        def turn(residual, _):
            normed, residual = layer(x, w, weight, residual)
            return residual + normed, None

        return jnp.sin(jax.lax.scan(turn, residual, length=2)[0] / 16).sum()

    def ours(x, w, weight, residual):
        residual += jx.all_reduce(matmul(mesh, x, w), ws)
        return jx.all_reduce_norm(matmul(mesh, x, w), weight, ws, residual=residual)

    def plain(x, w, weight, residual):
        return jx.reference.all_reduce_norm(x @ w, weight, (), residual=residual + x @ w)

    slopes = jax.jit(jax.grad(loss, (1, 2, 3, 4)), static_argnums=0)
    want = slopes(plain, X, W, RESIDUAL, WEIGHT)
    with workspace(mesh) as ws, jax.set_mesh(mesh):
        assert_close(slopes(ours, *operands(mesh)), want)
