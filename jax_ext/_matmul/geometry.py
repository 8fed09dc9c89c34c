"""A checked `Weight` as the strided matrix that the kernel's TMA loads read."""

import math
from typing import NamedTuple

from jax_ext._runtime import Chain
from jax_ext._spec.stages import Weight
from jax_ext._spec.weight_arguments import contracted

_ALIGNMENT = 16  # Of TMA's addresses and strides, in bytes.


class Axis(NamedTuple):
    size: int
    stride: int  # In elements.


class Geometry(NamedTuple):
    offset: int
    k_inner: Axis
    k_outer: Axis
    n_inner: Axis
    n_outer: Axis
    layers: Axis

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self[1:]


def geometry_of(weight: Weight, has_experts: bool) -> Geometry | str:
    """The matrix, or why the kernel cannot read it in place. Experts are N's outer axis."""
    shape = weight.array.shape
    axes = [Axis(size, math.prod(shape[i + 1 :])) for i, size in enumerate(shape)]
    layers = Axis(1, 0) if weight.layer is None else axes.pop(weight.layer_axis)
    offset, view = 0, []
    for entry, axis in zip(weight.index, axes, strict=True):
        if isinstance(entry, tuple):
            view.append(Axis(entry[1] - entry[0], axis.stride))
        offset += (entry[0] if isinstance(entry, tuple) else entry) * axis.stride
    k = _merged([view[i] for i in contracted(weight)])
    n = _merged([axis for i, axis in enumerate(view) if i not in contracted(weight)][has_experts:])
    sizes = [math.prod(axis.size for axis in part) for part in (k, n)]
    if any(size % 8 or not size for size in sizes):
        return f"a rank's K and N, {sizes[0]} and {sizes[1]}, are not both positive multiples of 8"
    if len(k) > 2 or len(n) > 2:
        return "its K or N lies in more than two runs of axes"
    if any(len(part) == 2 and part[0].size % Chain.TILE_COLUMNS for part in (k, n)):
        return f"its heads' size is not a multiple of {Chain.TILE_COLUMNS}"
    if 1 not in (k[0].stride, n[0].stride):
        return "neither its K nor its N ends with the array's last axis"
    k, n = [*k, Axis(1, 0)], [*n, view[0] if has_experts else Axis(1, 0)]
    geometry = Geometry(offset, k[0], k[1], n[0], n[1], layers)
    contiguous = k[0] if k[0].stride == 1 else n[0]
    steps = [axis.stride for axis in geometry.axes if axis.size > 1 and axis is not contiguous]
    if any(step * weight.array.dtype.itemsize % _ALIGNMENT for step in (offset, *steps)):
        return f"its rows do not start at multiples of {_ALIGNMENT} bytes"
    return geometry


def _merged(axes: list[Axis]) -> list[Axis]:
    """The fewest axes that step through the same elements, the innermost first."""
    merged: list[Axis] = []
    for axis in reversed(axes):
        if merged and axis.stride == merged[-1].size * merged[-1].stride:
            merged[-1] = Axis(merged[-1].size * axis.size, merged[-1].stride)
        elif axis.size != 1:
            merged.append(axis)
    return merged
