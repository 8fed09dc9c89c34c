"""vmap over a batch that is split on an Explicit mesh axis.

JAX leaves that axis out of a mapped `shard_map`, but a call needs every axis to be manual. So the
op's own rule runs in one more `shard_map`, on each device's part of the batch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching
from jax.sharding import PartitionSpec

from jax_ext._compat import remove_explicit_mesh_axis_names
from jax_ext._spec.modes import default_modes


def register_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """`rule(operands, dims, static=...)` gets mapped operands with that axis first.

    It returns the flat results, all of which are mapped along their first axis.
    """

    @default_modes()
    def batch(axis_data: Any, operands: Sequence[Any], dims: Sequence[Any], *, static: Any) -> Any:
        pairs = zip(operands, dims, strict=True)
        operands = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs]
        dims = [None if dim is None else 0 for dim in dims]
        mapped = 0 in dims

        def call(*operands: Any) -> Any:
            if mapped:
                return list(rule(operands, dims, static=static))
            return primitive.bind(*operands, static=static)

        explicit = jax.sharding.get_abstract_mesh().explicit_axes
        axes = tuple(axis for axis in axis_data.explicit_mesh_axis or () if axis in explicit)
        if axes and static.group:
            results = _per_device(call, operands, dims, axes, static.group)
        else:
            results = call(*operands)
        return results, [0 if mapped else None] * len(results)

    batching.fancy_primitive_batchers[primitive] = batch


def _per_device(
    call: Callable[..., Any], operands: Sequence[Any], dims: Sequence[Any], axes: Any, group: Any
) -> Any:
    specs = {0: PartitionSpec(axes), None: PartitionSpec()}
    with remove_explicit_mesh_axis_names(axes):
        return jax.shard_map(
            call,
            in_specs=tuple(specs[dim] for dim in dims),
            out_specs=specs[0 if 0 in dims else None],
            axis_names=set(axes),
            check_vma=bool(jax.typeof(lax.axis_index(group.axes)).manual_axis_type.varying),
        )(*operands)
