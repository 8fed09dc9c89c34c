"""Random layouts, head maps and calls, against the model."""

from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import on_gpu
from hypothesis import given, settings
from hypothesis import strategies as st
from kv import queues
from kv.rig import Side, checked
from kv.two_jobs import both_transports

import jax_ext as jx

LENGTH = 6  # Of a source's page list.
DTYPES = [jnp.bfloat16, jnp.float32, jnp.float8_e4m3fn, jnp.uint8]


@st.composite
def head_maps(draw, heads, ranks):
    """Every head at least once, with copies and padding, in order or shuffled."""
    length = ranks * (-(-heads // ranks) + draw(st.integers(0, 1)))
    extra = [draw(st.integers(-1, heads - 1)) for _ in range(length - heads)]
    listed = [*range(heads), *extra]
    return draw(st.one_of(st.just(listed), st.permutations(listed)))


@st.composite
def side_pairs(draw, replicated=False):
    heads = draw(st.sampled_from([1, 2, 3, 4, 8]))
    sizes = {"dim": draw(st.sampled_from([1, 3, 8, 40, 64])), "kv": 2, "layer": 3}
    page_sizes = [draw(st.sampled_from([1, 2, 3, 4, 8])) for _ in range(2)]
    optional = ["kv", "layer", "dim", *(["token"] if len(set(page_sizes)) == 1 else [])]
    kinds = []
    for index in range(draw(st.integers(1, 3))):
        axes = {"page", "token", "head", *optional}
        axes -= draw(st.sets(st.sampled_from(optional + ["head"] * bool(index))))
        kinds.append((sorted(axes), draw(st.sampled_from(DTYPES)), draw(st.integers(1, 2))))
    # Only a range of layers may be linked, and each leaf may have its own head map.
    has_part, layers, by_leaf = draw(st.booleans()), draw(st.integers(1, 3)), draw(st.booleans())
    kinds = [(sorted({*axes, *["layer"] * has_part}), *rest) for axes, *rest in kinds]
    counts = [draw(st.integers(1, 5)) if by_leaf else heads for _ in kinds]
    sides = []
    for seed, token in enumerate(page_sizes):
        replicas = draw(st.integers(1, min(3, jax.device_count()))) if replicated else 1
        ranks = draw(st.integers(1, min(4, jax.device_count() // replicas)))
        leaves, maps = [], ()
        for (axes, dtype, copies), count in zip(kinds, counts, strict=True):
            for _ in range(copies):
                maps += (draw(head_maps(count, ranks)) if "head" in axes else None,)
            order = draw(st.permutations(axes))
            if draw(st.booleans()):
                order = sorted(order, key=lambda axis: axis == "dim")
            leaves += [(" ".join(order), dtype)] * copies
        place = {"first": draw(st.integers(0, 4)), "heads": maps if by_leaf else maps[0]}
        if has_part:
            start = draw(st.integers(0, 2))
            place["part"] = {"layer": slice(start, start + layers)}
            sizes["layer"] = start + layers + draw(st.integers(0, 1))
        if replicated:
            place["grid"] = dict(draw(st.permutations([("dp", replicas), ("tp", ranks)])))
        place |= {"seed": seed, "page": draw(st.integers(5, 12)), "token": token}
        sides.append(Side(replicas * ranks, leaves=leaves, **place, **sizes))
    return sides


def random_send(draw, rig, request):
    page = st.one_of(st.just(-1), st.integers(0, rig.source.twin.pool - 1))
    pages = draw(st.lists(page, min_size=1, max_size=LENGTH))
    if draw(st.integers(0, 15)) == 15:
        pages[-1] = draw(st.sampled_from([-2, rig.source.twin.pool]))
    rig.send(pages, request)


def random_recv(draw, rig, request, *, exact=False):
    """Lists what was sent, as far as the pool goes. Unless `exact`, may skip or spoil an entry."""
    twin = rig.target.twin
    sent = rig.twin.positions(request, twin) if request in rig.twin.waiting else [0]
    free = draw(st.permutations(range(twin.pool)))
    pages = [-1] * (max(sent, default=0) + 2)
    for position, page in zip(sent, free, strict=False):
        pages[position] = page
    if not exact and draw(st.booleans()):
        at = draw(st.integers(0, len(pages) - 1))
        pages[at] = draw(st.one_of(st.just(-1), st.integers(-2, twin.pool)))
    return rig.recv(pages, request)


@settings(max_examples=8 if on_gpu() else 25)
@given(side_pairs(), st.sampled_from(["put", "get"]), st.data())
def test_any_layout_reaches_any_layout(sides, mode, data):
    with checked(*sides, mode=mode, capacity=LENGTH, host_capacity=LENGTH) as rig:
        page = st.integers(0, rig.source.twin.pool - 1)
        whole = data.draw(st.lists(page, min_size=LENGTH, max_size=LENGTH))
        assert rig.send(whole, 0) == jx.Status.OK
        rig.source.refill()
        random_send(data.draw, rig, 1)  # Goes to the host.
        random_recv(data.draw, rig, 1)
        assert random_recv(data.draw, rig, 0, exact=True) == jx.Status.OK


@both_transports
@settings(max_examples=3 if on_gpu() else 5)
@given(side_pairs(replicated=True), st.sampled_from(["put", "get"]), st.data())
def test_any_replicas_trade_any_entries(transport, sides, mode, data):
    count, capacity = data.draw(st.integers(2, 6)), data.draw(st.integers(3, 9))
    random, ids = np.random.default_rng(data.draw(st.integers(0, 2**32))), 6
    options = {"mode": mode, "capacity": capacity, "metadata_size": 3, "transport": transport}
    with queues.queues(*sides, **options) as rig:
        for _ in range(6):
            rig.forget("cancel", random.integers(ids), random.integers(rig.target.replicas))
            queues.random_send(random, rig, count, 3, ids)
            rig.source.refill()
            queues.random_recv(random, rig, count, 24, ids)
        assert rig.link.stats().bytes_sent > 0


# Comparing every byte after each call is a dozen round trips to a GPU.
@pytest.mark.parametrize("mode", ["put", "get"])
@both_transports
@settings(max_examples=3 if on_gpu() else 7)
@given(
    st.integers(1, 7),
    st.sampled_from([0, 2, 9]),
    st.sampled_from([1, 5, 256]),
    st.integers(0, 2**32).map(Random),
    st.data(),
)
def test_any_sequence_of_calls(mode, transport, capacity, host_capacity, words, random, data):
    sides = Side(2), Side(2, 2, seed=1, token=3)
    options = {"mode": mode, "capacity": capacity, "metadata_size": words, "transport": transport}
    with checked(*sides, host_capacity=host_capacity * (transport == "peer"), **options) as rig:
        for _ in range(40):
            call = random.choices(["send", "recv", "release", "cancel"], [6, 3, 1, 1])[0]
            request = random.randrange(10)
            if call == "send":
                random_send(data.draw, rig, request)
                rig.source.refill()
            elif call == "recv":
                random_recv(data.draw, rig, request)
            else:
                getattr(rig, call)(request)
        for request in list(rig.twin.waiting):
            assert random_recv(data.draw, rig, request, exact=True) == jx.Status.OK
        assert rig.link.stats().pages_in_use == rig.link.stats().host_pages_in_use == 0
