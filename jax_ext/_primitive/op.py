"""What the primitives share: operands by name, varying types and vmap."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.sharding import ManualAxisType, NamedSharding, PartitionSpec

from jax_ext import _runtime
from jax_ext._compat import checks_vma
from jax_ext._primitive.axes import require_bound
from jax_ext._primitive.batching import register_batching
from jax_ext._primitive.call import CallParams, Named, flatten
from jax_ext._primitive.lowering import lower
from jax_ext._primitive.placement import fully_manual
from jax_ext._primitive.signature import Signature
from jax_ext._setup.group import Group
from jax_ext._spec.unreduced import require_summed


class Op:
    """A primitive that lowers to the native op of the same name.

    Call it as `op(group, operands, **settings)`, with None for the group of a local op. Settings
    are ints, floats, strings, tuples of ints, or None for absent. The op's signature, in
    ffi/core/*/signature.h, has the names and types of these and of the operands and results.
    A call may also have a `note`, which only its rules in Python read, as `static.note`.

    Args:
      results: `results(operands, **settings)` gives the shape of each result that is not in place,
        as a tuple, or as a `ShapeDtypeStruct` where the signature allows several dtypes. Scratch
        memory is a result that the caller drops.
      signature: the native op, for a primitive that stands in for it under another name.
      sharded: the operands that may differ between a group's ranks.
      scattered: the results that differ between them.
      follows: for a result that only some operands decide, their names.
      rows: lets vmap make one call. These operands get a leading axis, broadcast if need be, and
        so do any others that are mapped. Every result must then have it too. None refuses vmap.

    An op is not differentiable until it is given a rule in `ad.primitive_jvps`, which gets the
    flat operands and `static`.
    """

    def __init__(
        self,
        name: str,
        results: Callable[..., Named],
        *,
        signature: str | None = None,
        sharded: Collection[str] = (),
        scattered: Collection[str] = (),
        follows: Mapping[str, Collection[str]] | None = None,
        rows: Collection[str] | None = None,
    ) -> None:
        self.name, self._results, self._follows = name, results, follows or {}
        self._sharded, self._scattered, self._rows = sharded, scattered, rows
        self._signature = Signature(signature or name)
        deciding = [operand for operands in self._follows.values() for operand in operands]
        self._signature.require_known(
            [*sharded, *(rows or ()), *deciding], [*self._follows, *scattered]
        )
        self.primitive = primitive = Primitive(f"jax_ext_{name}")
        primitive.multiple_results = True
        primitive.def_impl(self._eager)
        primitive.def_abstract_eval(self._abstract_eval)
        ad.primitive_jvps[primitive] = self._refuse_gradient
        register_batching(primitive, self._batch)
        for platform in _runtime.PLATFORMS:
            rule = functools.partial(lower, self._signature, self._result_types, platform)
            # JAX's cache would give equal calls the same site number.
            mlir.register_lowering(
                primitive, fully_manual(primitive, rule), platform, cacheable=False
            )

    def __call__(
        self,
        group: Group | None,
        operands: Mapping[str, Any],
        *,
        note: Hashable = None,
        **settings: Any,
    ) -> Named:
        if group:
            require_bound(self.name, group.axes, group.size)
        leaves, tree = jax.tree.flatten(dict(operands))
        leaves = [jnp.asarray(leaf) for leaf in leaves]
        static = CallParams(group, tree, tuple(sorted(settings.items())), note)
        results = self.primitive.bind(*leaves, static=static)
        types = self._result_types(static.named(leaves), static)
        return dict(jax.tree.unflatten(jax.tree.structure(types), results))

    def _result_types(self, operands: Named, static: CallParams) -> Named:
        return self._signature.result_types(operands, self._results(operands, **static.settings))

    def _eager(self, *operands: jax.Array, static: CallParams) -> Any:
        with jax.disable_jit(False):
            return _jitted(self.primitive)(*operands, static=static)

    def _abstract_eval(self, *avals: Any, static: CallParams) -> list[Any]:
        operands = static.named(avals)
        self._signature.check(static, operands)  # Before `results` relies on them.
        types = self._result_types(operands, static)
        self._signature.check(static, operands, types)

        axes = frozenset(static.group.axes if static.group else ())
        varying: dict[str, frozenset[Hashable]] = defaultdict(frozenset)
        for name, aval in flatten(operands):
            require_summed(f"{self.name}: {name}", aval)
            own = aval.manual_axis_type.varying
            if own & axes and name not in self._sharded:
                raise TypeError(
                    f"{self.name}: {name} varies over {tuple(own & axes)}, but must be the same on "
                    "every rank of the group. Pass it with that axis out of its PartitionSpec."
                )
            varying[name] |= own - axes

        sources = self._signature.aliases(operands, types)
        results = []
        for i, (name, shape) in enumerate(flatten(types)):
            own = avals[sources[i]].manual_axis_type if i in sources else ManualAxisType()
            deciding = [varying[operand] for operand in self._follows.get(name, varying)]
            differing = own.varying.union(*deciding)
            if name in self._scattered and checks_vma():
                differing |= axes
            kinds = ManualAxisType(varying=differing, reduced=own.reduced - differing)
            results.append(_typed(shape, kinds, avals[0]))
        return results

    def _refuse_gradient(self, *args: object, **params: object) -> Any:
        raise TypeError(
            f"jax_ext.{self.name} is not differentiable. Pass its inputs through "
            "jax.lax.stop_gradient."
        )

    def _batch(self, operands: Sequence[Any], dims: Sequence[Any], *, static: CallParams) -> Any:
        if self._rows is None:
            raise TypeError(f"jax_ext.{self.name} cannot be used under vmap. Use scan or a loop.")
        size = len(operands[dims.index(0)])
        leading = [
            jnp.broadcast_to(x, (size, *x.shape)) if dim is None and name in self._rows else x
            for (name, x), dim in zip(flatten(static.named(operands)), dims, strict=True)
        ]
        return self.primitive.bind(*leading, static=static)


@functools.cache
def _jitted(primitive: Primitive) -> Any:
    return jax.jit(primitive.bind, static_argnames="static")


def _typed(shape: Any, kinds: ManualAxisType, like: Any) -> Any:
    mesh = jax.sharding.get_abstract_mesh()
    return like.update(
        shape=tuple(shape.shape),
        dtype=jnp.dtype(shape.dtype),
        weak_type=False,
        sharding=NamedSharding(mesh, PartitionSpec(*[None] * len(shape.shape))),
        manual_axis_type=kinds,
    )
