"""One queue of a KV link in NumPy, a token at a time. It shares no code with the library."""

from collections import Counter, deque
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jax_ext import Status


def by_token(array, dims):
    """A view of `array` as [page, token, head, the other axes by name]."""
    names = dims.split()
    for name in ("token", "head"):
        if name not in names:
            array, names = array[..., None], [*names, name]
    order = ["page", "token", "head", *sorted(set(names) - {"page", "token", "head"})]
    return array.transpose([names.index(name) for name in order])


def head_maps(heads, dims):
    """One for each leaf, from one list for all that have heads, or from a tuple of them."""
    return heads if isinstance(heads, tuple) else [heads if "head" in d else None for d in dims]


@dataclass
class Cache:
    arrays: list
    dims: list
    heads: list | tuple | None = None
    part: dict | None = None

    @cached_property
    def views(self):
        part = self.part or {}
        return [
            by_token(array[tuple(part.get(axis, slice(None)) for axis in dims.split())], dims)
            for array, dims in zip(self.arrays, self.dims, strict=True)
        ]

    def replica(self, index, count):
        """Views of its pages."""
        pages = slice(index * self.pool // count, (index + 1) * self.pool // count)
        return Cache(self.arrays, self.dims, self.heads, {"page": pages} | (self.part or {}))

    @cached_property
    def pool(self):
        return self.views[0].shape[0]

    @cached_property
    def page_size(self):
        return max(view.shape[1] for view in self.views)

    def cells(self, pages):
        """Yields ((token of the request, leaf, model's head), view, index) for listed pages."""
        for leaf, view in enumerate(self.views):
            heads = head_maps(self.heads, self.dims)[leaf] or range(view.shape[2])
            for position, page in enumerate(pages):
                for token, at in np.ndindex(view.shape[1:3]):
                    if page >= 0 and heads[at] >= 0:
                        key = position * self.page_size + token, leaf, heads[at]
                        yield key, view, (page, token, at, ...)


@dataclass
class Waiting:
    tier: str
    size: int
    cells: dict
    metadata: list


def without(ring, request):
    """Its place stays taken."""
    return deque([None if each == request else each for each in ring], maxlen=ring.maxlen)


class Link:
    def __init__(self, capacity, mode="put", host_capacity=0, metadata_size=0):
        self.metadata_size = metadata_size
        self.capacity, self.mode = {"device": capacity, "host": host_capacity}, mode
        self.waiting = {}  # Oldest first.
        self.evicted, self.cancelled = deque(maxlen=capacity), deque(maxlen=capacity)
        self.counts = Counter()

    def used(self, tier):
        return sum(each.size for each in self.waiting.values() if each.tier == tier)

    def send(self, cache, pages, request, metadata=None):
        metadata = [0] * self.metadata_size if metadata is None else list(metadata)
        status = self._send(cache, pages, request, metadata)
        self.counts["refusals"] += status != Status.OK
        return status

    def _send(self, cache, pages, request, metadata):
        size = max(1, sum(page != -1 for page in pages))
        if request < 0 or not all(-1 <= page < cache.pool for page in pages):
            return Status.BAD_INDEX
        if size > max(self.capacity.values()):
            return Status.TOO_LARGE
        if request in self.waiting:
            return Status.DUPLICATE
        if request in self.cancelled:
            self.cancelled = without(self.cancelled, request)
            return Status.CANCELLED
        free = {tier: total - self.used(tier) for tier, total in self.capacity.items()}
        old = iter(list(self.waiting) if self.mode == "get" else [])
        passed = []
        while max(free.values()) < size:
            passed.append(next(old, None))
            if passed[-1] is None:
                return Status.FULL
            free[self.waiting[passed[-1]].tier] += self.waiting[passed[-1]].size
        tier = "device" if free["device"] >= size else "host"
        for victim in [each for each in passed if self.waiting[each].tier == tier]:
            del self.waiting[victim]
            self.evicted.append(victim)
            self.counts["evictions"] += 1
        self.counts["overflows"] += tier == "host"
        self.release(request)
        cells = {key: view[index].copy() for key, view, index in cache.cells(pages)}
        self.waiting[request] = Waiting(tier, size, cells, metadata)
        return Status.OK

    def recv(self, cache, pages, request):
        listed = [page for page in pages if page != -1]
        in_range = request >= 0 and all(0 <= page < cache.pool for page in listed)
        if not in_range or len(set(listed)) < len(listed):
            return Status.BAD_INDEX
        if request not in self.waiting:
            return Status.EVICTED if request in self.evicted else Status.NOT_READY
        sent = self.waiting[request].cells
        wanted = {position for position, page in enumerate(pages) if page != -1}
        if wanted - set(self.positions(request, cache)):
            return Status.BAD_INDEX
        for key, view, index in cache.cells(pages):
            if key in sent:
                view[index] = sent[key]
        del self.waiting[request]
        return Status.OK

    def positions(self, request, cache):
        """The entries of `cache`'s page list of which something was sent."""
        return sorted({token // cache.page_size for token, _, _ in self.waiting[request].cells})

    def pending(self, cache):
        return [
            (request, len(self.positions(request, cache)), each.metadata)
            for request, each in self.waiting.items()
        ]

    def release(self, request):
        self.waiting.pop(request, None)
        self.evicted = without(self.evicted, request)
        self.cancelled = without(self.cancelled, request)

    def cancel(self, request):
        is_here = request in self.waiting
        self.release(request)
        if not is_here:
            self.cancelled.append(request)
        return is_here

    def reset(self):
        self.evicted.clear()
        self.cancelled.clear()

    def stats(self):
        return {
            "requests": len(self.waiting),
            "pages_in_use": self.used("device"),
            "host_pages_in_use": self.used("host"),
            **{name: self.counts[name] for name in ("overflows", "evictions", "refusals")},
        }
