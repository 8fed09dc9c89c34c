"""What the primitives share: operands by name, varying types, vmap, and the custom call."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, mlir
from jax.sharding import ManualAxisType, Mesh, NamedSharding, PartitionSpec

from jax_ext import _runtime
from jax_ext._compat import prim_requires_devices_during_lowering, weakref_cache_key_types
from jax_ext._primitive.axes import require_bound, require_fully_manual
from jax_ext._primitive.batching import mesh_of, register_batching
from jax_ext._primitive.prologue import add_prologue
from jax_ext._primitive.sites import site_settings
from jax_ext._setup.failures import fingerprint
from jax_ext._setup.group import Group
from jax_ext._setup.mesh import slices
from jax_ext._spec.unreduced import require_summed

Named = dict[str, Any]
"""Operands or results by name. Each is an array, a pytree of arrays, or None for absent."""


@dataclass(frozen=True)
class CallParams:
    """A call's one primitive parameter."""

    group: Group | None
    tree: Any
    items: tuple[tuple[str, Any], ...]

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.items)

    def named(self, leaves: Sequence[Any]) -> Named:
        return dict(self.tree.unflatten(leaves))

    def __repr__(self) -> str:
        return f"{self.group} {self.settings}"


# Or JAX's cache of result types would keep every group's memory.
weakref_cache_key_types.add(CallParams)


