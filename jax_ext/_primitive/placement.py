"""Which devices a call is being lowered for.

JAX holds a program to the devices of a `Mesh` that one of its shard_maps names. Any other lowering
it may reuse on other devices, so the program's first run checks those: see prologue.py.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jax_ext._compat import get_concrete_mesh
from jax_ext._setup import placement
from jax_ext._setup.group import Group
from jax_ext._setup.mesh import reshaped


def fully_manual(primitive: Primitive, rule: Callable[..., Any]) -> Callable[..., Any]:
    """A lowering rule. XLA compiles a group's call only where every axis is manual.

    Any other is an Explicit axis that was left to a vmap. It splits no operand.
    """

    def lower(ctx: Any, *operands: Any, static: Any) -> Any:
        mesh = ctx.avals_out[0].sharding.mesh
        if not static.group or mesh.are_all_axes_manual:
            return rule(ctx, *operands, static=static)
        mapped = jax.shard_map(
            functools.partial(primitive.bind, static=static),
            in_specs=PartitionSpec(),
            out_specs=PartitionSpec(),
            axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
            check_vma=False,
        )
        with jax.sharding.use_abstract_mesh(mesh):
            return mlir.lower_fun(mapped)(ctx, *operands)

    return lower


def mesh_of(ctx: Any) -> Mesh | AbstractMesh:
    """The mesh that a call was traced under, with the program's devices if those are known.

    A nested shard_map knows no devices, or has those of `jax.set_mesh` in that mesh's shape.
    """
    known, traced = ctx.module_context.axis_context.mesh, ctx.avals_out[0].sharding.mesh
    return reshaped(known, traced) if isinstance(known, Mesh) else traced


def names_its_devices(ctx: Any) -> bool:
    """Under `jax.set_mesh`, a lowering cannot tell a named mesh from the one that is set."""
    return isinstance(ctx.module_context.axis_context.mesh, Mesh) and get_concrete_mesh().empty


def require_placement(op: str, group: Group | None, ctx: Any) -> None:
    """Raises if the program is known to put a rank on another device than its buffer's."""
    if group is None:
        if getattr(ctx.module_context.axis_context, "num_devices", 1) > 1:
            raise ValueError(
                f"{op} works on one device's arrays, and jit would gather sharded ones for it. "
                "Call it inside jax.shard_map."
            )
    elif isinstance(mesh := mesh_of(ctx), Mesh):
        placement.require_placement(op, mesh, group.axes, group.slices, numbered=group.numbered)
