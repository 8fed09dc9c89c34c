"""One matmul with its all-reduce. Small integers make a matmul exact in any order."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from all_reduce_model import BF16, F16, F32, MIB, Ranks, add, copies, normal, ranks_of
from helpers import assert_same_bits, mesh_of, put
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from jax_ext._matmul import choice


def factors(size, rows, depth, columns, dtype=BF16):
    """Every rank's x and w, and their partial sums."""
    random = np.random.default_rng(depth)
    x, w = (
        random.integers(-4, 5, (size, *shape), np.int8).astype(F32)
        for shape in ((rows, depth), (depth, columns))
    )
    return x.astype(dtype), w.astype(dtype), (x @ w).astype(dtype)


def is_fused(ranks, body, *own, **common):
    return "jax_ext_matmul" in str(jax.make_jaxpr(ranks.program(body))(*own, **common))


def check(ranks, shape, dtype=BF16, *, extras=("residual",), wide=False, **options):
    """Both ops, against the exact sum and the bits of `all_reduce_norm`."""
    x, w, parts = factors(ranks.size, *shape, dtype)
    arrays = {name: normal(len(name), shape[2], dtype) for name in ("weight", *extras)}
    if "residual" in extras:
        arrays["residual"] = normal(1, parts.shape[1:], F32 if wide else dtype)

    def body(x, w, parts, **arrays):
        return (
            jx.matmul_all_reduce(x, w, ranks.ws),
            jx.matmul_all_reduce_norm(x, w, ws=ranks.ws, **arrays, **options),
            jx.all_reduce_norm(parts, ws=ranks.ws, **arrays, **options),
        )

    total, got, want = ranks.run(body, x, w, parts, **arrays)
    assert_same_bits(total, add(*parts))
    jax.tree.map(assert_same_bits, got, want)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_exact_sums_of_odd_shapes(size):
    for shape in (1, 8, 8), (5, 200, 1096), (11, 72, 4104):
        check(ranks_of(size), shape)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_exact_sums_that_go_round_the_pipeline(size, dtype):
    shapes = (1, 1792, 4096), (16, 1024, 4096), (8, 2056, 520), (13, 1160, 2880), (16, 264, 8192)
    for shape in shapes:
        check(ranks_of(size), shape, dtype)


@settings(max_examples=8)
@given(
    size=st.sampled_from([2, 3, 4]),
    shape=st.tuples(st.integers(1, 16), st.sampled_from([16, 136]), st.sampled_from([72, 4104])),
    dtype=st.sampled_from([BF16, F16]),
    extras=st.lists(st.sampled_from(["residual", "bias", "norm_bias", "post_weight"]), unique=True),
    wide=st.booleans(),
    norm=st.sampled_from(["rms", "layer"]),
    weight_offset=st.sampled_from([0.0, 1.0]),
)
def test_every_option_of_the_norm(size, shape, dtype, **options):
    check(ranks_of(size), shape, dtype, **options)


@pytest.mark.parametrize(
    ("shape", "dtype", "fused"),
    [
        ((64, 64, 8192), BF16, True),
        ((16, 64, 8200), BF16, False),
        ((65, 64, 64), BF16, False),
        ((2, 63, 64), F16, False),
        ((2, 64, 63), BF16, False),
        ((2, 64, 64), F32, False),
    ],
)
def test_what_the_kernel_cannot_take_is_left_to_xla(shape, dtype, fused):
    ranks = ranks_of(2)
    x, w, parts = factors(2, *shape, dtype)
    body = functools.partial(jx.matmul_all_reduce, ws=ranks.ws)
    assert is_fused(ranks, body, x, w) == fused
    assert_same_bits(ranks.run(body, x, w), add(*parts))


def test_a_matmul_is_never_cut_into_pieces_that_each_read_the_weights():
    ranks, (x, w, _) = Ranks(4, nbytes=2 * MIB), factors(4, 16, 8, 8192)
    body = functools.partial(jx.matmul_all_reduce, ws=ranks.ws)
    assert [is_fused(ranks, body, x[:, :rows], w) for rows in (4, 16)] == [True, False]


@pytest.mark.parametrize(
    ("card", "built", "most"),
    [(90, [80, 90], 64), (90, [80], 0), (100, [90, 100], 16), (80, [80], 0), (120, [120], 0)],
)
def test_the_kernel_needs_its_gpu_and_a_build_for_it(card, built, most, monkeypatch):
    machine = types.SimpleNamespace(capability=lambda _: card, architectures=lambda: built)
    monkeypatch.setattr(choice, "machine_of", lambda _: machine)
    group = ranks_of(2).ws._group
    assert sum(choice.why_not_rows(group, rows, BF16) is None for rows in range(100)) == most


def test_empty_factors():
    ranks, (x, w, _) = ranks_of(2), factors(2, 2, 8, 8)

    def body(x, w):
        pairs = (x[:0], w), (x[:, :0], w[:0]), (x, w[:, :0])
        return [jx.matmul_all_reduce(*pair, ranks.ws) for pair in pairs]

    for got, shape in zip(ranks.run(body, x, w), [(0, 8), (2, 8), (2, 0)], strict=True):
        assert_same_bits(got, np.zeros(shape, BF16))


def test_a_chain_of_calls_in_a_loop():
    """Each call's rows are the last one's, moved by a column, so stale data would show."""
    ranks, x = ranks_of(2), factors(2, 3, 256, 8)[0][0]
    w = np.stack([k * np.roll(np.eye(256, dtype=F32), 1, 1) for k in (2, -1)]).astype(BF16)

    def body(w, x):
        def step(x, _):
            return jx.all_reduce(jx.matmul_all_reduce(x, w, ranks.ws) / 2, ranks.ws), None

        return jax.lax.scan(step, x, length=75, unroll=5)[0]

    np.testing.assert_array_equal(ranks.run(body, w, x=x), np.roll(x, 75, 1))


