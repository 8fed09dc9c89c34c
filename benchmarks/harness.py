"""What the benchmark scripts share: timing, reports, and building other projects' kernels.

`python -m benchmarks.harness benchmarks/peers/*.cu` builds ahead of time, with no GPU.
"""

import ctypes
import hashlib
import math
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ext import CollectiveError
from jax_ext._commands import plain
from jax_ext._commands.report import is_split_gpu, report, table
from jax_ext._commands.timing import chain, compile_all, microseconds

__all__ = [
    "chain",
    "compile_all",
    "despite_stalls",
    "is_split_gpu",
    "load_peer",
    "microseconds",
    "plain",
    "psum_limit",
    "report",
    "table",
]

L2_BYTES = 50 << 20  # Of an H100 or an H200.
PEERS = Path(__file__).parent / "peers"
BUILD = Path(__file__).parent / "build"
INSTALL = "pip install --no-deps flashinfer-python==0.7.8 nvidia-curand"
WHEEL_HEADERS = {
    "flashinfer-python": [
        "flashinfer/data/include",
        "flashinfer/data/cccl/cub",
        "flashinfer/data/cccl/thrust",
        "flashinfer/data/cccl/libcudacxx/include",
        "flashinfer/data/spdlog/include",
        "flashinfer/data/cutlass/include",
    ],
    "nvidia-curand": ["nvidia/cu13/include"],
}


def psum_limit():
    """The bytes of the largest `lax.psum` that runs here.

    The split GPU has no NCCL, and XLA's own kernel has hung there at 2 MiB.
    """
    if not is_split_gpu():
        return math.inf
    return 1 << 20 if "SPLIT_GPU_XLA_KERNELS" in os.environ else 0


def read_rate(mesh, nbytes):
    """The bytes that a rank reads in a microsecond, while the other ranks do too."""
    rows = jnp.ones((nbytes // 16384, 4096), device=NamedSharding(mesh, P()))
    total = jax.jit(lambda rows: rows.sum(1)).lower(rows).compile()
    return rows.nbytes / microseconds(lambda: total(rows))


def despite_stalls(ws, measure):
    """`measure()`, taken again if a call failed on the split GPU.

    A loop's first run can stall there, the more often the larger its graph: see docs/hardware.md.
    """
    for is_last in False, False, True:
        try:
            result = measure()
            ws.check()
            return result
        # JAX raises the last two for a run that starts after the failure.
        except (CollectiveError, jax.errors.JaxRuntimeError, ValueError) as error:
            if is_last or not is_split_gpu():
                raise
            print(f"Measuring again, after: {error}", file=sys.stderr, flush=True)
            ws.reset()


def wheel_includes():
    try:
        return [
            f"-I{metadata.distribution(wheel).locate_file(folder)}"
            for wheel, folders in WHEEL_HEADERS.items()
            for folder in folders
        ]
    except metadata.PackageNotFoundError as error:
        raise SystemExit(f"{error}. FlashInfer's headers come from: {INSTALL}") from error


def build_peer(source):
    """The shared library of a .cu file, built unless one of the same text is there."""
    architecture = os.environ.get("CUDAARCHS", "90")
    text = source.read_text()
    text += "".join(h.read_text() for h in sorted(PEERS.glob("*h")) if f'"{h.name}"' in text)
    digest = hashlib.sha256((architecture + text).encode()).hexdigest()[:12]
    library = BUILD / f"{source.stem}-{digest}.so"
    if not library.exists():
        BUILD.mkdir(exist_ok=True)
        for stale in BUILD.glob(f"{source.stem}-*.so"):
            stale.unlink()
        flags = ["-O3", "-std=c++17", f"-arch=sm_{architecture}", "--expt-relaxed-constexpr"]
        flags += ["-shared", "-Xcompiler=-fPIC", "-isystem", jax.ffi.include_dir()]
        if "<flashinfer/" in text:
            # FlashInfer builds its own kernels with these two.
            flags += ["-use_fast_math", "-DNDEBUG", *wheel_includes()]
        subprocess.run(["nvcc", *flags, source, "-o", library], check=True)
    return library


def load_peer(name):
    """benchmarks/peers/NAME.cu as a `ctypes` library."""
    return ctypes.CDLL(build_peer(PEERS / f"{name}.cu"))


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(build_peer(Path(argument)))
