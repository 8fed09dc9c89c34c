"""What XLA's CUDA compiler makes of a step that `jx.jit` has rewritten."""

import re

import jax
import pytest
from helpers import mesh_of
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from rewrite_model import BF16, B, D, F, V, census, rms

import jax_ext as jx
from jax_ext._rewrite.target import Target

pytestmark = pytest.mark.cpu_only


def step(table, up, down, norm_weight, tokens):
    x = table[tokens]
    x += jax.nn.silu(rms(x, norm_weight) @ up) @ down
    return (rms(x, norm_weight) @ table.T).argmax(-1)


def test_a_greedy_step_has_our_calls_and_no_collective(cuda_mesh, monkeypatch):
    def like(shape, *spec, dtype=BF16):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(cuda_mesh, P(*spec)))

    weights = like((V, D), "tp"), like((D, F), None, "tp"), like((F, D), "tp"), like((D,), "tp")
    monkeypatch.setattr(Target, "_has_groups", lambda *_: True)  # The workspace's are CPUs.
    with jx.Workspace(mesh_of(2), "tp") as ws:
        compiled = jx.jit(step, ws).lower(*weights, like((B,), dtype="int32")).compile()
    assert census(compiled) == dict.fromkeys(
        ["all_gather", "all_reduce_norm", "matmul_chain", "top_k"], 1
    )
    before, _ = compiled.as_text().split('"jx_marker"')
    launches = re.findall(r"= (\S+) (?:fusion|while|copy|custom-call)\(", before.split("ENTRY")[1])
    assert launches == ["s8[]"]  # Itself.
