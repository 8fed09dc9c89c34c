"""What is fused after a sum, and what is not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from rewrite_model import (
    BF16,
    EPS,
    F32,
    LOOK_ALIKES,
    NORMS,
    B,
    D,
    F,
    array,
    block,
    census,
    check,
    mean,
    mesh_with,
    rms,
    wide,
    workspace,
)

import jax_ext as jx

FUSED, PLAIN = {"all_reduce_norm": 1}, {"all_reduce": 1}
WITH_MATMUL = {"matmul_chain": 1}


def after_a_matmul(epilogue, dtype=F32, rows=B, tolerance=None, **options):
    """`epilogue(sum, residual, weight, bias)`."""

    def make(mesh):
        def function(x, w, *rest):
            return epilogue(jnp.dot(x, w, **options), *rest)

        x, w = array(mesh, (rows, F), P(None, "tp"), dtype), array(mesh, (F, D), P("tp"), dtype)
        vectors = [array(mesh, (D,), P(), dtype, seed=seed) for seed in range(2)]
        return function, (x, w, array(mesh, (rows, D), P(), dtype) + 0.5, *vectors)

    return check(make, mesh_with(), tolerance=tolerance)


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_fused_however_it_is_spelled(name):
    def epilogue(s, r, g, b):
        return NORMS[name](s + r, g, b)

    assert after_a_matmul(epilogue) == FUSED
    mesh = mesh_with()
    x, w, r, g = block(mesh, BF16)[1]
    step = jx.jit(lambda x, w, r, g, b: epilogue(x @ w, r, g, b).astype(BF16), workspace(mesh))
    text = step.lower(x, w, r, g, g).as_text()
    assert "jax_ext_matmul_chain" in text and "rsqrt" not in text
    assert "stablehlo.reduce" not in text
    assert "stablehlo.multiply" not in text, "the weight is left out"


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_not(name):
    assert after_a_matmul(lambda s, r, g, b: LOOK_ALIKES[name](s + r, g, b)) == PLAIN


def test_a_square_array_normalised_by_the_wrong_rows():
    def epilogue(s, r, g, b):
        return s * lax.rsqrt((s * s).mean(-1) + EPS) * g

    assert after_a_matmul(epilogue, rows=D) == PLAIN


EPILOGUES = {
    "bias then residual": (lambda s, r, g, b: rms(r + (s + b), g), FUSED),
    "residual then bias": (lambda s, r, g, b: rms(r + s + b, g), FUSED),
    "many addends": (lambda s, r, g, b: rms(s + b + r + g + r[::-1] + r[:, :1] + 2, g), FUSED),
    "scaled": (lambda s, r, g, b: rms(s * b / 3 + r, g), FUSED),
    "sandwich": (lambda s, r, g, b: rms(rms(s + b, 1 + b) + r, g), FUSED),
    "reshaped": (lambda s, r, g, b: rms((s + r).reshape(-1, 1, D), g), FUSED),
    "transposed": (lambda s, r, g, b: rms(s.T.reshape(D, -1, 1).T + r, g), FUSED),
    "weight by row": (lambda s, r, g, b: rms(s, r), FUSED),
    "weight from the sum": (lambda s, r, g, b: rms(s, jnp.tanh(s[0])), FUSED),
    "weight along rows": (lambda s, r, g, b: rms(s, r[:, :1]), FUSED),
    "two norms": (lambda s, r, g, b: (rms(s, g), rms(s, b)), FUSED),
    "post-norm with another eps": (
        lambda s, r, g, b: jax.nn.standardize(rms(s, b) + r, epsilon=1.0),
        FUSED,
    ),
    "post-norm that is returned": (lambda s, r, g, b: (y := rms(s, b), rms(y + r, g)), FUSED),
    "sum that is returned": (lambda s, r, g, b: (s, rms(s + r, g)), PLAIN),
    "subtracted": (lambda s, r, g, b: rms(r - s, g), PLAIN),
    "divisor": (lambda s, r, g, b: rms(1 / (s * 0.01 + 5) + r, g), PLAIN),
    "rounded to integers": (lambda s, r, g, b: rms(wide((s + 50).astype(int) // 25), g), PLAIN),
    "traced eps": (lambda s, r, g, b: s * lax.rsqrt(mean(s * s) + b[0] ** 2), PLAIN),
}


@pytest.mark.parametrize("rows", [1, B])
@pytest.mark.parametrize("name", EPILOGUES)
def test_what_lies_between(name, rows):
    epilogue, expected = EPILOGUES[name]
    assert after_a_matmul(epilogue, rows=rows) == expected


def test_parts_in_float32_are_not_narrowed():
    """Two large parts cancel. In bfloat16 nothing would be left of their sum."""
    mesh = mesh_with()
    x = jax.device_put(np.array([[256, 1, -256, 0]], BF16), jax.NamedSharding(mesh, P(None, "tp")))
    w = jax.device_put(np.full((4, 8), 4, BF16), jax.NamedSharding(mesh, P("tp")))

    def function(x, w):
        h = jnp.dot(x, w, preferred_element_type=F32).astype(BF16) + jnp.ones((1, 8), BF16)
        return h, rms(h, 1)

    step = jx.jit(function, workspace(mesh))
    assert census(step.lower(x, w).compile()) == FUSED
    assert step(x, w)[0].tolist() == [[5] * 8]


def test_a_float32_residual_keeps_its_precision():
    mesh = mesh_with()
    x, w, _, norm_weight = block(mesh, BF16)[1]
    residual = array(mesh, (B, D))

    def function(x, w, residual, norm_weight):
        h = residual + x @ w
        return h, rms(h, norm_weight).astype(BF16)

    step = jx.jit(function, workspace(mesh))
    assert census(step.lower(x, w, residual, norm_weight).compile()) == WITH_MATMUL
    np.testing.assert_array_equal(step(0 * x, w, residual, norm_weight)[0], residual)


@pytest.mark.parametrize("library", ["linen", "equinox"])
@pytest.mark.parametrize("kind", ["RMSNorm", "LayerNorm"])
def test_the_norms_of_libraries(library, kind):
    module = pytest.importorskip(
        "flax.linen" if library == "linen" else library, exc_type=ImportError
    )

    def epilogue(s, r, g, b):
        if library == "linen":
            return getattr(module, kind)().apply({"params": {"scale": g, "bias": b}}, s + r)
        norm = module.tree_at(lambda n: (n.weight, n.bias), getattr(module.nn, kind)(D), (g, b))
        return jax.vmap(norm)(s + r)

    assert after_a_matmul(epilogue) == FUSED


def test_a_residual_that_is_added_in_float32_and_kept_narrow():
    def function(x, w, residual, norm_weight):
        h = wide(x @ w) + wide(residual)
        return rms(h, norm_weight).astype(BF16), h.astype(BF16)

    mesh = mesh_with()
    assert check(lambda mesh: (function, block(mesh, BF16)[1]), mesh) == WITH_MATMUL


def test_a_float32_norm_of_narrow_rows_keeps_its_precision():
    def make(mesh):
        table, norm_weight = array(mesh, (F, D), P("tp"), BF16), array(mesh, (D,))
        return lambda table, norm_weight: rms(wide(table[np.arange(B) * 9]), norm_weight), (
            table,
            norm_weight,
        )

    assert check(make, mesh_with()) == FUSED


def test_a_norm_that_each_user_casts_is_computed_once():
    def function(x, w, residual, norm_weight):
        y = rms(wide(x @ w + residual), norm_weight)
        return jnp.sin(y.astype(BF16)), jnp.cos(y.astype(BF16))

    mesh = mesh_with()
    assert check(lambda mesh: (function, block(mesh, BF16)[1]), mesh) == WITH_MATMUL
    assert "rsqrt" not in jx.jit(function, workspace(mesh)).lower(*block(mesh, BF16)[1]).as_text()


def test_a_lone_row_with_a_scalar_variance():
    def epilogue(s, r, g, b):
        return (h := s.ravel()) * lax.rsqrt(jnp.mean(h * h) + EPS) * g

    assert after_a_matmul(epilogue, rows=1) == FUSED
