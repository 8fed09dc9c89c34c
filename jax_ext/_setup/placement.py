"""Whether a program puts each rank on the device that holds its buffer.

A program's *places* say, for each of its devices in XLA's order, which slice of the group and which
rank the device is meant to be: `slice * size + rank`.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jax_ext._runtime import JaxDevice
from jax_ext._setup.mesh import Axes, size_of, slices
from jax_ext._setup.processes import is_local

Slices = Sequence[tuple[JaxDevice, ...]]

_REMEDY = "Use the mesh that the workspace or link was made with."


def require_placement(op: str, mesh: Mesh, axes: Axes, own: Slices, *, numbered: bool) -> None:
    """For a program whose devices are known. `numbered` slices must all be there, in order."""
    found = slices(mesh, axes)
    if strangers := set(found) - set(own):
        raise ValueError(
            f"{op} runs under a mesh with the group {strangers.pop()} along {axes}, but was set up "
            f"for {own}. {_REMEDY}"
        )
    if numbered and found != own:
        raise ValueError(
            f"{op} runs under a mesh with the replicas {found}, but was set up for {own}, in that "
            "order. Use the mesh that the link was made with."
        )


def places_in(mesh: Mesh | AbstractMesh, axes: Axes, own: Slices) -> list[int]:
    """An abstract mesh is taken to have the group's slices in their order."""
    positions = [mesh.axis_names.index(axis) for axis in axes]
    partitions = np.arange(mesh.size).reshape(mesh.axis_sizes)
    partitions = np.moveaxis(partitions, positions, range(-len(axes), 0)).ravel()
    number, rank = np.divmod(np.argsort(partitions), size := size_of(mesh, axes))
    if isinstance(mesh, Mesh):
        numbers = {devices: i for i, devices in enumerate(own)}
        number = np.array([numbers.get(each, -1) for each in slices(mesh, axes)])[number]
    return [int(place) for place in number * size + rank]


def misplacement(
    own: Slices,
    places: Sequence[int],
    partitions: Mapping[JaxDevice, int],
    *,
    numbered: bool,
    complete: bool,
) -> str:
    """What is wrong with the local devices of a running program, or "".

    Args:
      partitions: each device's index into `places`. None stands for devices that are not in the
        group.
      complete: no local device of the program is missing from `partitions`.
    """
    size = len(own[0])
    actual = {
        device: divmod(i, size) for i, device in enumerate(d for devices in own for d in devices)
    }
    complaint = f"the program's mesh does not have the groups {own}"
    if None in partitions:
        return f"{complaint}: it has other devices. {_REMEDY}"
    if numbered and len(places) != len(actual):
        return f"{complaint}: it lacks some of the replicas. {_REMEDY}"
    meant: dict[int, int] = {}  # For each slice of the group, the program's.
    for device, partition in sorted(partitions.items(), key=lambda item: item[0].id):
        number, rank = actual[device]
        if complete and (absent := [d for d in own[number] if is_local(d) and d not in partitions]):
            return f"{complaint}: it lacks {absent[0]}. {_REMEDY}"
        meant_number, meant_rank = divmod(places[partition], size)
        # Whole slices may swap places, but only a process that has all of a slice can tell.
        is_fixed = numbered or (len(places) > size and not all(map(is_local, own[number])))
        if (
            meant_rank != rank
            or meant.setdefault(number, number if is_fixed else meant_number) != meant_number
        ):
            return f"{complaint}: it has {device} in another place. {_REMEDY}"
    return ""
