"""A chain under JAX's transformations, and its mistakes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from all_reduce_model import BF16, F16, F32, ranks_of
from helpers import assert_same_bits, devices_of
from jax import lax
from jax.sharding import PartitionSpec as P
from matmul_model import Call, Draw, assert_equal, expected, layer_call, on_each_rank, run, stacked

import jax_ext as jx

small_call = functools.partial(layer_call, rows=2, k=16, hidden=32, mlp=16)


def chain(ws, x, stages, residual):
    return jx.matmul_chain(x, stages, ws, residual=residual)


def test_pmap():
    case = on_each_rank(2, small_call)
    with jx.Workspace(devices_of(2), "tp", timeout=30) as ws:
        got = jax.pmap(functools.partial(chain, ws), "tp")(*stacked(case))
        jax.tree.map(assert_equal, jax.device_get(got), stacked(expected(case)))


def test_check_vma_types_a_ranks_own_results_as_varying_and_sums_as_replicated():
    ranks, case = ranks_of(2), on_each_rank(2, small_call)
    x, stages, _ = stacked(case)

    def body(x, stages, residual):
        qkv, residual = chain(ranks.ws, x, stages, residual)
        varying = [jax.typeof(y).manual_axis_type.varying for y in (*qkv, residual)]
        assert varying == [{"tp"}] * 3 + [set()]
        return tuple(y[None] for y in qkv), residual

    got = ranks.program(body, True, (P("tp"), P()))(x, stages, residual=case[0].residual)
    qkv, residuals = stacked(expected(case))
    jax.tree.map(assert_equal, jax.device_get(got), (qkv, residuals[0]))
    with pytest.raises(TypeError, match=r"residual varies over \('tp',\)"):
        ranks.run(functools.partial(chain, ranks.ws), *stacked(case))


def test_a_scan_over_stacked_layers_copies_no_weights():
    ranks = ranks_of(2)
    layers = [on_each_rank(2, functools.partial(small_call, k=32), seed) for seed in range(3)]
    case = [
        Call(calls[0].x, [call.stages[0] for call in calls], calls[0].residual)
        for calls in zip(*layers, strict=True)
    ]

    def scanned(x, stages, residual):
        stack = jnp.stack([stage.weight for stage in stages], 1)

        def layer(state, i):
            stage = jx.RowParallel(jx.Weight(stack, layer=i, layer_axis=1))
            return chain(ranks.ws, state[0], [stage], state[1]), None

        assert "dynamic_slice" not in str(jax.make_jaxpr(layer)((x, residual), 0))
        return lax.scan(layer, (x, residual), jnp.arange(3))[0]

    jax.tree.map(assert_equal, run(ranks, [case], op=scanned)[0], expected(case))


@pytest.mark.parametrize(
    ("mapped", "count", "calls"), [("x", 3, 1), ("residual", 2, 1), ("x", 33, 0), ("stages", 2, 0)]
)
def test_vmap(mapped, count, calls):
    ranks, case = ranks_of(2), on_each_rank(2, small_call)
    points = [
        [
            call._replace(**{mapped: getattr(other, mapped)})
            for call, other in zip(case, others, strict=True)
        ]
        for others in (on_each_rank(2, small_call, seed) for seed in range(count))
    ]
    batched = [
        calls[0]._replace(**{mapped: stacked([getattr(call, mapped) for call in calls])})
        for calls in zip(*points, strict=True)
    ]
    axes = tuple(0 if name == mapped else None for name in Call._fields)
    op = jax.vmap(functools.partial(chain, ranks.ws), axes)
    (got,) = run(ranks, [batched], calls=calls, op=op)
    jax.tree.map(assert_equal, got, stacked(map(expected, points)))


# With check_vma, JAX transposes a replicated input of a sharded matmul to a psum.
@pytest.mark.parametrize(
    "check_vma", [pytest.param(True, marks=pytest.mark.xla_collectives), False]
)
def test_derivatives_are_those_of_the_plain_program(check_vma):
    ranks, draw = ranks_of(2), Draw(0)
    own = [
        draw.normal(2, *shape, dtype=F16, deviation=0.25) for shape in [(3, 16), *[(16, 16)] * 3]
    ]
    codes, scale = draw.integers(2, 16, 16, dtype=np.int8), draw.normal(2, 16, dtype=F32)
    common = {"norm_weight": draw.normal(16, dtype=F16), "residual": draw.normal(3, 16, dtype=F32)}

    def fused(codes, x, out, gate, up, scale, norm_weight, residual):
        stages = [jx.RowParallel(out, norm=jx.Norm(norm_weight)), jx.Gated(gate, up)]
        stages.append(jx.RowParallel(jx.Weight(codes, scale=scale)))
        y, residual = chain(ranks.ws, x, stages, residual)
        return (y * residual).sum() / 64

    def plain(codes, x, out, gate, up, scale, norm_weight, residual):
        dot = functools.partial(jnp.dot, preferred_element_type=F32)
        y, residual = jx.all_reduce_norm(x @ out, norm_weight, ranks.ws, residual=residual)
        y = (jax.nn.silu(dot(y, gate)) * dot(y, up)).astype(F16)
        residual += jx.all_reduce((dot(y, codes.astype(F16)) * scale).astype(F16), ranks.ws)
        return (residual.astype(F16) * residual).sum() / 64

    def body(*own, norm_weight, residual):
        pair = [jax.grad(f, range(1, 8))(*own, norm_weight, residual) for f in (fused, plain)]
        return jax.tree.map(lambda d: jx.all_gather(d, ranks.ws), pair)

    got, want = jax.device_get(ranks.program(body, check_vma)(codes, *own, scale, **common))
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype) and theirs.any()
        np.testing.assert_allclose(ours, theirs, atol=2**-9 * abs(theirs).max())


@pytest.mark.xla_collectives
def test_the_transport_xla_is_the_reference():
    case = on_each_rank(2, small_call)
    (got,) = run(ranks_of(2, transport="xla"), [case], calls=0)
    jax.tree.map(assert_equal, got, expected(case))


@pytest.mark.parametrize("shape", [(16,), (2, 1, 16), (0, 16)])
def test_leading_axes_are_kept(shape):
    ranks, w = ranks_of(1), np.ones((16, 16), BF16)
    stages = [jx.RowParallel(w), jx.ColumnParallel(jx.Weight(w.reshape(16, 2, 8)))]
    program = ranks.program(lambda x: chain(ranks.ws, x, stages, x), check_vma=False)
    (y,), h = program(x=np.ones(shape, BF16))
    assert_same_bits(h, np.full(shape, 17, BF16))
    assert_same_bits(y, np.full((*shape[:-1], 2, 8), 272, BF16))


W, STACK = np.ones((8, 8), BF16), np.ones((3, 8, 8), BF16)


def row(array, **options):
    return [jx.RowParallel(jx.Weight(array, **options))]


def normed(weight, **options):
    return [jx.RowParallel(W, norm=jx.Norm(weight, **options))]


@pytest.mark.parametrize(
    ("stages", "error", "message"),
    [
        ([], TypeError, "a list of one or more stages"),
        (jx.RowParallel(W), TypeError, "a list of one or more stages"),
        ([W], TypeError, r"stages\[0\] is .* pass a RowParallel"),
        ([jx.RowParallel(None)], TypeError, "w is None"),
        ([jx.RowParallel(STACK)], ValueError, "unless a jx.Weight describes w"),
        ([jx.RowParallel(W.astype(np.int8))], TypeError, "In a jx.Weight it may also be int8"),
        (row(W.astype(F16)), TypeError, "dtype float16: cast it to bfloat16"),
        (row(W, contract=2), ValueError, "contract has 2, but there are only 2 axes"),
        (row(W, contract=(0, 1)), ValueError, "leave one for the output"),
        (row(STACK, contract=(1, 1)), ValueError, "each once"),
        (row(STACK, layer=3), ValueError, "layer is 3, but the stack has 3 layers"),
        (row(STACK, layer=0.5), TypeError, "layer has dtype float32"),
        (row(STACK, layer=np.arange(2)), ValueError, "pass a scalar"),
        (row(STACK, layer=0, layer_axis=3), ValueError, "layer_axis has 3"),
        (row(STACK, index=3), ValueError, "index has 3, for an axis of 3"),
        (row(STACK, index=np.s_[..., 0]), TypeError, "pass Python ints and slices"),
        (row(W, index=(0, 0, 0)), ValueError, "3 entries, for 2 axes"),
        (row(W, scale=W), ValueError, r"scale has shape \(8, 8\): it must be a scalar, or \(8,\)"),
        (row(W, bias=np.ones(8, np.int32)), TypeError, "bias has dtype int32"),
        ([jx.Gated(W, W, activation="tanh")], ValueError, "activation='tanh'"),
        ([jx.Gated(W, W[:, :4])], ValueError, "a gate and an up of different outputs"),
        ([jx.Gated(W, W), jx.RowParallel(W[:4])], ValueError, "its input has 8 columns"),
        ([jx.RowParallel(W), jx.RowParallel(W[:, :4])], ValueError, "the residual that"),
        ([jx.ColumnParallel()], ValueError, "A stage needs a weight"),
        ([jx.ColumnParallel(W, W), jx.RowParallel(W)], ValueError, "only the last may have"),
        ([jx.ColumnParallel(W, dtype=F16)], TypeError, "pass float32, or leave it out"),
        ([jx.Gated(W, W)], ValueError, "residual is given, but no stage is RowParallel"),
        ([jx.RowParallel(W[:, :4])], ValueError, r"residual has shape \(8, 8\)"),
        ([jx.RowParallel(W, norm=W[0])], TypeError, "pass a jx.Norm"),
        (normed(W), ValueError, r"weight has shape \(8, 8\): it must be \(8,\)"),
        (normed(W, norm_bias=W[:2], layer=0), ValueError, r"norm_bias has shape \(2, 8\)"),
        (normed(W[0], norm="batch"), ValueError, "norm='batch'"),
    ],
)
def test_mistakes(stages, error, message):
    ranks = ranks_of(2)
    with pytest.raises(error, match=message):
        ranks.run(lambda x: chain(ranks.ws, x, stages, x), x=W)
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda x: jx.reference.matmul_chain(x, stages, (), residual=x), W)


def test_a_slice_with_a_step_is_refused():
    with pytest.raises(ValueError, match="a step of 1"):
        jx.Weight(W, index=np.s_[:, ::2])


def test_matmul_all_reduce_norm_needs_its_weight_and_takes_one_bias():
    ranks = ranks_of(2)
    with pytest.raises(TypeError, match="weight is None"):
        ranks.run(lambda x: jx.matmul_all_reduce_norm(x, x, None, ranks.ws), x=W)
    w = jx.Weight(W, bias=W[0])
    with pytest.raises(ValueError, match="pass only one"):
        ranks.run(lambda x: jx.matmul_all_reduce_norm(x, w, x[0], ranks.ws, bias=x[0]), x=W)