def test_a_nan_stays_in_its_row():
    ranks, (x, w, parts) = ranks_of(2), factors(2, 3, 72, 72)
    x[1, 1, 71] = np.nan
    total = ranks.run(functools.partial(jx.matmul_all_reduce, ws=ranks.ws), x, w)
    assert np.isnan(total[1].astype(F32)).all()
    assert_same_bits(total[::2], add(*parts)[::2])


def test_ranks_that_disagree_fail_and_recover():
    ranks, (x, w, parts) = Ranks(2, timeout=2), factors(2, 2, 64, 64)

    def body(x, w, odd, disagree):
        ours = functools.partial(jx.matmul_all_reduce, x, w, ranks.ws)
        return jax.lax.cond(odd & disagree, lambda: jx.all_reduce(x, ranks.ws), ours)

    program = functools.partial(ranks.program(body, False), x, w, np.array([False, True]))
    assert np.isnan(np.array(copies(program(disagree=True)), F32)).all()
    with pytest.raises(jx.CollectiveError, match="matmul_chain"):
        ranks.ws.check()
    ranks.ws.reset()
    assert_same_bits(program(disagree=False), add(*parts))


@pytest.mark.parametrize("mapped", ["x", "w"])
def test_vmap(mapped):
    ranks, (x, w, _) = ranks_of(2), factors(2, 3, 16, 24)
    weight, residual = normal(1, 24), normal(2, (3, 24))

    def body(x, w):
        def one(at):
            arrays = {"x": x, "w": w, mapped: at}
            return jx.matmul_all_reduce_norm(
                **arrays, weight=weight, ws=ranks.ws, residual=residual
            )

        points = [k * (x if mapped == "x" else w) for k in (1, -2)]
        each = jax.tree.map(lambda *results: jnp.stack(results), *map(one, points))
        return jax.vmap(one)(jnp.stack(points)), each

    jax.tree.map(assert_same_bits, *ranks.run(body, x, w))


def test_gradients_are_those_of_the_two_ops():
    ranks, (x, w, _) = ranks_of(2), factors(2, 3, 16, 24)
    probe = normal(1, (3, 24))

    def body(x, w, weight):
        def fused(x, w, weight):
            total = jx.matmul_all_reduce(x, w, ranks.ws)
            return total + sum(jx.matmul_all_reduce_norm(x, w, weight, ranks.ws))

        def apart(x, w, weight):
            total = jx.all_reduce(x @ w, ranks.ws)
            return total + sum(jx.all_reduce_norm(x @ w, weight, ranks.ws))

        dx, dw, dweight = zip(
            *(jax.vjp(f, x, w, weight)[1](probe) for f in (fused, apart)), strict=True
        )
        return [[jx.all_gather(d, ranks.ws) for d in pair] for pair in (dx, dw, dweight)]

    for got, want in ranks.run(body, x, w, weight=normal(2, 24)):
        assert want.any()
        assert_same_bits(got, want)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_global_arrays(kind):
    mesh = Mesh(mesh_of(2).devices, ("tp",), (kind,))
    x, w, parts = factors(2, 4, 16, 24)
    weight, residual = normal(1, 24), normal(2, (4, 24))
    x, w = put(np.hstack(x), mesh, P(None, "tp")), put(np.vstack(w), mesh, P("tp"))
    with jx.Workspace(mesh, "tp", timeout=30) as ws, jax.set_mesh(mesh):

        @jax.jit
        def program(x, w, shares):
            norm = functools.partial(jx.matmul_all_reduce_norm, x, w, weight, ws)
            scattered = norm(residual=shares, scatter_residual=True)
            return jx.matmul_all_reduce(x, w, ws), norm(residual=residual), scattered

        total, whole, scattered = program(x, w, put(residual, mesh, P("tp")))
        with pytest.raises(ValueError, match="2 ranks cannot share axis 1 equally"):
            jx.matmul_all_reduce(np.ones((1, 3), BF16), np.ones((3, 8), BF16), ws)
    assert_same_bits(total, add(*parts))
    assert_same_bits(whole.residual, add(add(*parts), residual))
    jax.tree.map(assert_same_bits, scattered, whole)
    assert scattered.residual.sharding.shard_shape((4, 24)) == (2, 24)


def test_the_reference():
    (x,), (w,), (part,) = factors(1, 3, 200, 24)
    assert_same_bits(jx.reference.matmul_all_reduce(x, w, ()), part)
    got = jx.reference.matmul_all_reduce_norm(x, w, w[0], (), bias=w[1])
    jax.tree.map(assert_same_bits, got, jx.reference.all_reduce_norm(part, w[0], (), bias=w[1]))


@pytest.mark.parametrize(
    ("x", "w", "error", "message"),
    [
        (np.ones((2, 8), BF16), np.ones((16, 8), BF16), ValueError, r"\[\.\.\., K\] and \[K, N\]"),
        (np.ones(8, BF16), np.ones(8, BF16), ValueError, r"w has shape \(8,\)"),
        (np.ones(8, BF16), np.ones((8, 8), F32), TypeError, "w has dtype float32: cast it to bf"),
        (np.ones(8, BF16), np.ones((8, 8), np.int8), TypeError, "w has dtype int8"),
    ],
)
def test_mistakes(x, w, error, message):
    ranks = ranks_of(2)
    with pytest.raises(error, match=message):
        ranks.run(functools.partial(jx.matmul_all_reduce, ws=ranks.ws), x=x, w=w)
