"""The rules of analysis/soundness.py, and the meshes on which the rewrite may act."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import mesh_of, put
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import PartitionSpec as P
from rewrite_model import BF16, F32, assert_close, census, mesh_with, rms, wide, workspace

import jax_ext as jx
from jax_ext._rewrite import pipeline
from jax_ext._rewrite.edits import chain
from jax_ext._rewrite.passes.prove_uniform import prove_uniform

F16 = jnp.float16


def rewritten(function, args, mesh):
    """The results, and our calls."""
    compiled = jx.jit(function, workspace(mesh)).lower(*args).compile()
    return compiled(*args), census(compiled)


def from_callback(own):
    return jax.pure_callback(np.copy, jax.ShapeDtypeStruct(own.shape, own.dtype), own)


def from_a_loop(own):
    turns = from_callback(lax.axis_index("tp"))
    return lax.fori_loop(0, turns, lambda _, x: x + 1, jnp.ones(own.shape))


# Each gives a value that differs by rank, and that JAX does not type so.
DIFFERING = {
    "callback": (from_callback, True),
    "trip count": (from_a_loop, True),
    "branch": (lambda x: lax.cond(x[0] > 0, lambda: jnp.ones(8), lambda: jnp.full(8, 2.0)), False),
    "argument": (lambda own: own, False),
    "index": (lambda own: jnp.arange(8.0) + lax.axis_index("tp"), False),
}
USES = {
    "scale": lambda s, own: rms(s * own + 1, 1),
    "bias": lambda s, own: rms(s + own, 1),
    "residual": lambda s, own: rms(s + own * jnp.arange(4.0)[:, None], 1),
    "norm weight": lambda s, own: rms(s, own),
    "carry": lambda s, own: lax.scan(
        lambda h, _: (lax.psum(rms(h, 1) * own, "tp"), rms(h, 1)), s * own, length=2
    )[1][0],
}


@pytest.mark.xla_collectives
@pytest.mark.parametrize(
    ("source", "use"),
    sorted({(s, "scale") for s in DIFFERING} | {("argument", use) for use in USES})
    + [("callback", use) for use in ("bias", "norm weight")],
)
def test_what_differs_by_rank_is_not_taken_to_be_the_same(source, use):
    (differing, check_vma), ws = DIFFERING[source], jx.Workspace(mesh_of(4), "tp", one_shot_bytes=0)

    @jax.shard_map(mesh=mesh_of(4), in_specs=P("tp"), out_specs=P("tp"), check_vma=check_vma)
    def function(x, own):
        return USES[use](lax.psum(x, "tp"), differing(own[0]))

    x, own = np.random.default_rng(0).standard_normal((2, 16, 8), np.float32)
    own = own[:4] * np.array([[1], [-1], [1], [-1]], np.float32) * np.sign(own[:4, :1])
    with ws:
        compiled = jx.jit(function, ws).lower(x, own).compile()
        assert_close(compiled(x, own), jax.jit(function)(x, own))
    assert "all-reduce" not in census(compiled)
    # Where each rank norms all rows, the numbers alone would not show a fused operand.
    if use == "norm weight":
        assert " multiply(" in compiled.as_text()
    elif use != "carry":
        assert census(compiled) == {"all_reduce": 1}


@pytest.mark.cpu_only
def test_a_callback_may_differ_by_rank_though_its_arguments_do_not():
    mesh, tickets = mesh_of(4), itertools.count(1)

    @jax.shard_map(mesh=mesh, in_specs=P("tp"), out_specs=P("tp"))
    def function(x):
        own = jax.pure_callback(lambda: np.float32(next(tickets)), jax.ShapeDtypeStruct((), F32))
        h = lax.psum(x, "tp") * own + 1
        return h, rms(h, 1)

    (h, _), _ = rewritten(function, (np.ones((4, 8), "f"),), mesh)
    assert sorted(h.tolist()) == [[total] * 8 for total in (5, 9, 13, 17)]


def test_what_is_proved_the_same_is_fused_without_check_vma():
    mesh = mesh_with()

    @jax.shard_map(mesh=mesh, in_specs=(P("tp"), P()), out_specs=P(), check_vma=False)
    def function(x, scale):
        return rms(lax.psum(x, "tp") * jnp.exp(scale) + 1, scale)

    got, calls = rewritten(function, (np.ones((2, 8), "f"), np.full(8, 2, "f")), mesh)
    assert calls == {"all_reduce_norm": 1}
    np.testing.assert_allclose(got, 2, rtol=1e-3)


def test_without_the_proof_nothing_is_fused(monkeypatch):
    monkeypatch.setattr(
        pipeline, "PASSES", [run for run in pipeline.PASSES if run is not prove_uniform]
    )
    mesh = mesh_with()
    args = put(np.ones((1, 2), "f"), mesh, P(None, "tp")), put(np.ones((2, 8), "f"), mesh, P("tp"))
    _, calls = rewritten(lambda x, w, r: rms(x @ w + r, 1), (*args, np.ones((1, 8), "f")), mesh)
    assert calls == {"all_reduce": 1}


@pytest.mark.filterwarnings("ignore:jx.jit found nothing")
@pytest.mark.parametrize("control", ["cond", "while"])
@pytest.mark.parametrize("is_in_step", [False, True])
def test_a_matmul_waits_for_no_rank_that_may_not_come(control, is_in_step, monkeypatch):
    monkeypatch.setattr(chain, "why_not_faster", lambda *_, **__: None)
    mesh = mesh_of(2)

    @jax.shard_map(mesh=mesh, in_specs=(P("tp"), P("tp"), P()), out_specs=P("tp"), check_vma=False)
    def function(x, w, one):
        turns = one if is_in_step else lax.axis_index("tp")
        if control == "cond":
            return lax.cond(turns > 0, lambda x: x @ w, lambda x: x, x)
        return lax.fori_loop(0, turns, lambda _, x: x @ w, x)

    args = np.ones((2, 64), BF16), np.ones((128, 64), BF16), 1
    with jx.Workspace(mesh, "tp", timeout=2, nbytes=2 << 20) as ws:
        compiled = jx.jit(function, ws).lower(*args).compile()
        assert np.asarray(compiled(*args))[:, 0].tolist() == [64 if is_in_step else 1, 64]
    assert census(compiled) == ({"matmul_chain": 1} if is_in_step else {})


def test_weights_that_fit_float16_only_once_scaled():
    def function(x, w, scale):
        return x @ (w * scale).astype(F16)

    mesh = mesh_with()
    x = put(np.ones((2, 128), F16), mesh, P(None, "tp"))
    w, scale = put(np.full((128, 64), 2**20, "f"), mesh, P("tp")), np.full(64, 2**-20, "f")
    got, calls = rewritten(function, (x, w, scale), mesh)
    assert (got.tolist(), calls) == ([[128] * 64] * 2, {"all_reduce": 1})


def summing(partials, dtype, mesh):
    """`x` and `w` whose matmul has these partial sums in each of 2 x 8 elements."""
    x = put(np.tile(np.array(partials, dtype), (2, 1)), mesh, P(None, "tp"))
    return x, put(np.ones((len(partials), 8), dtype), mesh, P("tp"))


def rows(value, dtype):
    return np.full((2, 8), value, dtype)


# The dtype, the partial sums, a function of two such sums and `a` and `b`, those, and its value.
EXACT = {
    "two residuals": (
        F16,
        [-2e4, -2e4],
        lambda s, t, a, b: s + a + b,
        rows(4e4, F16),
        rows(4e4, F16),
        4e4,
    ),
    "residual, then bias": (
        F16,
        [2e4, 2e4],
        lambda s, t, a, b: s + a + b,
        rows(-4e4, F16),
        np.full(8, 4e4, F16),
        4e4,
    ),
    "two biases": (
        F16,
        [-2e4, -2e4],
        lambda s, t, a, b: s + a + b,
        *[np.full(8, 4e4, F16)] * 2,
        4e4,
    ),
    "float32 residuals": (
        F32,
        [-5e7, -5e7],
        lambda s, t, a, b: s + a + b,
        rows(1e8, F32),
        rows(1, F32),
        1,
    ),
    "float32 bias": (
        BF16,
        [0.5, 0.5],
        lambda s, t, a, b: (wide(s) + a + b).astype(BF16),
        np.full(8, 512, F32),
        rows(-512, F32),
        1,
    ),
    "scale": (
        BF16,
        [256, -255],
        lambda s, t, a, b: s * a + b,
        rows(1 + 2**-7, BF16),
        rows(0, BF16),
        1 + 2**-7,
    ),
    "float16 scale": (
        F16,
        [4e4, -4e4 + 32],
        lambda s, t, a, b: s * a + b,
        rows(4, F16),
        rows(0, F16),
        128,
    ),
    "joined sums": (
        BF16,
        [-128, -128],
        lambda s, t, a, b: a + s + t * b,
        rows(256, BF16),
        rows(-(2**-9), BF16),
        0.5,
    ),
    "float16 joined sums": (F16, [2e4, 2e4], lambda s, t, a, b: a + s + t, rows(-4e4, F16), 0, 4e4),
}


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("name", EXACT)
def test_nothing_overflows_or_cancels_that_did_not(name, normed):
    (dtype, partials, epilogue, a, b, want), mesh = EXACT[name], mesh_with()

    def function(x, w, v, a, b):
        h = epilogue(x @ w, x @ v, a, b)
        return h, rms(h, 1) if normed else None

    x, w = summing(partials, dtype, mesh)
    (h, y), calls = rewritten(function, (x, w, w, a, b), mesh)
    assert h.tolist() == rows(want, h.dtype).tolist()
    assert [name.endswith("_norm") for name in calls] == [normed]
    assert y is None or np.isfinite(y).all()


def test_a_float32_sum_is_normed_before_it_is_narrowed():
    def function(x, w, residual):
        h = wide(x @ w) + wide(residual)
        return rms(h, 1).astype(F16), h.astype(F16)

    mesh = mesh_with()
    (y, _), calls = rewritten(function, (*summing([2e3, 2e3], F16, mesh), rows(64e3, F16)), mesh)
    assert (y.tolist(), sum(calls.values())) == (rows(1, F16).tolist(), 1)


STEPS = {
    "residual": lambda h, big, small, own: h + big.astype(h.dtype),
    "bias": lambda h, big, small, own: h + big[0].astype(h.dtype),
    "scale": lambda h, big, small, own: h * small,
    "own scale": lambda h, big, small, own: h * own,
    "own bias": lambda h, big, small, own: h + 1024 * own,
    "widen": lambda h, big, small, own: wide(h),
    "narrow": lambda h, big, small, own: h.astype(F16),
}


@settings(max_examples=30)
@given(
    steps=st.lists(st.sampled_from(list(STEPS)), min_size=2, max_size=4),
    check_vma=st.booleans(),
    seed=st.integers(0, 99),
)
def test_float16_near_its_limit_with_scales_that_differ_by_rank(steps, check_vma, seed):
    """The numbers are multiples of 1,024, so each step is exact unless it overflows."""
    mesh, random = mesh_of(2), np.random.default_rng(seed)
    x = 1024 * random.integers(-31, 32, (2, 64, 2)).astype(F16)
    big = 1024 * random.integers(-63, 64, (len(steps), 64, 2)).astype(F16)
    small, own = random.choice(np.array([-1, 0.5, 2], F16), 2), np.array([[1, -2], [2, 1]], F16)

    def body(total, big, small, own):
        for step, addend in zip(steps, big, strict=True):
            total = STEPS[step](total, addend, small, own)
        return total.astype(F16), rms(total, 1).astype(F16)

    specs = P("tp"), P(), P(), P("tp")

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=P("tp"), check_vma=check_vma)
    def function(x, big, small, own):
        own = from_callback(own[0]) if jax.default_backend() == "cpu" else own[0]
        return body(lax.psum(x[0], "tp"), big, small, own)

    got, calls = rewritten(function, (x, big, small, own), mesh)
    assert "all_reduce" in " ".join(calls)
    each = [jax.jit(body)(x[0] + x[1], big, small, own[rank]) for rank in range(2)]
    for ours, want in zip(got, map(np.concatenate, zip(*each, strict=True)), strict=True):
        finite = np.isfinite(want).all(-1)
        np.testing.assert_allclose(np.asarray(ours)[finite], want[finite], rtol=2e-3, atol=1e-4)


@settings(max_examples=15)
@given(
    steps=st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=3),
    quantised=st.booleans(),
    seed=st.integers(0, 99),
)
def test_float16_matmuls_near_their_limit(steps, quantised, seed):
    """The same between a row-parallel matmul and a column-parallel one, which a chain may fuse."""
    mesh, random = mesh_of(2), np.random.default_rng(seed)
    x = 1024 * random.integers(-31, 32, (16, 2 * 64)).astype(F16)
    down = np.concatenate([np.eye(64, dtype=np.int8 if quantised else F16)] * 2)
    up = random.integers(-2, 3, (64, 2 * 64)).astype(F16)
    # Only a few columns overflow, or else no row would be finite.
    big = 1024 * random.integers(-63, 64, (len(steps), 16, 64)) * (np.arange(64) < 2)
    small = random.choice(np.array([-1, 0.5], F16), 64)
    own = random.choice(np.array([-1, 1], F16), (2, 64))

    def body(total, up, big, small, own):
        for step, addend in zip(steps, big, strict=True):
            total = STEPS[step](total, addend, small, own)
        return total.astype(F16), rms(total, small).astype(F16) @ up

    specs = P(None, "tp"), P("tp"), P(None, "tp"), P(), P(), P("tp")

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=P("tp"), check_vma=False)
    def function(x, down, up, big, small, own):
        return body(lax.psum(x @ down.astype(F16), "tp"), up, big, small, own[0])

    got, calls = rewritten(function, (x, down, up, big.astype(F16), small, own), mesh)
    assert set(calls) & {"matmul_chain", "all_reduce", "all_reduce_norm"}
    total, ups = x[:, :64] + x[:, 64:], np.split(up, 2, axis=1)
    each = [jax.jit(body)(total, ups[i], big.astype(F16), small, own[i]) for i in range(2)]
    for ours, want in zip(got, map(np.concatenate, zip(*each, strict=True)), strict=True):
        finite = np.isfinite(want).all(-1)
        np.testing.assert_allclose(np.asarray(ours)[finite], want[finite], rtol=2e-3, atol=0.03)


@pytest.mark.xla_collectives
@pytest.mark.parametrize("shape", [(2, 2), (1, 4)])
def test_a_mesh_whose_axes_have_other_sizes(shape):
    mesh, ws = mesh_of(shape, ("tp", "ep")), workspace(mesh_of((4, 1), ("tp", "ep")), ("tp", "ep"))

    @jax.shard_map(mesh=mesh, in_specs=P("tp"), out_specs=P())
    def function(x):
        return lax.psum(x, "tp"), lax.psum(lax.pcast(x, "ep", to="varying"), ("tp", "ep"))

    x = np.ones((shape[0], 4), "f")
    compiled = jx.jit(function, ws).lower(x).compile()
    assert [int(total[0, 0]) for total in compiled(x)] == [shape[0], 4]
    assert census(compiled)["all_reduce"] == 1


@pytest.mark.xla_collectives
@pytest.mark.filterwarnings("ignore:jx.jit found nothing")
@pytest.mark.parametrize("axes", [("tp",), ("tp", "ep")])
@pytest.mark.parametrize("arguments_on", [(4, 1), (2, 2)])
def test_a_sum_over_part_of_the_workspace_s_group_is_left_to_xla(arguments_on, axes):
    names = "tp", "ep"

    @jax.shard_map(mesh=mesh_of((2, 2), names), in_specs=P("tp"), out_specs=P())
    def function(x):
        return lax.psum(x, "tp")

    x = put(np.array([[1], [2]], "f"), mesh_of(arguments_on, names), P())
    compiled = jx.jit(function, workspace(mesh_of((4, 1), names), axes)).lower(x).compile()
    assert (compiled(x).tolist(), census(compiled)) == ([[3]], {"all-reduce": 1})


@pytest.mark.xla_collectives
def test_an_argmax_on_a_mesh_whose_axes_have_other_sizes():
    names = "tp", "ep"
    logits = put(np.eye(4, 8, dtype="f"), mesh_of((2, 2), names), P("ep", "tp"))
    step = jx.jit(lambda x: x.argmax(-1), workspace(mesh_of((4, 1), names), names))
    assert step(logits).tolist() == [0, 1, 2, 3]


@pytest.mark.xla_collectives
@pytest.mark.filterwarnings("ignore:.*with mesh")
@pytest.mark.parametrize("order", [[0, 1], [3, 2, 1, 0]])
def test_arguments_on_other_devices_than_the_context_s(order):
    mesh = mesh_of(4)
    x = put(np.ones((4, 16), "f"), mesh_of(len(order), order=order), P(None, "tp"))
    with mesh:
        assert jx.jit(lambda x: x.sum(-1), workspace(mesh))(x).tolist() == [16] * 4
