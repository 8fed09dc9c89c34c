"""Adds operations to either end of the program that JAX is lowering."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, sdy, stablehlo
from jax.interpreters import mlir

from jax_ext._compat import uses_gspmd
from jax_ext._runtime import BUILD, marker_target

_BODY = "jax_ext.body"
_FIRST = {"scheduler_hint": "force_delay"}


def marker(platform: str, step: str, *operands: Any, **attributes: Any) -> Any:
    """A custom call that moves no data. ffi/core/marker.h has the steps."""
    call = stablehlo.CustomCallOp(
        [_byte()],
        operands,
        marker_target(platform),
        has_side_effect=True,
        backend_config=mlir.ir_attribute(attributes | {"build": BUILD, "step": step}),
        api_version=ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 4),
    )
    # XLA's latency-hiding scheduler works back from a program's end, so what it delays runs first.
    call.attributes["mhlo.frontend_attributes"] = mlir.ir_attribute(_FIRST)
    return call.result


def idle_marker(*operands: Any) -> Any:
    """For CPU. It does nothing, and XLA cannot know that."""
    return marker("cpu", "pass", *operands, key=0, devices=ir.DenseI64ArrayAttr.get([1]))


def put_first(module: Any, devices: int, emit: Callable[[], Any]) -> None:
    """Runs `emit`, which gives a marker's result, at the top of the program on each device."""
    functions: Any = ir.SymbolTable(module.operation)
    first = functions[_BODY if _BODY in functions else "main"]
    with ir.InsertionPoint.at_block_begin(first.entry_block):
        _on_each_device(devices, emit)


def put_last(module_context: Any, platform: str, devices: int, emit: Callable[[Any], Any]) -> None:
    """Runs `emit` on each device once the program's results are there. It gets and gives a byte.

    JAX has no hook after a program's last equation. So the block that it is filling moves to a
    function of its own, which a new `main` calls.
    """
    main = module_context.symbol_table["main"]
    arguments, results = main.type.inputs, main.type.results
    body = _function(module_context, _BODY, arguments, results)
    main.entry_block.append_to(body.body)

    whole = _function(module_context, "jax_ext.run", arguments, [*results, _byte()])
    with ir.InsertionPoint(whole.add_entry_block()):
        values = _call(body, whole).results
        is_cpu = platform == "cpu"
        byte = _on_each_device(devices, idle_marker) if is_cpu else mlir.ir_constant(np.int8(0))
        func.ReturnOp(stablehlo.OptimizationBarrierOp([*values, byte]).results)

    with ir.InsertionPoint(main.add_entry_block()):
        call = _call(whole, main)
        if is_cpu:
            # XLA:CPU ignores that barrier, but a reader of a byte that a call writes waits for all
            # of the call.
            call.attributes["mhlo.frontend_attributes"] = mlir.ir_attribute({"inlineable": "false"})
        *values, byte = call.results
        _on_each_device(devices, emit, byte)
        func.ReturnOp(values)


def _call(callee: Any, caller: Any) -> Any:
    return func.CallOp(callee.type.results, callee.name.value, list(caller.arguments))


def _function(module_context: Any, name: str, arguments: list[Any], results: list[Any]) -> Any:
    function = func.FuncOp(name, ir.FunctionType.get(arguments, results), ip=module_context.ip)
    function.attributes["sym_visibility"] = ir.StringAttr.get("private")
    module_context.symbol_table.insert(function)  # Which renames it if the name is taken.
    return function


def _byte() -> Any:
    return ir.RankedTensorType.get([], ir.IntegerType.get_signless(8))


def _on_each_device(devices: int, emit: Callable[..., Any], *operands: Any) -> Any:
    """XLA takes a side effect only in a manual region. The operands and the result are bytes."""
    if devices == 1:
        return emit(*operands)
    if uses_gspmd():
        block = ir.InsertionPoint.current.block
        shards = [_reshard(x, "SPMDFullToShardShape", "replicated", "manual") for x in operands]
        older = set(block.operations)
        result = emit(*shards)
        for op in set(block.operations) - older:
            op.attributes["mhlo.sharding"] = ir.StringAttr.get("{manual}")
        return _reshard(result, "SPMDShardToFullShape", "manual", "replicated")
    whole = ir.Attribute.parse(f'#sdy.sharding<mesh<["all"={devices}]>, []>')
    region = sdy.ManualComputationOp(
        [_byte()],
        operands,
        sdy.TensorShardingPerValueAttr.get([whole] * len(operands)),
        sdy.TensorShardingPerValueAttr.get([whole]),
        sdy.ManualAxesAttr.get([ir.StringAttr.get("all")]),
    )
    block = ir.Block.create_at_start(region.body, [x.type for x in operands])
    with ir.InsertionPoint(block):
        sdy.return_([emit(*block.arguments)])
    return region.results[0]


def _reshard(x: Any, target: str, before: str, after: str) -> Any:
    for name, sharding in ("Sharding", before), (target, after):
        call = stablehlo.CustomCallOp([x.type], [x], name)
        call.attributes["mhlo.sharding"] = ir.StringAttr.get(f"{{{sharding}}}")
        x = call.result
    return x
