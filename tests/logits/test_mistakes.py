"""Bad arguments are named while tracing, and a failed call gives -1 and NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ext as jx

KEY = np.uint32([0, 1])
ROWS = np.zeros(3, np.int32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, ws: jx.merge_logits(x.astype(int), ws), TypeError, "logits has dtype int32"),
        (lambda x, ws: jx.merge_logits(x[0, 0], ws), ValueError, r"logits has shape \(\)"),
        (lambda x, ws: jx.merge_logits(x, ws, vocab_size=9), ValueError, "vocab_size=9 .* 1 to 8"),
        (lambda x, ws: jx.merge_logits(x, "tp"), TypeError, "Pass a jax_ext.Workspace"),
        (lambda x, ws: jx.top_k(x, 0, ws), ValueError, "k=0 must be from 1 to 8"),
        (lambda x, ws: jx.top_k(jnp.tile(x, 200), 1025, ws), ValueError, "at most 1024"),
        (lambda x, ws: jx.top_k(x, x.argmax(), ws), TypeError, "must be a Python int"),
        (lambda x, ws: jx.log_probs(x, ROWS[:2], ws), ValueError, r"targets has shape \(2,\)"),
        (lambda x, ws: jx.log_probs(x, ROWS * 1.0, ws), TypeError, "targets has dtype float"),
        (lambda x, ws: jx.log_probs(x, x.argmax(1), ws), TypeError, "targets varies over"),
        (lambda x, ws: jx.log_probs(x, None, ws), TypeError, "targets is None"),
        (lambda x, ws: jx.merge_logits([1.0], ws), TypeError, "logits is a list"),
        (lambda x, ws: jx.sample(x, KEY, ws, top_p=None), TypeError, "top_p is None"),
        (lambda x, ws: jx.sample(x, KEY, ws, min_p="a"), TypeError, "min_p cannot be made"),
        (lambda x, ws: jx.sample(x, [0, 1, 2], ws), TypeError, "pass JAX keys"),
        (lambda x, ws: jx.sample(x, 0, ws), TypeError, "pass JAX keys"),
        (lambda x, ws: jx.sample(x, np.stack([KEY] * 2), ws), ValueError, "keys has shape"),
        (lambda x, ws: jx.sample(x, KEY, ws, temperature=-1), ValueError, "temperature=-1"),
        (lambda x, ws: jx.sample(x, KEY, ws, top_k=0.5), TypeError, "top_k has dtype float"),
        (lambda x, ws: jx.sample(x, KEY, ws, top_p=ROWS[:2]), ValueError, "top_p has shape"),
        (lambda x, ws: jx.sample(x, KEY, ws, min_p=x[:, 0]), TypeError, "min_p varies over"),
        (lambda x, ws: jx.sample(x, KEY, ws, softcap=0.0), ValueError, "softcap=0.0"),
        (lambda x, ws: jx.sample(x, KEY, ws, num_logprobs=9), ValueError, "num_logprobs=9"),
        (lambda x, ws: jx.sample(x, KEY, ws, order="vllm"), ValueError, "order='vllm' .*'joint'"),
        (lambda x, ws: jx.sample(x, KEY, ws, logprobs="unused"), ValueError, "logprobs='unused'"),
        (lambda x, ws: jx.verify(x[0], [], KEY, ws), ValueError, r"pass \[..., K \+ 1, V/W\]"),
        (lambda x, ws: jx.verify(x, ROWS, KEY, ws), ValueError, r"drafts has shape .* need \(2,\)"),
        (lambda x, ws: jx.verify(x, [0.0, 1], KEY, ws), TypeError, "drafts has dtype float"),
        (lambda x, ws: jx.verify(x, x[1:].argmax(1), KEY, ws), TypeError, "drafts varies over"),
        (lambda x, ws: jx.verify(x, [0, 1], KEY, ws, top_p=ROWS), ValueError, "one a request"),
        (
            lambda x, ws: jx.verify(x, [0, 1], KEY, ws, draft_logits=x),
            ValueError,
            "draft_logits has shape",
        ),
        (
            lambda x, ws: jx.verify(x, [0, 1], KEY, ws, draft_logits=ROWS),
            TypeError,
            "draft_logits has dtype",
        ),
        (lambda x, ws: jx.beam_step(x, ROWS, ws), ValueError, r"pass \[requests, beams, V/W\]"),
        (lambda x, ws: jx.beam_step(x[None], ROWS, ws), ValueError, "scores has shape"),
        (lambda x, ws: jx.beam_step(x[None], x[None, :, 0], ws), TypeError, "scores varies over"),
        (
            lambda x, ws: jax.grad(lambda x: jx.top_k(x, 1, ws).values.sum())(x),
            TypeError,
            "not differentiable",
        ),
    ],
)
def test_mistakes_are_named(ranks, call, error, message):
    group = ranks(2)
    with pytest.raises(error, match=message):
        group.map(lambda x: call(x, group.ws)).trace(np.zeros((3, 8), np.float32))


HISTORY = np.zeros((2, 2, 4, 8), np.float32)
STEP = np.zeros((3, 2, 8), np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"history": HISTORY[0]}, ValueError, r"history has shape \(2, 4, 8\)"),
        ({"history": HISTORY[:, :1]}, ValueError, "takes at most 1 of 8"),
        ({"fragments": STEP}, ValueError, r"pass \[F, requests, beams, V\]"),
        ({"fragments": []}, ValueError, "one or more"),
        ({"fragments": [STEP, STEP[1:]]}, ValueError, "equal"),
        ({"fragments": [STEP.astype(np.float16)]}, TypeError, "cast it to history's float32"),
        ({"slots": ROWS[:2]}, ValueError, r"slots has shape \(2,\)"),
        ({"offsets": ROWS * 1.0}, TypeError, "offsets has dtype"),
        ({"counts": ROWS[:, None]}, ValueError, r"pass \(3,\) or \(3, 2\)"),
    ],
)
def test_mistakes_in_merge_fragments_are_named(changes, error, message):
    arguments = {"history": HISTORY, "fragments": [STEP], "slots": ROWS, "offsets": ROWS}
    with pytest.raises(error, match=message):
        jx.merge_fragments(**arguments | changes)


def test_merge_fragments_refuses_vmap():
    with pytest.raises(TypeError, match="vmap"):
        jax.vmap(lambda x: jx.merge_fragments(x, [STEP], slots=ROWS, offsets=ROWS))(HISTORY[None])


@pytest.mark.parametrize(
    "op",
    [
        lambda x, ws: jx.sample(
            x, KEY, ws, top_k=np.int32([0, 2, 2000]), top_p=0.5, num_logprobs=1
        ),
        lambda x, ws: jx.sample(x, KEY, ws, top_p=0.5, logprobs="sampled", num_logprobs=1),
        lambda x, ws: jx.sample(x, KEY, ws).token,
        lambda x, ws: jx.sample(x, KEY, ws, top_p=0.5).token,
        lambda x, ws: jx.verify(x, [1, 2], KEY, ws, draft_logits=x[1:], top_p=0.5).tokens,
        jx.merge_logits,
        lambda x, ws: jx.top_k(x, 2, ws),
        lambda x, ws: jx.log_probs(x, ROWS - 1, ws),
        lambda x, ws: jx.beam_step(x[None], np.float32([[0, 0, -np.inf]]), ws),
    ],
    ids=[
        "sample",
        "sampled",
        "one pass",
        "nucleus pass",
        "verify",
        "merge_logits",
        "top_k",
        "log_probs",
        "beam_step",
    ],
)
def test_a_missing_rank_gives_minus_one_and_nan(ranks, op):
    group, logits = ranks(2, timeout=0.5), np.zeros((3, 4000), np.float32)

    def unless_absent(x, absent):
        def call():
            return op(x, group.ws)

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(call))
        return jax.lax.cond(jax.lax.axis_index("tp") == absent, lambda: zeros, call)

    program = group.map(unless_absent, check_vma=False)
    good = jax.device_get(program(logits, -1))
    group.ws.check()
    for result in jax.tree.leaves(jax.device_get(program(logits, 1))):
        void = -1 if result.dtype == np.int32 else np.nan
        np.testing.assert_array_equal(result[0], np.full_like(result[0], void))
    with pytest.raises(jx.CollectiveError, match="rank 1"):
        group.ws.check()
    group.ws.reset()
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(program(logits, -1)), good)


@pytest.mark.parametrize("name", ["keys", "temperature", "top_k", "top_p", "min_p"])
def test_a_row_whose_settings_differ_between_ranks_gives_minus_one(ranks, name):
    group = ranks(2)
    same = {"keys": KEY, "temperature": 0.01, "top_k": 2, "top_p": 0.9, "min_p": 0.1}
    same = {name: np.stack([value] * 3) for name, value in same.items()}

    def draw(x):
        own = jnp.asarray(same[name])
        own = own.at[1].add(jax.lax.axis_index("tp").astype(own.dtype))
        return jx.sample(x, ws=group.ws, **same | {name: own}).token

    got = group.map(draw, check_vma=False)(np.eye(3, 8, 3, np.float32))
    assert got.tolist() == [[3, -1, 5]] * 2
    group.ws.check()


def test_a_row_whose_target_differs_between_ranks_gives_nan(ranks):
    group = ranks(2)

    def picked(x):
        return jx.log_probs(x, jnp.arange(2) * jax.lax.axis_index("tp"), group.ws)

    got = group.map(picked, check_vma=False)(np.zeros((2, 4), np.float32))
    np.testing.assert_allclose(got, [[-np.log(4), np.nan]] * 2, rtol=1e-6)
