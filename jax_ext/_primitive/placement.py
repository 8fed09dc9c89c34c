"""Which devices a program is being lowered for, and whether its calls may run there.

JAX reuses a lowering under another mesh of the same shape, whose placement was never checked,
unless one of its primitives asks for the devices. But it refuses a program with two meshes if one
does. So ours ask only where the program does not name its devices: if it does, JAX holds every
later call to them.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_ext._compat import dispatch, subjaxprs, weakref_lru_cache
from jax_ext._setup.group import Group
from jax_ext._setup.mesh import reshaped, slices

_ours: set[Primitive] = set()


class _Program(threading.local):
    """The one that this thread is lowering."""

    named: Mesh | None = None


_program = _Program()


def ask_for_devices(primitive: Primitive) -> None:
    _ours.add(primitive)
    dispatch.prim_requires_devices_during_lowering.add(primitive)


@weakref_lru_cache
def _asking(jaxpr: Any) -> frozenset[Primitive]:
    own = frozenset(eqn.primitive for eqn in jaxpr.eqns)
    own &= dispatch.prim_requires_devices_during_lowering
    return own.union(*map(_asking, subjaxprs(jaxpr)))


def _needs_devices(jaxpr: Any) -> bool:
    """JAX calls it just before it lowers a program. Without our calls, the answer is JAX's own."""
    asking = _asking(jaxpr)
    if asking & _ours:
        shardings = (sharding for sharding, _ in dispatch.get_intermediate_shardings(jaxpr))
        meshes = (each.mesh for each in shardings if isinstance(each, NamedSharding))
        _program.named = next((mesh for mesh in meshes if isinstance(mesh, Mesh)), None)
        if _program.named is not None:
            asking -= _ours
    return bool(asking)


dispatch.jaxpr_has_prim_requiring_devices = _needs_devices  # type: ignore[assignment]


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


def mesh_of(op: str, ctx: Any) -> Mesh:
    """The mesh that a call was traced under, over the program's devices.

    A nested shard_map knows no devices, or has those of `jax.set_mesh` in that mesh's shape.
    """
    known = ctx.module_context.axis_context.mesh
    known = known if isinstance(known, Mesh) else _program.named
    if known is None:
        raise ValueError(
            f"{op} cannot tell which devices an AbstractMesh stands for. Give shard_map the "
            "Mesh, or use jax.set_mesh."
        )
    return reshaped(known, ctx.avals_out[0].sharding.mesh)


def require_placement(op: str, group: Group | None, ctx: Any) -> None:
    """Raises unless the program puts each rank on the device that holds its buffer."""
    axis_context = ctx.module_context.axis_context
    if group is None:
        if getattr(axis_context, "num_devices", 1) > 1:
            raise ValueError(
                f"{op} works on one device's arrays, and jit would gather sharded ones for it. "
                "Call it inside jax.shard_map."
            )
        return
    mesh = mesh_of(op, ctx)
    if strangers := set(slices(mesh, group.axes)) - set(group.slices):
        raise ValueError(
            f"{op} runs under a mesh with the group {strangers.pop()} along {group.axes}, but was "
            f"set up for {group.slices}. Use the mesh that the workspace or link was made with."
        )
    if group.numbered and slices(mesh, group.axes) != group.slices:
        raise ValueError(
            f"{op} runs under a mesh with the replicas {slices(mesh, group.axes)}, but was set up "
            f"for {group.slices}, in that order. Use the mesh that the link was made with."
        )
