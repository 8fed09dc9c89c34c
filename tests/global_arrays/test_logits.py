"""The logits ops on global arrays give one device's results, and XLA moves nothing for them."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from global_arrays.rig import (
    CONTEXTS,
    assert_close,
    collectives,
    grid,
    logits_arguments,
    logits_ops,
    normal,
    on_one_device,
    without_collectives,
    workspace,
)
from helpers import put
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ext as jx


def placed(mesh, arguments, rows="dp", columns="tp"):
    logits, *per_row = arguments
    return put(logits, mesh, P(rows, None, columns)), *put(per_row, mesh, P(rows))


@pytest.fixture(scope="module")
def example():
    arguments = logits_arguments(4, 24)
    return arguments, on_one_device(logits_ops, *arguments)


@pytest.mark.parametrize(
    ("kinds", "context"),
    [("AA", "set"), ("AA", "with"), ("EE", "set"), ("EE", "none"), ("AE", "none"), ("EA", "with")],
)
def test_rows_stay_split(example, kinds, context):
    mesh = grid(kinds)
    batch_axes = "dp" if kinds[0] == "A" else None
    with workspace(mesh, batch_axes=batch_axes) as ws, CONTEXTS[context](mesh):
        got, text = without_collectives(lambda *a: logits_ops(ws, *a), *placed(mesh, example[0]))
        assert_close(got, example[1])
    for result in jax.tree.leaves(got):
        assert result.sharding.is_equivalent_to(NamedSharding(mesh, P("dp")), result.ndim)
    assert len(re.findall('_target="jax_ext_sample_greedy"', text)) == 1


@pytest.mark.parametrize(("kinds", "context"), [("AA", "with"), ("EE", "none")])
def test_eagerly(example, kinds, context):
    mesh = grid(kinds)
    with workspace(mesh, batch_axes="dp") as ws, CONTEXTS[context](mesh):
        assert_close(logits_ops(ws, *placed(mesh, example[0])), example[1])


@pytest.mark.parametrize(
    ("kinds", "context"), [pytest.param("AA", "set", marks=pytest.mark.slow), ("EE", "none")]
)
def test_verify_keeps_requests_split(kinds, context):
    def both(ws, logits, temperature, targets):
        call = functools.partial(jx.verify, logits, targets[:, 1:], jax.random.key(4), ws)
        return call(temperature=temperature[:, 0]), call(draft_logits=logits[:, 1:], top_p=0.8)

    mesh, arguments = grid(kinds), logits_arguments(12, 6)
    want = on_one_device(both, *arguments)
    batch_axes = "dp" if kinds[0] == "A" else None
    with workspace(mesh, batch_axes=batch_axes) as ws, CONTEXTS[context](mesh):
        got, _ = without_collectives(lambda *a: both(ws, *a), *placed(mesh, arguments))
        assert_close(got, want)
    assert [set(each.count.tolist()) for each in want] == [{1, 2}] * 2
    for result in jax.tree.leaves(got):
        assert result.sharding.is_equivalent_to(NamedSharding(mesh, P("dp")), result.ndim)


def test_one_request_of_a_vocabulary_that_must_be_padded():
    x = normal(3, 7)
    best = x.argmax(axis=1).tolist()
    with workspace(grid("EE")) as ws:
        got = jx.verify(x, best[:2], jax.random.key(0), ws, draft_logits=x[:2], temperature=0)
    assert (got.tokens.tolist(), got.count) == (best, 3)


def test_arrays_on_the_host_and_one_row():
    x = normal(7)
    with workspace(grid("EE")) as ws:
        assert jx.top_k(x, 7, ws).ids.tolist() == np.argsort(-x).tolist()
        assert jx.sample(x, jax.random.key(0), ws, top_k=1).token == x.argmax()
        assert jx.merge_logits(np.zeros((0, 7), np.float32), ws).shape == (0, 7)


@settings(max_examples=8, phases=[Phase.generate])
@given(st.data())
def test_any_vocabulary_on_any_mesh(data):
    shapes = [(1, 1), (1, 2), (2, 1), (1, 3), (2, 2), (1, 4), (2, 3), (2, 4)]
    dp, tp = data.draw(
        st.sampled_from([s for s in shapes[::-1] if s[0] * s[1] <= jax.device_count()])
    )
    mesh = grid(data.draw(st.sampled_from(["AA", "EE", "AE", "EA"])), (dp, tp))
    requests = data.draw(st.integers(1, 4))
    vocab = data.draw(st.sampled_from([1, 2, 3, 7, 12, 97, 1025]))
    vocab_size = data.draw(st.none() | st.integers(1, vocab))
    arguments = logits_arguments(requests, vocab, data.draw(st.integers(0, 99)))
    want = on_one_device(lambda ws, *a: logits_ops(ws, *a, vocab_size), *arguments)
    arguments = placed(
        mesh, arguments, None if requests % dp else "dp", None if vocab % tp else "tp"
    )
    context = CONTEXTS[data.draw(st.sampled_from(list(CONTEXTS)))]
    with workspace(mesh, batch_axes="dp") as ws, context(mesh):
        got, _ = without_collectives(lambda *a: logits_ops(ws, *a, vocab_size), *arguments)
        assert_close(got, want)


def test_a_vocabulary_that_xla_splits_unevenly_is_not_moved():
    mesh, x = grid("AA"), normal(4, 25)

    def best(x):
        return jx.top_k(jax.lax.with_sharding_constraint(x * 2, P("dp", "tp")), 1, ws).ids

    with workspace(mesh, batch_axes="dp") as ws, jax.set_mesh(mesh):
        ids, _ = without_collectives(best, put(x, mesh, P("dp")))
        np.testing.assert_array_equal(ids, x.argmax(-1, keepdims=True))


@pytest.mark.parametrize("kinds", ["AAA", "EAE"])
@pytest.mark.parametrize(
    ("axes", "batch_axes"), [(("c", "a"), ("b",)), (("b",), ("c", "a"))], ids=["ranks", "rows"]
)
def test_tuples_of_axes(example, kinds, axes, batch_axes):
    mesh = grid(kinds, (2, 2 if jax.device_count() >= 8 else 1, 2), ("a", "b", "c"))
    with workspace(mesh, axes, batch_axes=batch_axes) as ws, jax.set_mesh(mesh):
        arguments = placed(mesh, example[0], batch_axes, axes)
        assert_close(without_collectives(lambda *a: logits_ops(ws, *a), *arguments)[0], example[1])


def test_explicit_axes_may_split_any_dimension():
    mesh, x = grid("EE"), normal(3, 4, 8)
    with workspace(mesh) as ws:
        got, _ = without_collectives(jx.merge_logits, put(x, mesh, P(None, "dp", "tp")), ws)
        assert got.sharding.spec == P(None, "dp", None)
        np.testing.assert_array_equal(got, x)


@pytest.mark.xla_collectives
@pytest.mark.parametrize(
    ("kinds", "rows", "columns"),
    [("AA", "dp", "tp"), ("EE", "tp", "dp"), ("EE", ("dp", "tp"), None)],
)
def test_xla_moves_what_lies_elsewhere(example, kinds, rows, columns):
    mesh = grid(kinds, (2, 2))
    with workspace(mesh) as ws, jax.set_mesh(mesh):
        arguments = placed(mesh, example[0], rows, columns)
        compiled = jax.jit(lambda *a: logits_ops(ws, *a)).lower(*arguments).compile()
        assert collectives(compiled.as_text())
        assert_close(compiled(*arguments), example[1])


@pytest.mark.xla_collectives
@pytest.mark.parametrize("kinds", ["AA", "EE"])
def test_the_xla_transport(example, kinds):
    mesh = grid(kinds)
    with workspace(mesh, batch_axes="dp", transport="xla") as ws:
        got = jax.jit(lambda *a: logits_ops(ws, *a))(*placed(mesh, example[0]))
        assert_close(got, example[1])


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_a_single_key_is_split_over_all_rows(impl):
    mesh, flat = grid("EE"), jnp.zeros((8, 1000))

    def draw(ws, x):
        return jx.sample(x, jax.random.key(1, impl=impl), ws).token

    with workspace(mesh) as ws:
        tokens, _ = without_collectives(draw, ws, put(flat, mesh, P("dp", "tp")))
        assert tokens.tolist() == on_one_device(draw, flat).tolist()
        assert len(set(tokens.tolist())) == 8
