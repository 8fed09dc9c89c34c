"""What is built and launched for GPUs that we do not have. These need nvcc, but no GPU."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc"),
]


@pytest.fixture(scope="module")
def grids(tmp_path_factory):
    program = tmp_path_factory.mktemp("grids") / "grids"
    linking = (
        "--wrap=cudaOccupancyMaxActiveBlocksPerMultiprocessor,--wrap=cudaLaunchKernelExC,"
        "--unresolved-symbols=ignore-all,-z,lazy"  # The rest of ffi/ is never called.
    )
    flags = "-std=c++20", "--expt-relaxed-constexpr", "-arch=sm_89", "-Xcompiler=-no-pie"
    source = Path(__file__).with_name("grids.cu")
    command = ["nvcc", *flags, "-Xlinker", linking, f"-I{ROOT / 'ffi'}", source, "-o", program]
    subprocess.run(command, check=True)
    return program


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "shared_kib", "threads", "fit"),
    [
        (80, 164, 2048, [8, 4, 2, 1]),
        (86, 100, 1536, [6, 3, 1, 1]),
        (89, 100, 1536, [6, 3, 1, 1]),
        (90, 228, 2048, [8, 4, 2, 1]),
        (100, 228, 2048, [8, 4, 2, 1]),
        (120, 100, 1536, [6, 3, 1, 1]),
    ],
)
def test_the_striding_grid_is_resident_at_once(grids, capability, shared_kib, threads, fit):
    """Blocks on an SM at hidden 2,048 to 16,384, and then at 2,048 again."""
    output = subprocess.check_output([grids, *map(str, (capability, shared_kib, threads))])
    *blocks, queries = map(int, output.split())
    assert blocks == [*fit, fit[0]]
    assert queries == 3  # None for a lone block, and none twice.


def test_the_default_architectures_are_known_to_nvcc_and_serve_every_listed_gpu():
    listed = re.search(r"ARCHITECTURES ([\w -]+) CACHE", (ROOT / "CMakeLists.txt").read_text())[1]
    built = {int(each.removesuffix("-real")) for each in listed.split()}
    known = subprocess.check_output(["nvcc", "--list-gpu-code"], text=True).split()
    assert {f"sm_{each}" for each in built} <= set(known)
    assert built >= {80, 89, 90, 100, 120}  # Code for 80 runs on 86.
