"""Chooses the sets of mesh axes whose collectives a program gives to our kernels."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from jax.sharding import Mesh, NamedSharding

from jax_ext import _compat_jaxpr as compat
from jax_ext._rewrite.analysis.data_parallel import is_data_parallel
from jax_ext._rewrite.analysis.dataflow import named_axes
from jax_ext._rewrite.analysis.dense import ragged_dims
from jax_ext._rewrite.analysis.patterns import reduced_dims
from jax_ext._rewrite.analysis.propagate import REDUCING, propagate
from jax_ext._rewrite.call import Unavailable
from jax_ext._rewrite.ir.graph import Graph, Node, Sharding, Value
from jax_ext._rewrite.ir.op import Result, ShardMap
from jax_ext._rewrite.ir.sharding import axes_in, constraint_of, is_ordinary, sharding_of
from jax_ext._rewrite.ops.lookup import indexed_dims
from jax_ext._rewrite.target import Context, Target
from jax_ext._rewrite.workspaces import renamed, shared_workspace
from jax_ext._setup.mesh import Axes, reshaped, slices
from jax_ext._setup.workspace import Workspace


def context_of(
    program: Graph, set_mesh: Any, max_bytes: int, transformed: bool, has_own_layouts: bool
) -> Context:
    assert isinstance(program.result.op, Result)
    named = [*program.arguments, *program.result.op.shardings]
    meshes = [s.mesh for s in named if isinstance(s, NamedSharding)]
    for _, node in program.walk():
        if isinstance(node.op, ShardMap):
            meshes.append(node.op.mesh)
        elif (sharding := constraint_of(node)) and isinstance(sharding.mesh, Mesh):
            meshes.append(sharding.mesh)
    if not set_mesh.empty:  # Unlike `jax.set_mesh`, `with mesh:` does not place the program.
        meshes.insert(0 if compat.is_mesh_set() else len(meshes), set_mesh)
    devices = {order for sharding in named if (order := compat.devices_of(sharding))}
    return Context(list(dict.fromkeys(meshes)), devices, max_bytes, transformed, has_own_layouts)


def targets_of(ws: Workspace, context: Context) -> list[Target]:
    """The user's workspace, and then the same for each mesh that has other names for its groups."""
    first = Target(context, ws._mesh, ws._axes, lambda: ws)
    targets, groups = [first], set(slices(ws._mesh, ws._axes))
    for mesh in _meshes(context) if first.ws.size > 1 else ():
        large = _large_axes(mesh)
        for axes in dict.fromkeys([large, *((axis,) for axis in large)]):
            is_new = all(set(axes) != set(target.axes) for target in targets)
            if axes and is_new and set(slices(mesh, axes)) == groups:
                targets.append(_target(context, mesh, axes, lambda: ws))
    return targets


def find_targets(context: Context, program: Graph) -> list[Target]:
    """One for each set of axes that the program sums or gathers over, the busiest first."""
    meshes = [mesh for mesh in _meshes(context) if mesh.size > 1]
    if not meshes or is_data_parallel(program):
        return []
    if all(len(_large_axes(mesh)) == 1 for mesh in meshes):
        found = [(mesh, _large_axes(mesh)) for mesh in meshes]
    else:
        found = _axes_of_collectives(context, program, meshes)
    targets: dict[Any, Target] = {}
    for mesh, axes in found:
        make = functools.partial(shared_workspace, mesh, axes)
        key = frozenset(axes), frozenset(map(frozenset, slices(mesh, axes)))
        targets[key] = targets.get(key) or _target(context, mesh, axes, make)
    return list(targets.values())


def _target(context: Context, mesh: Mesh, axes: Axes, make: Callable[[], Workspace]) -> Target:
    known = context._replace(meshes=[*context.meshes, mesh])
    return Target(known, mesh, axes, lambda: renamed(make(), mesh, axes))


def _large_axes(mesh: Any) -> Axes:
    return tuple(axis for axis, size in mesh.shape.items() if size > 1)


def _meshes(context: Context) -> list[Mesh]:
    """Each mesh of the program, over the program's devices."""
    concrete = [mesh for mesh in context.meshes if isinstance(mesh, Mesh)]
    found: dict[Any, Mesh] = {}
    for mesh in [*concrete, *context.meshes] if concrete else ():
        if mesh.size == concrete[0].size:
            own = mesh if isinstance(mesh, Mesh) else reshaped(concrete[0], mesh)
            found.setdefault(mesh.shape_tuple, own)
    return list(found.values())


def _axes_of_collectives(
    context: Context, program: Graph, meshes: list[Mesh]
) -> list[tuple[Mesh, Axes]]:
    probe = _target(context, meshes[0], _large_axes(meshes[0])[:1], _no_workspace)
    found = propagate(probe, program, ())
    by_shape = {mesh.shape_tuple: mesh for mesh in meshes}
    has_experts = any(ragged_dims(node) for _, node in program.walk())
    counts: Counter[tuple[Mesh, Axes]] = Counter()
    for _, node in program.walk():
        if mesh := by_shape.get(probe.mesh_at(node.origin).shape_tuple):
            summed, gathered = _axes_at(node, lambda v: found.get(v, sharding_of(v)))
            # A mixture's sorts and gathers reach across the batch axes, but only until it is fused.
            is_routing = has_experts and node.name in ("gather", "dynamic_slice", *REDUCING)
            for named, weight in (summed, not is_routing), (gathered, 0):
                if axes := tuple(a for a in dict.fromkeys(named) if a in _large_axes(mesh)):
                    counts[mesh, axes] += weight
    return [key for key, _ in counts.most_common()]


def _no_workspace() -> Workspace:
    raise Unavailable("shardings are only being inferred")


def _axes_at(node: Node, dims: Callable[[Value], Sharding]) -> tuple[list[Any], list[Any]]:
    """The axes over which the node reduces, and those over which it gathers."""
    if node.name not in ("pvary", "axis_index") and (named := named_axes(node)):
        return list(named), []
    if not node.inputs or not node.outputs or not is_ordinary(node.output):
        return [], []
    first, kept = node.inputs[0], axes_in(dims(node.output))
    if node.name == "dot_general":
        pairs = zip(node.inputs, node.params["dimension_numbers"][0], strict=True)
        left, right = (axes_in(dims(value)[i] for i in contracted) for value, contracted in pairs)
        # If both are sharded along K it is a sum, though XLA may scatter that over the same axes.
        axes, kept = left + right, [a for a in kept if a not in left or a not in right]
    elif ragged := ragged_dims(node):
        return axes_in(dims(node.inputs[1])[i] for i in ragged[:2]), []
    elif node.name in ("gather", "dynamic_slice") and is_ordinary(first):
        axes = axes_in(dims(first)[i] for i in indexed_dims(node))
    elif node.name in REDUCING:
        return axes_in(dims(first)[i] for i in reduced_dims(node)), []
    elif node.name == "reshard" or constraint_of(node):
        unreduced = sorted(first.aval.sharding.spec.unreduced, key=str)
        dropped = ([axis for axis in axes if axis not in kept] for axes in dims(first))
        return unreduced, next(filter(None, dropped), [])
    else:
        return [], []
    return [axis for axis in axes if axis not in kept], []
