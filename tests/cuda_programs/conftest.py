"""Compiles programs for H100s that are not there. Nothing is run.

It needs jax_ext's CUDA back end, and the `cuda-compile` extra. Without them the tests are skipped.
"""

import importlib.util

import jax
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh

from jax_ext import _runtime
from jax_ext._primitive import lowering

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84978434048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""


@pytest.fixture(scope="module")
def cuda_mesh():
    """Two H100s along "tp". Workspaces and links of two CPU devices can be lowered for it."""
    if "cuda" not in _runtime.backends:
        pytest.skip("jax_ext was built without its CUDA back end")
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("needs the cuda-compile extra")
    jax.devices()  # Loads the plug-in.
    node = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x2")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lowering, "require_placement", lambda *_: None)
        yield Mesh(node.devices, ("tp",))
