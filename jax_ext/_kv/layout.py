"""One side's cache: its shapes, its devices, and the heads that each holds."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jax_ext._kv.description import DEFAULT_DIMS, Leaf, describe, page_size, pool_size, split_shape
from jax_ext._primitive.region import spec_of
from jax_ext._runtime import JaxDevice, Kv
from jax_ext._setup.mesh import Axes, mesh_and_axes, slices
from jax_ext._spec.unreduced import require_summed


class KVLayout:
    """How a paged cache lies on a mesh. It holds no memory and no array.

    Args:
      cache: any pytree of global arrays or `ShapeDtypeStruct`s.
      mesh: a `Mesh`, or for `pmap` a sequence of devices. Each slice along `axis_name` is a
        replica, numbered in the mesh's order, and `page` is split over the other axes.
      axis_name: the axis, or tuple of axes, that `head` is split over.
      dims: names the axes of the leaves, as one string or a pytree of strings. `page`, `token` and
        `head` have a meaning, and other axes are matched by name. A leaf with no `head` is
        replicated, and one with no `token` moves by whole pages.
      heads: the model's head at each position of the `head` axis, or -1 for padding, which is never
        written. By default position i holds head i. One list for all leaves, or a pytree like
        `dims` with a list or None for each.
      part: the range of some other axis that a link covers, such as `{"layer": slice(2, 5)}`.

    Example:
      shape = jax.ShapeDtypeStruct((1024, 16, 8, 128), jnp.bfloat16)
      layout = jx.KVLayout([{"k": shape, "v": shape}] * 32, mesh, "tp")
    """

    __module__ = "jax_ext"

    def __init__(
        self,
        cache: Any,
        mesh: Mesh | Sequence[JaxDevice],
        axis_name: Hashable,
        *,
        dims: Any = DEFAULT_DIMS,
        heads: Any = None,
        part: Mapping[str, slice] | None = None,
    ) -> None:
        self._mesh, self._axes = mesh_and_axes(mesh, axis_name)
        replicas = slices(self._mesh, self._axes)
        if len(replicas) > Kv.MAX_REPLICAS:
            raise ValueError(
                f"The mesh has {len(replicas)} replicas along {axis_name!r}, and a layout at most "
                f"{Kv.MAX_REPLICAS}: make a mesh and a layout for each group of them."
            )
        self._devices = tuple(device for ranks in replicas for device in ranks)
        self._tree: Any = jax.tree.structure(cache)
        self._description = describe(
            cache, dims, ranks=len(replicas[0]), replicas=len(replicas), heads=heads, part=part
        )

    def __repr__(self) -> str:
        side = self._description
        replicas = f"replicas={side['replicas']}, " * (side["replicas"] > 1)
        return (
            f"KVLayout({replicas}ranks={side['ranks']}, leaves={len(side['leaves'])}, "
            f"pages={pool_size(side)}, page_size={page_size(side)})"
        )


def replica_axes(mesh: Mesh | AbstractMesh, axes: Axes) -> Axes:
    """Those of `mesh` that tell its slices along `axes` apart."""
    return tuple(axis for axis, size in mesh.shape.items() if axis not in axes and size > 1)


def spec_for(leaf: Leaf, heads: Axes, pages: Axes) -> PartitionSpec:
    return spec_of({"head": heads, "page": pages}.get(axis, ()) for axis in leaf["shape"])


def partition_specs(layout: KVLayout) -> Any:
    across = replica_axes(layout._mesh, layout._axes)
    leaves = layout._description["leaves"]
    return layout._tree.unflatten(spec_for(leaf, layout._axes, across) for leaf in leaves)


def specs_of(cache: Any, layout: KVLayout) -> Any:
    """How each leaf of a well-placed cache spells its split. It may name axes of size 1."""
    wanted = layout._tree.flatten_up_to(partition_specs(layout))
    shardings = [getattr(array, "sharding", None) for array in jax.tree.leaves(cache)]
    return layout._tree.unflatten(
        PartitionSpec(*own.spec, *[None] * (len(spec) - len(own.spec)))
        if isinstance(own, NamedSharding) and own.mesh == layout._mesh
        else spec
        for own, spec in zip(shardings, wanted, strict=True)
    )


def checked_leaves(
    op: str, cache: Any, layout: KVLayout, *, ranks: int = 1, replicas: int = 1
) -> list[Any]:
    """The leaves of a cache that fits the layout, as a share of so many ranks and replicas."""
    arrays, tree = jax.tree.flatten(cache)
    if tree != layout._tree:
        raise ValueError(
            f"{op}: cache is a {tree}, but this side's layout was made for a {layout._tree}."
        )
    for array, leaf in zip(arrays, layout._description["leaves"], strict=True):
        shape = tuple(split_shape(leaf, ranks, replicas).values())
        given = jax.typeof(array)
        if (given.shape, given.dtype.name) != (shape, leaf["dtype"]):
            where = f" on each rank, with 'head' split over {layout._axes}" * (ranks > 1)
            where += f" when 'page' is split over {replicas} replicas" * (replicas > 1)
            raise ValueError(
                f"{op}: {leaf['name']} is {given.dtype.name}{list(given.shape)}, but this side's "
                f"layout has {leaf['dtype']}{list(shape)}{where}. Pass the cache that it describes."
            )
        require_summed(f"{op}: {leaf['name']}", given)
        varying = given.manual_axis_type.varying
        split = tuple(a for a in layout._axes if a in varying and layout._mesh.shape[a] > 1)
        if split and "head" not in leaf["shape"]:
            raise TypeError(
                f"{op}: {leaf['name']} varies over {split}, but has no 'head' axis, so it must be "
                "the same on every rank. Name its split axis 'head' in dims, or pass it with "
                f"{split} out of its PartitionSpec."
            )
    return arrays


def require_placed(op: str, cache: Any, layout: KVLayout) -> None:
    """Raises unless global arrays fit the layout and lie where it says. jit would copy them."""
    arrays = checked_leaves(op, cache, layout)
    specs = layout._tree.flatten_up_to(partition_specs(layout))
    for array, spec, leaf in zip(arrays, specs, layout._description["leaves"], strict=True):
        wanted = NamedSharding(layout._mesh, spec)
        if getattr(array, "committed", False) and not array.sharding.is_equivalent_to(
            wanted, array.ndim
        ):
            raise ValueError(
                f"{op}: {leaf['name']} has {array.sharding}, but this side's layout has {spec} on "
                f"{layout._devices}. Pass this side's cache, or device_put it there first."
            )
