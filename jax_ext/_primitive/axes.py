"""Which mesh axes a trace may communicate over, and along which a value varies."""

from collections.abc import Hashable

import jax

from jax_ext._setup.mesh import Axes, size_of


def require_bound(op: str, axes: Axes, size: int) -> None:
    """Raises unless the current trace is per device, with `size` ranks along `axes`."""
    mesh = jax.sharding.get_abstract_mesh()
    if not set(axes) <= set(mesh.manual_axes):
        raise ValueError(
            f"{op} communicates over the axes {axes}, but here the manual axes are "
            f"{tuple(mesh.manual_axes)}. Call it inside jax.shard_map over all of them, or a pmap "
            "with that axis_name. For global arrays, none of them may be manual."
        )
    if size_of(mesh, axes) != size:
        raise ValueError(
            f"{op} was set up for {size} ranks along {axes}, but this mesh has "
            f"{size_of(mesh, axes)}. Use the mesh that the workspace or link was made with."
        )


def varying_axes(x: jax.Array) -> frozenset[Hashable]:
    """The mesh axes along which `x` is typed as varying: none without check_vma."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def require_same_on_all(op: str, name: str, x: jax.Array, axes: Axes) -> None:
    if varying := varying_axes(x) & set(axes):
        raise TypeError(
            f"{op}: {name} varies over {tuple(varying)}, but must be the same on every rank of the "
            "group. Pass it with that axis out of its PartitionSpec."
        )
