"""Mesh axes: the groups along them, and whether a trace may communicate over them."""

import math
from collections.abc import Collection, Hashable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from jax_ext._runtime import MAX_RANKS, JaxDevice

Axes = tuple[Hashable, ...]


def mesh_and_axes(mesh: Mesh | Sequence[JaxDevice], axis_name: Hashable) -> tuple[Mesh, Axes]:
    """Checks and normalises the `mesh` and `axis_name` that a user gave."""
    axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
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


def size_of(mesh: Mesh | jax.sharding.AbstractMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def slices(mesh: Mesh, axes: Axes) -> list[tuple[JaxDevice, ...]]:
    """The devices of each group, in the rank order that `lax.axis_index(axes)` gives."""
    positions = [mesh.axis_names.index(axis) for axis in axes]
    devices = np.moveaxis(mesh.devices, positions, range(-len(axes), 0))
    return [tuple(row) for row in devices.reshape(-1, size_of(mesh, axes))]


def require_bound(op: str, axes: Axes, size: int) -> None:
    """Raises unless the current trace is per device, with `size` ranks along `axes`."""
    mesh = jax.sharding.get_abstract_mesh()
    if not set(axes) <= set(mesh.manual_axes):
        raise ValueError(
            f"{op} communicates over the axes {axes}, but here the manual axes are "
            f"{tuple(mesh.manual_axes)}. Call it inside jax.shard_map, or a pmap with that "
            "axis_name."
        )
    if size_of(mesh, axes) != size:
        raise ValueError(
            f"{op} was set up for {size} ranks along {axes}, but this mesh has "
            f"{size_of(mesh, axes)}. Use the mesh that the workspace or link was made with."
        )


def require_fully_manual(op: str, others: Collection[Hashable]) -> None:
    """Raises if there are `others`: axes of the mesh that are not manual."""
    if others:
        raise ValueError(
            f"{op} needs a shard_map over every axis of the mesh, and {list(others)} are not "
            "manual. Leave out shard_map's axis_names."
        )
