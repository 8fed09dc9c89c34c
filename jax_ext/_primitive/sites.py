"""What lets the CPU ranks of different processes know a call site: see ffi/cpu/site_number.cc."""

import itertools
import zlib
from typing import Any

_lowerings = itertools.count(1)


class _Lowering(int):
    """Marks a module that is being lowered, among the things that it keeps alive."""


def site_settings(module_context: Any) -> dict[str, str]:
    lowering = next((x for x in module_context.keepalives if isinstance(x, _Lowering)), None)
    if lowering is None:
        lowering = _Lowering(next(_lowerings))
        module_context.add_keepalive(lowering)
    name = str(module_context.module.operation.attributes["sym_name"])
    return {"lowering": str(lowering), "program": str(zlib.crc32(name.encode()))}
