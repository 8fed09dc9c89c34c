"""From two descriptions to the copies that each side runs. Nothing here touches a device.

The link's buffer is a row of slots on each rank of the side that holds it. A slot has one source
page as `[leaf, bundle of heads, the leaf's other axes]`. Those axes are in the order of the side
that reaches across the link, so that only a local copy ever reorders them.
"""

from collections.abc import Hashable, Iterable
from math import gcd, prod
from typing import NamedTuple

from jax_ext._kv.copy_descriptors import (
    CopyDescriptor,
    Loop,
    Pair,
    Route,
    Strides,
    describe_copy,
    strides_of,
)
from jax_ext._kv.description import (
    Description,
    Leaf,
    covered_shape,
    heads_by_rank,
    local_shape,
    page_size,
)
from jax_ext._kv.matching import Delivery, check_match, deliveries

_CACHE_LINE = 128


class Plan(NamedTuple):
    send: tuple[CopyDescriptor, ...]
    recv: tuple[CopyDescriptor, ...]
    subpages: Pair  # In a source and a target page. A subpage is the most tokens that divide both.
    slot_bytes: int  # On each rank that holds the buffer.
    subpage_bytes: int  # What all target ranks together get of one subpage.


class _Family(NamedTuple):
    """Leaves that look alike, and their place in a slot."""

    leaves: list[int]
    itemsize: int
    shapes: tuple[dict[str, int], dict[str, int]]  # On a source and a target rank.
    ranges: tuple[dict[str, list[int]], dict[str, list[int]]]  # Their layouts' `part`.
    in_slot: dict[str, int]  # The shape of one bundle.
    bundles: int  # The most on one rank.
    routes: tuple[list[Route], list[Route]]  # Of the send and the receive.
    delivered: int  # Bundles, over all target ranks.

    @property
    def bundle_bytes(self) -> int:
        return prod(self.in_slot.values()) * self.itemsize

    @property
    def nbytes(self) -> int:
        used = len(self.leaves) * self.bundles * self.bundle_bytes
        return -(-used // _CACHE_LINE) * _CACHE_LINE


def plan_link(source: Description, target: Description, mode: str) -> Plan:
    check_match(source, target)
    tokens = gcd(page_size(source), page_size(target))
    subpages = page_size(source) // tokens, page_size(target) // tokens
    looks = zip(map(_look, source["leaves"]), map(_look, target["leaves"]), strict=True)
    families = [_family(source, target, mode, leaves) for leaves in _alike(looks)]
    slot_bytes = sum(family.nbytes for family in families)
    send, recv, offset = [], [], 0
    for family in families:
        send.append(_copy_of(family, 0, page_size(source), offset, slot_bytes))
        recv.append(_copy_of(family, 1, tokens, offset, slot_bytes))
        offset += family.nbytes
    page_bytes = sum(len(f.leaves) * f.delivered * f.bundle_bytes for f in families)
    return Plan(tuple(send), tuple(recv), subpages, slot_bytes, page_bytes // subpages[0])


def plan_copy(leaves: list[Leaf]) -> tuple[CopyDescriptor, ...]:
    """The copies from page to page inside one cache."""
    copies = []
    for alike in _alike(map(_look, leaves)):
        shape, itemsize = leaves[alike[0]]["shape"], leaves[alike[0]]["itemsize"]
        strides = {axis: (stride, stride) for axis, stride in strides_of(shape, itemsize).items()}
        loops = [Loop(shape[axis], strides[axis]) for axis in shape if axis != "page"]
        copies.append(describe_copy(alike, itemsize, loops, Strides(page=strides["page"])))
    return tuple(copies)


def _look(leaf: Leaf) -> Hashable:
    return leaf["itemsize"], str([leaf["shape"], leaf["heads"], leaf["part"]])


def _alike(looks: Iterable[Hashable]) -> list[list[int]]:
    positions: dict[Hashable, list[int]] = {}
    for position, look in enumerate(looks):
        positions.setdefault(look, []).append(position)
    return list(positions.values())


def _family(source: Description, target: Description, mode: str, leaves: list[int]) -> _Family:
    sent, wanted = source["leaves"][leaves[0]], target["leaves"][leaves[0]]
    size, found = deliveries(heads_by_rank(source, sent), heads_by_rank(target, wanted))
    order = covered_shape(sent if mode == "put" else wanted)
    changed = {"head": size, "token": page_size(source)}
    in_slot = {axis: changed.get(axis, n) for axis, n in order.items() if axis != "page"}
    bundles, send, recv = _routes(found, mode)
    shapes = local_shape(source, sent), local_shape(target, wanted)
    delivered = len({(d.source, d.source_bundle, d.target) for d in found})
    ranges = sent["part"], wanted["part"]
    return _Family(
        leaves, sent["itemsize"], shapes, ranges, in_slot, bundles, (send, recv), delivered
    )


def _routes(found: list[Delivery], mode: str) -> tuple[int, list[Route], list[Route]]:
    """Gives each bundle one place in an owner's slot, however many deliveries use it."""
    places: dict[int, dict[Pair, int]] = {}
    send, recv = set(), set()
    for source, source_bundle, target, target_bundle in found:
        owner = target if mode == "put" else source
        held = places.setdefault(owner, {})
        place = held.setdefault((source, source_bundle), len(held))
        send.add(Route(source, owner, (source_bundle, place)))
        recv.add(Route(target, owner, (place, target_bundle)))
    return max(map(len, places.values())), sorted(send), sorted(recv)


def _copy_of(
    family: _Family, cache_end: int, tokens: int, offset: int, slot_bytes: int
) -> CopyDescriptor:
    """The copy of `tokens` at a time out of the cache (`cache_end` 0) or into it (1)."""
    cache = strides_of(family.shapes[cache_end], family.itemsize)
    slot = strides_of(family.in_slot, family.itemsize)

    def ends(in_cache: int, in_slot: int) -> Pair:
        return (in_slot, in_cache) if cache_end else (in_cache, in_slot)

    loops = [
        Loop(tokens if axis == "token" else length, ends(cache[axis], slot[axis]))
        for axis, length in family.in_slot.items()
    ]
    strides = Strides(
        bundle=ends(cache.get("head", 0) * family.in_slot.get("head", 0), family.bundle_bytes),
        leaf=ends(0, family.bundles * family.bundle_bytes),
        page=ends(cache["page"], slot_bytes),
        subpage=ends(cache.get("token", 0) * tokens, slot.get("token", 0) * tokens),
        start=ends(sum(cache[a] * start for a, (start, _) in family.ranges[cache_end].items()), 0),
    )
    copy = describe_copy(family.leaves, family.itemsize, loops, strides)
    return copy._replace(offset=offset, routes=tuple(family.routes[cache_end]))
