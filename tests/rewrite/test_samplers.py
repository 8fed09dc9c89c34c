"""Samplers as models write them give `jax.jit`'s tokens, with no sort and no XLA collective."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import samplers
from helpers import put
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import PartitionSpec as P
from rewrite_model import BF16, F32, census, mesh_with, workspace

import jax_ext as jx

ROWS, VOCAB = 8, 1056


def inputs(seed=0, rows=ROWS, vocab=VOCAB, dtype=F32):
    """Rows that are flat, peaked, tied and mostly -inf, each with its own p and k."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((rows, vocab)) * np.resize([1, 4, 2, 3], (rows, 1))
    x[2::4] = np.round(x[2::4])
    x[3::4] = np.where(x[3::4] > 3, np.round(x[3::4]), -np.inf)
    p = random.uniform(0.01, 0.99, (rows, 1)).astype(F32)
    k = random.choice([1, 2, 40, 1030, vocab], (rows, 1)).astype(np.int32)
    return x.astype(dtype), p, k


def replicated(x):
    if jax.typeof(x).sharding.mesh.explicit_axes:
        return jax.reshard(x, P())
    return lax.with_sharding_constraint(x, P())


def run(function, arguments, style="auto", shape=(1, 4), replicates=False, spec=None):
    """Our results, `jax.jit`'s on one device, and the compiled program."""
    mesh, (x, *rest) = mesh_with(style, shape), arguments
    spec = spec or P("dp" if shape[0] > 1 else None, *[None] * (x.ndim - 2), "tp")

    def step(x, *rest):
        return function(replicated(x) if replicates else x, *rest)

    with jax.set_mesh(mesh):
        placed = put(x, mesh, spec), *(put(each, mesh, P()) for each in rest)
        compiled = jx.jit(step, workspace(mesh)).lower(*placed).compile()
        got = jax.device_get(compiled(*placed))
    want = jax.jit(function)(*jax.device_put(arguments, jax.devices("cpu")[0]))
    return got, jax.device_get(want), compiled


def assert_ours(compiled, sorts=False):
    assert not [name for name in census(compiled) if "-" in name]
    if not sorts:
        assert not re.search(r" sort\(|DeviceRadixSort|\"TopK\"", compiled.as_text())
        assert not re.search(rf"\[[\d,]*{VOCAB}\]\S* custom-call", compiled.as_text())


def check(filtered, arguments=None, **options):
    """Compares the tokens, and how many tokens of each row could have been drawn."""

    def sample(x, p, k):
        logits = filtered(x / 0.5, p, k)
        return jax.random.categorical(jax.random.key(0), logits), (logits > -1e4).sum(-1)

    got, want, compiled = run(sample, arguments or inputs(), **options)
    np.testing.assert_array_equal(got, want)
    assert "cutoff" in census(compiled)
    return compiled


def choice(table):
    return st.sampled_from(sorted(table))


SPELLINGS = st.one_of(
    st.tuples(
        st.just(samplers.by_threshold),
        *map(choice, [samplers.SORTS, samplers.SOFTMAXES, samplers.CUTOFFS]),
    ),
    st.tuples(
        st.just(samplers.by_inverse),
        *map(choice, [samplers.ARGSORTS, samplers.SOFTMAXES, samplers.KEEPS, samplers.UNSORTS]),
        st.booleans(),
    ),
)
PLACES = [{}, {"replicates": True}, {"style": "explicit", "replicates": True}]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(SPELLINGS, st.sampled_from(PLACES), st.sampled_from([1, ROWS]), st.integers(0, 9))
def test_any_spelling_of_top_p_gives_the_same_tokens(spelling, place, rows, seed):
    make, *choices = spelling
    assert_ours(check(make(*choices), inputs(seed, rows), **place))


def each_spelling():
    for make, tables in [
        (
            samplers.by_threshold,
            {"sort": samplers.SORTS, "probs": samplers.SOFTMAXES, "cutoff": samplers.CUTOFFS},
        ),
        (
            samplers.by_inverse,
            {"argsort": samplers.ARGSORTS, "keep": samplers.KEEPS, "unsort": samplers.UNSORTS},
        ),
    ]:
        for name, table in tables.items():
            yield from (pytest.param(make(**{name: key}), id=f"{name}={key}") for key in table)
    yield from (pytest.param(each, id=each.__name__) for each in samplers.OTHERS)


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES, ids=["sharded", "replicated", "explicit"])
@pytest.mark.parametrize("filtered", list(each_spelling()))
def test_each_spelling(filtered, place):
    assert_ours(check(filtered, **place))


