"""The typed attributes of an op's custom call, which `Site` in ffi/core/site.h reads."""

import itertools
import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from jax.extend.mlir import ir

from jax_ext._primitive.call import CallParams, Named, flatten
from jax_ext._runtime import BUILD
from jax_ext._setup.failures import fingerprint

BARRIER = "the barrier that ends the run"
"""The note of an all-reduce whose sum nobody wants, and its name in errors."""

_lowerings = itertools.count(1)


def call_attributes(op: str, static: CallParams, operands: Named, results: Named) -> dict[str, Any]:
    settings = static.native_settings()
    arguments = [f"{name}={x.dtype.name}{list(x.shape)}" for name, x in flatten(operands)]
    arguments += [f"{name}={value}" for name, value in settings.items()]
    description = BARRIER if static.note == BARRIER else f"{op}({', '.join(arguments)})"
    return {
        "build": BUILD,
        "op": op,
        "key": static.group.key if static.group else 0,
        "call": fingerprint(description),
        "operands": Counter(name for name, _ in flatten(operands)),
        "results": Counter(name for name, _ in flatten(results)),
        "settings": {
            name: ir.DenseI64ArrayAttr.get(value) if isinstance(value, tuple) else value
            for name, value in settings.items()
        },
    }


@dataclass
class _Lowering:
    """The state of a module that is being lowered, kept among the things that it keeps alive."""

    number: int = field(default_factory=_lowerings.__next__)
    sites: int = 0


def site_attributes(module_context: Any, platform: str) -> dict[str, int]:
    """Names the next call site in a way that the ranks of different processes agree on.

    The CPU back end also has to tell lowerings apart: see ffi/cpu/site_number.cc.
    """
    lowering = next((x for x in module_context.keepalives if isinstance(x, _Lowering)), None)
    if lowering is None:
        module_context.add_keepalive(lowering := _Lowering())
    lowering.sites += 1
    program = str(module_context.module.operation.attributes["sym_name"])
    site = {"site": zlib.crc32(program.encode()) + lowering.sites}
    return site | {"lowering": lowering.number} if platform == "cpu" else site
