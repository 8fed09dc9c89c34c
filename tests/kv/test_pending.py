"""Metadata and `pending`. The rigs of the other tests compare both with the model too."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kv.rig import ONE_CONNECTION, Side, checked, ints, pending_of, status_of
from kv.two_jobs import both_transports, until

import jax_ext as jx
from jax_ext import Status
from jax_ext._setup.members import others_than
from jax_ext._setup.waits import is_waiting

EXTREMES = [-(2**31), -1, 2**31 - 1]


@pytest.fixture(scope="module")
def rig():
    with checked(Side(2), Side(2, 2, token=6), capacity=8, metadata_size=3) as rig:
        yield rig


def test_metadata_is_traced_in_a_rank_and_on_global_arrays(rig):
    def body(cache, first):
        words = [first, first + 1, 7]
        return jx.send_kv(cache, ints(0, 1, -1, -1, 2), rig.link, request=first, metadata=words)

    source, link = rig.source, rig.link
    source.cache, _ = source.program(body)(source.cache, np.int32(5))
    source.cache, _ = jax.jit(body)(source.cache, np.int32(3))
    link.send(source.cache, [], request=9, metadata=EXTREMES)
    link.send(source.cache, [[1]], request=[8], metadata=jnp.array([EXTREMES])).block_until_ready()
    want = [(5, 4, [5, 6, 7]), (3, 4, [3, 4, 7]), (9, 0, EXTREMES), (8, 1, EXTREMES)]
    assert pending_of(link) == want
    assert type(link.pending()[0]) is jx.Pending
    for request, *_ in want:
        link.release(request)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ([1, 2], "has 2 words for each request, but the link was made with metadata_size=3"),
        ([[1, 2, 3]], r"metadata has shape \(1, 3\), and request has shape \(\)"),
        (5, r"metadata has shape \(\)"),
        ([0, 0, 2**31], "a number that does not fit int32"),
        ([0, 0, 0.5], "has dtype float64"),
        (np.uint32([0, 0, 2**31]), "a number that does not fit int32"),
        (lambda: jnp.zeros(3, jnp.uint32), "has dtype uint32.*bitcast_convert_type"),
    ],
)
def test_metadata_that_would_be_changed_is_refused(rig, metadata, message):
    metadata = metadata() if callable(metadata) else metadata
    with pytest.raises((TypeError, ValueError), match=message):
        rig.link.send(rig.source.cache, [0], request=1, metadata=metadata)
    assert rig.link.pending() == []


def test_other_mistakes_are_named(rig):
    for size, message in (257, "Pass 0 to 256 words"), (1.0, "a whole number of words"):
        with pytest.raises((TypeError, ValueError), match=message):
            jx.KVLink(rig.source.layout, rig.target.layout, capacity=1, metadata_size=size)
    with pytest.raises(ValueError, match="replica is 1"):
        rig.link.pending(replica=1)
    with pytest.raises(ValueError, match="cannot run inside jit"):
        jax.jit(rig.link.pending)()


@pytest.mark.skipif(ONE_CONNECTION, reason="the send would queue behind the receive")
@both_transports
def test_pending_does_not_wait_for_a_running_step(transport):
    with checked(Side(1), Side(1, 1), capacity=2, metadata_size=1, transport=transport) as rig:
        source, link = rig.source, rig.link
        assert rig.send([0], 1) == rig.recv([0], 1, wait=True) == rig.send([0], 1) == Status.OK
        with ThreadPoolExecutor() as pool:
            receiving = pool.submit(link.recv, rig.target.cache, [0], request=2)
            until(lambda: is_waiting(others_than(())))
            assert [each.request for each in link.pending()] == [1]
            link.send(source.cache, [0], request=2, metadata=[0])
            assert status_of(receiving.result()[1]) == Status.OK


def test_a_record_is_never_seen_half_written():
    """Every word of a request's metadata is its id, and each send evicts the last request."""
    source, count = Side(1), 3000
    with checked(source, Side(1, 1), capacity=1, mode="get", metadata_size=256) as rig:

        def turn(cache, request):
            words = jnp.full(256, request)
            return jx.send_kv(cache, ints(0), rig.link, request=request, metadata=words)

        program = source.program(lambda cache: jax.lax.scan(turn, cache, jnp.arange(count)))
        with ThreadPoolExecutor() as pool:
            sending, seen = pool.submit(lambda: np.asarray(program(source.cache)[1])), None
            while seen != count - 1:
                assert not (sending.done() and sending.result().any())
                for seen, _, metadata in rig.link.pending():
                    assert (metadata == seen).all()
