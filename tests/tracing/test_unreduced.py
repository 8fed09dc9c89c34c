"""Arrays typed as unreduced are summed once or refused, and reduced ones are ordinary."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import devices_of, put
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jax_ext as jx

X = np.arange(2 * 2 * 32, dtype=np.float32).reshape(2, 2, 32) % 7  # [dp, tp, hidden]
WEIGHT = np.linspace(1, 2, 32, dtype=np.float32)
ROWS, GATES = np.zeros((1, 1), np.int32), np.ones((1, 1), np.float32)


@pytest.fixture(scope="module")
def mesh():
    return Mesh(np.reshape(devices_of(4), (2, 2)), ("dp", "tp"), (AxisType.Explicit,) * 2)


@pytest.fixture(
    scope="module", params=["peer", pytest.param("xla", marks=pytest.mark.xla_collectives)]
)
def ws(request, mesh):
    with jx.Workspace(mesh, "tp", nbytes=1, timeout=20, transport=request.param) as ws:
        yield ws


def on_ranks(mesh, body, *specs, out_specs=P("dp")):  # noqa: B008
    """`body` gets `[1, hidden]` of X, and the arguments after it."""
    return jax.shard_map(
        lambda x, *rest: body(x[0], *rest),
        mesh=mesh,
        in_specs=(P("dp", "tp"), *specs),
        out_specs=out_specs,
    )


def unreduced(x, axes="tp"):
    return lax.pcast(x, axes, to="unreduced")


def test_an_unreduced_x_is_summed_once(mesh, ws):
    def body(x):
        x = unreduced(x)
        sums = [
            jx.all_reduce(x, ws),
            jx.all_reduce_norm(x, WEIGHT, ws).residual,
            jx.all_reduce_norm_quant(x, WEIGHT, ws, format="int8").residual,
            jx.moe_all_reduce_norm(x, ROWS, GATES, WEIGHT, ws, shared=x).residual / 2,
        ]
        assert not any(jax.typeof(total).manual_axis_type.unreduced for total in sums)
        return sums

    for got in jax.jit(on_ranks(mesh, body))(put(X, mesh, P("dp", "tp"))):
        np.testing.assert_array_equal(got, X.sum(1))


def test_an_unreduced_product_and_its_gradient(mesh, ws):
    def total(a, b):
        product = jnp.dot(a, b, out_sharding=P(unreduced={"tp"}))
        specs = {"in_specs": P(unreduced={"tp"}), "out_specs": P()}
        return jax.shard_map(lambda x: jx.all_reduce(x, ws), **specs)(product).sum()

    a, b = put(np.ones((2, 4), "f"), mesh, P(None, "tp")), put(np.ones((4, 3), "f"), mesh, P("tp"))
    with jax.set_mesh(mesh):
        value, slope = jax.jit(jax.value_and_grad(total))(a, b)
    assert (value.item(), np.asarray(slope).tolist()) == (24, [[3] * 4] * 2)


@pytest.mark.xla_collectives
def test_a_sum_stays_unreduced_over_other_axes(mesh, ws):
    def body(x):
        return lax.psum(jx.all_reduce(unreduced(x, ("dp", "tp")), ws), "dp").sum()

    f = jax.jit(jax.value_and_grad(on_ranks(mesh, body, out_specs=P())))
    with jax.set_mesh(mesh):
        value, slope = f(put(X, mesh, P("dp", "tp")))
    assert value == X.sum()
    np.testing.assert_array_equal(slope, np.ones_like(X))


@pytest.mark.xla_collectives
@pytest.mark.parametrize("axes", [("tp",), ("dp", "tp")])
def test_reduced_operands_have_the_same_results_and_gradients(mesh, ws, axes):
    def loss(x, weight, cast):
        weight = cast(weight)
        normed, residual = jx.all_reduce_norm(x, weight, ws, bias=weight)
        picked = jx.log_probs(weight[None], np.int32([3]), ws)
        return (normed * residual).sum(1) + picked + jx.all_reduce(weight, ws).sum()

    def run(cast):
        f = on_ranks(mesh, lambda x, weight: loss(x, weight, cast), P())
        with jax.set_mesh(mesh):
            arguments = put(X, mesh, P("dp", "tp")), put(WEIGHT, mesh, P())
            return jax.jit(jax.value_and_grad(lambda *a: f(*a).sum(), (0, 1)))(*arguments)

    got, want = run(lambda x: lax.pcast(x, axes, to="reduced")), run(lambda x: x)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), got, want)


KEY, ONE = np.uint32([1, 2]), np.ones((1, 32), np.float32)
REFUSED = {
    "x": lambda ws, u: jx.all_reduce_norm(u(ONE, "dp"), WEIGHT, ws),
    "weight": lambda ws, u: jx.all_reduce_norm(ONE, u(WEIGHT), ws),
    "residual": lambda ws, u: jx.all_reduce_norm(ONE, WEIGHT, ws, residual=u(ONE)),
    "bias": lambda ws, u: jx.all_reduce_norm(ONE, WEIGHT, ws, bias=u(WEIGHT)),
    "post_weight": lambda ws, u: jx.all_reduce_norm(ONE, WEIGHT, ws, post_weight=u(WEIGHT)),
    "x of all_gather": lambda ws, u: jx.all_gather(u(ONE), ws),
    "scale": lambda ws, u: jx.all_reduce_norm_quant(ONE, WEIGHT, ws, format="fp8", scale=u(1.0)),
    "gates": lambda ws, u: jx.moe_all_reduce_norm(ONE, ROWS, u(GATES), WEIGHT, ws),
    "rows": lambda ws, u: jx.moe_all_reduce_norm(ONE, u(ROWS), GATES, WEIGHT, ws),
    "logits of merge_logits": lambda ws, u: jx.merge_logits(u(ONE), ws),
    "logits of top_k": lambda ws, u: jx.top_k(u(ONE), 1, ws),
    "logits of log_probs": lambda ws, u: jx.log_probs(u(ONE, "dp"), [0], ws),
    "logits of sample": lambda ws, u: jx.sample(u(ONE), KEY, ws),
    "targets": lambda ws, u: jx.log_probs(ONE, u(ROWS[0]), ws),
    "temperature": lambda ws, u: jx.sample(ONE, KEY, ws, temperature=u(1.0)),
    "scores": lambda ws, u: jx.beam_step(ONE[None], u(GATES), ws),
    "cache": lambda ws, u: jx.copy_pages(u(ONE), [0], [0], dims="page dim"),
    "source_pages": lambda ws, u: jx.copy_pages(ONE, u(ROWS[0]), [0], dims="page dim"),
    "fragments": lambda ws, u: jx.merge_fragments(
        ONE[None, None], [u(ONE[None])], slots=[0], offsets=[0]
    ),
    "tables": lambda ws, u: jx.share_pages(u(ROWS[None])),
}


@pytest.mark.parametrize("name", REFUSED)
def test_any_other_unreduced_operand_is_refused(mesh, ws, name):
    def typed(value, axis="tp"):
        return unreduced(lax.pcast(jnp.asarray(value), axis, to="varying"), axis)

    f = jax.shard_map(lambda: REFUSED[name](ws, typed), mesh=mesh, in_specs=(), out_specs=P())
    with pytest.raises(TypeError, match=f"{name.split()[0]} is unreduced over"):
        jax.eval_shape(f)
