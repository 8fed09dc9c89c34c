"""A global array that is unreduced, as the stack of its partial sums. No data moves.

vmap fails on a shard_map that takes an unreduced array, so this one appears only while lowering.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from jax_ext._primitive.region import dimensions, explicit_part, spec_of
from jax_ext._setup.mesh import Axes

Dims = tuple[Axes, ...]


def stacked_partial_sums(
    x: jax.Array, spec: PartitionSpec, axes: Axes
) -> tuple[jax.Array, PartitionSpec]:
    """`x`, which lies as `spec` says, with a leading dimension for each of `axes`. And its spec."""
    split = tuple(dimensions(spec, x.ndim))
    stack = _stack_p.bind(x, axes=axes, split=split, transposed=False)
    return stack, _result_spec(spec, axes, split, False)


def _result_spec(spec: PartitionSpec, axes: Axes, split: Dims, transposed: bool) -> PartitionSpec:
    """Every partial sum has the same gradient, so a stack of those is a reduced array."""
    if transposed:
        return PartitionSpec(*spec_of(split), reduced=spec.reduced | set(axes))
    return PartitionSpec(*axes, *spec_of(split), unreduced=spec.unreduced - set(axes))


def _type(x: Any, *, axes: Axes, split: Dims, transposed: bool) -> Any:
    mesh = x.sharding.mesh
    shape = x.shape[len(axes) :] if transposed else (*(mesh.shape[a] for a in axes), *x.shape)
    spec = explicit_part(_result_spec(x.sharding.spec, axes, split, transposed), mesh, len(shape))
    return x.update(shape=shape, sharding=x.sharding.update(spec=spec))


def _expand(x: jax.Array, *, axes: Axes, split: Dims, transposed: bool) -> Any:
    own, leading = jax.typeof(x).sharding, range(len(axes))
    spec = own.spec.update(partitions=(*(axes if transposed else ()), *spec_of(split)))
    with jax.sharding.use_abstract_mesh(own.mesh):
        return jax.shard_map(
            lambda shard: (jnp.squeeze if transposed else jnp.expand_dims)(shard, tuple(leading)),
            in_specs=spec,
            out_specs=_result_spec(spec, axes, split, transposed),
            check_vma=False,
        )(x)


def _unwrapped(x: Any, *, axes: Axes, **params: Any) -> Any:
    """From jax 0.12, an unreduced array is a wrapper of such a stack, in the mesh's order."""
    aval = jax.typeof(x)
    (stack,) = aval.lower_val(x)
    held = [a for a in aval.sharding.mesh.axis_names if a in aval.sharding.spec.unreduced]
    stack = jnp.moveaxis(stack, [held.index(a) for a in axes], range(len(held))[-len(axes) :])
    return _type(aval, axes=axes, **params).raise_val(stack)


def _transpose(cotangent: Any, _: Any, *, transposed: bool, **params: Any) -> list[Any]:
    return [_stack_p.bind(ad.instantiate_zeros(cotangent), transposed=not transposed, **params)]


def _batch(
    operands: Sequence[Any], mapped: Sequence[int], *, axes: Axes, split: Dims, transposed: bool
) -> Any:
    """The mapped dimension becomes a partial sum's first."""
    before, after = (len(axes), 0) if transposed else (0, len(axes))
    x = operands[0] if mapped[0] == before else jnp.moveaxis(operands[0], mapped[0], before)
    batch = dimensions(jax.typeof(x).sharding.spec, x.ndim)[before]
    return _stack_p.bind(x, axes=axes, split=(batch, *split), transposed=transposed), after


_stack_p: Any = Primitive("stacked_partial_sums")
_stack_p.is_high = lambda x, **_: x.is_high
_stack_p.to_lojax = _unwrapped
_stack_p.def_impl(lambda x, **params: jax.jit(lambda x: _stack_p.bind(x, **params))(x))
_stack_p.def_abstract_eval(_type)
ad.deflinear2(_stack_p, _transpose)
batching.primitive_batchers[_stack_p] = _batch
mlir.register_lowering(_stack_p, mlir.lower_fun(_expand, multiple_results=False))
