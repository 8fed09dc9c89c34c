"""The shard_map that an op puts round itself: its mesh, its axes, and how it splits rows."""

import itertools
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, PartitionSpec

from jax_ext._compat import checks_vma, get_axis_env, get_concrete_mesh
from jax_ext._primitive.axes import require_bound
from jax_ext._setup.mesh import Axes, parts, reshaped, size_of, slices


@dataclass(frozen=True)
class Split:
    """How an array lies: `spec` in the region, and `typed` as a result that has left it."""

    spec: PartitionSpec
    typed: PartitionSpec


WHOLE = Split(PartitionSpec(), PartitionSpec())


@dataclass(frozen=True)
class Region:
    """Where a call runs once every axis is manual.

    Attributes:
      outer: the caller's mesh, on which results are typed.
      mesh: the same if it has the groups, and else their own mesh, with Auto axes.
      made_manual: the axes that are not manual yet, and are not left to a vmap or the lowering.
      global_axes: those of the group among them. None in a call that is per rank.
      batch_axes: the Auto axes that split the first dimension, with any Explicit ones for order.
    """

    outer: AbstractMesh
    mesh: Mesh | AbstractMesh
    made_manual: Axes
    global_axes: Axes
    batch_axes: Axes
    check_vma: bool

    def rows(self, x: Any, ndim: int) -> Split:
        """Keeps the first `ndim` dimensions of `x` split as they are, but for the group's axes."""
        own = jax.typeof(x).sharding
        typed = dimensions(own.spec, x.ndim)[:ndim]
        spare = [axis for axis in self.made_manual if axis not in self.global_axes]
        dims = [_translated(axes, own.mesh, self.mesh, spare) for axes in typed]
        if dims:
            dims[0] = self._with_batch_axes(dims, x.shape[0])
        outer = self.outer
        typed = [_translated(axes, own.mesh, outer, outer.explicit_axes) for axes in typed]
        return Split(spec_of(dims), spec_of(typed))

    def _with_batch_axes(self, dims: list[Axes], length: int) -> Axes:
        """As many as divide the length: a small batch is not split."""
        typed, used = dims[0], set(itertools.chain(*dims))
        auto = [a for a in self.batch_axes if a in self.mesh.auto_axes and a not in used]
        while length % size_of(self.mesh, (*typed, *auto)):
            auto.pop()
        ordered = tuple(axis for axis in self.batch_axes if axis in (*typed, *auto))
        return ordered if auto and set(typed) <= set(ordered) else (*typed, *auto)


def dimensions(spec: PartitionSpec, ndim: int) -> list[Any]:
    """For each dimension, the tuple of axes that split it, or `UNCONSTRAINED`."""
    entries = [*spec.partitions, *[None] * (ndim - len(spec.partitions))]
    return [
        e if e is PartitionSpec.UNCONSTRAINED or isinstance(e, tuple) else () if e is None else (e,)
        for e in entries
    ]


def spec_of(dims: Iterable[Any]) -> PartitionSpec:
    return PartitionSpec(*(d if d is PartitionSpec.UNCONSTRAINED else d or None for d in dims))


def explicit_part(spec: PartitionSpec, mesh: AbstractMesh, ndim: int) -> PartitionSpec:
    """What a type says of `spec`."""
    dims = (tuple(a for a in axes if a in mesh.explicit_axes) for axes in dimensions(spec, ndim))
    typed: PartitionSpec = spec.update(partitions=spec_of(dims).partitions)
    return typed


def _unmapped(mesh: Mesh | AbstractMesh) -> Axes:
    """A vmap over an Explicit axis takes it from every shard_map: see batching.py."""
    taken = {*mesh.manual_axes, *get_axis_env().explicit_mesh_axis_names}
    return tuple(axis for axis in mesh.axis_names if axis not in taken)


def region_of(op: str, own: Mesh, axes: Axes, x: Any, batch_axes: Axes = ()) -> Region:
    """For a call on `x`, by the groups of `own` along `axes`."""
    meshes = jax.sharding.get_abstract_mesh(), jax.typeof(x).sharding.mesh, own.abstract_mesh
    outer = next(mesh for mesh in meshes if not mesh.empty)
    mesh = _mesh_for(op, own, axes, outer)
    made_manual = _unmapped(mesh)
    global_axes = tuple(axis for axis in axes if axis in made_manual)
    if len(global_axes) < len(axes) and size_of(mesh, global_axes) == 1:
        global_axes = ()
    bound = tuple(axis for axis in axes if axis not in global_axes)
    environment = get_axis_env()
    if set(axes) & (set(environment.axis_sizes) - set(mesh.manual_axes)) or any(
        axis not in mesh.manual_axes and mesh.shape[axis] > 1 for axis in bound
    ):
        raise ValueError(
            f"{op} communicates over the axes {axes}, and a vmap has taken one of them. Map over "
            "a dimension that they do not split, and under another axis_name."
        )
    if global_axes and size_of(mesh, bound) > 1:
        require_bound(op, axes, size_of(own, axes))
    # A vmap round the caller's shard_map may have these, and nothing here would tell.
    if not global_axes and not mesh.auto_axes and not any(jax.typeof(x).sharding.spec.partitions):
        made_manual = ()
    spare = [a for a in made_manual if a not in axes and a not in environment.spmd_axis_names]
    source = own if isinstance(mesh, Mesh) else mesh  # Else the order of devices is unknown.
    batch_axes = _translated(batch_axes, source, mesh, spare) if outer.auto_axes else ()
    # Ranks that the caller does not type as varying must not pass for copies of each other.
    check_vma = bool(global_axes) or checks_vma()
    return Region(outer, mesh, made_manual, global_axes, batch_axes, check_vma)


def _mesh_for(op: str, own: Mesh, axes: Axes, outer: AbstractMesh) -> Mesh | AbstractMesh:
    """An abstract mesh stands for the program's devices, which are checked while lowering."""
    is_named = all(outer.shape.get(axis) == own.shape[axis] for axis in axes)
    ambient = get_concrete_mesh()
    elsewhere = not ambient.empty and list(ambient.devices.flat) != list(own.devices.flat)
    if outer.size == own.size and not elsewhere:
        alike = reshaped(own, outer)
        if not outer.manual_axes:
            if is_named and set(slices(alike, axes)) == set(slices(own, axes)):
                return alike
            return Mesh(own.devices, own.axis_names, (AxisType.Auto,) * len(own.axis_names))
        # JAX would lower an abstract mesh as the one that is set.
        if is_named and not ambient.empty and ambient.shape_tuple != outer.shape_tuple:
            return alike
    if not is_named or (ambient.empty and not outer.manual_axes):
        raise ValueError(
            f"{op} runs under the mesh {dict(outer.shape)}, but was set up for {axes} of "
            f"{dict(own.shape)} on {list(own.devices.flat)}. Use the mesh that the workspace or "
            "link was made with, or outside shard_map one of the same devices in the same order."
        )
    return outer


def _translated(
    axes: Axes,
    source: Mesh | AbstractMesh,
    target: Mesh | AbstractMesh,
    among: Collection[Hashable],
) -> Axes:
    """Those `among` the target's axes that split a dimension as `axes` of the source do, or none.

    Both meshes have their devices in one order.
    """
    if not axes or source.shape_tuple == target.shape_tuple or source.size != target.size:
        return tuple(axis for axis in axes if axis in among)
    choices = [axis for axis in among if target.shape[axis] > 1]
    orders = (o for n in range(len(choices)) for o in itertools.permutations(choices, n + 1))
    wanted = parts(source, axes)
    return next((order for order in orders if parts(target, order) == wanted), ())
