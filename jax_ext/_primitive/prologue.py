"""A marker at the start of a program whose calls wait, which changes how XLA runs that program."""

from collections import Counter
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.sharding import Mesh

from jax_ext._runtime import marker_target

_DONE = "jax_ext prologue"
_BALLAST = 4096  # XLA:CPU's line is at 1,000 operations, and it counts a custom call as -1.


def add_prologue(module_context: Any, mesh: Mesh, platform: str, *, waits_for_others: bool) -> None:
    """For each call of a group, which may wait for another process or program.

    Every process gets the same program, since the order of its calls follows from that.
    """
    if any(kept is _DONE for kept in module_context.keepalives):
        return
    counts = Counter(device.process_index for device in mesh.devices.flat).values()
    if platform == "cuda" and min(counts) == max(counts) > 1:
        _meet(module_context.module, max(counts), mesh.size)
    elif platform == "cpu" and min(counts) == 1 and waits_for_others:
        _weigh_down()
    else:
        return
    module_context.add_keepalive(_DONE)


def _meet(module: Any, local: int, devices: int) -> None:
    """Keeps each device from launching until all have built their CUDA graphs.

    Building one can wait for a kernel on another device, which may be waiting for that very graph.
    XLA builds a program's graphs before it runs any part, but for a loop's on its first run. It
    schedules a call that has no operand and no user first, so this one splits no graph.
    """
    main: Any = ir.SymbolTable(module.operation)["main"]
    with ir.InsertionPoint.at_block_begin(main.entry_block):
        if not jax.config.jax_use_shardy_partitioner:  # type: ignore[attr-defined]
            _marker("cuda", "meet", local).attributes["mhlo.sharding"] = ir.StringAttr.get(
                "{manual}"
            )
            return
        # A side effect has to be in a manual region, which gets its mesh from a result.
        region = ir.Operation.parse(f"""
            sdy.manual_computation() in_shardings=[] out_shardings=[<mesh<["all"={devices}]>, []>]
                manual_axes={{"all"}} () {{
              %0 = stablehlo.constant dense<0> : tensor<i8>
              sdy.return %0 : tensor<i8>
            }} : () -> tensor<i8>""")
        ir.InsertionPoint.current.insert(region)
    with ir.InsertionPoint.at_block_begin(region.regions[0].blocks[0]):
        _marker("cuda", "meet", local)


def _weigh_down() -> None:
    """XLA:CPU runs a light program of one device on the caller's thread, deaf to Ctrl-C."""
    numbers = stablehlo.iota(ir.RankedTensorType.get([_BALLAST], ir.F32Type.get()), 0)
    _marker("cpu", "pass", 1, stablehlo.multiply(numbers, numbers))


def _marker(platform: str, step: str, devices: int, *operands: Any) -> Any:
    def integer(value: int, bits: int = 64) -> Any:
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(bits), value)

    attributes = {"step": ir.StringAttr.get(step), "key": integer(0), "devices": integer(devices)}
    return stablehlo.CustomCallOp(
        [ir.RankedTensorType.get([], ir.IntegerType.get_signless(8))],
        operands,
        marker_target(platform),
        has_side_effect=True,
        backend_config=ir.DictAttr.get(attributes),
        api_version=integer(4, bits=32),
    )
