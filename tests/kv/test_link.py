"""A link's life from set-up to exit, and the arguments that are refused."""

import copy
import gc
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import devices_of, run_script
from jax.sharding import PartitionSpec as P
from kv.rig import Side, checked, ints, status_of

import jax_ext as jx
from jax_ext import Status
from jax_ext._kv import wiring
from jax_ext._kv.directory import SOURCE, TARGET, Presence
from jax_ext._runtime import Kv, native
from jax_ext._setup import memory
from jax_ext._setup.group import Group


@pytest.fixture(scope="module")
def rig():
    with checked(capacity=4) as rig:
        yield rig


def test_send_keeps_the_cache_and_recv_donates_it(rig):
    rig.target.refill()  # XLA:CPU cannot donate an array that NumPy has a view of.
    source, target = rig.source.cache[0], rig.target.cache[0]
    assert rig.link.send(rig.source.cache, [1], request=1) == Status.OK
    assert rig.link.recv(rig.target.cache, [2], request=1)[1] == Status.OK
    assert (source.is_deleted(), target.is_deleted()) == (False, True)
    rig.target.refill()


def test_lists_of_any_length_share_one_program(rig):
    for length in 0, 1, 3, 200:
        pages = ([0, 1, 2] + [-1] * length)[:length]
        assert rig.send(pages, 1) == rig.recv(pages, 1) == Status.OK
    programs = [p for side in rig.link._state.sides.values() for p in side._programs.values()]
    assert [program._cache_size() for program in programs] == [1] * len(programs)


def test_wide_numbers_do_not_wrap_round(rig):
    assert rig.send([2**32], 1) == rig.send([2**32 - 1], 1) == Status.BAD_INDEX
    assert rig.send([0], -(2**32)) == Status.BAD_INDEX
    assert rig.link.recv(rig.target.cache, jnp.uint32([2**32 - 1]), request=1)[1] == 7
    rig.target.refill()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pages": [0.5]}, "pages has dtype float"),
        ({"pages": [[0]]}, r"pages .* shape \(1, 1\)"),
        ({"pages": None}, "pages has dtype object"),
        ({"request": [1]}, r"request .* shape \(1,\)"),
        ({"request": "a"}, "request has dtype"),
        ({"request": 2**31}, "request is 2147483648"),
        ({"wait": 1}, "wait is 1"),
        ({"cache": lambda cache: cache[:1]}, "layout was made for"),
        ({"cache": lambda cache: [cache[0], cache[1][:4]]}, r"cache\[1\] is bfloat16\[4, 4, "),
        ({"cache": lambda cache: [x.astype(np.int8) for x in cache]}, r"cache\[0\] is int8"),
    ],
)
@pytest.mark.parametrize("traced", [False, True])
def test_bad_arguments_lose_nothing(rig, change, message, traced):
    arguments = {"pages": [0], "request": 1} | change
    spoil = arguments.pop("cache", lambda cache: cache)
    program = rig.target.program(lambda c: jx.recv_kv(spoil(c), link=rig.link, **arguments))
    with pytest.raises((TypeError, ValueError), match=message):
        if traced:
            program(rig.target.cache)
        else:
            rig.link.recv(spoil(rig.target.cache), **arguments)
    rig.check()


def test_calls_in_the_wrong_place(rig):
    def send(cache, pages=(0,), link=rig.link):
        return jx.send_kv(cache, pages, link, request=1)

    bodies = {
        "Pass a jax_ext.KVLink": lambda c: send(c, link=None),
        "pages varies over": lambda c: send(c, jax.lax.axis_index("tp")[None]),
        "vmap": lambda c: jax.vmap(lambda pages: send(c, pages))(np.zeros((2, 1), np.int32)),
        "not differentiable": lambda c: jax.jvp(send, (c,), (c,)),
        r"KVLink.send\(\) cannot run inside jit": lambda c: rig.link.send(c, [0], request=1),
        r"KVLink\(\) cannot run": lambda c: jx.KVLink(*[rig.source.layout] * 2, capacity=1),
    }
    for message, body in bodies.items():
        with pytest.raises((TypeError, ValueError), match=message):
            rig.source.program(body)(rig.source.cache)
    whole = jax.shard_map(send, mesh=rig.source.mesh, in_specs=P(), out_specs=P())
    with pytest.raises(ValueError, match="'head' split over"):
        jax.jit(whole)(rig.source.cache)
    with pytest.raises(ValueError, match="request is -1"):
        rig.link.release(-1)
    rig.check()


def test_the_other_sides_devices_are_refused():
    devices_of(2)
    with checked(Side(1), Side(1, 1), capacity=1) as rig:
        send = rig.target.program(lambda cache: jx.send_kv(cache, [0], rig.link, request=1))
        with pytest.raises(ValueError, match="Use the mesh that"):
            send(rig.target.cache)
        with pytest.raises(ValueError, match=r"cache\[0\] .* device_put"):
            rig.link.send(rig.target.cache, [0], request=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"source": None}, "source is None"),
        ({"capacity": 0}, "capacity is 0"),
        ({"capacity": 2.0}, "capacity is 2.0"),
        ({"host_capacity": -1}, "host_capacity is -1"),
        ({"mode": "push"}, "mode is 'push'"),
        ({"timeout": 0}, "timeout is 0"),
    ],
)
def test_bad_links(rig, change, message):
    arguments = {"source": rig.source.layout, "target": rig.target.layout, "capacity": 1}
    with pytest.raises((TypeError, ValueError), match=message):
        jx.KVLink(**arguments | change)


