"""From a primitive to one custom call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from jax_ext import _runtime
from jax_ext._compat import forget_argument_trees
from jax_ext._primitive.attributes import BARRIER, call_attributes, site_attributes
from jax_ext._primitive.call import CallParams, Named
from jax_ext._primitive.placement import mesh_of, names_its_devices, require_placement
from jax_ext._primitive.program import put_last
from jax_ext._primitive.prologue import add_prologue
from jax_ext._primitive.runs import guard_runs
from jax_ext._primitive.signature import Signature
from jax_ext._setup.group import Group


def lower(
    signature: Signature,
    result_types: Callable[[Named, CallParams], Named],
    platform: str,
    ctx: Any,
    *operands: Any,
    static: CallParams,
) -> Any:
    op, group, module_context = signature.name, static.group, ctx.module_context
    if group and module_context.lowering_parameters.for_export:
        raise ValueError(
            f"jax.export cannot take {op}: the program would work only with this "
            "workspace or link, on these devices. Use jax.experimental.serialize_executable."
        )
    require_placement(op, group, ctx)
    if not any(aval.size for aval in ctx.avals_out):
        return [_empty(aval) for aval in ctx.avals_out]
    # XLA crashes on an empty operand that is an argument of the shard_map.
    operands = tuple(
        x if aval.size else _empty(aval) for x, aval in zip(operands, ctx.avals_in, strict=True)
    )
    inputs = static.named(ctx.avals_in)
    outputs = result_types(inputs, static)
    attributes = call_attributes(op, static, inputs, outputs)
    if group:
        module_context.add_keepalive(group)
        forget_argument_trees()
        waits = group.spans_processes or static.settings.get("wait", False)
        add_prologue(ctx, group, platform, waits_for_others=waits)
        guards = guard_runs(ctx, group, platform, attributes["call"])
        attributes |= guards.attributes
        if guards.needs_barrier:
            barrier = functools.partial(_barrier, platform, ctx, group)
            put_last(module_context, platform, mesh_of(ctx).size, barrier)
        if group.spans_processes:
            attributes |= site_attributes(module_context, platform)
        if platform == "cpu" and not names_its_devices(ctx):
            # XLA:CPU starts calls as their operands get ready. This one is the marker's too.
            operands, attributes["ordered"] = (*operands, stablehlo.partition_id()), 1
            ctx = ctx.replace(avals_in=[*ctx.avals_in, jax.core.ShapedArray((), np.uint32)])
    # The side effect is XLA's alone: a JAX effect would take jit off its fast path.
    call = jax.ffi.ffi_lowering(
        _runtime.target(op, platform),
        has_side_effect=group is not None,
        operand_output_aliases={i: o for o, i in signature.aliases(inputs, outputs).items()},
    )
    if platform != "cuda":
        return call(ctx, *operands, **attributes)
    return _fenced(call(ctx, *_fenced(operands), **attributes))


def _barrier(platform: str, ctx: Any, group: Group, byte: Any) -> Any:
    """An all-reduce of one number, after `byte` has been written. `ctx` is that of any call."""
    sharding = NamedSharding(ctx.avals_out[0].sharding.mesh, PartitionSpec())
    number = jax.core.ShapedArray((), np.float32, sharding=sharding)
    static = CallParams(group, jax.tree.structure({"x": 0}), (("shots", 1),), BARRIER)
    ctx = ctx.replace(avals_in=[number], avals_out=[number])
    x = stablehlo.convert(ir.RankedTensorType.get([], ir.F32Type.get()), byte)
    lower(Signature("all_reduce"), lambda *_: {"sum": number}, platform, ctx, x, static=static)
    return byte


def _empty(aval: Any) -> Any:
    return mlir.ir_constant(np.zeros(aval.shape, aval.dtype))


def _fenced(values: Sequence[Any]) -> list[Any]:
    """Keeps XLA:CUDA from fusing a call with a slice that it reads or writes. It costs no launch.

    That fusion can give a result an operand's memory, and in jax 0.11 it leaves the call's original
    to run too. Each value has its own barrier, because the pass can look through one of a tuple.
    """
    return [stablehlo.OptimizationBarrierOp([value]).results[0] for value in values]
