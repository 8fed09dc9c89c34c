"""What `check` says of a machine before it runs anything."""

import itertools
import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from jax_ext import __version__
from jax_ext._commands.report import hardware
from jax_ext._runtime import JaxDevice, backends, cuda_machine, machine_of
from jax_ext._setup import nvml
from jax_ext._setup.topology import gpu_of, interconnect_between

_DRIVER_NODE = Path("/dev/nvidiactl")


def say(subject: str, text: str) -> None:
    print(f"{subject + ':':12} {text}", flush=True)


def describe(devices: Sequence[JaxDevice]) -> list[str]:
    """Prints the facts, and returns what is wrong with them."""
    versions = [
        f"jax_ext {__version__}",
        *(f"{n} {metadata.version(n)}" for n in ("jax", "jaxlib")),
    ]
    say("versions", f"{', '.join(versions)}, Python {platform.python_version()}")
    say("back ends", ", ".join(backends))
    if built := cuda_machine():
        architectures = ", ".join(f"sm_{each}" for each in built.architectures())
        say("compiler", f"CUDA {_version(built.compiler_version())}, for {architectures}")
    say("devices", hardware())
    if machine := machine_of(devices[0]):
        release = nvml.driver_version() or "of unknown release"
        say("driver", f"{release}, for CUDA {_version(machine.driver_version())}")
        found = sorted({gpu.capability for gpu in map(gpu_of, devices) if gpu})
        say("GPUs", ", ".join(f"sm_{each}" for each in found))
    elif _DRIVER_NODE.exists():
        say(
            "note",
            "this machine has NVIDIA's driver, but JAX uses no GPU. To check the GPUs, install "
            "jax[cuda13], or jax[cuda12] below driver 580, and unset JAX_PLATFORMS.",
        )
    return _describe_links(devices)


def _describe_links(devices: Sequence[JaxDevice]) -> list[str]:
    """A line for each kind of link, with its pairs of ranks. A pair is as good as its worse way."""
    pairs: dict[str, list[str]] = {}
    doubts: dict[str, str] = {}
    for (i, first), (j, second) in itertools.combinations(enumerate(devices), 2):
        ways = [
            interconnect_between(a, b, gpu_of(b)) for a, b in ((first, second), (second, first))
        ]
        kind, doubt = max(ways, key=lambda way: bool(way.doubt))
        verdict = f"{kind}, kernels {'NOT promised' if doubt else 'promised'}"
        pairs.setdefault(verdict, []).append(f"{i}-{j}")
        if doubt:
            doubts.setdefault(kind, f'{doubt}. Across such a pair, transport="auto" takes "xla".')
    for verdict, ranks in pairs.items():
        say("links", f"{verdict}: {' '.join(ranks)}")
    return list(doubts.values())


def _version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"
