"""The markers that start a program with calls of a group. ffi/core/marker.h has their handlers.

"start" raises if the workspace has failed or closed, and on CUDA lets the local devices meet. On
the first run of a program that does not name its devices, it also checks where each rank is.
"count" keeps the calls of different runs apart: see runs.py.

They run before everything else, and so split no CUDA graph. Every process gets the same program,
since the order of its calls follows from that.
"""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.sharding import AbstractMesh, Mesh

from jax_ext._primitive.placement import mesh_of, names_its_devices
from jax_ext._primitive.program import idle_marker, marker, put_first
from jax_ext._setup.group import Group
from jax_ext._setup.placement import places_in

_BALLAST = 4096  # XLA:CPU's line is at 1,000 operations, and it counts a custom call as -1.


def add_prologue(ctx: Any, group: Group, platform: str, *, waits_for_others: bool) -> None:
    """For each call of a group, which may wait for another process or program."""
    mesh, module_context = mesh_of(ctx), ctx.module_context
    counts = _devices_by_process(mesh, group)
    common = {"key": group.key, "devices": ir.DenseI64ArrayAttr.get(_compact(counts))}
    places = () if names_its_devices(ctx) else tuple(places_in(mesh, group.axes, group.slices))
    placed = {"places": ir.DenseI64ArrayAttr.get(places)} if places else {}
    raises = {"raises": 1} if group.raises else {}

    def start() -> Any:
        operands = [stablehlo.partition_id()] if places else []
        return marker(platform, "start", *operands, **common, **placed, **raises)

    meets = platform == "cuda" and max(counts.values()) > 1
    if (raises or meets or places) and _is_new(module_context, (group.key, places)):
        put_first(module_context.module, mesh.size, start)
    is_alone = platform == "cpu" and min(counts.values()) == 1
    if is_alone and waits_for_others and _is_new(module_context, "ballast"):
        _weigh_down()


def add_count(ctx: Any, group: Group, platform: str, *, program: int) -> None:
    own = {"key": group.key, "program": program, "devices": ir.DenseI64ArrayAttr.get([1])}
    put_first(
        ctx.module_context.module, mesh_of(ctx).size, lambda: marker(platform, "count", **own)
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


def _weigh_down() -> None:
    """XLA:CPU runs a light program of one device on the caller's thread, deaf to Ctrl-C."""
    numbers = stablehlo.iota(ir.RankedTensorType.get([_BALLAST], ir.F32Type.get()), 0)
    idle_marker(stablehlo.multiply(numbers, numbers))
