"""Adds operations to either end of the program that JAX is lowering."""

from collections.abc import Callable, Iterable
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
    body = _function(module_context, _BODY, main.type)
    main.entry_block.append_to(body.body)
    with ir.InsertionPoint(main.add_entry_block()):
        if platform == "cpu":
            *results, byte = _call_as_a_whole(module_context, body, main, devices)
        else:
            values = [*_call(body, main).results, mlir.ir_constant(np.int8(0))]
            *results, byte = stablehlo.OptimizationBarrierOp(values).results
        _on_each_device(devices, emit, byte)
        func.ReturnOp(results)


def _call_as_a_whole(module_context: Any, body: Any, main: Any, devices: int) -> Any:
    """The results of `body`, and a byte whose reader waits for all of `body`.

    XLA:CPU ignores an `optimization_barrier`. A call that it does not inline is one step to it.
    """
    signature = ir.FunctionType.get(main.type.inputs, [*main.type.results, _byte()])
    whole = _function(module_context, "jax_ext.run", signature)
    # Without these, Shardy would sum an unreduced result here, and `main` would call it unreduced.
    whole.arg_attrs = _shardings(main.arg_attrs)
    whole.result_attrs = _shardings([*main.result_attrs, {}])
    with ir.InsertionPoint(whole.add_entry_block()):
        func.ReturnOp([*_call(body, whole).results, _on_each_device(devices, idle_marker)])
    call = _call(whole, main)
    call.attributes["mhlo.frontend_attributes"] = mlir.ir_attribute({"inlineable": "false"})
    return call.results


def _shardings(attributes: Iterable[Any]) -> Any:
    name = "sdy.sharding"
    kept = [{name: each[name]} if name in each else {} for each in attributes]
    return ir.ArrayAttr.get([ir.DictAttr.get(each) for each in kept])


def _call(callee: Any, caller: Any) -> Any:
    return func.CallOp(callee.type.results, callee.name.value, list(caller.arguments))


def _function(module_context: Any, name: str, signature: Any) -> Any:
    function = func.FuncOp(name, signature, ip=module_context.ip)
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
