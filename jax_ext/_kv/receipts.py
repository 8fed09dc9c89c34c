"""The receives that a link has queued from outside jit, which a release must not overtake."""

import contextlib
import threading
from collections import deque
from typing import Any

import jax
import numpy as np

from jax_ext._setup.markers import has_run


class Receipts:
    def __init__(self) -> None:
        # Of each receive that may still be queued, its requests and one of its results.
        self._queued: deque[tuple[list[Any], Any]] = deque()
        self._lock = threading.Lock()

    def add(self, requests: list[Any], result: Any) -> None:
        """Both must be ours alone: the caller may change or donate what it has given, or gets."""
        with self._lock:
            while self._queued and has_run(self._queued[0][1]):
                self._queued.popleft()
            self._queued.append((requests, result))

    def await_those_of(self, request: int) -> None:
        with self._lock:
            queued = list(self._queued)
        for requests, result in queued:
            with contextlib.suppress(RuntimeError):  # The caller of `recv` gets that.
                if any(request in each for each in jax.device_get(requests)):
                    result.block_until_ready()


def own_copies(requests: Any) -> list[Any]:
    """Of the ids of this process's replicas."""
    if isinstance(requests, np.ndarray):
        return [requests.copy()]
    shards = {str(shard.index): shard.data for shard in requests.addressable_shards}
    return [jax.device_put(x, x.sharding, may_alias=False) for x in shards.values()]
