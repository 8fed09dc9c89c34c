"""The groups of devices along some axes of a mesh."""

import math
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jax_ext._runtime import MAX_RANKS, JaxDevice

Axes = tuple[Hashable, ...]


def as_axes(names: Hashable) -> Axes:
    return tuple(names) if isinstance(names, tuple | list) else (names,)


def mesh_and_axes(mesh: Mesh | Sequence[JaxDevice], axis_name: Hashable) -> tuple[Mesh, Axes]:
    """Checks and normalises the `mesh` and `axis_name` that a user gave."""
    axes = as_axes(axis_name)
    if not isinstance(mesh, Mesh):
        devices = list(mesh) if isinstance(mesh, Sequence | np.ndarray) else []
        if not devices or not all(isinstance(device, jax.Device) for device in devices):
            raise TypeError(
                f"mesh is {mesh!r}. Pass a jax.sharding.Mesh, or for pmap a sequence of devices."
            )
        if len(axes) != 1:
            raise ValueError(f"axis_name is {axis_name!r}. A sequence of devices has one axis.")
        mesh = Mesh(np.array(devices), axes)
    if not axes or len(set(axes)) != len(axes) or not set(axes) <= set(mesh.axis_names):
        raise ValueError(
            f"axis_name is {axis_name!r}. Name one or more of {mesh.axis_names}, each once."
        )
    if len(set(mesh.devices.flat)) != mesh.size:
        raise ValueError(f"mesh lists a device twice: {list(mesh.devices.flat)}")
    if size_of(mesh, axes) > MAX_RANKS:
        raise ValueError(
            f"axis_name {axis_name!r} spans {size_of(mesh, axes)} devices. "
            f"A group has at most {MAX_RANKS}."
        )
    return mesh, axes


def size_of(mesh: Mesh | AbstractMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def slices(mesh: Mesh, axes: Axes) -> list[tuple[JaxDevice, ...]]:
    """The devices of each group, in the rank order that `lax.axis_index(axes)` gives."""
    positions = [mesh.axis_names.index(axis) for axis in axes]
    devices = np.moveaxis(mesh.devices, positions, range(-len(axes), 0))
    return [tuple(row) for row in devices.reshape(-1, size_of(mesh, axes))]


def reshaped(mesh: Mesh, like: AbstractMesh) -> Mesh:
    """The devices of `mesh`, in their order, with the axes of `like`."""
    return Mesh(mesh.devices.reshape(like.axis_sizes), like.axis_names, like.axis_types)


def parts(mesh: Mesh | AbstractMesh, axes: Axes) -> list[int]:
    """Which part each device has of a dimension that is split over `axes`."""
    places = np.indices(mesh.axis_sizes).reshape(len(mesh.axis_sizes), -1)
    part = np.zeros(mesh.size, int)
    for axis in axes:
        part = part * mesh.shape[axis] + places[mesh.axis_names.index(axis)]
    return list(part)
