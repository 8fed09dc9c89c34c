"""Arrays that `shard_map` types as unreduced or reduced over some axes.

An unreduced array is the sum of what its ranks hold, so only a sum can take it. A reduced one is
the same on every rank, and differs from any other such array only in that its gradient is
unreduced. The ops know neither type: these casts, which move no data, come first.
"""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_GRADIENT_KIND = {"varying": "varying", "unreduced": "reduced", "reduced": "unreduced"}


def axis_set(axis_name: Hashable) -> frozenset[Hashable]:
    return frozenset(axis_name if isinstance(axis_name, tuple | list) else [axis_name])


def require_summed(name: str, aval: Any) -> None:
    if axes := aval.manual_axis_type.unreduced | aval.sharding.spec.unreduced:
        raise TypeError(
            f"{name} is unreduced over {tuple(axes)}, so each rank holds only a partial sum of it. "
            "Sum it first, with jax_ext.all_reduce or lax.psum."
        )


def whole(name: str, x: Array) -> Array:
    """`x` with an ordinary type. It must not be unreduced."""
    require_summed(name, jax.typeof(x))
    return _cast(x, jax.typeof(x).manual_axis_type.reduced, "reduced", None)


def partial_sum(name: str, x: Array, axis_name: Hashable) -> Array:
    """`x` with an ordinary type, for a use that is linear up to a sum over `axis_name`."""
    return whole(name, _as_varying(name, x, axis_set(axis_name)))


def summed(add_up: Callable[[Array], Array], x: Array, axis_name: Hashable) -> Array:
    """`add_up(x)`, which sums over `axis_name`. Over other axes the result keeps x's type."""
    kinds, axes = jax.typeof(x).manual_axis_type, axis_set(axis_name)
    x = _cast(_as_varying("x", x, kinds.unreduced), kinds.reduced - axes, "reduced", "varying")
    total = _cast(add_up(whole("x", x)), kinds.reduced - axes, "varying", "reduced")
    return _cast(total, kinds.unreduced - axes, "varying", "unreduced")


def gathered(x: Array, axis_name: Hashable, axis: int) -> Array:
    """Every rank's `x`, joined along `axis`. From jax 0.12, all_gather wants `x` to be varying."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    same = axis_set(axis_name) - jax.typeof(x).manual_axis_type.varying
    x = lax.pcast(x, tuple(name for name in manual if name in same), to="varying")
    result: Array = lax.all_gather(x, axis_name, axis=axis, tiled=True, to="invarying")
    return result


def own_shard(x: Array, axis_name: Hashable, axis: int = 0) -> Array:
    """This rank's equal shard of `axis`."""
    if axis_name == ():
        return x
    length = x.shape[axis] // lax.axis_size(axis_name)
    return lax.dynamic_slice_in_dim(x, lax.axis_index(axis_name) * length, length, axis)


def _as_varying(name: str, x: Array, axes: frozenset[Hashable]) -> Array:
    kinds = jax.typeof(x).manual_axis_type
    if (how := getattr(kinds, "unreduced_kind", None)) and how.name != "sum":
        raise TypeError(f"{name} is an unreduced {how.name}, which a sum would not complete.")
    return _cast(x, kinds.unreduced & axes, "unreduced", "varying")


def _cast(x: Array, axes: Collection[Hashable], source: str, target: str | None) -> Array:
    """A `target` of None is the type of what is the same on every rank. `lax.pcast` lacks these."""
    result: Array = (
        _cast_p.bind(x, axes=frozenset(axes), source=source, target=target) if axes else x
    )
    return result


def _cast_type(x: Any, *, axes: frozenset[Hashable], source: str, target: str | None) -> Any:
    kinds = {kind: getattr(x.manual_axis_type, kind) - axes for kind in _GRADIENT_KIND}
    if target:
        kinds[target] |= axes
    return x.update(manual_axis_type=jax.sharding.ManualAxisType(**kinds))


def _transpose(
    cotangent: Array, _: Any, *, axes: frozenset[Hashable], source: str, target: str | None
) -> list[Array]:
    if target is None:  # Each rank has the whole gradient, which must count once.
        first = lax.axis_index(tuple(sorted(axes, key=str))) == 0
        cotangent, target = jnp.where(first, cotangent, 0), "varying"
    return [_cast(cotangent, axes, _GRADIENT_KIND[target], _GRADIENT_KIND[source])]


def _unwrapped(x: Any, *, axes: frozenset[Hashable], source: str, target: str | None) -> Any:
    """From jax 0.12, an unreduced array is a wrapper of a varying one, removed before lowering."""
    aval = jax.typeof(x)
    (inner,) = aval.lower_val(x)
    before, after = (kind and kind.replace("unreduced", "varying") for kind in (source, target))
    if before and before != after:
        inner = _cast(inner, axes, before, after)
    return _cast_type(aval, axes=axes, source=source, target=target).raise_val(inner)


_cast_p: Any = Primitive("retype")
_cast_p.is_high = lambda x, **cast: x.is_high or _cast_type(x, **cast).is_high
_cast_p.to_lojax = _unwrapped
_cast_p.def_impl(lambda x, **_: x)
_cast_p.def_abstract_eval(_cast_type)
ad.deflinear2(_cast_p, _transpose)
batching.defvectorized(_cast_p)
mlir.register_lowering(_cast_p, lambda ctx, x, **_: [x])