class Op:
    """A primitive that lowers to the native op of the same name.

    Call it as `op(group, operands, **settings)`, with None for the group of a local op. Settings
    are ints, floats, strings, tuples of them, or None for absent. Native code reads operands,
    results and settings by these same names.

    Args:
      results: `results(operands, **settings)` gives the shape and dtype of each result. Scratch
        memory is a result that the caller drops.
      sharded: the operands that may differ between a group's ranks.
      in_place: the names under which a result is the operand's own buffer.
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
        sharded: Collection[str] = (),
        in_place: Collection[str] = (),
        follows: Mapping[str, Collection[str]] | None = None,
        rows: Collection[str] | None = None,
    ) -> None:
        self.name, self._results, self._follows = name, results, follows or {}
        self._sharded, self._in_place, self._rows = sharded, in_place, rows
        self.primitive = primitive = Primitive(f"jax_ext_{name}")
        primitive.multiple_results = True
        primitive.def_impl(self._eager)
        primitive.def_abstract_eval(self._abstract_eval)
        ad.primitive_jvps[primitive] = self._refuse_gradient
        register_batching(primitive, self._batch)
        # Otherwise a lowering is reused under another mesh, whose placement was never checked.
        prim_requires_devices_during_lowering.add(primitive)
        for platform in _runtime.PLATFORMS:
            mlir.register_lowering(primitive, functools.partial(self._lower, platform), platform)
        for platform in _runtime.backends:  # A stored program is loaded without a lowering.
            _runtime.target(name, platform)

    def __call__(self, group: Group | None, operands: Mapping[str, Any], **settings: Any) -> Named:
        if group:
            require_bound(self.name, group.axes, group.size)
            # vmap may yet make an Explicit axis manual, so those are checked while lowering.
            require_fully_manual(self.name, jax.sharding.get_abstract_mesh().auto_axes)
        leaves, tree = jax.tree.flatten(dict(operands))
        leaves = [jnp.asarray(leaf) for leaf in leaves]
        static = CallParams(group, tree, tuple(sorted(settings.items())))
        results = self.primitive.bind(*leaves, static=static)
        return dict(jax.tree.unflatten(jax.tree.structure(self._shapes(leaves, static)), results))

    def _shapes(self, operands: Sequence[Any], static: CallParams) -> Named:
        return self._results(static.named(operands), **static.settings)

    def _eager(self, *operands: jax.Array, static: CallParams) -> Any:
        with jax.disable_jit(False):
            return _jitted(self.primitive)(*operands, static=static)

    def _abstract_eval(self, *avals: Any, static: CallParams) -> list[Any]:
        axes = frozenset(static.group.axes if static.group else ())
        varying: dict[str, frozenset[Hashable]] = defaultdict(frozenset)
        for name, aval in _flatten(static.named(avals)):
            require_summed(f"{self.name}: {name}", aval)
            own = aval.manual_axis_type.varying
            if own & axes and name not in self._sharded:
                raise TypeError(
                    f"{self.name}: {name} varies over {tuple(own & axes)}, but must be the same on "
                    "every rank of the group. Pass it with that axis out of its PartitionSpec."
                )
            varying[name] |= own - axes

        shapes = self._shapes(avals, static)
        sources = self._aliases(static.named(avals), shapes)
        results = []
        for i, (name, shape) in enumerate(_flatten(shapes)):
            own = avals[sources[i]].manual_axis_type if i in sources else ManualAxisType()
            deciding = [varying[operand] for operand in self._follows.get(name, varying)]
            differing = own.varying.union(*deciding)
            kinds = ManualAxisType(varying=differing, reduced=own.reduced - differing)
            results.append(_typed(shape, kinds, avals[0]))
        return results

    def _aliases(self, operands: Named, results: Named) -> dict[int, int]:
        """The flat operand that each flat in-place result is."""

        def positions(named: Named) -> list[int]:
            return [i for i, (name, _) in enumerate(_flatten(named)) if name in self._in_place]

        return dict(zip(positions(results), positions(operands), strict=True))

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
            for (name, x), dim in zip(_flatten(static.named(operands)), dims, strict=True)
        ]
        return self.primitive.bind(*leading, static=static)

    def _lower(self, platform: str, ctx: Any, *operands: Any, static: CallParams) -> Any:
        if static.group and ctx.module_context.lowering_parameters.for_export:
            raise ValueError(
                f"jax.export cannot take {self.name}: the program would work only with this "
                "workspace or link, on these devices. Use jax.experimental.serialize_executable."
            )
        _require_placement(self.name, static.group, ctx.module_context)
        if not any(aval.size for aval in ctx.avals_out):
            return [_empty(aval) for aval in ctx.avals_out]
        # XLA crashes on an empty operand that is an argument of the shard_map.
        operands = tuple(
            x if aval.size else _empty(aval) for x, aval in zip(operands, ctx.avals_in, strict=True)
        )
        inputs, shapes = static.named(ctx.avals_in), self._shapes(ctx.avals_in, static)
        given = {name: _spell(value) for name, value in static.items if value is not None}
        arguments = [f"{n}={a.dtype.name}{list(a.shape)}" for n, a in _flatten(inputs)]
        arguments += [f"{name}={value}" for name, value in given.items()]
        given |= {
            "op": self.name,
            "key": str(static.group.key if static.group else 0),
            "call": str(fingerprint(f"{self.name}({', '.join(arguments)})")),
            "inputs": ",".join(name for name, _ in _flatten(inputs)),
            "outputs": ",".join(name for name, _ in _flatten(shapes)),
        }
        if static.group:
            ctx.module_context.add_keepalive(static.group)
            waits = static.group.spans_processes or static.settings.get("wait", False)
            add_prologue(ctx.module_context, platform, waits_for_others=waits)
            if platform == "cpu" and static.group.spans_processes:
                given |= site_settings(ctx.module_context)
        # The side effect is XLA's alone: a JAX effect would take jit off its fast path.
        lower = jax.ffi.ffi_lowering(
            _runtime.target(self.name, platform),
            has_side_effect=static.group is not None,
            operand_output_aliases={i: o for o, i in self._aliases(inputs, shapes).items()},
        )
        settings = ";".join(map("=".join, given.items()))
        if platform != "cuda":
            return lower(ctx, *operands, settings=settings)
        return _fenced(lower(ctx, *_fenced(operands), settings=settings))


@functools.cache
def _jitted(primitive: Primitive) -> Any:
    return jax.jit(primitive.bind, static_argnames="static")


def _flatten(named: Named) -> list[tuple[str, Any]]:
    return [(name, leaf) for name in sorted(named) for leaf in jax.tree.leaves(named[name])]


def _empty(aval: Any) -> Any:
    return mlir.ir_constant(np.zeros(aval.shape, aval.dtype))


def _fenced(values: Sequence[Any]) -> list[Any]:
    """Keeps XLA:CUDA from fusing a call with a slice that it reads or writes. It costs no launch.

    That fusion can give a result an operand's memory, and in jax 0.11 it leaves the call's original
    to run too. Each value has its own barrier, because the pass can look through one of a tuple.
    """
    return [stablehlo.OptimizationBarrierOp([value]).results[0] for value in values]


def _spell(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_spell, value))
    return str(int(value) if isinstance(value, bool) else value)


def _typed(shape: Any, kinds: ManualAxisType, like: Any) -> Any:
    mesh = jax.sharding.get_abstract_mesh()
    return like.update(
        shape=tuple(shape.shape),
        dtype=jnp.dtype(shape.dtype),
        weak_type=False,
        sharding=NamedSharding(mesh, PartitionSpec(*[None] * len(shape.shape))),
        manual_axis_type=kinds,
    )


def _require_placement(op: str, group: Group | None, module_context: Any) -> None:
    """Raises unless the program puts each rank on the device that holds its buffer."""
    axis_context = module_context.axis_context
    if group is None:
        if getattr(axis_context, "num_devices", 1) > 1:
            raise ValueError(
                f"{op} works on one device's arrays, and jit would gather sharded ones for it. "
                "Call it inside jax.shard_map."
            )
        return
    mesh = mesh_of(module_context)
    require_fully_manual(op, [a for a in mesh.axis_names if a not in axis_context.manual_axes])
    if not isinstance(mesh, Mesh):
        raise ValueError(
            f"{op} cannot tell which devices an AbstractMesh stands for. Give shard_map the "
            "Mesh, or use jax.set_mesh."
        )
    if strangers := set(slices(mesh, group.axes)) - set(group.slices):
        raise ValueError(
            f"{op} runs under a mesh with the group {strangers.pop()} along {group.axes}, but was "
            f"set up for {group.slices}. Use the mesh that the workspace or link was made with."
        )
