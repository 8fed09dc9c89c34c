import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_bits
from hypothesis import given
from hypothesis import strategies as st
from kv.rig import DIMS, Side, ints, random_bits, status_of

import jax_ext as jx
from jax_ext import Status


def copier(side):
    return side.program(lambda cache, *pages: jx.copy_pages(cache, *pages, dims=side.dims))


def copy_and_check(side, program, sources, targets):
    pairs = [pair for pair in zip(sources, targets, strict=True) if -1 not in pair]
    bad = any(not 0 <= page < side.twin.pool for pair in pairs for page in pair) or any(
        one[1] in other for i, one in enumerate(pairs) for other in pairs[:i] + pairs[i + 1 :]
    )
    for source, target in [] if bad else pairs:
        for view in side.twin.views:
            view[target] = view[source]
    side.cache, status = program(side.cache, ints(*sources), ints(*targets))
    assert status_of(status) == (Status.BAD_INDEX if bad else Status.OK)
    side.check()
    return status_of(status)


@pytest.fixture(scope="module")
def copy():
    side = Side(2, dim=128)
    program = copier(side)
    return lambda sources, targets: copy_and_check(side, program, sources, targets)


@pytest.mark.parametrize(
    ("sources", "targets", "status"),
    [
        ([2, 2, 2, 5], [0, 7, 3, 1], Status.OK),
        ([-1, 4, 6, -1], [4, -1, 2, -1], Status.OK),
        ([3, 1, -1, -1], [3, 0, -1, -1], Status.OK),
        ([], [], Status.OK),
        ([0, 1, 2, 3], [4, 5, 6, 8], Status.BAD_INDEX),
        ([0, 1, 2, -2], [4, 5, 6, 7], Status.BAD_INDEX),
        ([0, 1, 2, 3], [4, 5, 6, 4], Status.BAD_INDEX),
        ([0, 1, 2, 4], [4, 5, 6, 7], Status.BAD_INDEX),
        ([3, 3, -1, -1], [3, 5, -1, -1], Status.BAD_INDEX),
    ],
)
def test_statuses(copy, sources, targets, status):
    assert copy(sources, targets) == status


@st.composite
def leaf(draw):
    axes = draw(st.sets(st.sampled_from(["token", "head", "dim", "layer"])))
    dtype = draw(st.sampled_from([jnp.uint8, jnp.bfloat16, jnp.float32]))
    return " ".join(draw(st.permutations(["page", *sorted(axes)]))), dtype


@given(st.lists(leaf(), min_size=1, max_size=3), st.sampled_from([1, 5, 8, 37, 64]), st.data())
def test_any_layout(leaves, dim, data):
    side = Side(data.draw(st.integers(1, 2)), leaves=leaves, page=12, dim=dim, layer=3)
    program, order = copier(side), data.draw(st.permutations(range(12)))
    sources = data.draw(st.lists(st.sampled_from([*order[:3], -1]), min_size=5, max_size=5))
    assert copy_and_check(side, program, sources, order[3:8]) == Status.OK
    lists = st.lists(st.integers(-2, 12), min_size=5, max_size=5)
    copy_and_check(side, program, data.draw(lists), data.draw(lists))


def test_one_page_to_thousands_on_one_device_without_shard_map():
    host = random_bits(np.random.default_rng(0), (10_000, 3), np.int16)
    targets = np.random.default_rng(1).permutation(9999)[:9000].astype(np.int32)
    sources = np.full_like(targets, 9999)
    cache, status = jx.copy_pages({"k": jnp.asarray(host)}, sources, targets, dims="page x")
    host[targets] = host[9999]
    assert status == Status.OK
    assert_same_bits(cache["k"], host)


@pytest.mark.slow
def test_more_steps_in_a_launch_than_an_int32_counts():
    # A page of 31 bytes takes 31 steps, and a launch takes 256 leaves.
    sources, targets = np.arange(272_000) % 7, np.arange(272_000) + 7
    pages = np.random.default_rng(0).integers(1, 256, (256, 7, 31), np.uint8)
    cache = [jnp.pad(own, ((0, len(targets)), (0, 0))) for own in pages]
    copy = jax.jit(lambda *args: jx.copy_pages(*args, dims="page x"), donate_argnums=0)
    cache, status = copy(cache, sources, targets)
    assert status == Status.OK
    for leaf, own in zip(cache, pages, strict=True):
        assert_same_bits(leaf[7:], own[sources])


def test_the_pool_is_not_copied():
    side = Side(2, page=4096)
    compiled = copier(side).lower(side.cache, ints(0), ints(1)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096


def test_a_sharded_cache_under_plain_jit_is_refused():
    with pytest.raises(ValueError, match="shard_map"):
        jax.jit(jx.copy_pages)(Side(2).cache, ints(0), ints(1))


@pytest.mark.parametrize(
    ("sources", "targets", "dims", "message"),
    [
        (ints(0, 1), ints(2), DIMS, "same length"),
        ([], [2], DIMS, "same length"),
        (np.zeros(1, np.float32), ints(2), DIMS, "source_pages .* float32"),
        (ints(0), ints(2)[None], DIMS, r"target_pages .* \(1, 1\)"),
        (ints(0), ints(2), "page dim", "names 2 axes"),
    ],
)
def test_bad_arguments(sources, targets, dims, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jx.copy_pages(jnp.zeros((8, 4, 4, 8)), sources, targets, dims=dims)


def test_a_cache_that_jax_would_narrow_is_refused():
    with pytest.raises(TypeError, match="float64, which JAX would narrow"):
        jx.copy_pages(np.zeros((4, 2)), ints(0), ints(1), dims="page x")
