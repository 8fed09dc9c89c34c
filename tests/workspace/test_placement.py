"""JAX reuses a lowering under another mesh of the same shape, so a first run checks the devices."""

import jax
import numpy as np
import pytest
from all_reduce_model import F32, MIB
from helpers import mesh_of, put, raises_at_start
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from jax_ext._setup import placement

NAMES = ("dp", "tp")


@pytest.mark.usefixtures("each_partitioner")
def test_one_function_under_several_meshes():
    with jx.Workspace(mesh_of((2, 2), NAMES), "tp", nbytes=MIB) as ws:
        specs = {"in_specs": P(NAMES), "out_specs": P(NAMES), "check_vma": False}
        gather = jax.jit(lambda x: jax.shard_map(lambda x: jx.all_gather(x, ws), **specs)(x))

        def run(order):
            mesh = mesh_of((len(order) // 2, 2), NAMES, order=order)
            with jax.set_mesh(mesh):
                return gather(put(np.arange(len(order), dtype=F32), mesh, P(NAMES))).tolist()

        assert run([0, 1]) == run([2, 3]) == [0, 1, 0, 1]
        assert run([0, 1, 2, 3]) == run([2, 3, 0, 1]) == [0, 1, 0, 1, 2, 3, 2, 3]
        for wrong in [0, 3], [1, 0], [0, 2, 1, 3], [0, 3, 2, 1], [0, 1, 3, 2]:
            with raises_at_start("Use the mesh that the workspace"):
                run(wrong)
        assert run([0, 1]) == [0, 1, 0, 1]


@pytest.mark.parametrize(("partition", "is_wrong"), [(0, False), (1, True), (2, True)])
def test_a_process_with_part_of_a_group_allows_only_its_own_place(partition, is_wrong, monkeypatch):
    mesh = mesh_of((2, 2), NAMES)
    own, device = [tuple(row) for row in mesh.devices], mesh.devices[0, 0]
    monkeypatch.setattr(placement, "is_local", lambda each: each == device)
    places = placement.places_in(mesh.abstract_mesh, ("tp",), own)
    found = placement.misplacement(own, places, {device: partition}, numbered=False, complete=True)
    assert ("in another place" in found) == is_wrong
