import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from all_reduce_model import F32, normal, ranks_of
from helpers import devices_of, on_split_gpu, put
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P

import jax_ext as jx

SIZE, SHAPE = 2, (3, 64)
ARRAYS = {
    "weight": normal(1, 64, F32),
    "residual": normal(2, SHAPE, F32),
    "bias": normal(3, 64, F32),
    "norm_bias": normal(4, 64, F32),
}
X, PROBES = normal(0, (SIZE, *SHAPE), F32), normal(5, (2, *SHAPE), F32)


def assert_close(got, want):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-5), got, want)


def score(results):
    return sum((result * probe).sum() for result, probe in zip(results, PROBES, strict=True))


def one_device(norm):
    return lambda x, arrays: jx.reference.all_reduce_norm(
        x.sum(0), axis_name=(), norm=norm, **arrays
    )


def mapped(op, check_vma):
    specs = {"in_specs": (P("tp"), P()), "out_specs": P()}
    return jax.shard_map(
        lambda x, arrays: op(x[0], **arrays), mesh=ranks_of(SIZE).mesh, check_vma=check_vma, **specs
    )


def placed(x, arrays):
    mesh = ranks_of(SIZE).mesh
    return put(x, mesh, P("tp")), put(arrays, mesh, P())


@pytest.mark.xla_collectives
@pytest.mark.parametrize("check_vma", [True, False])
def test_the_gradient_of_a_replicated_factor(check_vma):
    loss = mapped(lambda x, w: jx.all_reduce(x * w, ranks_of(2).ws).sum(), check_vma)
    x = np.array([[1] * 4, [2] * 4], F32)
    value, (dx, dw) = jax.jit(jax.value_and_grad(loss, (0, 1)))(*placed(x, {"w": F32(2)}))
    assert (value, dw["w"], dx.tolist()) == (24, 12, [[2] * 4] * 2)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("norm", ["rms", "layer"])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "remat"])
def test_reverse_mode(check_vma, norm, wrap):
    op = wrap(functools.partial(jx.all_reduce_norm, ws=ranks_of(SIZE).ws, norm=norm))
    # Unchecked, shard_map itself sums the cotangents of replicated arguments with psum.
    argnums = 0 if on_split_gpu() and not check_vma else (0, 1)

    def gradient(f):
        return jax.jit(jax.grad(lambda *arguments: score(f(*arguments)), argnums))

    got = gradient(mapped(op, check_vma))(*placed(X, ARRAYS))
    assert_close(got, gradient(one_device(norm))(X, ARRAYS))


@pytest.mark.parametrize("check_vma", [True, False])
def test_forward_mode(check_vma):
    op = mapped(functools.partial(jx.all_reduce_norm, ws=ranks_of(SIZE).ws), check_vma)
    tangents = jax.tree.map(np.cos, (X, ARRAYS))
    got = jax.jit(functools.partial(jax.jvp, op))(placed(X, ARRAYS), placed(*tangents))
    assert_close(got, jax.jit(functools.partial(jax.jvp, one_device("rms")))((X, ARRAYS), tangents))


def test_second_derivatives():
    def curvature(f, x, arrays):
        slope = jax.grad(lambda x: score(f(x, arrays)))
        return jax.jvp(slope, (x,), (jnp.cos(x),))[1]

    op = mapped(functools.partial(jx.all_reduce_norm, ws=ranks_of(SIZE).ws), True)
    curvature = jax.jit(curvature, static_argnums=0)
    assert_close(curvature(op, *placed(X, ARRAYS)), curvature(one_device("rms"), X, ARRAYS))


def test_under_pmap_every_rank_s_loss_counts_as_with_psum():
    devices = devices_of(SIZE)
    with jx.Workspace(devices, "tp") as ws:
        slope = jax.grad(lambda x: score(jx.all_reduce_norm(x, ws=ws, **ARRAYS)))
        got = jax.pmap(slope, "tp", devices=devices)(X)
    assert_close(got, SIZE * jax.jit(jax.grad(lambda x: score(one_device("rms")(x, ARRAYS))))(X))


@pytest.mark.parametrize(("check_vma", "exchanges"), [(True, 1), (False, 2)])
def test_the_backward_pass_uses_our_kernels(check_vma, exchanges):
    op = mapped(functools.partial(jx.all_reduce_norm, ws=ranks_of(SIZE).ws), check_vma)
    slope = jax.jit(jax.grad(lambda x, arrays: score(op(x, arrays))))
    text = slope.lower(*placed(X, ARRAYS)).as_text()
    assert text.count("custom_call @jax_ext_") == exchanges
    assert "stablehlo.all_" not in text


POLICIES = jax.checkpoint_policies


@pytest.mark.parametrize(
    ("policy", "calls", "saved"),
    [
        (POLICIES.save_only_these_names("normed", "residual"), 1, 2),
        (POLICIES.save_only_these_names("something else"), 2, 0),
        (None, 2, 0),
    ],
    ids=["both", "neither", "no policy"],
)
@pytest.mark.parametrize("inside", [True, False], ids=["inside", "outside"])
def test_remat_reduces_again_only_for_what_it_may_not_save(policy, calls, saved, inside):
    op = functools.partial(jx.all_reduce_norm, ws=ranks_of(SIZE).ws)

    def layer(op):
        def named(*arguments, **arrays):
            normed, residual = op(*arguments, **arrays)
            return jnp.sin(checkpoint_name(normed, "normed")), checkpoint_name(residual, "residual")

        return named

    remat = functools.partial(jax.checkpoint, policy=policy)
    f = mapped(remat(layer(op)), True) if inside else remat(layer(mapped(op, True)))

    def gradient(f):
        return jax.jit(jax.value_and_grad(lambda *arguments: score(f(*arguments)), (0, 1)))

    arguments = placed(X, ARRAYS)
    assert gradient(f).lower(*arguments).as_text().count("custom_call @jax_ext_") == calls
    kept = jax.tree.leaves(jax.eval_shape(lambda *a: jax.vjp(f, *a)[1], *arguments))
    # Where the call is run again, its operand `residual` has this shape too.
    assert sum(x.shape == SHAPE for x in kept) == saved + calls - 1
    assert_close(gradient(f)(*arguments), gradient(layer(one_device("rms")))(X, ARRAYS))


def test_the_other_ops_say_that_they_are_not_differentiable():
    ws, rows = ranks_of(SIZE).ws, np.zeros((3, 1), np.int32)
    ops = {
        "all_reduce_norm_quant": lambda x, w: jx.all_reduce_norm_quant(x, w, ws, format="fp8"),
        "moe_all_reduce_norm": lambda x, w: jx.moe_all_reduce_norm(x, rows, x[:, :1], w, ws),
    }
    for name, op in ops.items():
        loss = mapped(lambda x, w, op=op: op(x, w).residual.sum(), True)
        with pytest.raises(TypeError, match=f"{name} is not differentiable"):
            jax.jit(jax.grad(loss))(*placed(X, {"w": ARRAYS["weight"]}))
