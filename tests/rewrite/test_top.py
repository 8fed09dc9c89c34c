"""`argmax` and `lax.top_k` give JAX's own results, to the bit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_bits, put
from jax import lax
from jax.sharding import PartitionSpec as P
from rewrite_model import BF16, F32, V, census, mesh_with, workspace

import jax_ext as jx

ROWS = P("dp", "tp")


def awkward(dtype, width=V):
    """Rows drawn from ever fewer of the values at which orders differ."""
    limits, random = jnp.finfo(dtype), np.random.default_rng(0)
    values = [
        -np.inf,
        -0.0,
        0.0,
        -1,
        limits.min,
        1,
        limits.max,
        limits.tiny,
        np.inf,
        -np.nan,
        np.nan,
    ]
    values = np.array(values, dtype)
    rows = [random.choice(values[:n], width) for n in range(1, len(values) + 1)]
    return np.stack([*rows, random.standard_normal(width).astype(dtype)])


def compare(function, x, mesh, spec=ROWS):
    with jax.set_mesh(mesh):
        compiled = jx.jit(function, workspace(mesh)).lower(put(x, mesh, spec)).compile()
        got = compiled(put(x, mesh, spec))
    # On a GPU, JAX's argmax is any of a row's NaNs, and its top_k changes a bfloat16 NaN's bits.
    jax.tree.map(assert_same_bits, got, jax.jit(function)(jax.device_put(x, jax.devices("cpu")[0])))
    return census(compiled)


@pytest.mark.parametrize("dtype", [F32, BF16, np.float16])
def test_argmax(dtype):
    assert compare(lambda x: x.argmax(-1), awkward(dtype), mesh_with(shape=(2, 2))) == {"top_k": 1}


@pytest.mark.parametrize("k", [1, 5, V])
@pytest.mark.parametrize("dtype", [F32, BF16, np.float16])
def test_top_k(dtype, k):
    assert compare(lambda x: lax.top_k(x, k), awkward(dtype), mesh_with(shape=(1, 4))) == {
        "top_k": 1
    }


def test_explicit_axes_and_one_row():
    x = np.arange(V, dtype=np.float32) % 40
    assert compare(jnp.argmax, x, mesh_with("explicit"), P("tp")) == {"top_k": 1}


def test_the_gumbel_trick():
    def draw(x):
        return jax.random.categorical(jax.random.key(0), x)

    assert compare(draw, awkward(F32)[[3, 5, 11]], mesh_with()) == {"top_k": 1}


@pytest.mark.xla_collectives
def test_a_vocabulary_that_does_not_divide():
    def best(x):
        return lax.top_k(lax.with_sharding_constraint(x[:, :-3], sharding), 60)

    mesh = mesh_with(shape=(1, 4))
    sharding, x = jax.NamedSharding(mesh, P(None, "tp")), awkward(F32)
    step = jx.jit(best, workspace(mesh))
    assert "became top_k" in step.explain(put(x, mesh, P(None, "tp")))
    jax.tree.map(assert_same_bits, step(put(x, mesh, P(None, "tp"))), lax.top_k(x[:, :-3], 60))


@pytest.mark.xla_collectives
@pytest.mark.parametrize(
    ("function", "dtype"), [(lambda x: x.argmax(-1), np.int32), (lambda x: lax.top_k(x, 1025), F32)]
)
def test_integers_and_long_lists_are_left(function, dtype):
    x = np.random.default_rng(0).integers(0, 2**30, (2, 2048)).astype(dtype)
    assert "top_k" not in compare(function, x, mesh_with())


def test_an_argmax_reads_the_logits_where_they_are():
    mesh = mesh_with(shape=(1, 4))
    x = put(np.zeros((40, 32_000), F32), mesh, P(None, "tp"))
    compiled = jx.jit(lambda x: x.argmax(-1), workspace(mesh)).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096
