"""Whether one layout can feed another, and which rank gives which heads to which."""

from collections import Counter
from itertools import chain, zip_longest
from math import gcd
from typing import NamedTuple

from jax_ext._kv.description import Description, Leaf, covered_shape, heads_by_rank, page_size


class Delivery(NamedTuple):
    """One bundle of adjacent heads on its way from a source rank to a target rank."""

    source: int
    source_bundle: int
    target: int
    target_bundle: int


def check_match(source: Description, target: Description) -> None:
    """Raises ValueError, naming the leaf and axis, unless `source` can feed `target`."""
    for sent, wanted in zip_longest(source["leaves"], target["leaves"]):
        if sent is None or wanted is None or sent["name"] != wanted["name"]:
            names = [leaf["name"] if leaf else "nothing" for leaf in (sent, wanted)]
            raise ValueError(
                f"The source has {names[0]} where the target has {names[1]}: "
                "both sides need the same tree."
            )
        _check_axes(sent, wanted)
        _check_heads(source, sent, target, wanted)
        if "token" not in sent["shape"] and page_size(source) != page_size(target):
            raise ValueError(
                f"{sent['name']} has no 'token' axis, so it moves by whole pages, but pages hold "
                f"{page_size(source)} tokens in the source and {page_size(target)} in the target: "
                "use equal page sizes, or a link of its own."
            )


def _check_axes(sent: Leaf, wanted: Leaf) -> None:
    name = sent["name"]
    if sent["dtype"] != wanted["dtype"]:
        raise ValueError(
            f"{name} is {sent['dtype']} in the source but {wanted['dtype']} in the target. "
            "Bytes move untouched: use one dtype."
        )
    for axis in sent["shape"] | wanted["shape"]:
        lengths = covered_shape(sent).get(axis), covered_shape(wanted).get(axis)
        if None in lengths:
            raise ValueError(
                f"Axis {axis!r} of {name} is only in the {'source' if lengths[0] else 'target'}: "
                "give both sides the same names in `dims`."
            )
        if axis not in ("page", "token", "head") and lengths[0] != lengths[1]:
            raise ValueError(
                f"Axis {axis!r} of {name} has length {lengths[0]} in the source but {lengths[1]} "
                "in the target: only 'page', 'token' and 'head' may differ, or choose a `part`."
            )


def _check_heads(source: Description, sent: Leaf, target: Description, wanted: Leaf) -> None:
    held = set(chain(*heads_by_rank(source, sent))) - {-1}
    needed = set(chain(*heads_by_rank(target, wanted))) - {-1}
    if needed - held:
        raise ValueError(
            f"Axis 'head' of {sent['name']} has heads {sorted(needed - held)} in the target that "
            "the source lacks: mark padding and copies with `heads`."
        )
    if held - needed and wanted["heads"] is None:
        raise ValueError(
            f"Axis 'head' of {sent['name']} has heads {sorted(held - needed)} in the source that "
            "the target lacks: mark padding and copies with `heads`."
        )


def deliveries(held: list[list[int]], needed: list[list[int]]) -> tuple[int, list[Delivery]]:
    """The most adjacent heads that can always travel together, and where each such bundle goes.

    `held` and `needed` list the heads of each source and target rank. A bundle that several
    source ranks hold comes from the least busy of them.
    """
    common = gcd(len(held[0]), len(needed[0]))
    for size in (size for size in range(common, 0, -1) if common % size == 0):
        offers, wants = _bundles(held, size), _bundles(needed, size)
        if all(heads in offers and -1 not in heads for heads in wants):
            break
    load: Counter[int] = Counter()
    chosen: dict[tuple[int, tuple[int, ...]], tuple[int, int]] = {}
    found = []
    for heads, places in wants.items():
        for target, position in places:
            if (target, heads) not in chosen:
                chosen[target, heads] = min(offers[heads], key=lambda offer: load[offer[0]])
                load[chosen[target, heads][0]] += 1
            found.append(Delivery(*chosen[target, heads], target, position))
    return size, sorted(found)


def _bundles(ranks: list[list[int]], size: int) -> dict[tuple[int, ...], list[tuple[int, int]]]:
    """The (rank, position) of each run of `size` heads that is not all padding."""
    places: dict[tuple[int, ...], list[tuple[int, int]]] = {}
    for rank, heads in enumerate(ranks):
        for position in range(len(heads) // size):
            bundle = tuple(heads[position * size : (position + 1) * size])
            if max(bundle) >= 0:
                places.setdefault(bundle, []).append((rank, position))
    return places
