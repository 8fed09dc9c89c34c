"""Strided copies in the form that the kernels run (ffi/core/kv/copy_descriptor.h).

Every pair of numbers here is (source end, target end), and strides are in bytes.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from math import gcd
from typing import NamedTuple

from jax_ext._runtime import Kv

Pair = tuple[int, int]


class Loop(NamedTuple):
    length: int
    strides: Pair


class Route(NamedTuple):
    """`rank` copies one bundle of heads to or from the buffer of `owner`."""

    rank: int
    owner: int
    bundles: Pair


class Strides(NamedTuple):
    bundle: Pair = (0, 0)
    leaf: Pair = (0, 0)
    page: Pair = (0, 0)
    subpage: Pair = (0, 0)
    start: Pair = (0, 0)  # Taken once, to the range of a leaf that a layout covers.


class CopyDescriptor(NamedTuple):
    """`loops`, run for each route, leaf and listed piece."""

    leaves: tuple[int, ...]  # Positions in the flattened cache. All have one shape.
    width: int  # Bytes in one access.
    loops: tuple[Loop, ...]  # Innermost first.
    strides: Strides
    tile: Loop = Loop(0, (0, 0))  # Accesses that are read, transposed and written as one square.
    offset: int = 0  # Of the first leaf in a slot of the buffer. A multiple of any width.
    routes: tuple[Route, ...] = (Route(0, 0, (0, 0)),)


def strides_of(shape: dict[str, int], itemsize: int) -> dict[str, int]:
    strides = {}
    for axis, length in reversed(shape.items()):
        strides[axis] = itemsize
        itemsize *= length
    return strides


def describe_copy(
    leaves: Sequence[int], itemsize: int, loops: Sequence[Loop], strides: Strides
) -> CopyDescriptor:
    """Fuses the loops, and picks the widest access."""
    rest = _fused([Loop(itemsize, (1, 1)), *loops])
    run = rest.pop(0).length if rest and rest[0].strides == (1, 1) else 1
    if tiled := _tiled(leaves, run, rest, strides):
        return tiled
    width = gcd(Kv.MAX_WIDTH, run, *chain(*strides), *chain(*(loop.strides for loop in rest)))
    line = [Loop(run // width, (width, width))] if run > width or not rest else []
    return CopyDescriptor(tuple(leaves), width, (*line, *rest), strides)


def _tiled(
    leaves: Sequence[int], element: int, loops: list[Loop], strides: Strides
) -> CopyDescriptor | None:
    """Where the ends have different innermost axes, squares keep the accesses wide at both."""
    read, written = ([x for x in loops if x.strides[end] == element] for end in (0, 1))
    if element not in (1, 2, 4, 8) or not read or not written:
        return None
    side = min(Kv.MAX_BATCH, Kv.MAX_WIDTH // element)
    tile = Loop(side, (written[0].strides[0], read[0].strides[1]))
    others = [loop for loop in loops if loop not in read + written]
    jumps = chain(tile.strides, *strides, *(loop.strides for loop in others))
    if read[0].length % side or written[0].length % side or gcd(*jumps) % (side * element):
        return None
    across, down = _every(side, read[0]), _every(side, written[0])
    # Neighbouring threads fill whole 32-byte sectors at both ends.
    near = gcd(down.length, 32 // (side * element))
    nest = down._replace(length=near), across, _every(near, down), *others
    return CopyDescriptor(tuple(leaves), side * element, nest, strides, tile)


def _every(step: int, loop: Loop) -> Loop:
    return Loop(loop.length // step, (step * loop.strides[0], step * loop.strides[1]))


def _fused(loops: list[Loop]) -> list[Loop]:
    """The same accesses in the fewest loops, in the order of the target end."""
    fused: list[Loop] = []
    for loop in sorted((x for x in loops if x.length > 1), key=lambda x: x.strides[1]):
        if fused and loop.strides == tuple(s * fused[-1].length for s in fused[-1].strides):
            fused[-1] = fused[-1]._replace(length=fused[-1].length * loop.length)
        else:
            fused.append(loop)
    return fused


def encode(copies: Iterable[CopyDescriptor]) -> tuple[int, ...]:
    """The "copies" setting of a call."""
    words: list[int] = []
    for copy in copies:
        fields = copy._asdict()
        strides = fields.pop("strides")
        words += Kv.encode_copy(**fields, **strides._asdict())
    return tuple(words)
