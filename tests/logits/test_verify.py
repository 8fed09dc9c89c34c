"""`verify` gives the tokens of the reference, and they have the distribution of sampling."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from logits_model import assert_fits, batch, distribution, logits_of

import jax_ext as jx
from jax_ext.reference._noise import for_verify

K, VOCAB = 2, 2600


def split(group, x):
    """This rank's slice of whole logits, as `Ranks.program` would cut it."""
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % group.size)])
    width = x.shape[-1] // group.size
    return jax.lax.dynamic_slice_in_dim(x, width * jax.lax.axis_index("tp"), width, -1)


@functools.cache
def verifier(group, vocab, **options):
    """It gives the results with the draft logits, and without."""

    def both(x, draft_logits, drafts, keys, settings):
        call = functools.partial(jx.verify, x, drafts, keys, group.ws, vocab_size=vocab, **options)
        return call(draft_logits=split(group, draft_logits), **settings), call(**settings)

    return group.program(both)


@functools.cache
def example(vocab=VOCAB, dtype=np.float32, **options):
    """A request for each row of `batch`, some with short drafts, and the reference's results."""
    rows, _, settings = batch(vocab)
    random = np.random.default_rng(0)
    logits = np.stack([np.roll(rows, 5 * i, axis=1) for i in range(K + 1)], axis=1)
    spread = np.resize([0, 0.1, 0.5, 0.5, 2], len(rows))[:, None, None]
    draft_logits = (logits[:, :K] + spread * random.standard_normal(logits[:, :K].shape)).astype(
        dtype
    )
    keys = random.integers(2**32, size=(len(rows), K + 1, 2), dtype=np.uint32)

    @jax.jit
    def reference(logits, draft_logits):
        each = {name: np.stack([x] * K, axis=1) for name, x in settings.items()}
        drafts = jx.reference.sample(draft_logits, jax.random.key(9), (), **each, **options).token
        drafts = drafts.at[::7, 0].set(-1).at[3::7, 1].set(-5).at[5::11, 1].set(vocab)
        call = functools.partial(jx.reference.verify, logits, drafts, keys, (), **options)
        return drafts, (call(draft_logits=draft_logits, **settings), call(**settings))

    with jax.default_device(jax.devices("cpu")[0]):
        drafts, want = jax.device_get(reference(logits, draft_logits))
    return (logits, draft_logits, drafts, keys, settings), want


def assert_same(got, want):
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), got, want)


@pytest.mark.parametrize("size", [1, 2, 3, pytest.param(8, marks=pytest.mark.slow)])
def test_every_group_gives_the_tokens_of_the_reference(ranks, size):
    arguments, want = example()
    assert_same(verifier(ranks(size), VOCAB)(*arguments), want)
    for each in want:
        assert set(each.count) == {1, 2, 3}
        np.testing.assert_array_equal(each.tokens >= 0, np.arange(K + 1) < each.count[:, None])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "vocab", "dtype", "options"),
    [
        (4, 333, jnp.bfloat16, {"order": "joint", "softcap": 9.0}),
        (1, 50_257, np.float32, {}),
        (2, 32_000, jnp.float16, {"order": "min_p_last"}),
    ],
)
def test_other_vocabularies_dtypes_and_options(ranks, size, vocab, dtype, options):
    arguments, want = example(vocab, dtype, **options)
    assert_same(verifier(ranks(size), vocab, **options)(*arguments), want)


def test_a_request_gives_the_same_tokens_in_any_batch(ranks):
    arguments, want = example()
    for chosen in np.random.default_rng(0).permutation(len(arguments[0])).reshape(-1, 2):
        few, wanted = jax.tree.map(lambda x, at=chosen: x[at], (arguments, want))
        assert_same(verifier(ranks(1), VOCAB)(*few), wanted)


def test_without_draft_logits_the_tokens_are_those_of_sample(ranks):
    group, logits = ranks(2), logits_of("flat", 20, 50).reshape(5, 4, 50)

    def check(x, key):
        drawn = jx.sample(x, key, group.ws, top_p=0.9).token
        drafts = drawn[:, :3].at[1, 0].add(1).at[2, 2].add(1).at[3, 1].set(-1)
        nothing = jx.verify(x[:, :1], drafts[:, :0], key, group.ws, draft_logits=x[:, :0], top_k=1)
        return drawn, jx.verify(x, drafts, key, group.ws, top_p=0.9), nothing

    drawn, got, nothing = group.program(check)(logits, jax.random.key(0))
    assert got.count.tolist() == [4, 1, 3, 2, 4]
    assert_same(got.tokens, np.where(np.arange(4) < got.count[:, None], drawn, -1))
    assert nothing.tokens.tolist() == logits[:, :1].argmax(axis=-1).tolist()


