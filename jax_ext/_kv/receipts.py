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
        self._queued: deque[tuple[Any, Any]] = deque()
        self._lock = threading.Lock()

    def add(self, requests: Any, result: Any) -> None:
        """`result` must be ours alone, since the caller may donate what it gets."""
        requests = requests.copy() if isinstance(requests, np.ndarray) else requests
        with self._lock:
            while self._queued and has_run(self._queued[0][1]):
                self._queued.popleft()
            self._queued.append((requests, result))

    def await_those_of(self, request: int) -> None:
        with self._lock:
            queued = list(self._queued)
        for requests, result in queued:
            with contextlib.suppress(RuntimeError):  # The caller of `recv` gets that.
                if not has_run(result) and _may_have(requests, request):
                    result.block_until_ready()


def _may_have(requests: Any, request: int) -> bool:
    """Ids on a device are not copied, since that would cost as much as a small receive. If the
    caller has donated them since, they may have been any."""
    if isinstance(requests, np.ndarray):
        return request in requests
    try:
        shards = jax.device_get([shard.data for shard in requests.addressable_shards])
    except RuntimeError:
        return True
    return any(request in each for each in shards)
