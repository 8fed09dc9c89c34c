"""The primitives of a link. `calls` has their functions, and `Endpoint` their settings."""

from typing import Any

from jax_ext._kv.directory import SOURCE, TARGET
from jax_ext._kv.indices import scratch
from jax_ext._kv.moves import Pair
from jax_ext._primitive.call import Named
from jax_ext._primitive.op import Op


def _results(
    operands: Named, *, side: int, capacity: Pair, parts: Pair, pool: int, **settings: Any
) -> Named:
    (length,) = operands["pages"].shape
    if side == SOURCE:
        most = min(length, max(capacity))  # Pages that are sent, and so requests that are evicted.
        return scratch(listed=most, pieces=most)
    listed_parts = min(length, pool) * parts[TARGET]
    pieces = min(listed_parts, max(capacity) * parts[SOURCE])
    found = min(-(-length * parts[TARGET] // parts[SOURCE]), max(capacity))
    return scratch(listed=length, pieces=pieces) | {"found": (found,)}


# Neither the status nor another leaf takes on the axes of size 1 that a leaf varies over.
_INDICES = "pages", "request"
_FOLLOWS = {"status": _INDICES, "cache": _INDICES}

SEND = Op("send_kv", _results, sharded=["cache"], follows=_FOLLOWS)
# For a program of its own, where returning a cache that is not donated would copy it.
SEND_ONLY = Op("send_kv_only", _results, sharded=["cache"], follows={"status": _INDICES})
RECEIVE = Op("recv_kv", _results, sharded=["cache"], follows=_FOLLOWS)
RELEASE = Op("release_kv", _results)
