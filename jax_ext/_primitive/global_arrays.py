"""Ops where some mesh axes are not manual: each runs in a shard_map of its own over those."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_ext._primitive.partial_sums import stacked_partial_sums
from jax_ext._primitive.region import (
    Region,
    Split,
    dimensions,
    explicit_part,
    spec_of,
)
from jax_ext._setup.mesh import size_of
from jax_ext._spec.unreduced import whole
from jax_ext._spec.values import as_array

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
PerRank = Callable[..., Any]
"""A public op, as it is written for a trace in which every axis is manual."""


def on_global_arrays(
    adapter: Callable[..., Any],
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorates an op. Unless every axis is manual, `adapter(op, **arguments)` takes the call."""

    def decorate(per_rank: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        signature = inspect.signature(per_rank)

        @functools.wraps(per_rank)
        def op(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if jax.sharding.get_abstract_mesh().are_all_axes_manual:
                return per_rank(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            result: Result = adapter(per_rank, **bound.arguments)
            return result

        return op

    return decorate


@dataclass(frozen=True)
class _Call:
    """All of a call but its arrays, so that jit traces and compiles equal calls once."""

    per_rank: PerRank
    region: Region
    settings: tuple[tuple[str, type, Any], ...]
    specs: tuple[PartitionSpec, ...]
    results: tuple[Split, ...]
    result_tree: Any


def run(
    per_rank: PerRank,
    region: Region,
    arguments: Mapping[str, Any],
    specs: Mapping[str, Any],
    results: Any,
) -> Any:
    """Calls `per_rank(**arguments)` on each device's shard.

    Args:
      specs: for an argument that is split, its spec, or a tree of them. Any other array is whole.
        A last dimension that its axes do not divide is padded.
      results: a tree of `Split`, which is a prefix of the result.
    """
    if not region.made_manual:
        return per_rank(**arguments)
    arrays, flat_specs, settings = {}, [], []
    owner = "ws" if "ws" in arguments else "link"
    program, stand_in = _program_of(arguments[owner])
    for name, value in sorted({**arguments, owner: stand_in}.items()):
        if name not in specs and not isinstance(value, jax.Array):
            settings.append((name, type(value), value))
            continue
        spec = specs.get(name, PartitionSpec())
        arrays[name] = jax.tree.map(functools.partial(_operand, name), spec, value)
        flat_specs += jax.tree.leaves(spec)
    splits, tree = jax.tree.flatten(results)
    call = _Call(per_rank, region, tuple(settings), tuple(flat_specs), tuple(splits), tree)
    with jax.disable_jit(False):
        return program(call, arrays)


def _operand(name: str, spec: PartitionSpec, value: Any) -> Any:
    """A nested shard_map can forget that an array is unreduced or reduced over a manual axis."""
    array = value if isinstance(value, jax.Array) else as_array(name, value)
    return array if spec.unreduced else whole(name, array)


_programs: weakref.WeakKeyDictionary[Any, tuple[Any, Any]] = weakref.WeakKeyDictionary()


def _program_of(owner: Any) -> tuple[Any, Any]:
    """A jit of `_program` that is freed with a workspace or link, and what to pass it for that.

    JAX keeps a jit's traces, and all that they refer to, as long as the jit. So they get a second
    object with the owner's attributes: the owner itself would never be dropped.
    """
    if owner not in _programs:

        def jax_ext_op(call: _Call, arrays: dict[str, Any]) -> Any:
            return _program(call, arrays)

        stand_in = object.__new__(type(owner))
        stand_in.__dict__ = owner.__dict__
        _programs[owner] = jax.jit(jax_ext_op, static_argnums=0, inline=True), stand_in
    return _programs[owner]


def _program(call: _Call, arrays: dict[str, Any]) -> Any:
    region, mesh = call.region, call.region.mesh.abstract_mesh
    tree: Any
    leaves, tree = jax.tree.flatten(arrays)

    def on_rank(*parts: jax.Array) -> Any:
        pairs = zip(parts, leaves, strict=True)  # A stack of partial sums has more dimensions.
        operands = tree.unflatten(x.reshape(x.shape[x.ndim - like.ndim :]) for x, like in pairs)
        return call.per_rank(**operands, **{name: value for name, _, value in call.settings})

    with jax.sharding.use_abstract_mesh(mesh):
        entering = map(functools.partial(_entering, region), leaves, call.specs)
        operands, specs = zip(*entering, strict=True)
        results = jax.shard_map(
            on_rank,
            mesh=region.mesh,
            in_specs=specs,
            out_specs=call.result_tree.unflatten(split.spec for split in call.results),
            axis_names=set(region.made_manual),
            check_vma=region.check_vma,
        )(*operands)

    def leaving(split: Split, part: Any) -> Any:
        return jax.tree.map(lambda x: _typed(x, region.outer, split.typed), part)

    with jax.sharding.use_abstract_mesh(region.outer):
        return jax.tree.map(leaving, call.result_tree.unflatten(call.results), results)


def _entering(region: Region, x: jax.Array, spec: PartitionSpec) -> tuple[jax.Array, PartitionSpec]:
    mesh, dims = region.mesh.abstract_mesh, dimensions(spec, x.ndim)
    if dims and (padding := -x.shape[-1] % size_of(mesh, dims[-1])):
        x = _typed(x, mesh, spec_of(dims[:-1]))
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)])
    x = _typed(x, mesh, spec)
    summed = tuple(axis for axis in region.global_axes if axis in spec.unreduced)
    return stacked_partial_sums(x, spec, summed) if summed else (x, spec)


def _typed(x: jax.Array, mesh: AbstractMesh, spec: PartitionSpec) -> jax.Array:
    """`x` on `mesh`, and split along its Explicit axes as `spec` says."""
    own = jax.typeof(x).sharding
    wanted = NamedSharding(mesh, explicit_part(spec, mesh, x.ndim))
    if own == wanted or (own.mesh.empty and not mesh.explicit_axes):
        return x
    placed: jax.Array = jax.reshard(x, wanted)
    return placed
