"""A paged cache as plain data, and the checks that one cache, or a pair of them, must pass.

Descriptions survive a round trip through JSON, so two jobs can trade them and plan alike.
"""

from collections.abc import Sequence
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


class Description(TypedDict):
    ranks: int
    leaves: list[Leaf]  # With global shapes.
    heads: list[int] | None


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
    return Leaf(name=name, dtype=dtype.name, itemsize=dtype.itemsize, shape=lengths)


def _check_same_length(leaves: list[Leaf], axis: str) -> None:
    having = [leaf for leaf in leaves if axis in leaf["shape"]]
    for leaf in having:
        if leaf["shape"][axis] != having[0]["shape"][axis]:
            raise ValueError(
                f"Axis {axis!r} has length {having[0]['shape'][axis]} in {having[0]['name']} but "
                f"{leaf['shape'][axis]} in {leaf['name']}. One page list serves every leaf: "
                "treat these as separate caches."
            )


def describe(cache: Any, dims: Any, ranks: int, heads: Sequence[int] | None) -> Description:
    """Describes a global cache whose heads are split over `ranks`."""
    leaves = describe_leaves(cache, dims)
    _check_same_length(leaves, "token")
    with_heads = [leaf for leaf in leaves if "head" in leaf["shape"]]
    head_map = None if heads is None else _head_map(heads)
    if head_map is not None and not with_heads:
        raise ValueError(f"heads={head_map} is given, but no leaf has a 'head' axis: drop it.")
    for leaf in with_heads:
        length = leaf["shape"]["head"]
        if length % ranks:
            raise ValueError(
                f"Axis 'head' of {leaf['name']} has length {length}, which {ranks} ranks do not "
                "divide: pad or replicate heads, and say how with `heads`."
            )
        if head_map is not None and len(head_map) != length:
            raise ValueError(
                f"heads={head_map} has {len(head_map)} entries, but axis 'head' of {leaf['name']} "
                f"has length {length}: give one for each position."
            )
    return Description(ranks=ranks, leaves=leaves, heads=head_map)


def _head_map(heads: Sequence[int]) -> list[int]:
    array = np.asarray(heads)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise TypeError(f"heads={heads!r} must be a sequence of integers.")
    if array.min() < -1 or array.max() < 0:
        raise ValueError(f"heads={heads!r} must hold head numbers from 0, and -1 for padding.")
    return [int(head) for head in array]


def pool_size(side: Description) -> int:
    return side["leaves"][0]["shape"]["page"]


def page_size(side: Description) -> int:
    """Tokens in a page; 1 for a cache with no token axis."""
    return max(leaf["shape"].get("token", 1) for leaf in side["leaves"])


def local_shape(side: Description, leaf: Leaf) -> dict[str, int]:
    return {a: n // side["ranks"] if a == "head" else n for a, n in leaf["shape"].items()}


def heads_by_rank(side: Description, leaf: Leaf) -> list[list[int]]:
    """The model's heads on each rank. A replicated leaf is one head that every rank holds."""
    if "head" not in leaf["shape"]:
        return [[0]] * side["ranks"]
    heads = side["heads"] or list(range(leaf["shape"]["head"]))
    each = len(heads) // side["ranks"]
    return [heads[start : start + each] for start in range(0, len(heads), each)]
