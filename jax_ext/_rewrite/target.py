"""The workspace as the passes see it."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jax.sharding import Mesh, NamedSharding

from jax_ext import _compat_jaxpr as compat
from jax_ext._primitive.region import dimensions, spec_of
from jax_ext._rewrite.call import Unavailable
from jax_ext._rewrite.ir.graph import Graph, Node, Origin, Placement, Sharding, Value, add
from jax_ext._rewrite.ir.op import PerRank
from jax_ext._rewrite.ir.sharding import axes_in, retyped, sharding_of, without
from jax_ext._setup.mesh import Axes, reshaped, size_of, slices
from jax_ext._setup.workspace import Workspace


class Context(NamedTuple):
    """What all the targets of one program share."""

    meshes: Sequence[Any]  # The program's, of which the first says most about its devices.
    devices: set[tuple[Any, ...]]  # Of each argument that is committed to some, in their order.
    max_bytes: int
    transformed: bool  # Under grad or vmap, which will see the rewritten program.
    has_own_layouts: bool  # `out_shardings` has a `Format`.


class Target:
    """The groups of devices along `axes` of `mesh`, and the workspace that serves them.

    `make` gives that workspace or raises `Unavailable`. It is called when a pass first needs it.
    """

    def __init__(
        self, context: Context, mesh: Mesh, axes: Axes, make: Callable[[], Workspace]
    ) -> None:
        self.all_axes, self._make, self._devices = axes, make, context.devices
        self._groups, self.size = set(slices(mesh, axes)), size_of(mesh, axes)
        concrete = [each for each in context.meshes if isinstance(each, Mesh)]
        named = [each for each in concrete if set(axes) <= set(each.axis_names)]
        fitting = [each for each in named if set(slices(each, axes)) <= self._groups]
        self.mesh = [*fitting, *named, *concrete, mesh][0]
        # An abstract mesh stands for the devices of `jax.set_mesh`, and otherwise for none.
        self._is_set = compat.is_mesh_set()
        self._all_concrete = len(concrete) == len(context.meshes)
        self.max_bytes, self.transformed = context.max_bytes, context.transformed
        self.has_own_layouts = context.has_own_layouts
        self.axes: tuple[Any, ...] = tuple(a for a in axes if [*fitting, mesh][0].shape[a] > 1)
        self.is_last = True  # Whether the passes run for no other target after this one.
        self._meshes: dict[Any, bool] = {}
        self._ws: Workspace | None = None

    @property
    def ws(self) -> Workspace:
        self._ws = self._ws or self._make()
        return self._ws

    @property
    def has_workspace(self) -> bool:
        """Whether a pass has needed it yet."""
        return self._ws is not None

    def owns(self, node: Node) -> bool:
        return bool(node.placement and node.placement.ws is self._ws)

    def mesh_at(self, origin: Origin) -> Any:
        mesh = compat.mesh_of(origin.eqn)
        return self.mesh.abstract_mesh if mesh.empty else mesh

    def _has_groups(self, mesh: Any) -> bool:
        """Whether the mesh has the workspace's groups along the workspace's axes."""
        if mesh not in self._meshes:
            self._meshes[mesh] = (
                mesh.size == self.mesh.size
                and self._devices <= {tuple(self.mesh.devices.flat)}
                and set(self.all_axes) <= set(mesh.axis_names)
                # The passes take a sum over `self.axes` to be one over the whole group.
                and tuple(a for a in self.all_axes if mesh.shape[a] > 1) == self.axes
                and set(slices(reshaped(self.mesh, mesh), self.all_axes)) <= self._groups
            )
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
        rows = range(len(dims) - 1 if self.axes else 0)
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
        if reason := self.inexpressible(origin, *arrays):
            return reason
        if nbytes > self.max_bytes:
            return f"a rank's message of {nbytes} bytes is over max_bytes={self.max_bytes}"
        try:
            self._ws = self.ws if nbytes else self._ws
        except Unavailable as reason:
            return str(reason)
        return None

    def inexpressible(self, origin: Origin, *arrays: tuple[Sequence[int], Sharding]) -> str | None:
        """Why a shard_map cannot take these shapes and shardings."""
        mesh = self.mesh_at(origin)
        for shape, dims in arrays:
            axes = axes_in(dims)
            if len(set(axes)) < len(axes) or not set(axes) <= set(mesh.axis_names):
                return f"a shard_map cannot express the sharding {spec_of(dims)}"
            for size, d in zip(shape, dims, strict=True):
                if size % math.prod(mesh.shape[axis] for axis in d):
                    return f"the shape {tuple(shape)} is not sharded evenly by {spec_of(dims)}"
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
        shape = (1 if manual else self.size, *like.shape)
        return retyped(aval, dims, shape, dtype=dtype, weak_type=False), dims


def _full_axis(axis: Any) -> Any:
    return axis.removesuffix(":") if isinstance(axis, str) else axis
