"""`log_probs` and its derivatives against float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from logits_model import log_softmax, logits_of, mixed_logits

import jax_ext as jx


@pytest.mark.parametrize(
    ("size", "vocab", "dtype"),
    [(1, 5000, jnp.bfloat16), (2, 50_257, np.float32), (3, 2, jnp.float16), (8, 999, np.float32)],
)
def test_log_probs_pick_from_the_log_softmax(ranks, size, vocab, dtype):
    logits = mixed_logits(24, vocab).astype(dtype).reshape(4, 6, vocab)
    targets = np.linspace(0, vocab - 1, 24).astype(np.int32).reshape(4, 6)
    want = np.take_along_axis(log_softmax(logits), targets[..., None], -1)[..., 0]
    got = ranks(size).run(jx.log_probs, logits, targets)
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-6)


def test_targets_out_of_range_and_rows_with_nan(ranks):
    logits = np.full((6, 5), 1e6, np.float32)
    logits[4:, 0] = np.nan
    got = ranks(2).run(jx.log_probs, logits, np.int32([4, -1, 5, 2**31 - 1, -100, 3]))
    np.testing.assert_allclose(got, [-np.log(5), 0, np.nan, np.nan, 0, np.nan], rtol=1e-6)


def problem():
    """Logits with a padding column and an ignored row of NaN, and the exact Jacobian's rows."""
    logits = logits_of("peaked", 4, 600) + 10_000
    targets = np.int32([0, 598, -1, 300])
    jacobian = np.eye(600)[targets]
    jacobian[:, :599] -= np.exp(log_softmax(logits[:, :599]))
    jacobian[2] = 0
    logits[2] = logits[:, 599] = np.nan
    return logits, targets, jacobian


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "remat"])
def test_the_gradient_is_one_hot_less_softmax(ranks, check_vma, wrap):
    group, (logits, targets, jacobian) = ranks(2), problem()
    picked = wrap(lambda x, targets: jx.log_probs(x, targets, group.ws, vocab_size=599))
    mapped = group.map(picked, out_specs=P(), check_vma=check_vma)
    weights = np.float32([1, -2, 3, 0.5])
    gradient = jax.jit(jax.grad(lambda x: (mapped(x, targets) * weights).sum()))
    np.testing.assert_allclose(gradient(logits), jacobian * weights[:, None], atol=1e-6)
    text = gradient.lower(logits).as_text()
    assert "stablehlo.all_" not in text
    # Unchecked, the ranks' cotangents may differ, and are summed.
    assert text.count("custom_call @jax_ext_all_reduce") == (not check_vma)
    assert text.count("custom_call @jax_ext_log_probs") == 1


def test_forward_mode(ranks):
    group, (logits, targets, jacobian) = ranks(3), problem()
    tangent = logits_of("flat", 4, 600, seed=1)
    mapped = group.map(lambda x: jx.log_probs(x, targets, group.ws, vocab_size=599), out_specs=P())
    _, got = jax.jit(lambda x, t: jax.jvp(mapped, (x,), (t,)))(logits, tangent)
    np.testing.assert_allclose(got, (jacobian * tangent).sum(axis=1), atol=2e-6)


def test_a_16_bit_gradient_has_the_dtype_of_the_logits(ranks):
    group = ranks(2)
    gradient = jax.grad(lambda x: jx.log_probs(x, 1, group.ws))
    got = group.map(gradient, out_specs=P("tp"))(np.zeros(4, jnp.bfloat16))
    assert got.dtype == jnp.bfloat16
    assert got.tolist() == [-0.25, 0.75, -0.25, -0.25]


@pytest.mark.xla_collectives
def test_second_derivatives(ranks):
    group, logits = ranks(2), logits_of("flat", 1, 6)[0]
    mapped = group.map(lambda x: jx.log_probs(x, 4, group.ws), out_specs=P())
    p = np.exp(log_softmax(logits))
    got = jax.jit(jax.hessian(mapped))(logits)
    np.testing.assert_allclose(got, np.outer(p, p) - np.diag(p), atol=1e-6)
