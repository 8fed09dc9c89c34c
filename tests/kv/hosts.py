"""A link over NIXL whose requests check themselves."""

import numpy as np
from kv.rig import Side, status_of
from kv.two_jobs import TwoJobs, until

from jax_ext import Status

OK = Status.OK


class Hosts(TwoJobs):
    """Request r is always the source's pages from r on, and is checked when it is received."""

    def __init__(self, source=None, target=None, **options):
        self.source, self.target = source or Side(1), target or Side(1, 1, seed=1)
        super().__init__(self.source, self.target, **options)

    def send(self, request, size=1):
        pages = [(request + i) % 8 for i in range(size)]
        return status_of(self.sender.send(self.source.cache, pages, request=request))

    def recv(self, request, size=1, wait=True):
        target, pages = self.target, list(range(size))
        target.cache, status = self.receiver.recv(target.cache, pages, request=request, wait=wait)
        if status_of(status) == OK:
            for got, sent in zip(target.twin.views, self.source.twin.views, strict=True):
                got[pages] = sent[(request + np.arange(size)) % 8]
        target.check()
        return status_of(status)

    def settle(self, at_source, at_target):
        """Waits until so many pages have yet to leave the source, and are at the target."""
        links, wanted = (self.sender, self.receiver), [at_source, at_target]
        until(lambda: [link.stats().pages_in_use for link in links] == wanted)
