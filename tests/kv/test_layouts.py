"""The caches that serving engines use, and the layouts that are refused."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import devices_of, mesh_of, on_gpu
from kv.rig import DIMS, Side, checked

import jax_ext as jx
from jax_ext import Status
from jax_ext._kv.plan import plan_link

BF16, FP8, F32 = jnp.bfloat16, jnp.float8_e4m3fn, jnp.float32
both_modes = pytest.mark.parametrize("mode", ["put", "get"])


def leaves(*dims, dtype=BF16):
    return {"leaves": [(each, dtype) for each in dims]}


def quantised(values, scales):
    return {"leaves": [(values, FP8), (scales, F32), ("page head", F32)] * 2}


def squares(*dims):
    return {"leaves": [(each, t) for each in dims for t in (FP8, BF16, F32, jnp.complex64)]}


REAL = {"head": 8, "dim": 128, "token": 16}
LONG = {"leaves": [(DIMS, FP8), (DIMS, BF16)], "head": 1, "token": 1, "dim": 1_800_001}
CASES = {
    "4 to 4": (4, REAL, 4, REAL),
    "2 to 4, heads first": (2, REAL, 4, REAL | leaves(*["head page token dim"] * 2)),
    "4 to 1, larger pages": (4, REAL, 1, REAL | {"token": 64}),
    "8 to 2, smaller pages": (8, REAL, 2, REAL | {"token": 4}),
    "stacked, with K and V in one array": (
        *(1, leaves("layer page kv head token dim") | {"layer": 3, "kv": 2}),
        *(2, leaves("kv layer page token head dim") | {"layer": 3, "kv": 2, "token": 6}),
    ),
    "transposed keys": (2, REAL | leaves(DIMS), 2, REAL | leaves("page head dim token")),
    "transposed squares of every width": (
        *(1, REAL | squares("page head dim token", "page dim token head", "page head token dim")),
        *(1, REAL | squares(DIMS, DIMS, "page token dim head") | {"token": 8}),
    ),
    "latent": (3, leaves("page token c") | {"c": 576}, 2, leaves("page token c") | {"c": 576}),
    "fp8 with scales": (
        *(2, quantised(DIMS, "page token head")),
        *(4, quantised("page head token dim", "page head token")),
    ),
    "a recurrent state": (2, leaves(DIMS, "page head dim"), 1, leaves(DIMS, "page dim head")),
    "from a dense cache": (1, {"token": 19}, 2, {"page": 40}),
    "into a dense cache": (2, {}, 1, {"token": 1001}),
    "padded heads": (3, {"heads": [0, 1, 2, 3, 4, -1]}, 2, {"heads": [0, 1, -1, 2, 3, 4]}),
    "a rank with nothing": (2, {"heads": [-1, 0]}, 3, {"heads": [0, -1, 0]}),
    "some of the heads": (2, {}, 2, {"heads": [3, 1]}),
    "more leaves than one launch takes": (1, leaves(*[DIMS] * 400), 1, leaves(*[DIMS] * 400)),
    "two launches, so long that warps claim their work": (1, LONG, 1, LONG),
    "more routes than one launch takes": (1, {"head": 70}, 2, {"heads": list(range(69, -1, -1))}),
}


@both_modes
@pytest.mark.parametrize("case", CASES)
def test_a_request_arrives(case, mode):
    source_ranks, source, target_ranks, target = CASES[case]
    sides = Side(source_ranks, **source), Side(target_ranks, source_ranks, seed=1, **target)
    with checked(*sides, capacity=6, mode=mode) as rig:
        assert rig.send([6, 0, 3, 7, 2, -1], 1) == Status.OK
        needed = len(rig.twin.positions(1, rig.target.twin))
        pages = np.random.default_rng(0).permutation(rig.target.twin.pool)[:needed]
        assert rig.recv(pages.tolist(), 1) == Status.OK


@both_modes
def test_a_prompt_in_chunks_after_a_skipped_prefix(mode):
    with checked(Side(2), Side(2, 2, seed=1, token=6), capacity=4, mode=mode) as rig:
        assert rig.send([-1, 5, -1, -1], 1) == rig.send([-1, -1, 2, 7], 2) == Status.OK
        assert rig.recv([-1, 0, 4], 2) == rig.recv([3, 0, -1], 1) == Status.OK
        sent = np.asarray(rig.source.cache[0])[[5, 2, 7]].reshape(12, -1)
        got = np.asarray(rig.target.cache[0])[[3, 0, 4]].reshape(18, -1)[4:16]
        assert got.tobytes() == sent.tobytes()


@both_modes
def test_more_pages_than_a_block_has_threads(mode):
    sizes = {"leaves": [("page token head", jnp.uint8)], "head": 2, "page": 9500}
    sides = Side(2, token=2, **sizes), Side(1, 2, seed=1, token=3, **sizes)
    random = np.random.default_rng(0)
    with checked(*sides, capacity=9010, mode=mode) as rig:
        assert rig.send([1, 2], 1) == rig.send([3], 2) == rig.recv([0], 1) == Status.OK
        assert rig.send(random.permutation(9500)[:9000].tolist(), 3) == Status.OK
        pages = random.permutation(9500)[:6000].tolist()
        assert rig.recv([*pages[:-1], pages[0]], 3) == Status.BAD_INDEX
        assert rig.recv(pages, 3) == Status.OK


@both_modes
def test_replicated_heads(mode):
    source, target = Side(1, head=2), Side(4, 1, heads=[0, 0, 1, 1])
    source.load([np.broadcast_to(np.array([[10], [20]], BF16), (8, 4, 2, 8)).copy()] * 2)
    with checked(source, target, capacity=1, mode=mode) as rig:
        assert rig.send([0], 1) == rig.recv([5], 1) == Status.OK
        assert np.asarray(target.cache[0])[5, 0, :, 0].tolist() == [10, 10, 20, 20]
        assert rig.link.stats().bytes_received == 2 * 4 * 4 * 8 * 2


@both_modes
def test_every_bit_pattern_survives(mode):
    patterns = np.r_[: 2**16, [0, 0x8001, 0, 0x8000], [0xFFFF] * (2**16 - 4)].astype(np.uint16)
    source, target = Side(2, page=2, dim=4096), Side(2, 2, page=2, dim=4096)
    source.load([patterns.view(BF16).reshape(2, 4, 4, 4096)] * 2)
    with checked(source, target, capacity=2, mode=mode) as rig:
        assert rig.send([0, 1], 1) == rig.recv([0, 1], 1) == Status.OK
        assert np.asarray(target.cache[1]).tobytes() == patterns.tobytes()


@pytest.mark.slow
def test_the_last_page_of_a_pool_over_four_gibibytes():
    shape, dims = (131073, 2, 16, 8, 128), "page kv token head dim"
    last, mesh = shape[0] - 1, mesh_of(1)
    page = np.random.default_rng(0).integers(1, 256, shape[1:], np.uint8)
    pool = jax.jit(lambda: jnp.zeros(shape, jnp.uint8).at[1].set(page))()
    layout = jx.KVLayout(pool, mesh, "tp", dims=dims)
    copy = jax.jit(lambda c, a, b: jx.copy_pages(c, a, b, dims=dims), donate_argnums=0)
    with jx.KVLink(layout, layout, capacity=1) as link:
        for source, target in (1, last), (last, 2):
            assert link.send(pool, [source], request=0) == Status.OK
            pool, _ = link.recv(pool, [target], request=0)
    pool, _ = copy(pool, jnp.array([last]), jnp.array([last - 1]))
    host = np.asarray(pool.max(axis=(1, 2, 3, 4)) if on_gpu() else pool).reshape(shape[0], -1)
    assert np.flatnonzero(host.max(axis=1)).tolist() == [1, 2, last - 1, last]
    for at in 1, 2, last - 1, last:
        np.testing.assert_array_equal(pool[at], page)


def shaped(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape or (8, 4, 4, 8), dtype)


def layout_of(cache, ranks=2, **options):
    return jx.KVLayout(cache, mesh_of(ranks), "tp", **options)


@pytest.mark.parametrize(
    ("cache", "options", "message"),
    [
        ({"k": shaped(), "w": shaped()}, {}, r"cache\['v'\] where the target has cache\['w'\]"),
        ({"k": shaped()}, {}, r"cache\['v'\] where the target has nothing"),
        ({"k": shaped(), "v": shaped(dtype=F32)}, {}, r"cache\['v'\] is bfloat16 .* float32"),
        ({"k": shaped(), "v": shaped(8, 4, 4, 16)}, {}, r"'dim' of cache\['v'\] .* 8 .* 16"),
        ({"k": shaped(), "v": shaped()}, {"dims": "page token head d"}, r"'dim' of cache\['k'\]"),
        ({"k": shaped(), "v": shaped(8, 4, 6, 8)}, {}, r"'head' of cache\['v'\] .* \[4, 5\]"),
        ({"k": shaped(), "v": shaped(8, 4, 2, 8)}, {}, r"'head' of cache\['v'\] .* \[2, 3\]"),
        ({"k": shaped(), "v": shaped()}, {"heads": [0, 1, 2, 9]}, r"'head' of .* \[9\]"),
    ],
)
def test_layouts_that_do_not_match(cache, options, message):
    source, target = layout_of({"k": shaped(), "v": shaped()}), layout_of(cache, **options)
    with pytest.raises(ValueError, match=message):
        jx.KVLink(source, target, capacity=1)


def test_a_leaf_without_tokens_needs_equal_pages():
    dims = [DIMS, "page dim"]
    sides = [layout_of([shaped(8, size, 4, 8), shaped(8, 3)], dims=dims) for size in (4, 2)]
    with pytest.raises(ValueError, match=r"cache\[1\] has no 'token' axis"):
        jx.KVLink(*sides, capacity=1)


@pytest.mark.parametrize(
    ("cache", "options", "message"),
    [
        ([], {}, "no arrays"),
        ([3.0], {}, r"cache\[0\] is 3.0"),
        (shaped(8, 4, 8), {}, r"names 4 axes, but cache has shape \(8, 4, 8\)"),
        (shaped(), {"dims": "block token head dim"}, "must have 'page'"),
        (shaped(), {"dims": "page token dim dim"}, "no name twice"),
        ([shaped()] * 2, {"dims": [DIMS] * 3}, "does not fit the cache's tree"),
        ([shaped()], {"dims": [4]}, "use a string"),
        ([shaped(), shaped(9, 4, 4, 8)], {}, r"'page' has length 8 in cache\[0\] but 9"),
        ([shaped(), shaped(8, 2, 4, 8)], {}, r"'token' has length 4 in cache\[0\] but 2"),
        (shaped(8, 4, 3, 8), {}, "length 3, which 2 ranks do not divide"),
        (shaped(0, 4, 4, 8), {}, "'page' of cache has length 0"),
        (shaped(dtype=jnp.int4), {}, "under a byte"),
        (shaped(), {"heads": [0, 1]}, "has 2 entries"),
        (shaped(), {"heads": [0, 1, 2, -2]}, "-1 for padding"),
        (shaped(), {"heads": [0.0, 1, 2, 3]}, "sequence of integers"),
        (shaped(), {"dims": "page token a b", "heads": [0, 1]}, "no leaf has a 'head' axis"),
    ],
)
def test_bad_layouts(cache, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        layout_of(cache, **options)


def test_replicas_must_divide_the_pages():
    devices_of(4)
    with pytest.raises(ValueError, match="length 7, which the mesh's 2 replicas do not divide"):
        jx.KVLayout(shaped(7, 4, 4, 8), mesh_of((2, 2), ("dp", "tp")), "tp")


@both_modes
def test_a_rank_gets_each_head_from_one_owner_and_the_owners_share_the_work(mode):
    source = layout_of(shaped(), 4, heads=[0, 0, 1, 1])._description
    target = layout_of(shaped(), 4, heads=[1, 0, 1, 0])._description
    plan = plan_link(*json.loads(json.dumps([source, target])), mode)
    assert plan == plan_link(source, target, mode)
    (move,) = plan.send if mode == "put" else plan.recv
    pairs = [(r.rank, r.owner) if mode == "put" else (r.owner, r.rank) for r in move.routes]
    assert sorted(pairs) == [(0, 1), (1, 3), (2, 0), (3, 2)]


@pytest.mark.parametrize("scalar", [np.array, jnp.array])
def test_heads_may_be_a_list_of_arrays_with_no_axes(scalar):
    given = layout_of(shaped(), 4, heads=[scalar(head) for head in (1, 0, 1, 0)])
    assert given._description == layout_of(shaped(), 4, heads=[1, 0, 1, 0])._description
