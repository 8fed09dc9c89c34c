"""Matmuls that become stages of `matmul_chain`, and those that are left to XLA."""

import re

import jax
import jax.numpy as jnp
import layer_styles
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from layer_styles import STYLES, model
from rewrite_model import (
    BF16,
    F32,
    array,
    assert_close,
    check,
    check_decoder,
    mesh_with,
    rms,
    workspace,
)

import jax_ext as jx

D, F, COLUMNS = 64, 128, P(None, "tp")


def explained(make, mesh):
    with jax.set_mesh(mesh):
        function, args = make(mesh)
        return jx.jit(function, workspace(mesh)).explain(*args)


def matmuls_left(make, mesh):
    """Whether the rewritten program has a matmul of XLA's, or copies a layer's matrix."""
    with jax.set_mesh(mesh):
        function, args = make(mesh)
        text = jx.jit(function, workspace(mesh)).lower(*args).as_text()
    sliced = re.findall(r"(?:slice|transpose) .*-> tensor<([\dx]+)x[a-z]", text)
    return "dot_general" in text or any(np.prod([*map(int, s.split("x"))]) > 4000 for s in sliced)


def chains(style, loop="unrolled", shape=(1, 2), **options):
    def make(mesh):
        return model(mesh, style, loop, **options)

    mesh = mesh_with(shape=shape)
    assert not matmuls_left(make, mesh), explained(make, mesh)
    return check(make, mesh)


@pytest.mark.parametrize("style", STYLES)
def test_one_call_between_two_attentions(style, however_small):
    assert chains(style) == {"matmul_chain": 3}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.usefixtures("not_unrolled")
def test_one_call_in_each_iteration_of_a_scan(style, however_small):
    """The first layer's norm, q, k and v are before the loop."""
    assert chains(style, "scan", layers=3) == {"all_reduce_norm": 1, "matmul_chain": 2}


@pytest.mark.parametrize("loop", ["scan on axis 1", "reverse", "indexed"])
@pytest.mark.parametrize("style", ["heads", "int8"])
@pytest.mark.usefixtures("not_unrolled")
def test_other_loops_over_a_stack(style, loop, however_small):
    assert chains(style, loop, layers=3) == {"all_reduce_norm": 1, "matmul_chain": 2}


@pytest.mark.parametrize("loop", ["scan", "reverse"])
def test_an_unrolled_scan_gives_the_same_results(loop, however_small):
    assert chains("int8", loop, layers=3) == {"all_reduce_norm": 1, "matmul_chain": 4}


def test_static_slices_of_a_stack(however_small):
    assert chains("gemma", "static slices") == {"matmul_chain": 3}


@pytest.mark.parametrize(("loop", "norms"), [("unrolled", 0), ("scan", 1)])
@pytest.mark.usefixtures("not_unrolled")
def test_a_workspace_of_one_rank(loop, norms, however_small):
    found = chains("int8", loop, (1, 1))
    assert (found["matmul_chain"], found.get("all_reduce_norm", 0)) == (3 - norms, norms)


def test_a_workspace_of_one_rank_leaves_the_rows_sharded(however_small):
    def make(mesh):
        return model(mesh, "plain", rows=4, batch="dp")

    with jax.set_mesh(mesh := mesh_with(shape=(2, 1))):
        function, args = make(mesh)
        results = jx.jit(function, workspace(mesh))(*args)
    assert [result.sharding.shard_shape(result.shape) for result in results] == [(2, D)] * 2
    assert "all-gather" not in check(make, mesh)


