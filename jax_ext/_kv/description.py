"""A paged cache as plain data, and the checks that one cache, or a pair of them, must pass.

Descriptions survive a round trip through JSON, so two jobs can trade them and plan alike.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

import jax
import numpy as np

from jax_ext._runtime import Kv

DEFAULT_DIMS = "page token head dim"
MAX_AXES = Kv.MAX_LOOPS  # The page axis needs no loop, and a transposition may need one more.


class Leaf(TypedDict):
    name: str
    dtype: str
    itemsize: int
    shape: dict[str, int]  # Axis name to length, outermost first.
    heads: list[int] | None
    part: dict[str, list[int]]  # The start and stop on each axis that is not covered whole.


class Description(TypedDict):
    ranks: int
    replicas: int
    leaves: list[Leaf]  # With global shapes.


def describe_leaves(cache: Any, dims: Any) -> list[Leaf]:
    """Names the axes of each leaf. `dims` is a string, or a tree of them that is a prefix."""
    named = jax.tree.leaves_with_path(cache)
    if not named:
        raise ValueError(f"cache={cache!r} has no arrays: pass a pytree of arrays.")
    try:
        each = jax.tree.leaves(jax.tree.broadcast(dims, cache))
    except ValueError as error:
        raise ValueError(
            f"dims={dims!r} does not fit the cache's tree: pass one string, or one for each leaf."
        ) from error
    if len(each) != len(named):
        raise TypeError(f"dims={dims!r} leaves some arrays out: give each a string.")
    leaves = [
        _describe_leaf("cache" + jax.tree_util.keystr(path), array, names)
        for (path, array), names in zip(named, each, strict=True)
    ]
    _check_same_length(leaves, "page")
    return leaves


def _describe_leaf(name: str, array: Any, dims: Any) -> Leaf:
    if not isinstance(dims, str):
        raise TypeError(f"dims has {dims!r} for {name}: use a string such as {DEFAULT_DIMS!r}.")
    if not isinstance(getattr(array, "dtype", None), np.dtype) or not hasattr(array, "shape"):
        raise TypeError(f"{name} is {array!r}: pass an array of numbers or a ShapeDtypeStruct.")
    names, shape, dtype = dims.split(), tuple(array.shape), array.dtype
    if len(names) != len(shape):
        raise ValueError(
            f"dims={dims!r} names {len(names)} axes, but {name} has shape {shape}: "
            "name each axis once."
        )
    if len(set(names)) != len(names) or "page" not in names:
        raise ValueError(f"dims={dims!r} for {name} must have 'page', and no name twice.")
    if len(shape) > MAX_AXES:
        raise ValueError(f"{name} has shape {shape}: merge axes until there are {MAX_AXES}.")
    for axis, length in zip(names, shape, strict=True):
        if not 0 < length < 2**31:
            raise ValueError(f"Axis {axis!r} of {name} has length {length}: use 1 to 2**31 - 1.")
    if dtype != np.bool_ and jax.dtypes.itemsize_bits(dtype) < 8:
        raise TypeError(
            f"{name} has dtype {dtype}, which is under a byte: keep it packed in uint8."
        )
    if (narrowed := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        raise TypeError(
            f"{name} has dtype {dtype}, which JAX would narrow: cast it to {narrowed}, or set "
            "jax_enable_x64."
        )
    lengths = {axis: int(length) for axis, length in zip(names, shape, strict=True)}
    return Leaf(
        name=name, dtype=dtype.name, itemsize=dtype.itemsize, shape=lengths, heads=None, part={}
    )


def _check_same_length(leaves: list[Leaf], axis: str) -> None:
    having = [leaf for leaf in leaves if axis in leaf["shape"]]
    for leaf in having:
        if leaf["shape"][axis] != having[0]["shape"][axis]:
            raise ValueError(
                f"Axis {axis!r} has length {having[0]['shape'][axis]} in {having[0]['name']} but "
                f"{leaf['shape'][axis]} in {leaf['name']}. One page list serves every leaf: "
                "treat these as separate caches."
            )


def describe(
    cache: Any, dims: Any, *, ranks: int, replicas: int, heads: Any, part: Any
) -> Description:
    """Describes a global cache with heads split over `ranks`, and pages over `replicas`."""
    leaves = describe_leaves(cache, dims)
    _check_same_length(leaves, "token")
    if (pages := leaves[0]["shape"]["page"]) % replicas:
        raise ValueError(
            f"Axis 'page' has length {pages}, which the mesh's {replicas} replicas do not divide: "
            "give each replica equally many pages."
        )
    _map_heads(leaves, cache, heads)
    for leaf in leaves:
        leaf["part"] = {} if part is None else _ranges(leaf, part)
        if (length := leaf["shape"].get("head", ranks)) % ranks:
            raise ValueError(
                f"Axis 'head' of {leaf['name']} has length {length}, which {ranks} ranks do not "
                "divide: pad or replicate heads, and say how with `heads`."
            )
    return Description(ranks=ranks, replicas=replicas, leaves=leaves)


@dataclass(eq=False)
class _HeadMap:
    """Keeps a list from being taken for a part of the tree."""

    heads: list[int] | None


def _map_heads(leaves: list[Leaf], cache: Any, heads: Any) -> None:
    """A map is for all leaves under it that have a `head` axis."""

    def is_map(node: Any) -> bool:
        is_flat = isinstance(node, list | tuple) and all(
            np.isscalar(x) or getattr(x, "ndim", None) == 0 for x in node
        )
        return node is None or is_flat

    maps = jax.tree.map(_head_map, heads, is_leaf=is_map)
    try:
        each = jax.tree.leaves(jax.tree.broadcast(maps, cache))
    except ValueError as error:
        raise ValueError(
            f"heads={heads!r} does not fit the cache's tree: pass one list of integers, or a list "
            "or None for each leaf."
        ) from error
    pairs = list(zip(leaves, each, strict=True))
    used = {given for leaf, given in pairs if "head" in leaf["shape"]}
    for leaf, given in pairs:
        if given.heads is not None and given not in used:
            raise ValueError(
                f"heads={given.heads} is given for {leaf['name']}, but no leaf has a 'head' axis "
                "there: drop it."
            )
        if given.heads is None or "head" not in leaf["shape"]:
            continue
        if len(given.heads) != leaf["shape"]["head"]:
            raise ValueError(
                f"heads={given.heads} has {len(given.heads)} entries, but axis 'head' of "
                f"{leaf['name']} has length {leaf['shape']['head']}: give one for each position."
            )
        leaf["heads"] = given.heads


def _head_map(heads: Any) -> _HeadMap:
    if heads is None:
        return _HeadMap(None)
    array = np.asarray(heads)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise TypeError(f"heads={heads!r} must be a sequence of integers.")
    if array.min() < -1 or array.max() < 0:
        raise ValueError(f"heads={heads!r} must hold head numbers from 0, and -1 for padding.")
    return _HeadMap([int(head) for head in array])


def _ranges(leaf: Leaf, part: Any) -> dict[str, list[int]]:
    if not isinstance(part, Mapping) or not all(isinstance(x, slice) for x in part.values()):
        raise TypeError(f"part={part!r} must map axes to slices, as in {{'layer': slice(2, 5)}}.")
    ranges = {}
    for axis, wanted in part.items():
        if axis in ("page", "token", "head"):
            raise ValueError(f"part={part!r} names {axis!r}: choose with `pages` or `heads`.")
        if axis not in leaf["shape"]:
            raise ValueError(f"part={part!r} names {axis!r}, which {leaf['name']} lacks.")
        if wanted.step not in (None, 1):
            raise ValueError(f"part={part!r} has a step of {wanted.step}: leave it out.")
        start, stop, _ = wanted.indices(length := leaf["shape"][axis])
        if start >= stop:
            raise ValueError(
                f"part={part!r} is empty on axis {axis!r} of {leaf['name']}, of length {length}."
            )
        ranges[axis] = [start, stop]
    return ranges


def covered_shape(leaf: Leaf) -> dict[str, int]:
    return leaf["shape"] | {axis: stop - start for axis, (start, stop) in leaf["part"].items()}


def pool_size(side: Description) -> int:
    """Of one replica."""
    return side["leaves"][0]["shape"]["page"] // side["replicas"]


def page_size(side: Description) -> int:
    """Tokens in a page; 1 for a cache with no token axis."""
    return max(leaf["shape"].get("token", 1) for leaf in side["leaves"])


def split_shape(leaf: Leaf, ranks: int, replicas: int) -> dict[str, int]:
    ways = {"head": ranks, "page": replicas}
    return {axis: length // ways.get(axis, 1) for axis, length in leaf["shape"].items()}


def local_shape(side: Description, leaf: Leaf) -> dict[str, int]:
    return split_shape(leaf, side["ranks"], side["replicas"])


def heads_by_rank(side: Description, leaf: Leaf) -> list[list[int]]:
    """The model's heads on each rank. A replicated leaf is one head that every rank holds."""
    if "head" not in leaf["shape"]:
        return [[0]] * side["ranks"]
    heads = leaf["heads"] or list(range(leaf["shape"]["head"]))
    each = len(heads) // side["ranks"]
    return [heads[start : start + each] for start in range(0, len(heads), each)]
