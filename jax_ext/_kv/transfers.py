"""The primitives of a link. `calls` has their functions, and `Endpoint` their settings."""

from typing import Any

from jax_ext._kv.config import LinkConfig
from jax_ext._kv.copy_descriptors import Pair
from jax_ext._kv.description import pool_size
from jax_ext._kv.directory import SOURCE, TARGET
from jax_ext._kv.indices import Entries, scratch
from jax_ext._kv.plan import Plan
from jax_ext._primitive.call import Named
from jax_ext._primitive.op import Op
from jax_ext._runtime import Kv


def sizes_of(side: int, config: LinkConfig, plan: Plan) -> dict[str, Any]:
    """The settings that decide how much scratch memory a side's calls need."""
    return {
        "side": side,
        "capacity": (config.capacity, config.host_capacity),
        "subpages": plan.subpages,
        "replicas": (config.source["replicas"], config.queues),
        "pool": pool_size(config.side(side)),
    }


def most_pieces(*, side: int, capacity: Pair, subpages: Pair, replicas: Pair, pool: int) -> int:
    """In any call. No two pieces share a slot and subpage, or in a receive a target."""
    if side == SOURCE:
        return sum(capacity) * replicas[TARGET]
    return min(sum(capacity) * subpages[SOURCE], pool * subpages[TARGET])


def _results(
    operands: Named,
    *,
    side: int,
    capacity: Pair,
    subpages: Pair,
    replicas: Pair,
    pool: int,
    **settings: Any,
) -> Named:
    count, length = operands["request"].size, operands["pages"].shape[-1]
    most = most_pieces(
        side=side, capacity=capacity, subpages=subpages, replicas=replicas, pool=pool
    )
    if side == SOURCE:
        pages = count * min(length, max(capacity))
        pieces, notes = min(pages, most), max(min(pages, max(capacity)), count)
        listed = min(pages, max(capacity))  # The most that are evicted.
    else:
        if count > 1 and pool * subpages[TARGET] >= 2**31:
            raise ValueError("recv_kv: a pool of 2**31 tokens takes one request in a call.")
        pieces = min(count * length * subpages[TARGET], most)
        notes = count * min(-(-length * subpages[TARGET] // subpages[SOURCE]), max(capacity))
        # Each entry of a window has a set of its own, and then one set has all the pieces.
        listed = length if count == 1 else max(count * (length + 1), pieces)
    return scratch(listed=listed, pieces=pieces) | {
        "status": operands["request"].shape,
        "notes": (notes, Kv.NOTE_WORDS),
        "tickets": (replicas[TARGET] + 1, 2),
    }


def _op(name: str, indices: tuple[str, ...], *, returns_cache: bool) -> Op:
    """Neither the status nor another leaf takes on the axes of size 1 that a leaf varies over."""
    results = ["status", "tickets", *["cache"] * returns_cache]
    follows = dict.fromkeys(results, (*indices, "replica"))
    return Op(name, _results, sharded=["cache"], follows=follows)


SEND = _op("send_kv", Entries._fields, returns_cache=True)
# For a program of its own, where returning a cache that is not donated would copy it.
SEND_ONLY = _op("send_kv_only", Entries._fields, returns_cache=False)
RECEIVE = _op("recv_kv", ("pages", "request"), returns_cache=True)
RELEASE = Op("release_kv", _results)