def test_a_column_parallel_matmul_of_another_s_result(however_small):
    """Each rank has a low-rank pair of its own, so nothing is summed between the two."""

    def make(mesh):
        specs = P(), COLUMNS, COLUMNS
        args = [
            array(mesh, *each, BF16)
            for each in zip([(4, D), (D, F), (F // 2, F)], specs, strict=True)
        ]
        pair = jax.shard_map(
            lambda x, a, b: x @ a @ b, mesh=mesh, in_specs=specs, out_specs=COLUMNS
        )
        return pair, args

    with jax.set_mesh(mesh := mesh_with()):
        function, args = make(mesh)
        assert_close(jx.jit(function, workspace(mesh))(*args), jax.jit(function)(*args))
    assert not matmuls_left(make, mesh)


@pytest.mark.parametrize("style", ["plain", "manual"])
@pytest.mark.usefixtures("not_unrolled")
def test_rows_that_are_sharded_over_another_axis(style, however_small):
    assert chains(style, "scan", (2, 2), rows=128, batch="dp")["matmul_chain"] == 2


@pytest.mark.parametrize("rows", [1, 64])
def test_float16(rows, however_small):
    assert chains("plain", rows=rows, dtype=jnp.float16) == {"matmul_chain": 3}


@pytest.mark.parametrize("style", ["auto", "explicit", "manual"])
@pytest.mark.parametrize("options", [{}, {"loop": "scan", "bias": True, "shard_norms": True}])
def test_each_kind_of_mesh_axis(style, options):
    assert check_decoder(style, (2, 2), dtype=BF16, **options)["matmul_chain"] <= 2


def test_explain_gives_each_matmul_s_part():
    text = explained(lambda mesh: model(mesh, "plain"), mesh_with())
    for part in (
        "matmul_all_reduce_norm, with its residual and RMS norm",
        "a gate or up projection with silu",
        "a column-parallel matmul",
    ):
        assert f"a matmul became {part}, in matmul_chain of 4 stages" in text
    assert "it has nothing to fuse with, and XLA's matmul alone is as fast" in text


def _column(function, x=(4, D), w=(D, F), spec=COLUMNS, dtype=BF16):
    return lambda mesh: (function, (array(mesh, x, P(), dtype), array(mesh, w, spec, dtype)))


LEFT = {
    "it has 65 rows, and the kernel takes 1 to 64": _column(jnp.matmul, x=(65, D)),
    "it is in float32": _column(jnp.matmul, dtype=F32),
    "neither operand is a matrix that": _column(lambda x, w: jnp.tanh(x) @ jnp.tanh(w)),
    "not sharded over the workspace's axes": _column(jnp.matmul, spec=P()),
    "not both positive multiples of 8": _column(jnp.matmul, x=(4, 12), w=(12, F)),
    "it has a batch dimension": _column(jnp.matmul, (2, 4, D), (2, D, F), P(None, None, "tp")),
    "XLA has to move its weights": _column(lambda x, w: x @ w[:, :64]),
    "its weights are bfloat16, and our kernel would use them as": _column(
        lambda x, w: x @ w.astype(jnp.float16).astype(BF16)
    ),
    "not one for each output channel": _column(lambda x, w: x @ (w * x[0][:, None])),
}


@pytest.mark.parametrize("reason", LEFT)
def test_explain_says_why_a_matmul_is_left(reason, however_small):
    with pytest.warns(UserWarning, match="found nothing"):
        text = explained(LEFT[reason], mesh_with())
    assert reason in text and "matmul_chain" not in text


def _tanh_gelu(x):
    return 0.5 * x * (1 + jnp.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


ACTIVATIONS = {
    "silu by division": (lambda g, u: u * (g / (1 + jnp.exp(-g))), "silu"),
    "regrouped": (lambda g, u: (g * u) * jax.nn.sigmoid(g), "silu"),
    "gate second": (lambda g, u: g * jax.nn.silu(u), "silu"),
    "in float32": (lambda g, u: jax.nn.silu(g.astype(F32)).astype(BF16) * u, "silu"),
    "by erf": (lambda g, u: g * (1 + lax.erf(g / 2**0.5)) / 2 * u, "gelu"),
    "by tanh": (lambda g, u: _tanh_gelu(g) * u, "gelu_tanh"),
    "relu": (lambda g, u: jnp.maximum(g, 0) * u, "relu"),
    "quick gelu": (lambda g, u: g * jax.nn.sigmoid(1.702 * g) * u, None),
    "squared relu": (lambda g, u: jax.nn.relu(g) ** 2 * u, None),
    "clamped": (lambda g, u: jax.nn.silu(jnp.minimum(g, 7)) * u, None),
    "gate in up": (lambda g, u: jax.nn.silu(g) * (u + g), None),
    "softcapped up": (lambda g, u: jax.nn.silu(g) * 50 * jnp.tanh(u / 50), None),
    "gate used again": (lambda g, u: (jax.nn.silu(g) * u, g), None),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_known_by_their_values(name, however_small):
    combine, activation = ACTIVATIONS[name]

    def make(mesh):
        weights = (array(mesh, (D, F), P(None, "tp"), BF16, seed=i) for i in range(2))
        x = array(mesh, (1, D), P(), BF16, scale=2)
        return lambda x, gate, up: combine(x @ gate, x @ up), (x, *weights)

    assert check(make, mesh_with()) == {"matmul_chain": 1}
    found = re.findall(r"gate or up projection with (\w+)", explained(make, mesh_with()))
    assert set(found) == {activation} - {None}


def _halves(both):
    return both[:, 0], both[:, 1]


# Gate and up from x, their weights, and a scale and a bias that have the weights' output axes.
IN_ONE_ARRAY = {
    "scaled weights": lambda x, w, s, b: _halves(jnp.einsum("bd,dgf->bgf", x, w * s)),
    "scale and bias": lambda x, w, s, b: _halves(jnp.einsum("bd,dgf->bgf", x, w) * s + b),
    "one scale": lambda x, w, s, b: jnp.unstack(jnp.einsum("bd,dgf->bgf", x, w) * 0.01 + b, axis=1),
    "up first": lambda x, w, s, b: jnp.split(x @ w.reshape(D, -1) * s.reshape(-1), 2, -1)[::-1],
}


@pytest.mark.parametrize(
    ("form", "style"),
    [
        ("scaled weights", "auto"),
        ("scale and bias", "explicit"),
        ("one scale", "auto"),
        ("up first", "manual"),
        ("scaled weights", "manual"),
    ],
)
@pytest.mark.parametrize("loop", ["scan", "indexed"])
def test_quantised_gate_and_up_in_one_array(form, style, loop):
    def layer(x, weights):
        both, scale, bias, down = weights
        gate, up = IN_ONE_ARRAY[form](rms(x, 1), both.astype(BF16), scale, bias)
        y = jnp.dot(jax.nn.silu(gate) * up, down, out_sharding=P() if style == "explicit" else None)
        return x + (lax.psum(y, "tp") if style == "manual" else y), None

    def function(x, weights):
        if loop == "scan":
            return lax.scan(layer, x, weights, reverse=True)[0]
        return lax.fori_loop(0, 2, lambda i, x: layer(x, [w[i] for w in weights])[0], x)

    def make(mesh):
        weights = [
            array(mesh, (2, D, 2, F), P(None, None, None, "tp"), jnp.int8, scale=16),
            array(mesh, (2, 2, F), P(None, None, "tp"), BF16, scale=1 / 128),
            array(mesh, (2, 2, F), P(None, None, "tp"), BF16, seed=1),
            array(mesh, (2, F, D), P(None, "tp"), BF16),
        ]
        args = array(mesh, (4, D), P(), BF16), weights
        specs = jax.tree.map(lambda x: x.sharding.spec, args)
        mapped = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=P())
        return mapped if style == "manual" else function, args

    assert "gate or up projection with silu" in explained(make, mesh_with(style))
    assert not any("-" in name for name in check(make, mesh_with(style)))


@pytest.mark.parametrize("is_gated", [True, False])
def test_a_parallel_block_s_mlp_is_one_chain(is_gated):
    def function(x, q, k, v, gate, up, out, down):
        y = rms(x, 1)
        hidden = jax.nn.silu(y @ gate) * (y @ up) if is_gated else jax.nn.gelu(y @ up)
        return rms(x + (layer_styles.attend(y @ q, y @ k, y @ v) @ out + hidden @ down), 1)

    def make(mesh):
        columns = [array(mesh, (D, F), COLUMNS, BF16, seed=i) for i in range(5)]
        rows = [array(mesh, (F, D), P("tp"), BF16, seed=i) for i in range(2)]
        return function, (array(mesh, (4, D), P(), BF16), *columns, *rows)

    assert check(make, mesh_with()) == {"matmul_chain": 1, "all_reduce_norm": 1}
    assert re.search(r"up projection with \w+, in matmul_chain of 2", explained(make, mesh_with()))


def test_a_float32_head_joins_the_last_chain():
    def function(x, w, residual, norm_weight, table):
        return jnp.dot(rms(x @ w + residual, norm_weight), table.T, preferred_element_type=F32)

    def make(mesh):
        shapes = ((4, F), P(None, "tp")), ((F, D), P("tp")), ((4, D), P()), ((D,), P())
        return function, [array(mesh, *each, BF16) for each in (*shapes, ((256, D), P("tp")))]

    assert check(make, mesh_with(), tolerance=3e-2) == {"matmul_chain": 1}
    assert not matmuls_left(make, mesh_with())


def test_float32_partial_sums_are_not_narrowed(however_small):
    """The ranks' sums are 257 and -256, of which bfloat16 holds only the second."""
    mesh = mesh_with()
    x, w = np.ones((1, 16), BF16), np.zeros((16, 8), BF16)
    w[0], w[1], w[8] = 256, 1, -256
    with jax.set_mesh(mesh):
        step = jx.jit(lambda x, w: jnp.dot(x, w, preferred_element_type=F32), workspace(mesh))
        args = jax.device_put(x, P(None, "tp")), jax.device_put(w, P("tp"))
        assert step(*args).tolist() == [[1.0] * 8]
        assert "all-reduce became a stage, in matmul_chain" in step.explain(*args)


def test_a_scale_after_a_float16_sum_is_not_moved_before_it(however_small):
    """Scaled, the ranks' sums of 2,048 and -2,040 would overflow."""
    mesh = mesh_with()
    x, w = np.ones((1, 16), np.float16), np.zeros((16, 8), np.float16)
    w[0], w[8] = 2048, -2040

    def function(x, w, scale):
        h = (x @ w) * scale
        return h, layer_styles.norm(h)

    with jax.set_mesh(mesh):
        args = jax.device_put(x, P(None, "tp")), jax.device_put(w, P("tp"))
        h, _ = jx.jit(function, workspace(mesh))(*args, jnp.full(8, 64, np.float16))
    assert h.tolist() == [[512.0] * 8]


@pytest.mark.parametrize("index", [-9, -1, 1, 9])
def test_a_traced_layer_is_wrapped_and_clamped_as_jax_does(index, however_small):
    def make(mesh):
        x, w = array(mesh, (4, D), P(), BF16), array(mesh, (3, D, F), P(None, None, "tp"), BF16)
        return lambda x, w, i: x @ w[i], (x, w, jnp.int32(index))

    assert check(make, mesh_with()) == {"matmul_chain": 1}


def test_a_residual_that_needs_the_stage_before_makes_two_calls():
    def make(mesh):
        def function(x, up, down, other):
            hidden = jax.nn.relu(x @ up)
            return layer_styles.norm(hidden @ down + jnp.tanh(hidden @ other))

        down = array(mesh, (F, D), P("tp"), BF16)
        up = array(mesh, (D, F), P(None, "tp"), BF16)
        return function, (array(mesh, (4, D), P(), BF16), up, down, -down)

    assert check(make, mesh_with()) == {"matmul_chain": 2}


@pytest.mark.parametrize("style", ["auto", "explicit"])
@pytest.mark.parametrize(("stored", "check_vma"), [(BF16, True), (F32, False)])
@pytest.mark.usefixtures("not_unrolled")
def test_a_shard_map_in_a_scan_reads_its_layer_in_place(style, stored, check_vma, however_small):
    def mlp(x, up, down):
        return lax.psum(jax.nn.silu(x @ up) @ down, "tp")

    def function(x, ups, downs):
        specs = {"in_specs": (P(), COLUMNS, P("tp")), "out_specs": P(), "check_vma": check_vma}

        def layer(x, weights):
            return x + jax.shard_map(mlp, **specs)(
                rms(x, 1), *(w.astype(BF16) for w in weights)
            ), None

        return lax.scan(layer, x, (ups, downs))[0]

    def make(mesh):
        ups = array(mesh, (3, D, F), P(None, None, "tp"), stored)
        downs = array(mesh, (3, F, D), P(None, "tp"), stored)
        return function, (array(mesh, (4, D), P(), BF16), ups, downs)

    assert not matmuls_left(make, mesh_with(style))
    assert check(make, mesh_with(style))["matmul_chain"] == 1


@pytest.mark.parametrize("style", ["auto", "explicit"])
@pytest.mark.parametrize("einsum", ["bk,kn->bn", "kn,bk->nb"])
def test_sibling_sums_are_one_chain_and_one_all_reduce(style, einsum, however_small):
    def function(x, *weights):
        typed = P() if style == "explicit" else None
        pairs = [(x, w)[:: 1 if einsum[0] == "b" else -1] for w in weights]
        return [jnp.einsum(einsum, *pair, out_sharding=typed) for pair in pairs]

    def make(mesh):
        weights = [array(mesh, (F, n), P("tp"), BF16) for n in (D, 2 * D)]
        return function, (array(mesh, (4, F), COLUMNS, BF16), *weights)

    assert check(make, mesh_with(style)) == {"matmul_chain": 1, "all_reduce": 1}
