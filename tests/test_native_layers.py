"""ffi/core knows neither back end, and the back ends do not know each other."""

import re

import pytest
from helpers import ROOT

FFI = ROOT / "ffi"

# CUDA's names start with two underscores, but for the few listed. So do some of the compiler's.
CUDA = re.compile(
    r"\b__(?!builtin_|tsan_|SANITIZE_|VA_)\w+|\b(?:asm|threadIdx|blockIdx|blockDim|gridDim)\b"
    r"|#\s*include\s*<(?:cuda|cub|cooperative_groups)\S*"
)


def found(pattern, folder):
    """The matches in each file that has any, outside comments."""
    paths = [path for path in (FFI / folder).rglob("*") if path.is_file()]
    assert paths
    matches = {
        str(path.relative_to(FFI)): set(re.findall(pattern, re.sub("//.*", "", path.read_text())))
        for path in paths
    }
    return {name: each for name, each in matches.items() if each}


def test_the_core_has_no_cuda_but_function_qualifiers():
    qualifiers = {"__host__", "__device__", "__forceinline__", "__noinline__"}
    assert found(CUDA, "core") == {"core/portable.h": qualifiers | {"__CUDACC__", "__CUDA_ARCH__"}}


@pytest.mark.parametrize(
    ("folder", "others"), [("core", "cpu|cuda"), ("cpu", "cuda"), ("cuda", "cpu")]
)
def test_includes_point_at_the_core(folder, others):
    assert found(rf'#\s*include\s*["<](?:\.\./)*(?:{others})/\S+', folder) == {}


def test_inline_ptx_is_in_one_header_but_for_the_gemms():
    files = found(r"\b(?:asm|__asm__)\b", "cuda")
    assert [f for f in files if not f.startswith(("cuda/gemm/", "cuda/chain/"))] == ["cuda/ptx.cuh"]
