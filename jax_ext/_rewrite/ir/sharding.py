"""Shardings, and how they meet JAX's specs and types."""

from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ext import _compat_jaxpr as compat
from jax_ext._primitive.region import dimensions, spec_of
from jax_ext._rewrite.ir.graph import Node, Origin, Sharding, Value, add
from jax_ext._rewrite.ir.op import Global


def from_spec(spec: P, mesh: Any, ndim: int) -> Sharding:
    return tuple(
        () if axes is P.UNCONSTRAINED else tuple(a for a in axes if mesh.shape[a] > 1)
        for axes in dimensions(spec, ndim)
    )


def typed_sharding(value: Value) -> Sharding:
    """The Explicit axes."""
    sharding = getattr(value.aval, "sharding", None)
    return from_spec(sharding.spec, sharding.mesh, len(value.shape)) if sharding else ()


def sharding_of(value: Value) -> Sharding:
    """Where Auto axes are not known, it takes them to shard nothing."""
    return typed_sharding(value) if value.sharding is None else value.sharding


def unsharded(ndim: int) -> Sharding:
    return ((),) * ndim


def axes_in(dims: Iterable[tuple[str, ...]]) -> list[str]:
    return [axis for axes in dims for axis in axes]


def without(dims: Iterable[Any], axes: Collection[Hashable]) -> tuple[Any, ...]:
    return tuple(d if d is P.UNCONSTRAINED else tuple(a for a in d if a not in axes) for d in dims)


def varying(aval: Any) -> frozenset[Hashable]:
    return frozenset(aval.manual_axis_type.varying)


def is_ordinary(value: Value) -> bool:
    """Whether it is an array, and typed as neither unreduced nor reduced."""
    if not isinstance(value.aval, jax.core.ShapedArray):
        return False
    kinds = value.aval.sharding.spec, value.aval.manual_axis_type
    return not any(kind.unreduced or kind.reduced for kind in kinds)


def retyped(aval: Any, dims: Sharding, shape: Iterable[int] | None = None, **changes: Any) -> Any:
    """`aval` with the Explicit axes among `dims`."""
    mesh = aval.sharding.mesh
    explicit = spec_of(without(dims, set(axes_in(dims)) - set(mesh.explicit_axes)))
    shape = aval.shape if shape is None else tuple(shape)
    return aval.update(shape=shape, sharding=NamedSharding(mesh, explicit), **changes)


def conform(x: jax.Array, aval: Any) -> jax.Array:
    """The same elements with the type `aval`."""
    explicit = aval.sharding if aval.sharding.mesh.explicit_axes else None
    x = lax.convert_element_type(x, aval.dtype)
    if x.shape != aval.shape:
        x = lax.reshape(x, aval.shape, out_sharding=explicit)
    if explicit and jax.typeof(x).sharding.spec != explicit.spec:
        x = jax.reshard(x, explicit)
    if missing := varying(aval) - varying(jax.typeof(x)):
        x = lax.pcast(x, tuple(sorted(missing, key=str)), to="varying")
    return compat.weakly_typed(x) if aval.weak_type else x


@dataclass(frozen=True)
class Conform(Global):
    aval: Any

    def lower(self, *args: jax.Array) -> list[jax.Array]:
        return [conform(args[0], self.aval)]


@dataclass(frozen=True)
class Constrain(Global):
    sharding: NamedSharding

    def lower(self, *args: jax.Array) -> list[jax.Array]:
        return [lax.with_sharding_constraint(args[0], self.sharding)]


def conformed(origin: Origin, value: Value, aval: Any) -> Value:
    """The value with the type `aval`."""
    return value if value.aval == aval else add(Conform(aval), origin, [value], [aval]).output


def constrained(origin: Origin, value: Value, sharding: NamedSharding) -> Value:
    return add(Constrain(sharding), origin, [value], [value.aval]).output


def constraint_of(node: Node | None) -> NamedSharding | None:
    """What the node constrains its input to, if it is a sharding constraint."""
    if node and isinstance(node.op, Constrain):
        return node.op.sharding
    sharding = node.params["sharding"] if node and node.name == "sharding_constraint" else None
    return sharding if isinstance(sharding, NamedSharding) else None
