"""One side's cache: its shapes, its devices, and the heads that each holds."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_ext._kv.description import DEFAULT_DIMS, describe, local_shape, page_size, pool_size
from jax_ext._runtime import JaxDevice
from jax_ext._setup.mesh import mesh_and_axes, size_of, slices
from jax_ext._spec.unreduced import require_summed


class KVLayout:
    """How a paged cache lies on a group of devices. It holds no memory and no array.

    Args:
      cache: any pytree of global arrays or `ShapeDtypeStruct`s.
      mesh: a `Mesh` whose other axes have size 1, or for `pmap` a sequence of devices.
      axis_name: the axis, or tuple of axes, that `head` is split over.
      dims: names the axes of the leaves, as one string or a pytree of strings. `page`, `token` and
        `head` have a meaning, and other axes are matched by name. A leaf with no `head` is
        replicated, and one with no `token` moves by whole pages.
      heads: the model's head at each position of the `head` axis, or -1 for padding, which is never
        written. By default position i holds head i.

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
        heads: Sequence[int] | None = None,
    ) -> None:
        self._mesh, self._axes = mesh_and_axes(mesh, axis_name)
        for axis, size in self._mesh.shape.items():
            if axis not in self._axes and size > 1:
                raise ValueError(
                    f"Mesh axis {axis!r} has size {size}, but a layout is for one group of ranks "
                    f"along {axis_name!r}: make a mesh and a layout for each group."
                )
        (self._devices,) = slices(self._mesh, self._axes)
        self._tree: Any = jax.tree.structure(cache)
        self._description = describe(cache, dims, size_of(self._mesh, self._axes), heads)

    def __repr__(self) -> str:
        side = self._description
        return (
            f"KVLayout(ranks={side['ranks']}, leaves={len(side['leaves'])}, "
            f"pages={pool_size(side)}, page_size={page_size(side)})"
        )


def partition_specs(layout: KVLayout) -> Any:
    return layout._tree.unflatten(
        PartitionSpec(*(layout._axes if axis == "head" else None for axis in leaf["shape"]))
        for leaf in layout._description["leaves"]
    )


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


def checked_leaves(op: str, cache: Any, layout: KVLayout, *, local: bool) -> list[Any]:
    """The leaves of a cache that fits the layout, as a whole or as one rank's share."""
    arrays, tree = jax.tree.flatten(cache)
    if tree != layout._tree:
        raise ValueError(
            f"{op}: cache is a {tree}, but this side's layout was made for a {layout._tree}."
        )
    side = layout._description
    for array, leaf in zip(arrays, side["leaves"], strict=True):
        shape = tuple((local_shape(side, leaf) if local else leaf["shape"]).values())
        given = jax.typeof(array)
        if (given.shape, given.dtype.name) != (shape, leaf["dtype"]):
            where = f" on each rank, with 'head' split over {layout._axes}" if local else ""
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
    arrays = checked_leaves(op, cache, layout, local=False)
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
