"""Calls of several requests, between meshes with replicas, against the model."""

from collections import Counter
from contextlib import contextmanager

import numpy as np
from kv import model
from kv.rig import pending_of, random_metadata
from kv.two_jobs import link_between

from jax_ext import Status


def statuses_of(array):
    """On which all ranks of a replica must agree."""
    whole = np.asarray(array)
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, whole[shard.index])
    assert whole.dtype == np.int32
    return whole


class Queues:
    """Arguments and statuses are `[replica, entry]`, even for a side with one replica."""

    def __init__(self, link, source, target, options):
        self.link, self.source, self.target = link, source, target
        self.twins = [model.Link(**options) for _ in range(target.replicas)]
        self.run_send, self.run_recv = link.send, link.recv

    def send(self, pages, request, to=None):
        """Where the order of source replicas would matter, let only one send to each queue."""
        source, pages, request = self.source, np.array(pages), np.array(request)
        to = None if to is None else np.array(to)
        words = random_metadata(source.random, request.shape, self.twins[0].metadata_size)
        arrays = pages, request, to, words
        given = [x if x is None or source.replicas > 1 else x[0] for x in arrays]
        more = {} if words is None else {"metadata": given[3]}
        got = self.run_send(source.cache, given[0], request=given[1], to=given[2], **more)
        want = np.full(request.shape, Status.NOT_READY)
        for at in np.ndindex(request.shape):
            if request[at] != -1:
                queue = 0 if to is None else to[at]
                is_queue = 0 <= queue < len(self.twins)
                cache = source.twin.replica(at[0], source.replicas)
                twin = self.twins[queue * is_queue]
                own = request[at] if is_queue else -2, None if words is None else words[at]
                want[at] = twin.send(cache, pages[at].tolist(), *own)
        return self.compare(got, want, given[1].shape)

    def recv(self, pages, request, wait=False):
        target, pages, request = self.target, np.array(pages), np.array(request)
        given = [x if target.replicas > 1 else x[0] for x in (pages, request)]
        target.cache, got = self.run_recv(target.cache, given[0], request=given[1], wait=wait)
        want = np.full(request.shape, Status.NOT_READY)
        for at in np.ndindex(request.shape):
            if request[at] != -1:
                cache = target.twin.replica(at[0], target.replicas)
                status = self.twins[at[0]].recv(cache, pages[at].tolist(), request[at])
                want[at] = Status.TIMEOUT if wait and status == Status.NOT_READY else status
        return self.compare(got, want, given[1].shape)

    def forget(self, how, request, queue):
        answer = getattr(self.link, how)(request, replica=queue)
        assert answer is getattr(self.twins[queue], how)(request)
        self.check()

    def compare(self, got, want, shape):
        assert got.shape == shape
        np.testing.assert_array_equal(statuses_of(got).reshape(want.shape), want)
        self.check()
        return want.tolist()

    def check(self):
        self.source.check()
        self.target.check()
        want, stats = Counter(), self.link.stats()
        for queue, twin in enumerate(self.twins):
            want.update(twin.stats())
            assert pending_of(self.link, replica=queue) == twin.pending(self.target.twin)
        assert {name: getattr(stats, name) for name in want} == dict(want)


@contextmanager
def queues(source, target, *, transport="peer", timeout=20, **options):
    with link_between(source, target, transport, timeout=timeout, **options) as link:
        yield Queues(link, source, target, options)


def random_send(random, rig, count, length, ids):
    source, target = rig.source, rig.target
    shape, pool = (source.replicas, count), source.twin.pool // source.replicas
    pages = random.integers(0, pool, (*shape, length))
    pages[random.random(pages.shape) < random.choice([0.2, 0.7])] = -1
    pages[random.random(pages.shape) < 0.01] = random.choice([-2, pool])
    request = np.where(random.random(shape) < 0.2, -1, random.integers(0, ids, shape))
    request[random.random(shape) < 0.01] = -2
    to = random.integers(0, target.replicas, shape)
    senders = random.integers(0, source.replicas, target.replicas)
    request[senders[to] != np.arange(source.replicas)[:, None]] = -1
    to[(request == -1) | (random.random(shape) < 0.02)] = random.choice([-1, target.replicas])
    return rig.send(pages, request, to)


def random_recv(random, rig, count, length, ids):
    """Mostly what was sent, into pages that entries often have in common."""
    target = rig.target
    shape, pool = (target.replicas, count), target.twin.pool // target.replicas
    request = np.where(random.random(shape) < 0.2, -1, random.integers(0, ids, shape))
    pages = np.full((*shape, length), -1)
    for at in np.ndindex(shape):
        twin = rig.twins[at[0]]
        sent = twin.positions(request[at], target.twin) if request[at] in twin.waiting else [0]
        sent = [position for position in sent if position < length][:pool]
        pages[at][sent] = random.permutation(pool)[: len(sent)]
        if random.random() < 0.2:
            pages[at][random.integers(length)] = random.integers(-2, pool + 1)
    return rig.recv(pages, request)
