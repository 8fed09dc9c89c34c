"""From a primitive to one custom call, whose settings `Site` in ffi/core/site.h reads."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import Mesh

from jax_ext import _runtime
from jax_ext._primitive.axes import require_fully_manual
from jax_ext._primitive.batching import mesh_of
from jax_ext._primitive.call import CallParams, Named, flatten
from jax_ext._primitive.prologue import add_prologue
from jax_ext._primitive.signature import Signature
from jax_ext._primitive.sites import site_settings
from jax_ext._setup.failures import fingerprint
from jax_ext._setup.group import Group
from jax_ext._setup.mesh import slices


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
    _require_placement(op, group, module_context)
    if not any(aval.size for aval in ctx.avals_out):
        return [_empty(aval) for aval in ctx.avals_out]
    # XLA crashes on an empty operand that is an argument of the shard_map.
    operands = tuple(
        x if aval.size else _empty(aval) for x, aval in zip(operands, ctx.avals_in, strict=True)
    )
    inputs = static.named(ctx.avals_in)
    outputs = result_types(inputs, static)
    given = _settings(op, static, inputs, outputs)
    if group:
        module_context.add_keepalive(group)
        waits = group.spans_processes or static.settings.get("wait", False)
        add_prologue(module_context, platform, waits_for_others=waits)
        if platform == "cpu" and group.spans_processes:
            given |= site_settings(module_context)
    # The side effect is XLA's alone: a JAX effect would take jit off its fast path.
    call = jax.ffi.ffi_lowering(
        _runtime.target(op, platform),
        has_side_effect=group is not None,
        operand_output_aliases={i: o for o, i in signature.aliases(inputs, outputs).items()},
    )
    settings = ";".join(map("=".join, given.items()))
    if platform != "cuda":
        return call(ctx, *operands, settings=settings)
    return _fenced(call(ctx, *_fenced(operands), settings=settings))


def _settings(op: str, static: CallParams, inputs: Named, outputs: Named) -> dict[str, str]:
    """The op's own, and those that every call has."""
    own = static.spelled()
    arguments = [f"{name}={x.dtype.name}{list(x.shape)}" for name, x in flatten(inputs)]
    arguments += [f"{name}={value}" for name, value in own.items()]
    return own | {
        "op": op,
        "key": str(static.group.key if static.group else 0),
        "call": str(fingerprint(f"{op}({', '.join(arguments)})")),
        "inputs": ",".join(name for name, _ in flatten(inputs)),
        "outputs": ",".join(name for name, _ in flatten(outputs)),
    }


def _empty(aval: Any) -> Any:
    return mlir.ir_constant(np.zeros(aval.shape, aval.dtype))


def _fenced(values: Sequence[Any]) -> list[Any]:
    """Keeps XLA:CUDA from fusing a call with a slice that it reads or writes. It costs no launch.

    That fusion can give a result an operand's memory, and in jax 0.11 it leaves the call's original
    to run too. Each value has its own barrier, because the pass can look through one of a tuple.
    """
    return [stablehlo.OptimizationBarrierOp([value]).results[0] for value in values]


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
