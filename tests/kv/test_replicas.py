"""Meshes with replicas on either side."""

import jax
import numpy as np
import pytest
from global_arrays.rig import without_collectives
from helpers import devices_of
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P
from kv.queues import queues, random_recv, random_send, statuses_of
from kv.rig import DIMS, Side

import jax_ext as jx
from jax_ext import Status

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
LEAVES = (DIMS, np.int16), ("token page dim", np.int8)


def side(grid, first=0, kind=AUTO, **options):
    count = int(np.prod(list(grid.values())))
    return Side(count, first, grid=grid, kind=kind, leaves=LEAVES, seed=first, head=2, **options)


def exercise(rig, turns):
    random, seen = np.random.default_rng(0), set()
    for _ in range(turns):
        seen.update(*random_send(random, rig, 4, 3, 6))
        rig.source.refill()
        seen.update(*random_recv(random, rig, 4, 4, 6))
        queue = random.integers(rig.target.replicas)
        rig.forget(random.choice(["release", "cancel"]), random.integers(6), queue)
    assert {Status.OK, Status.NOT_READY} <= seen
    assert rig.link.stats().bytes_received > 0


@pytest.mark.parametrize(
    ("source", "target", "mode"),
    [
        ({"dp": 2, "tp": 2}, {"tp": 1, "dp": 3}, "put"),
        ({"tp": 2, "dp": 2}, {"a": 2, "tp": 1, "b": 2}, "get"),
        ({"tp": 2}, {"one": 1, "dp": 2, "tp": 2}, "get"),
        ({"dp": 3, "tp": 1}, {"tp": 2}, "put"),
    ],
)
def test_any_sequence_of_calls(source, target, mode):
    sides = side(source), side(target, 4, EXPLICIT, token=3)
    with queues(*sides, mode=mode, capacity=5, host_capacity=2) as rig:
        exercise(rig, 12)


def in_programs(rig, wrap):
    """Has the rig's calls go through `wrap(side, op)(cache, *arrays)`."""

    def send(cache, pages, request, to):
        return jx.send_kv(cache, pages, rig.link, request=request, to=to)

    def recv(cache, pages, request):
        return jx.recv_kv(cache, pages, rig.link, request=request, wait=False)

    sends, receives = wrap(rig.source, send), wrap(rig.target, recv)
    rig.run_send = lambda cache, pages, request, to: sends(cache, pages, request, to)[1]
    rig.run_recv = lambda cache, pages, request, wait: receives(cache, pages, request)
    return sends, receives


