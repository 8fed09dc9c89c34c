"""The workspace as the passes see it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh, NamedSharding

from jax_ext import _compat_jaxpr as compat
from jax_ext._primitive.region import dimensions, spec_of
from jax_ext._rewrite.ir.graph import Graph, Node, Origin, Placement, Sharding, Value, add
from jax_ext._rewrite.ir.op import PerRank
from jax_ext._rewrite.ir.sharding import axes_in, retyped, sharding_of, without
from jax_ext._setup.mesh import slices
from jax_ext._setup.workspace import Workspace


class Target:
    """`meshes` are the program's, which all have their devices in one order."""

    def __init__(
        self, ws: Workspace, meshes: Sequence[Any], max_bytes: int, transformed: bool
    ) -> None:
        own_mesh, self.all_axes = ws._mesh, ws._axes
        self._groups = set(slices(own_mesh, self.all_axes))
        concrete = [mesh for mesh in meshes if isinstance(mesh, Mesh)]
        named = [mesh for mesh in concrete if set(self.all_axes) <= set(mesh.axis_names)]
        self.ws, self.mesh = ws, [*named, *concrete, own_mesh][0]
        # An abstract mesh stands for the devices of `jax.set_mesh`, and otherwise for none.
        self._is_set, self._all_concrete = compat.is_mesh_set(), len(concrete) == len(meshes)
        self.max_bytes, self.transformed = max_bytes, transformed
        self.axes: tuple[Any, ...] = tuple(a for a in self.all_axes if own_mesh.shape[a] > 1)
        self._meshes: dict[Any, bool] = {}

    def mesh_at(self, origin: Origin) -> Any:
        mesh = compat.mesh_of(origin.eqn)
        return self.mesh.abstract_mesh if mesh.empty else mesh

    def _has_groups(self, mesh: Any) -> bool:
        """Whether the mesh has the workspace's groups along the workspace's axes."""
        if mesh not in self._meshes:
            self._meshes[mesh] = False
            if mesh.size == self.mesh.size and set(self.all_axes) <= set(mesh.axis_names):
                devices = np.reshape(self.mesh.devices, mesh.axis_sizes)
                concrete = Mesh(devices, mesh.axis_names)
                self._meshes[mesh] = set(slices(concrete, self.all_axes)) <= self._groups
        return self._meshes[mesh]

    def sharding(self, origin: Origin, dims: Iterable[Any]) -> NamedSharding:
        return NamedSharding(self._usable(self.mesh_at(origin)), spec_of(dims))

    def _usable(self, mesh: Any) -> Any:
        """What to give JAX for an abstract mesh."""
        return self.mesh if not self._is_set and mesh == self.mesh.abstract_mesh else mesh

    def local_shape(self, origin: Origin, shape: Sequence[int], dims: Sharding) -> tuple[int, ...]:
        return tuple(self.local_size(origin, [n], (d,)) for n, d in zip(shape, dims, strict=True))

    def is_manual(self, origin: Origin) -> bool:
        return bool(set(self.axes) & set(self.mesh_at(origin).manual_axes))

    def sharded_dims(self, dims: Sharding) -> list[int]:
        """The dimensions that any of the workspace's axes shard, wholly or in part."""
        return [i for i, d in enumerate(dims) if any(_full_axis(a) in self.axes for a in d)]

    def is_sharded(self, value: Value) -> bool:
        return bool(self.sharded_dims(sharding_of(value)))

    def replicated(self, dims: Sharding) -> Sharding:
        return without(dims, self.axes)

    def scattered(self, dims: Sharding, dim: int | None) -> Sharding:
        """A replicated sharding, with one dimension sharded by the workspace's axes too."""
        return tuple(d + self.axes if i == dim else d for i, d in enumerate(dims))

    def scatter_dim(self, dims: Sharding) -> int | None:
        """The dimension that `scattered` would have sharded, unless that is the last."""
        rows = range(len(dims) - 1)
        return next((i for i in rows if dims == self.scattered(self.replicated(dims), i)), None)

    def local_size(self, origin: Origin, shape: Sequence[int], dims: Sharding) -> int:
        sizes = self.mesh_at(origin).shape
        return math.prod(shape) // math.prod(sizes.get(axis, 1) for axis in axes_in(dims))

    def objection(
        self, origin: Origin, nbytes: int, *arrays: tuple[Sequence[int], Sharding]
    ) -> str | None:
        """Why our ops cannot send `nbytes` a rank here, with these shapes and shardings."""
        mesh = self.mesh_at(origin)
        if not self._has_groups(mesh) or not self._has_groups(self.mesh.abstract_mesh):
            return "the program's mesh does not have the workspace's groups of devices"
        per_device = mesh.are_all_axes_manual and self._all_concrete
        if not (self._is_set or per_device or mesh == self.mesh.abstract_mesh):
            return "only jax.set_mesh could say which devices the mesh here stands for"
        if self.is_manual(origin) and not set(self.axes) <= set(mesh.manual_axes):
            return "only some of the workspace's axes are manual here"
        for shape, dims in arrays:
            axes = axes_in(dims)
            if len(set(axes)) < len(axes) or not set(axes) <= set(mesh.axis_names):
                return f"a shard_map cannot express the sharding {spec_of(dims)}"
            for size, d in zip(shape, dims, strict=True):
                if size % math.prod(mesh.shape[axis] for axis in d):
                    return f"the shape {tuple(shape)} is not sharded evenly by {spec_of(dims)}"
        if nbytes > self.max_bytes:
            return f"a rank's message of {nbytes} bytes is over max_bytes={self.max_bytes}"
        return None

    def per_rank(
        self,
        graph: Graph,
        origin: Origin,
        op: PerRank,
        inputs: Sequence[tuple[Value, Sharding]],
        outputs: Sequence[tuple[Any, Sharding]],
    ) -> Node:
        """A new node that runs `op` on each rank's shards.

        `inputs` and `outputs` are values and avals, each with the sharding that makes its shards.
        """
        mesh = self.mesh_at(origin)
        node = add(op, origin, [value for value, _ in inputs], [aval for aval, _ in outputs])
        shardings = tuple(dims for _, dims in inputs), tuple(dims for _, dims in outputs)
        node.placement = Placement(self.ws, mesh, self._usable(mesh), graph.check_vma, *shardings)
        for value, (_, dims) in zip(node.outputs, outputs, strict=True):
            value.sharding = dims
        return node

    def replicated_type(self, value: Value, scatter_dim: int | None = None) -> Any:
        """Its type, without the workspace's axes but along the dimension `scatter_dim`."""
        dims = self.replicated(tuple(dimensions(value.aval.sharding.spec, len(value.shape))))
        return retyped(value.aval, self.scattered(dims, scatter_dim))

    def stacked_type(
        self, origin: Origin, like: Value, dims: Sharding, dtype: Any
    ) -> tuple[Any, Sharding]:
        """The type and sharding of the ranks' partial sums of `like`, along a new first axis.

        Where the workspace's axes are manual, a rank sees only its own.
        """
        mesh, manual = self.mesh_at(origin), self.is_manual(origin)
        dims = (() if manual else self.axes, *dims)
        aval = like.aval
        if mesh.explicit_axes:
            aval = aval.update(sharding=NamedSharding(mesh, spec_of(() for _ in like.shape)))
        shape = (1 if manual else self.ws.size, *like.shape)
        return retyped(aval, dims, shape, dtype=dtype, weak_type=False), dims


def _full_axis(axis: Any) -> Any:
    return axis.removesuffix(":") if isinstance(axis, str) else axis