@pytest.mark.parametrize("filtered", samplers.OTHERS[:3])
def test_top_k_and_sorted_probabilities(filtered):
    assert_ours(check(filtered))


def test_one_row_with_no_batch_axis():
    assert_ours(check(samplers.by_inverse(), [x[0] for x in inputs()], spec=P("tp")))


@pytest.mark.parametrize(
    "filtered", [samplers.by_threshold(), samplers.by_inverse(keep="not over"), samplers.by_kth]
)
def test_settings_outside_their_range(filtered):
    x, p, k = inputs()
    p[:4, 0], k[:4, 0] = (0, -1, 1.5, np.nan), (0, -3, VOCAB + 1, 2**31 - 1)
    check(filtered, (x, p, k))


@pytest.mark.parametrize("style", ["auto", "explicit"])
def test_filtered_logits_that_were_replicated_are_returned_so(style):
    got, want, compiled = run(samplers.by_inverse(masks=False), inputs(), style, replicates=True)
    np.testing.assert_array_equal(got, want)
    assert compiled.output_shardings.is_fully_replicated
    assert census(compiled) == {"cutoff": 1, "all_gather": 1}


def test_gemma_s_top_p_is_two_calls():
    def sample(x, p, k):
        return jax.random.categorical(jax.random.key(0), samplers.by_threshold()(x / 0.7, 0.9, k))

    x, p, k = inputs()
    x[0, 77], x[1], x[4, 5] = np.nan, -np.inf, np.inf
    got, want, compiled = run(sample, (x, p, k), shape=(2, 2))
    assert got.tolist() == want.tolist()
    assert census(compiled) == {"cutoff": 1, "top_k": 1}


@pytest.mark.parametrize(("keep", "kept"), [("less own", 4), ("not over", 5)])
def test_a_mass_of_exactly_p(keep, kept):
    x, _, k = inputs(rows=1)
    x[:] = np.where(np.arange(VOCAB) % 132 == 0, 0, -np.inf)
    filtered = samplers.by_inverse(keep=keep)
    got, want, _ = run(lambda *args: (filtered(*args) == 0).sum(-1), (x, np.float32(0.5), k))
    assert got.tolist() == want.tolist() == [kept]


def test_bfloat16_logits_get_the_cutoff_of_float32_sums():
    def in_float32(x, p, k):
        ordered = jnp.sort(x, descending=True)
        probs = jax.nn.softmax(ordered.astype(F32))
        return jnp.where(x < samplers.CUTOFFS["counted"](ordered, probs, p), -jnp.inf, x)

    arguments = inputs(dtype=BF16)
    assert_ours(check(in_float32, arguments))
    got, *_ = run(lambda *args: (samplers.by_threshold()(*args) > -1e4).sum(-1), arguments)
    assert got.tolist() == (in_float32(*map(jnp.asarray, arguments)) > -1e4).sum(-1).tolist()


@pytest.mark.xla_collectives
def test_a_vocabulary_that_does_not_divide():
    def uneven(x, p, k):
        x = x[:, :-3]
        if not jax.sharding.get_abstract_mesh().empty:
            x = lax.with_sharding_constraint(x, P(None, "tp"))
        return samplers.by_inverse()(x, p, k)

    check(uneven)


@pytest.mark.parametrize("style", ["auto", "explicit"])
def test_logits_that_are_replicated_only_to_be_sampled_are_not_gathered(style):
    def sample(x):
        x = x[:, -1].astype(F32)
        token = jax.random.categorical(jax.random.key(0), x / 0.5)
        logprob = samplers.take(jax.nn.log_softmax(x), token[:, None])
        return x.argmax(-1), lax.top_k(x, 3), token, logprob

    x = inputs(dtype=BF16)[0].reshape(4, 2, VOCAB)
    got, want, compiled = run(sample, (x,), style, replicates=True)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6, atol=1e-6), got, want)
    assert_ours(compiled)


def test_returned_logits_of_any_size_are_gathered_by_our_kernel():
    x = inputs(rows=1024)[0]
    got, want, compiled = run(lambda x: (x, x.argmax(-1)), (x,), replicates=True)
    jax.tree.map(np.testing.assert_array_equal, got, want)
    assert census(compiled) == {"all_gather": 1, "top_k": 1}


def test_a_router_s_softmax_keeps_its_one_gather():
    x = inputs(vocab=64)[0]
    *_, compiled = run(lambda x: lax.top_k(jax.nn.softmax(x), 2), (x,), replicates=True)
    assert census(compiled) == {"all_gather": 1}


