"""The workspace as the rewrite sees it, and the shard_maps that go round our ops."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jax_ext import _compat_jaxpr as compat
from jax_ext._primitive.region import dimensions, spec_of
from jax_ext._rewrite.graph import Graph, Layout, Node, Origin, Value, add
from jax_ext._rewrite.placement import axes_in, conform, conformed, layout, retyped, without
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
        self._functions: dict[Hashable, Callable[..., Any]] = {}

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

    def constrain(self, origin: Origin, x: jax.Array, dims: Layout) -> jax.Array:
        """Along the Auto axes."""
        mesh = self.mesh_at(origin)
        if not mesh.auto_axes or mesh.explicit_axes:
            return x
        placed: jax.Array = jax.lax.with_sharding_constraint(x, self.sharding(origin, dims))
        return placed

    def is_manual(self, origin: Origin) -> bool:
        return bool(set(self.axes) & set(self.mesh_at(origin).manual_axes))

    def split_dims(self, dims: Layout) -> list[int]:
        """The dimensions that any of the workspace's axes split, or a part of one does."""
        return [i for i, d in enumerate(dims) if any(_whole_axis(a) in self.axes for a in d)]

    def is_split(self, value: Value) -> bool:
        return bool(self.split_dims(layout(value)))

    def whole(self, dims: Layout) -> Layout:
        return without(dims, self.axes)

    def shared_out(self, dims: Layout, dim: int | None) -> Layout:
        """A whole layout, with one dimension split by the workspace's axes too."""
        return tuple(d + self.axes if i == dim else d for i, d in enumerate(dims))

    def split_rows(self, dims: Layout) -> int | None:
        """The dimension that `shared_out` would have split, unless that is the last."""
        rows = range(len(dims) - 1)
        return next((i for i in rows if dims == self.shared_out(self.whole(dims), i)), None)

    def local_size(self, origin: Origin, shape: Sequence[int], dims: Layout) -> int:
        sizes = self.mesh_at(origin).shape
        return math.prod(shape) // math.prod(sizes.get(axis, 1) for axis in axes_in(dims))

    def objection(
        self, origin: Origin, nbytes: int, *arrays: tuple[Sequence[int], Layout]
    ) -> str | None:
        """Why our ops cannot send `nbytes` a rank here, with these shapes and layouts."""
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
                    return f"the shape {tuple(shape)} is not split evenly by {spec_of(dims)}"
        if nbytes > self.max_bytes:
            return f"a rank's message of {nbytes} bytes is over max_bytes={self.max_bytes}"
        return None

    def per_rank(
        self,
        graph: Graph,
        origin: Origin,
        function: Callable[..., Sequence[jax.Array]],
        inputs: Sequence[tuple[Value, Layout]],
        outputs: Sequence[tuple[Any, Layout]],
        **static: Any,
    ) -> Node:
        """A node that runs `function(ws, *shards, **static)`, and is named after it.

        `inputs` and `outputs` are values and avals, each with the layout that makes its shards.
        """
        mesh = self.mesh_at(origin)
        layouts = tuple(dims for _, dims in inputs), tuple(dims for _, dims in outputs)
        avals = tuple(aval for aval, _ in outputs)
        # Layers that are alike share a jit, and so are traced and lowered once.
        key = function, mesh, graph.check_vma, layouts, avals, tuple(static.items())
        if key not in self._functions:
            local = functools.partial(function, self.ws, **static)
            mapped = self._mapped(local, mesh, graph.check_vma, *layouts)

            def run(*args: jax.Array) -> list[jax.Array]:
                return [conform(x, aval) for x, aval in zip(mapped(*args), avals, strict=True)]

            run.__name__ = function.__name__
            self._functions[key] = jax.jit(run)
        values = [value for value, _ in inputs]
        node = add(function.__name__, origin, values, avals, self._functions[key], **static)
        node.shards = layouts[0]
        for value, (_, dims) in zip(node.outputs, outputs, strict=True):
            value.layout = dims
        return node

    def _mapped(
        self,
        local: Callable[..., Sequence[jax.Array]],
        mesh: Any,
        check_vma: bool,
        inputs: Sequence[Layout],
        outputs: Sequence[Layout],
    ) -> Callable[..., Sequence[jax.Array]]:
        rest = set(mesh.axis_names) - set(mesh.manual_axes)
        if not rest:
            return local
        mapped: Callable[..., Sequence[jax.Array]] = jax.shard_map(
            lambda *args: tuple(local(*args)),
            mesh=self._usable(mesh),
            in_specs=tuple(map(spec_of, inputs)),
            out_specs=tuple(map(spec_of, outputs)),
            axis_names=rest,
            check_vma=check_vma or not mesh.manual_axes,
        )
        if not mesh.explicit_axes:
            return mapped
        typed = [NamedSharding(mesh, spec_of(without(d, mesh.auto_axes))) for d in inputs]
        return lambda *args: mapped(*jax.reshard(list(args), typed))

    def whole_type(self, value: Value, shared: int | None = None) -> Any:
        """Its type, without the workspace's axes but along the dimension `shared`."""
        dims = self.whole(tuple(dimensions(value.aval.sharding.spec, len(value.shape))))
        return retyped(value.aval, self.shared_out(dims, shared))

    def stacked_type(
        self, origin: Origin, like: Value, dims: Layout, dtype: Any
    ) -> tuple[Any, Layout]:
        """The type and layout of the ranks' parts of the sum `like`, along a new first axis.

        Where the workspace's axes are manual, a rank sees only its own.
        """
        mesh, manual = self.mesh_at(origin), self.is_manual(origin)
        dims = (() if manual else self.axes, *dims)
        aval = like.aval
        if mesh.explicit_axes:
            aval = aval.update(sharding=NamedSharding(mesh, spec_of(() for _ in like.shape)))
        shape = (1 if manual else self.ws.size, *like.shape)
        return retyped(aval, dims, shape, dtype=dtype, weak_type=False), dims

    def typed_like(self, origin: Origin, value: Value, old: Value) -> Value:
        """A whole value, split again if Explicit axes say that `old` is."""
        return value if value.aval == old.aval else conformed(origin, value, old.aval)


def _whole_axis(axis: Any) -> Any:
    return axis.removesuffix(":") if isinstance(axis, str) else axis