def test_a_bad_row_counts_only_if_its_request_reaches_it(ranks):
    arguments, want = example()
    logits, draft_logits, drafts, _, settings = arguments = jax.tree.map(np.copy, arguments)
    logits[0::3, 1, 9], logits[1::9, 2], draft_logits[2::3, 1, -1] = np.nan, -np.inf, np.nan
    settings["temperature"][4] = -1
    request = np.arange(len(logits))
    got = verifier(ranks(2), VOCAB)(*arguments)
    for (tokens, count), before, reads_drafts in zip(got, want, [True, False], strict=True):
        bad = (request % 3 == 0) & (before.count > 1) | (request % 9 == 1) & (before.count > 2)
        bad |= reads_drafts & (request % 3 == 2) & (before.count > 1) & (drafts[:, 1] >= 0)
        bad[4] = True
        assert_same(count, np.where(bad, 0, before.count))
        assert_same(tokens, np.where(bad[:, None], -1, before.tokens))


@pytest.mark.parametrize("draft", [0, VOCAB])
def test_a_draft_that_q_cannot_give_is_replaced_by_a_draw_from_p(ranks, draft):
    (logits, draft_logits, drafts, keys, settings), _ = example()
    logits, draft_logits = logits.copy(), draft_logits.copy()
    logits[..., 0], draft_logits[..., 0] = logits.max(axis=-1), -np.inf
    verify = functools.partial(verifier(ranks(2), VOCAB), logits, draft_logits)
    _, drawn = verify(
        np.full_like(drafts, -1), jax.random.wrap_key_data(for_verify(keys), impl="rbg"), settings
    )
    assert_same(verify(np.full_like(drafts, draft), keys, settings)[0], drawn)
    assert set(drawn.count) == {1}


def test_a_request_whose_drafts_differ_between_ranks_has_no_tokens(ranks):
    group = ranks(2)

    def check(x):
        drafts = jnp.array([[1], [1]]).at[1].add(jax.lax.axis_index("tp"))
        return jx.verify(x, drafts, jax.random.key(0), group.ws, draft_logits=x[:, :1], top_k=1)

    got = group.map(check, check_vma=False)(np.eye(4, 8, 1, np.float32).reshape(2, 2, 8))
    assert got.tokens.tolist() == [[[1, 2], [-1, -1]]] * 2
    group.ws.check()


REQUESTS, SMALL = 3000, 300


@functools.cache
def many_requests(group):
    def tokens(x, draft_logits, settings, draft_temperature):
        x, q = (part[None].repeat(REQUESTS, 0) for part in (x, split(group, draft_logits)))
        drafting = settings | {"temperature": draft_temperature}
        drafts = jx.sample(q, jax.random.key(1), group.ws, **drafting).token
        call = functools.partial(jx.verify, x, drafts, jax.random.key(2), group.ws, **settings)
        return call(draft_logits=q).tokens, call().tokens

    return group.program(tokens)


def draw_many(group, settings, draft_temperature):
    logits = 2 * logits_of("flat", K + 1, SMALL)
    draft_logits = logits[:K] + logits_of("flat", K, SMALL, seed=1) / 2
    every = {"top_k": 0, "top_p": 1.0, "min_p": 0.0} | settings
    ps, qs = ([distribution(row, **settings) for row in rows] for rows in (logits, draft_logits))
    return many_requests(group)(logits, draft_logits, every, draft_temperature), ps, qs


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 2.0, "top_p": 0.8},
        {"temperature": 1.3, "top_k": 12, "top_p": 0.9, "min_p": 0.05},
    ],
)
def test_each_position_has_the_exact_distribution_and_rate_of_acceptance(ranks, settings):
    both, ps, qs = draw_many(ranks(2), settings, settings["temperature"])
    for tokens, agreement in zip(both, [np.minimum, np.multiply], strict=True):
        reached = np.sum(tokens >= 0, axis=0)
        for i, p in enumerate(ps):
            if reached[i] >= 200:
                assert_fits(tokens[tokens[:, i] >= 0, i], p)
        for i, q in enumerate(qs):
            rate = agreement(ps[i], q).sum()
            assert abs(reached[i + 1] - rate * reached[i]) < 4 * np.sqrt(
                rate * (1 - rate) * reached[i]
            )
    assert np.sum(both[0][:, K] >= 0) > REQUESTS / 3


def test_the_test_tells_drafts_that_were_not_drawn_from_their_logits(ranks):
    (biased, exact), ps, _ = draw_many(ranks(2), {"temperature": 1.0}, 0.7)
    assert_fits(exact[:, 0], ps[0])
    for i in range(K):
        with pytest.raises(AssertionError):
            assert_fits(biased[biased[:, i] >= 0, i], ps[i])


def test_the_drafts_may_have_been_sampled_with_the_same_keys(ranks):
    group, requests, p = ranks(2), 20_000, np.float32([0.1, 0.2, 0.3, 0.4])

    def speculate(x, keys):
        draft_logits = split(group, jnp.tile(np.log(p[::-1]), (requests, 1, 1)))
        drafts = jx.sample(draft_logits, keys[:, :1], group.ws).token
        return jx.verify(x, drafts, keys, group.ws, draft_logits=draft_logits).tokens[:, 0]

    keys = jax.random.split(jax.random.key(0), (requests, 2))
    tokens = group.program(speculate)(np.tile(np.log(p), (requests, 2, 1)), keys)
    assert_fits(tokens, p.astype(np.float64))