@pytest.mark.parametrize("style", ["auto", "explicit"])
def test_maximum_softmax_and_logsumexp(style):
    def reduce(x):
        return x.max(-1), x.min(), jax.nn.softmax(x), jax.nn.logsumexp(x, -1), (x > 1).sum(-1)

    x = inputs()[0]
    x[0, 700], x[1] = np.inf, -np.inf
    got, want, compiled = run(reduce, (x,), style)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), got, want)
    assert_ours(compiled)


def test_pmax():
    mesh, x = mesh_with(shape=(1, 4)), inputs()[0]
    top = jax.shard_map(
        lambda x: lax.pmax(x.max(-1), "tp"), mesh=mesh, in_specs=P(None, "tp"), out_specs=P()
    )
    compiled = jx.jit(top, workspace(mesh)).lower(x).compile()
    assert compiled(put(x, mesh, P(None, "tp"))).tolist() == x.max(-1).tolist()
    assert census(compiled) == {"all_gather": 1}


def test_an_id_outside_the_row_is_filled_or_clipped():
    def pick(x, ids):
        return samplers.take(x, ids), jnp.take_along_axis(x, ids, -1, mode="clip")

    ids = np.int32([0, 263, 264, VOCAB - 1, VOCAB, -1, -VOCAB - 1, 2**31 - 1])[:, None]
    got, want, compiled = run(pick, (inputs()[0], ids))
    np.testing.assert_array_equal(got, want)
    assert_ours(compiled)


def in_sorted_order(x, p, k):
    """As keras-hub: the noise of a token depends on its place."""
    probs, ids = lax.top_k(jax.nn.softmax(x), x.shape[-1])
    kept = jnp.where(samplers.KEEPS["shifted"](probs, p), probs, 0)
    return samplers.take(ids, jax.random.categorical(jax.random.key(0), jnp.log(kept))[:, None])


def test_a_filter_that_is_not_known_costs_one_gather():
    got, want, compiled = run(lambda *args: sorted_twice(*args).argmax(-1), inputs())
    assert got.tolist() == want.tolist()
    assert census(compiled) == {"all_gather": 1}


def test_a_sampler_that_needs_its_sort_gets_our_gather_and_advice():
    got, want, compiled = run(in_sorted_order, inputs())
    assert got.tolist() == want.tolist()
    assert_ours(compiled, sorts=True)
    mesh, (x, p, k) = mesh_with(shape=(1, 4)), inputs()
    report = jx.jit(in_sorted_order, workspace(mesh)).explain(put(x, mesh, P(None, "tp")), p, k)
    line = in_sorted_order.__code__.co_firstlineno + 2
    assert re.search(rf"test_samplers.py:{line}\b.*sort.*jx\.sample\(logits, keys, ws", report)


def unnormalised(x, p, k):
    ordered = jnp.sort(x, descending=True)
    return x < samplers.CUTOFFS["counted"](ordered, jnp.exp(ordered) / 5000, p)


def of_other_logits(x, p, k):
    order = jnp.argsort(-x)
    kept = samplers.KEEPS["less own"](jax.nn.softmax(samplers.take(jnp.sin(x), order)), p)
    return samplers.UNSORTS["argsort"](kept, order)


def of_another_row(x, p, k):
    ordered = jnp.sort(x, descending=True)
    count = (jax.nn.softmax(ordered).cumsum(-1) < p).sum(-1)
    return x < ordered[jnp.arange(len(x))[::-1], count][:, None]


def sorted_twice(x, p, k):
    order = jnp.argsort(-x)
    kept = samplers.KEEPS["less own"](jax.nn.softmax(samplers.take(x, order)), p)
    return samplers.take(kept, order)


def of_the_worst(x, p, k):
    ordered = jnp.sort(x)
    return x < samplers.CUTOFFS["counted"](ordered, jax.nn.softmax(-1 * ordered), p)


@pytest.mark.xla_collectives
@pytest.mark.parametrize(
    "look_alike", [unnormalised, of_other_logits, of_another_row, sorted_twice, of_the_worst]
)
def test_what_only_looks_like_top_p_keeps_its_sort(look_alike):
    x, p, k = inputs(rows=2, vocab=64)
    got, want, compiled = run(lambda *args: look_alike(*args).argmax(-1), (x, p, k))
    assert got.tolist() == want.tolist()
    assert "cutoff" not in census(compiled)


@pytest.mark.xla_collectives
def test_a_quantile_keeps_its_sort_and_so_its_answer_beside_a_nan():
    x = inputs(rows=2, vocab=64)[0]
    x[0, 3] = np.nan
    got, want, _ = run(lambda x: jnp.sort(x)[:, 32], (x,))
    assert got.tolist() == want.tolist()
