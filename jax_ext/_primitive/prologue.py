"""The markers that start a program with calls of a group. ffi/core/marker.h has their handlers.

"start" raises if the workspace has failed or closed, and on CUDA lets the local devices meet. On
the first run of a program that does not name its devices, it also checks where each rank is.
"count" keeps the calls of different runs apart: see runs.py.

They run before everything else, and so split no CUDA graph. Every process gets the same program,
since the order of its calls follows from that.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh

from jax_ext._compat import uses_gspmd
from jax_ext._primitive.placement import mesh_of, names_its_devices
from jax_ext._runtime import BUILD, marker_target
from jax_ext._setup.group import Group
from jax_ext._setup.placement import places_in

_FIRST = {"scheduler_hint": "force_delay"}
_BALLAST = 4096  # XLA:CPU's line is at 1,000 operations, and it counts a custom call as -1.


def add_prologue(ctx: Any, group: Group, platform: str, *, waits_for_others: bool) -> None:
    """For each call of a group, which may wait for another process or program."""
    mesh, module_context = mesh_of(ctx), ctx.module_context
    counts = _devices_by_process(mesh, group)
    common = {"key": group.key, "devices": ir.DenseI64ArrayAttr.get(_compact(counts))}
    places = () if names_its_devices(ctx) else tuple(places_in(mesh, group.axes, group.slices))
    placed = {"places": ir.DenseI64ArrayAttr.get(places)} if places else {}
    raises = {"raises": 1} if group.raises else {}

    def markers() -> list[Any]:
        partition = [stablehlo.PartitionIdOp()] if places else []
        operands = [op.result for op in partition]
        return [*partition, _marker(platform, "start", *operands, **common, **placed, **raises)]

    meets = platform == "cuda" and max(counts.values()) > 1
    if (raises or meets or places) and _is_new(module_context, (group.key, places)):
        _put_first(module_context.module, mesh.size, markers)
    is_alone = platform == "cpu" and min(counts.values()) == 1
    if is_alone and waits_for_others and _is_new(module_context, "ballast"):
        _weigh_down()


def add_count(ctx: Any, group: Group, platform: str, *, program: int) -> None:
    own = {"key": group.key, "program": program, "devices": ir.DenseI64ArrayAttr.get([1])}
    _put_first(
        ctx.module_context.module, mesh_of(ctx).size, lambda: [_marker(platform, "count", **own)]
    )


def _is_new(module_context: Any, what: Hashable) -> bool:
    """True once for each module that is being lowered."""
    mark = "jax_ext prologue", what
    if any(isinstance(kept, tuple) and kept == mark for kept in module_context.keepalives):
        return False
    module_context.add_keepalive(mark)
    return True


def _devices_by_process(mesh: Mesh | AbstractMesh, group: Group) -> Counter[int]:
    own = [device for devices in group.slices for device in devices]
    devices = mesh.devices.flat if isinstance(mesh, Mesh) else own[: mesh.size]
    return Counter(device.process_index for device in devices)


def _compact(counts: Counter[int]) -> list[int]:
    if len(set(counts.values())) == 1:
        return [max(counts.values())]
    return [counts[process] for process in range(max(counts) + 1)]


def _put_first(module: Any, devices: int, make_ops: Callable[[], list[Any]]) -> None:
    """Runs `make_ops` at the top of the program, where each device runs them by itself."""
    main: Any = ir.SymbolTable(module.operation)["main"]
    with ir.InsertionPoint.at_block_begin(main.entry_block):
        if devices == 1:
            make_ops()
            return
        if uses_gspmd():
            for op in make_ops():
                op.attributes["mhlo.sharding"] = ir.StringAttr.get("{manual}")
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
        make_ops()


def _weigh_down() -> None:
    """XLA:CPU runs a light program of one device on the caller's thread, deaf to Ctrl-C."""
    numbers = stablehlo.iota(ir.RankedTensorType.get([_BALLAST], ir.F32Type.get()), 0)
    squares = stablehlo.multiply(numbers, numbers)
    _marker("cpu", "pass", squares, key=0, devices=ir.DenseI64ArrayAttr.get([1]))


def _marker(platform: str, step: str, *operands: Any, **attributes: Any) -> Any:
    call = stablehlo.CustomCallOp(
        [ir.RankedTensorType.get([], ir.IntegerType.get_signless(8))],
        operands,
        marker_target(platform),
        has_side_effect=True,
        backend_config=mlir.ir_attribute(attributes | {"build": BUILD, "step": step}),
        api_version=ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 4),
    )
    # XLA's latency-hiding scheduler works back from a program's end, so what it delays runs first.
    call.attributes["mhlo.frontend_attributes"] = mlir.ir_attribute(_FIRST)
    return call
