"""vmap over a batch that is split on an Explicit mesh axis.

JAX leaves that axis out of a mapped `shard_map`, but a call needs every axis to be manual. So the
op's own rule runs in one more `shard_map`, on each device's part of the batch.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jax_ext._compat import prim_requires_devices_during_lowering, remove_explicit_mesh_axis_names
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
        results = jax.shard_map(
            call,
            in_specs=tuple(specs[dim] for dim in dims),
            out_specs=specs[0 if 0 in dims else None],
            axis_names=set(axes),
            check_vma=bool(jax.typeof(lax.axis_index(group.axes)).manual_axis_type.varying),
        )(*map(_note_mesh.bind, operands))
    return [_note_mesh.bind(result) for result in results]


class _Noted(NamedTuple):
    """Kept by the module that is being lowered."""

    mesh: Mesh


def mesh_of(module_context: Any) -> Mesh | AbstractMesh:
    """The mesh that a call is being lowered under, with its devices if they are known."""
    mesh: Mesh | AbstractMesh = module_context.axis_context.mesh
    if isinstance(mesh, Mesh):
        return mesh
    noted = (x.mesh for x in reversed(module_context.keepalives) if isinstance(x, _Noted))
    return next((outer for outer in noted if outer.shape_tuple == mesh.shape_tuple), mesh)


def _lower_note(ctx: Any, x: Any) -> list[Any]:
    if isinstance(mesh := ctx.module_context.axis_context.mesh, Mesh):
        ctx.module_context.add_keepalive(_Noted(mesh))
    return [x]


# A nested shard_map knows no devices, so this identity notes the outer one's while it is lowered.
# It stands on both sides, to come first in a transposed program too.
_note_mesh = Primitive("note_mesh")
_note_mesh.def_impl(lambda x: x)
_note_mesh.def_abstract_eval(lambda x: x)
ad.deflinear2(_note_mesh, lambda cotangent, _: [_note_mesh.bind(cotangent)])
batching.defvectorized(_note_mesh)
mlir.register_lowering(_note_mesh, _lower_note)
prim_requires_devices_during_lowering.add(_note_mesh)
