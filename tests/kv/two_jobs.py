"""A link between two jobs that are both in this process. tests/processes has them in two."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jax
import pytest

import jax_ext as jx
from jax_ext._setup.processes import jobs

KEY = b"a secret"
NIXL = pytest.param("nixl", marks=pytest.mark.nixl)
both_transports = pytest.mark.parametrize("transport", ["peer", NIXL])


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@contextmanager
def threads(*, far):
    """A pool for jobs that meet. With `far` they cannot share memory, as if on two hosts."""
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as pool:
        if far:
            patch.setattr(jobs, "dial", lambda *arguments: None)
        yield pool


def listen(target, port=0, **options):
    return jx.KVListener(("127.0.0.1", port), authkey=KEY, target=target.layout, **options)


def connect(address, source, timeout=20, authkey=KEY):
    return jx.connect_kv(address, authkey=authkey, source=source.layout, timeout=timeout)


@contextmanager
def meeting(source, target, *, far=True, timeout=20, **options):
    """The futures of the source's link and the target's, and their address."""
    with listen(target, timeout=timeout, **options) as listener, threads(far=far) as pool:
        calling = pool.submit(connect, listener.address, source, timeout)
        yield calling, pool.submit(listener.accept, 20), listener.address


class TwoJobs:
    """It acts as one `KVLink`. Its send returns once the requests have reached the target, and
    the jobs take turns to release and cancel. Nothing waits for the source to hear of a receive."""

    def __init__(self, source, target, **options):
        with meeting(source, target, **options) as (calling, answering, self.address):
            self.sender, self.receiver = calling.result(), answering.result()
        self._turns = itertools.cycle(["sender", "receiver"])

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self.receiver.close()
        self.sender.close()

    def send(self, *arguments, **options):
        status = jax.block_until_ready(self.sender.send(*arguments, **options))
        if self.sender.transport == "nixl":
            until(lambda: not self.sender.stats().requests)
        return status

    def recv(self, *arguments, **options):
        return self.receiver.recv(*arguments, **options)

    def pending(self, **options):
        return self.receiver.pending(**options)

    def release(self, request, **options):
        return getattr(self, next(self._turns)).release(request, **options)

    def cancel(self, request, **options):
        return getattr(self, next(self._turns)).cancel(request, **options)

    def stats(self):
        sent = self.sender.stats()
        return self.receiver.stats()._replace(refusals=sent.refusals, evictions=sent.evictions)


def link_between(source, target, transport, **options):
    if transport == "nixl":
        return TwoJobs(source, target, **options)
    return jx.KVLink(source.layout, target.layout, **options)
