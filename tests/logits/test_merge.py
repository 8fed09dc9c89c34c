"""`merge_logits` and `merge_fragments` move every bit, and nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_bits, mesh_of, on_gpu
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import jax_ext as jx

OK, BAD_INDEX = 0, 7


def random_bits(shape, dtype, seed=0):
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(nbytes), dtype).reshape(shape).copy()


@pytest.mark.parametrize(
    ("size", "shape", "vocab", "dtype"),
    [
        (1, (3, 100), 99, np.float32),
        (2, (5, 128_256), 128_256, np.float32),
        (2, (1, 2), 1, jnp.float16),
        (3, (2, 3, 50_259), 50_257, jnp.bfloat16),
        (4, (160, 32_768), 32_000, np.float32),
        (4, (3000, 8), 3, np.float32),
        (8, (8 * 1002,), 8000, jnp.float16),
    ],
)
def test_merged_logits_keep_every_bit(ranks, size, shape, vocab, dtype):
    logits = random_bits(shape, dtype)
    got = ranks(size).run(jx.merge_logits, logits, vocab_size=vocab)
    assert_same_bits(got, logits[..., :vocab])


def test_no_pattern_is_taken_for_a_flag(ranks):
    pairs = [0x0000, 0x8001, 0x0000, 0x8000, 0xFFFF, 0xFFFF, 0xFFFF, 0xFFFF] * 4
    logits = np.uint16([*range(65536), *pairs]).view(jnp.bfloat16)
    assert_same_bits(ranks(4).run(jx.merge_logits, logits), logits)


merge = jax.jit(jx.merge_fragments, donate_argnums=0)


@given(
    seed=st.integers(0, 2**32),
    row=st.sampled_from([(1, jnp.bfloat16), (1027, np.float32), (4104, jnp.float16)]),
    form=st.sampled_from(["all", "by request", "by beam and listed"]),
)
def test_fragments_land_in_their_rows_and_no_others(seed, row, form):
    rng, (vocab, dtype) = np.random.default_rng(seed), row
    history = random_bits((5, 3, 7, vocab), dtype, seed)
    fragments = random_bits((3, 4, 2, vocab), dtype, seed + 1)
    slots, offsets = rng.permutation(np.arange(-1, 5))[:4], rng.integers(0, 5, 4)
    counts = {"all": None, "by request": rng.integers(0, 4, 4)}.get(
        form, rng.integers(0, 4, (4, 2))
    )

    want = history.copy()
    each = np.broadcast_to(3 if counts is None else counts.reshape(4, -1), (4, 2))
    for step, request, beam in np.ndindex(3, 4, 2):
        if slots[request] >= 0 and step < each[request, beam]:
            want[slots[request], beam, offsets[request] + step] = fragments[step, request, beam]
    given_as = list(fragments) if "listed" in form else fragments
    got = merge(jnp.asarray(history), given_as, slots=slots, offsets=offsets, counts=counts)
    assert got.status == OK
    assert_same_bits(got.history, want)


@pytest.mark.parametrize(
    ("slots", "offsets", "counts", "status"),
    [
        ([0, 3], [0, 0], [2, 2], BAD_INDEX),
        ([0, -2], [0, 0], [2, 2], BAD_INDEX),
        ([0, 1], [0, 3], [2, 2], BAD_INDEX),
        ([0, 1], [0, -1], [2, 2], BAD_INDEX),
        ([0, 1], [0, 2**31 - 1], [2, 2], BAD_INDEX),
        ([0, 1], [0, 0], [2, 3], BAD_INDEX),
        ([0, 1], [0, 0], [2, -1], BAD_INDEX),
        ([1, 1], [0, 1], [2, 2], BAD_INDEX),
        ([1, 1], [0, 2], [2, 2], OK),
        ([0, 1], [0, 3], [2, 1], OK),
        ([0, -1], [0, 99], [2, 99], OK),
    ],
)
def test_a_bad_index_writes_nothing(slots, offsets, counts, status):
    indices = {"slots": np.int32(slots), "offsets": np.int32(offsets), "counts": np.int32(counts)}
    got = merge(jnp.zeros((3, 1, 4, 1)), jnp.ones((2, 2, 1, 1)), **indices)
    assert got.status == status
    written = sum(count for slot, count in zip(slots, counts, strict=True) if slot >= 0)
    assert np.sum(np.asarray(got.history)) == (written if status == OK else 0)


def test_requests_back_to_back_do_not_mix():
    history = jnp.zeros((2, 2, 50, 3000))
    for step in range(50):
        for slot in (0, 1):
            fragment = np.full((1, 1, 2, 3000), slot + 1, np.float32)
            history, _ = merge(history, fragment, slots=np.int32([slot]), offsets=np.int32([step]))
    np.testing.assert_array_equal(history, np.broadcast_to([[[[1]]], [[[2]]]], history.shape))


@pytest.mark.parametrize("steps", [256, 257])
def test_a_list_may_be_of_any_length(steps):
    parts = list(np.arange(steps, dtype=np.float32).reshape(steps, 1, 1, 1))
    got = merge(jnp.zeros((1, 1, steps, 1)), parts, slots=np.int32([0]), offsets=np.int32([0]))
    assert got.history.ravel().tolist() == list(range(steps))


def test_a_donated_history_is_not_copied():
    history = jnp.zeros((2, 2, 64, 1024))
    program = merge.lower(
        history, history[:1, :, :2], slots=np.int32([0, 1]), offsets=np.int32([0, 0])
    )
    memory = program.compile().memory_analysis()
    assert memory.alias_size_in_bytes == history.nbytes
    assert memory.temp_size_in_bytes < history.nbytes / 16


@pytest.mark.slow
def test_offsets_past_32_bits():
    if on_gpu() and jax.devices()[0].memory_stats()["bytes_limit"] < 9 * 2**30:
        pytest.skip("needs 9 GiB on one device")
    history = jnp.zeros((2, 1, 16_400, 2**17), jnp.bfloat16)
    fragment = jnp.ones((1, 1, 1, 2**17), jnp.bfloat16)
    history, status = merge(history, fragment, slots=np.int32([1]), offsets=np.int32([16_399]))
    ends = jax.jit(lambda x: x[..., :: 2**17 - 1])(history)
    assert status == OK
    assert np.argwhere(np.asarray(ends)).tolist() == [[1, 0, 16_399, 0], [1, 0, 16_399, 1]]


def test_a_64_bit_slot_does_not_wrap_into_a_valid_one():
    for slots in np.array([2**32]), [2**70]:
        got = jx.merge_fragments(
            jnp.zeros((1, 1, 1, 1)), jnp.ones((1, 1, 1, 1)), slots=slots, offsets=[0]
        )
        assert (got.status, got.history.item()) == (BAD_INDEX, 0)


@pytest.mark.parametrize(
    ("slots", "steps", "requests", "status"),
    [(2, 1, 1, OK), (2, 0, 1, OK), (2, 1, 0, OK), (0, 1, 1, BAD_INDEX)],
)
def test_a_sharded_history_has_one_status_even_if_something_is_empty(
    slots, steps, requests, status
):
    columns = P(None, None, None, "tp")

    @jax.jit
    @jax.shard_map(mesh=mesh_of(2), in_specs=(columns, columns, P()), out_specs=(columns, P()))
    def program(history, fragments, zeros):
        return tuple(jx.merge_fragments(history, fragments, slots=zeros, offsets=zeros))

    history, fragments = np.zeros((slots, 1, 1, 8), "f4"), np.ones((steps, requests, 1, 8), "f4")
    got = program(history, fragments, np.zeros(requests, np.int32))
    history[:1] = steps * requests
    assert got[1] == status
    assert_same_bits(got[0], history)


@pytest.mark.parametrize("requests", [256, 257])
def test_an_overlap_is_found_among_many_requests(requests):
    """They tile two slots in a random order, and beam 1 of every third request is empty."""
    place = np.random.default_rng(0).permutation(requests).astype(np.int32)
    counts = np.stack([np.ones_like(place), np.sign(place % 3)], axis=1)

    def status(*changes):
        changed = counts.copy()
        for at, beam, count in changes:
            changed[place == at, beam] = count
        history, fragments = jnp.zeros((2, 2, 150, 1)), jnp.ones((3, requests, 2, 1))
        got = merge(history, fragments, slots=place // 150, offsets=place % 150, counts=changed)
        assert np.sum(np.asarray(got.history)) == (changed.sum() if got.status == OK else 0)
        return got.status

    assert status() == status((2, 1, 2)) == status((2, 0, 3), (3, 0, 0), (4, 0, 0)) == OK
    assert status((2, 0, 2)) == status((2, 1, 3)) == status((200, 1, 3)) == BAD_INDEX


def test_millions_of_requests_are_merged():
    """A check of every pair would outlast the suite's deadline."""
    slots = np.arange(3 * 10**6, dtype=np.int32)[::-1]
    fragments = slots.astype(np.float32).reshape(1, -1, 1, 1)
    got = merge(jnp.zeros((len(slots), 1, 1, 1)), fragments, slots=slots, offsets=0 * slots)
    np.testing.assert_array_equal(np.ravel(got.history), slots[::-1])
