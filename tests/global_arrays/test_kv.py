"""`send_kv` and `recv_kv` on the global cache."""

import jax
import numpy as np
import pytest
from global_arrays.rig import CONTEXTS, grid, normal, without_collectives, workspace
from helpers import put
from jax.sharding import PartitionSpec as P

import jax_ext as jx

DIMS = {"k": "page token head dim", "latent": "page token dim"}
SPECS = {"k": P("dp", None, "tp"), "latent": P()}  # "dp" has size 1.
OLD, NEW = ({"k": normal(6, 4, 2, 8, seed=i), "latent": normal(6, 4, 8, seed=i)} for i in (0, 1))


def placed(cache, mesh, specs=SPECS):
    """A copy, since a CPU device borrows an aligned host array, which it cannot donate."""
    return {name: put(cache[name], mesh, specs[name]).copy() for name in cache}


def link_on(mesh):
    layout = jx.KVLayout(OLD, mesh, "tp", dims=DIMS)
    return jx.KVLink(layout, layout, capacity=4, timeout=20)


def move(link, source, target):
    source, sent = jx.send_kv(source, [4, 1], link, request=7)
    # The status orders the two calls.
    target, received = jx.recv_kv(target, [0, 5], link, request=7 + sent, wait=False)
    return source, target, (sent, received)


def check(source, target, statuses):
    assert [int(status) for status in statuses] == [jx.Status.OK] * 2
    for name in OLD:
        want = OLD[name].copy()
        want[[0, 5]] = NEW[name][[4, 1]]
        np.testing.assert_array_equal(target[name], want)
        np.testing.assert_array_equal(source[name], NEW[name])


def addresses(*caches):
    leaves = jax.tree.leaves(caches)
    return [shard.data.unsafe_buffer_pointer() for x in leaves for shard in x.addressable_shards]


@pytest.mark.parametrize(
    ("kinds", "context"),
    [("AA", "with"), ("AA", "set"), ("EE", "set"), ("EE", "none"), ("EA", "set")],
)
def test_a_donated_cache_stays_in_place(kinds, context):
    mesh = grid(kinds, (1, 2))
    with link_on(mesh) as link, CONTEXTS[context](mesh):
        caches = placed(NEW, mesh), placed(OLD, mesh)
        before, traced = addresses(caches), jax.jit(move).trace(link, *caches).jaxpr
        assert list(traced.out_avals[:4]) == list(traced.in_avals)
        results, text = without_collectives(move, link, *caches, donate_argnums=(1, 2))
        check(*results)
        assert addresses(results[:2]) == before
        assert not [line for line in text.splitlines() if "f32[6," in line and " copy(" in line]


@pytest.mark.parametrize("kinds", ["AA", "EE"])
def test_eagerly(kinds):
    mesh = grid(kinds, (1, 2))
    with link_on(mesh) as link:
        check(*move(link, placed(NEW, mesh), placed(OLD, mesh)))


@pytest.mark.parametrize("kinds", ["AA", "EE"])
@pytest.mark.parametrize("manual", ["tp", "dp"])
def test_in_a_partly_manual_shard_map(kinds, manual):
    mesh = grid(kinds, (1, 2))
    specs = {"k": P(None, None, "tp") if manual == "tp" else P("dp"), "latent": P()}
    with link_on(mesh) as link:
        options = {"in_specs": (specs, specs), "out_specs": (specs, specs, P())}
        f = jax.shard_map(lambda *a: move(link, *a), mesh=mesh, axis_names={manual}, **options)
        check(*without_collectives(f, placed(NEW, mesh), placed(OLD, mesh))[0])


@pytest.mark.parametrize("kinds", ["AA", "EE"])
def test_a_layout_on_a_second_mesh(kinds):
    mesh, specs = grid(kinds, (1, 2), ("dp", "model")), {"k": P("dp", None, "model"), "latent": P()}
    with link_on(grid("A", (2,), ("tp",))) as link, jax.set_mesh(mesh):
        caches = placed(NEW, mesh, specs), placed(OLD, mesh, specs)
        check(*without_collectives(move, link, *caches)[0])


def test_a_cache_that_lies_elsewhere_is_refused():
    for kinds, call in [("EE", jax.jit(move)), ("AA", move)]:
        mesh = grid(kinds, (1, 2))
        by_page = placed(OLD, mesh, {"k": P("tp"), "latent": P()})
        with link_on(mesh) as link, pytest.raises(ValueError, match=r"\['k'\].* layout has P"):
            call(link, by_page, by_page)


def test_a_ranks_shard_is_not_the_cache():
    with link_on(grid("AA", (1, 2))) as link, pytest.raises(ValueError, match="that it describes"):
        jx.send_kv(OLD | {"k": OLD["k"][:, :, :1]}, [0], link, request=0)


def test_a_step_receives_and_samples():
    mesh, logits = grid("AA", (1, 2)), normal(2, 9)

    def step(source, target, logits):
        return move(link, source, target), jx.top_k(logits, 1, ws).ids

    with link_on(mesh) as link, workspace(mesh) as ws:
        (moved, ids), _ = without_collectives(step, placed(NEW, mesh), placed(OLD, mesh), logits)
        check(*moved)
        np.testing.assert_array_equal(ids, logits.argmax(-1, keepdims=True))