@pytest.mark.parametrize(
    ("manual", "kind"),
    [("", AUTO), ("", EXPLICIT), ("dp tp", AUTO), ("dp", EXPLICIT), ("tp", AUTO)],
)
def test_in_a_program(manual, kind):
    """`to` is traced, and each replica passes its own row where its axis is manual."""
    manual = set(manual.split())

    def wrap(side, op):
        def by_row(cache, *arrays):
            cache, status = op(cache, *(x[0] for x in arrays))
            return cache, status[None]

        def step(cache, *arrays):
            if not manual:
                return op(cache, *arrays)
            specs = [
                P(*({"page": "dp", "head": "tp"}.get(a) for a in d.split())) for d in side.dims
            ]
            specs = [P(*(axis if axis in manual else None for axis in spec)) for spec in specs]
            row = P(*manual & {"dp"})
            if kind == EXPLICIT:
                arrays = [jax.reshard(x, jax.NamedSharding(side.mesh, row)) for x in arrays]
            options = {"in_specs": (specs, *[row] * len(arrays)), "out_specs": (specs, row)}
            body = by_row if "dp" in manual else op
            return jax.shard_map(body, mesh=side.mesh, axis_names=manual, **options)(cache, *arrays)

        return jax.jit(step)

    grid = {"dp": 2, "tp": 2}
    with queues(side(grid, 0, kind), side(grid, 4, kind), capacity=5) as rig:
        before = [x.sharding for x in rig.target.cache]
        programs = in_programs(rig, wrap)
        exercise(rig, 3)
        for x, sharding in zip(rig.target.cache, before, strict=True):
            assert x.sharding.is_equivalent_to(sharding, x.ndim)
        assert programs[0]._cache_size() == 1


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_global_cache_stays_in_place_with_its_sharding(kind):
    both = side({"one": 1, "dp": 2, "tp": 2}, kind=kind)

    def swap(cache):
        cache, sent = jx.send_kv(cache, [[1], [2]], link, request=[7, 7], to=[1, 0])
        return jx.recv_kv(cache, [[0], [3]], link, request=7 + sent)

    with jx.KVLink(both.layout, both.layout, capacity=1, timeout=20) as link:
        shardings = [x.sharding for x in both.cache]
        (both.cache, status), _ = without_collectives(swap, both.cache, donate_argnums=0)
        assert statuses_of(status).tolist() == [Status.OK] * 2
        for x, sharding in zip(both.cache, shardings, strict=True):
            # For Auto axes, jit spells a result's spec in its own way.
            assert x.sharding == sharding or (
                kind == AUTO and x.sharding.is_equivalent_to(sharding, x.ndim)
            )
        for view in both.twin.views:
            view[[0, 8 + 3]] = view[[8 + 2, 1]]
        both.check()


def test_replicas_that_send_at_once_share_a_queue():
    source, target, count = side({"dp": 3, "tp": 1}), side({"tp": 1}, 3, page=192), 64
    with jx.KVLink(source.layout, target.layout, capacity=3 * count, timeout=20) as link:

        def sends(cache):
            def one(cache, i):
                return jx.send_kv(cache, [i % 8], link, request=lax.axis_index("dp") * count + i)

            return lax.scan(one, cache, np.arange(count))[1]

        program = jax.shard_map(
            sends, mesh=source.mesh, in_specs=(source.specs,), out_specs=P("dp")
        )
        assert not statuses_of(jax.jit(program)(source.cache)).any()
        ids = np.arange(3 * count)
        target.cache, status = link.recv(target.cache, ids[:, None], request=ids, wait=False)
        assert not statuses_of(status).any()
        for got, sent in zip(target.twin.views, source.twin.views, strict=True):
            got[:] = sent[ids // count * 8 + ids % 8]
        target.check()


def test_mistakes_are_named():
    both = side({"dp": 2, "tp": 1})
    with jx.KVLink(both.layout, both.layout, capacity=1) as link:
        with pytest.raises(TypeError, match=r"the target has 2 replicas\. Name one with `to`"):
            link.send(both.cache, [[0], [0]], request=[1, 2])
        with pytest.raises(TypeError, match="a leading axis for the 2 replicas"):
            link.send(both.cache, [0], request=1, to=0)
        for replica in None, 2, -1:
            with pytest.raises(ValueError, match=f"replica is {replica}. Pass one of the target's"):
                link.cancel(1, replica=replica)

        def lower(mesh, cache, specs):
            def send(cache):
                return jx.send_kv(cache, [0], link, request=1, to=0)[1][None]

            shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in cache]
            jax.jit(jax.shard_map(send, mesh=mesh, in_specs=(specs,), out_specs=P("dp"))).lower(
                shapes
            )

        with pytest.raises(ValueError, match="when 'page' is split over 2 replicas"):
            lower(both.mesh, both.cache, P())
        with pytest.raises(ValueError, match="in that order"):
            lower(Mesh(both.mesh.devices[::-1], ("dp", "tp")), both.cache, both.specs)
        half = both.twin.replica(0, 2).arrays[0][:8], both.twin.arrays[1][:, :8]
        with pytest.raises(ValueError, match="was set up for 2 replicas"):
            lower(Mesh(np.array([devices_of(1)]), ("dp", "tp")), half, P())