def test_a_link_is_one_object(rig):
    assert copy.deepcopy(rig.link) is rig.link
    assert jax.tree.leaves(rig.link) == []
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(rig.link)


@pytest.mark.parametrize(("mode", "owners"), [("put", 1), ("get", 2)])
def test_memory_is_the_buffer_and_no_host_tier_unless_asked_for(monkeypatch, mode, owners):
    allocate, sizes = memory.allocate, []

    def recording(owners, users, nbytes, **options):
        sizes.append((len(owners), nbytes, options.get("host", False)))
        return allocate(owners, users, nbytes, **options)

    monkeypatch.setattr(memory, "allocate", recording)
    layouts, page = (Side(2, page=80).layout, Side(1, page=80).layout), 2 * 4 * 4 * 8 * 2
    jx.KVLink(*layouts, capacity=100, mode=mode).close()
    assert (owners, 100 * page // owners, False) in sizes
    status_page = 1, Kv.status_page_bytes(1, 100, 0), True
    assert [size for size in sizes if size[2]] == [status_page]
    sizes.clear()
    jx.KVLink(*layouts, capacity=100, mode=mode, host_capacity=7).close()
    assert [size for size in sizes if size[2]] == [
        (1, Kv.status_page_bytes(1, 107, 0), True),
        (owners, 7 * page // owners, True),
    ]


def test_closed_and_half_made_links_leave_nothing_behind(rig, monkeypatch):
    def resources():
        with open("/proc/self/maps") as maps:
            return maps.read().count("jax_ext (deleted)"), len(os.listdir("/proc/self/fd"))

    def cycle():
        link = jx.KVLink(rig.source.layout, rig.target.layout, capacity=2, host_capacity=2)
        link.close()
        link.close()
        return link

    cycle()
    gc.collect()
    before, links = resources(), [cycle() for _ in range(10)]
    assert resources() == before

    def one_side_only(mesh, *arguments, **options):
        if made:
            raise MemoryError
        made.append(Group(mesh, *arguments, **options))
        return made[-1]

    made = []
    monkeypatch.setattr(wiring, "Group", one_side_only)
    with pytest.raises(MemoryError):
        cycle()
    gc.collect()
    assert (len(made), resources()) == (1, before)
    with pytest.raises(jx.CollectiveError, match="closed"):
        links[0].stats()
    with pytest.raises(jx.CollectiveError, match="the link is closed"):
        links[0].release(1)
    assert links[0].send(rig.source.cache, [0], request=1) == Status.BROKEN


@pytest.mark.parametrize(("ranks", "target"), [(1, 0), (2, 2)])
def test_close_ends_a_receive_that_holds_up_the_source(ranks, target):
    with checked(Side(ranks), Side(ranks, target), capacity=1, timeout=300) as rig:
        assert rig.send([0], 1) == rig.recv([0], 1, wait=True) == Status.OK
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(rig.link.recv, rig.target.cache, [0], request=1)
            time.sleep(0.2)
            rig.link.close()
            rig.target.cache, status = waiting.result()
        assert status_of(status) == Status.BROKEN
        rig.target.check()


def test_exit_with_a_waiting_receive():
    run_script(
        """
        import jax_ext as jx
        from kv.rig import Side
        source, target = Side(1), Side(2)
        links = [jx.KVLink(source.layout, target.layout, capacity=1) for _ in range(6)]
        for link in links:
            target.cache, status = link.recv(target.cache, [0], request=1, wait=False)
        links[3].recv(target.cache, [0], request=1)
        """,
        deadline=60,
    )


def test_what_a_lost_source_has_sent_still_arrives():
    with checked(capacity=4) as rig:
        assert rig.send([3], 1) == Status.OK
        rig.link._state.directory.mark(SOURCE, Presence.LOST)
        assert rig.recv([0], 1) == Status.OK
        rig.target.cache, status = rig.link.recv(rig.target.cache, [0], request=2)
        assert status_of(status) == Status.BROKEN
        with pytest.raises(jx.CollectiveError, match="source stopped answering"):
            rig.link.check()


@pytest.mark.parametrize("stuck", [SOURCE, TARGET])
def test_a_side_that_stops_with_the_lock_breaks_the_link(stuck):
    with checked(capacity=4, timeout=0.3) as rig:
        assert rig.send([3], 1) == Status.OK
        assert rig.recv([0], 2) == Status.NOT_READY
        segment, device = (
            rig.link._state.directory.queues[0].directory,
            rig.link._state.directory.device,
        )
        native(device).write(segment, 8 + 4 * stuck, ints(1).tobytes())
        start = time.monotonic()
        if stuck == SOURCE:
            rig.target.cache, status = rig.link.recv(rig.target.cache, [0], request=1, wait=False)
        else:
            status = rig.link.send(rig.source.cache, [0], request=2)
        assert status_of(status) == Status.BROKEN
        assert time.monotonic() - start > 0.5  # The holder gets more than the timeout.
        rig.check()
        with pytest.raises(jx.CollectiveError, match="stopped answering"):
            rig.link.check()


def test_sends_that_overlap_have_different_ages():
    with checked(capacity=2, mode="get") as rig:
        assert rig.send([0], 1) == Status.OK
        # The count of finished sends, as a second thread's send finds it while the first copies.
        directory = rig.link._state.directory
        native(directory.device).write(directory.queues[0].directory, 0, bytes(8))
        assert rig.send([1], 2) == rig.send([2, 3], 3) == Status.OK
        assert rig.recv([0], 1) == rig.recv([0], 2) == Status.EVICTED
        assert rig.recv([0, 1], 3) == Status.OK
