"""`all_gather` where some axes are not manual."""

import jax
import numpy as np
import pytest
from global_arrays.rig import grid, normal, partly_manual, workspace
from helpers import put
from jax.sharding import PartitionSpec as P

import jax_ext as jx

X = normal(4, 8)


@pytest.mark.parametrize("kinds", ["AA", "EE"])
def test_rows_stay_split_in_a_partly_manual_shard_map(kinds):
    mesh = grid(kinds)
    with workspace(mesh, batch_axes="dp") as ws, jax.set_mesh(mesh):
        specs = {"in_specs": P(None, "tp"), "out_specs": P(), "axis_names": {"tp"}}
        gather = jax.shard_map(lambda x: jx.all_gather(x, ws, axis=1), **specs)
        got = partly_manual(gather, put(X, mesh, P("dp", "tp")))
        np.testing.assert_array_equal(got, X)


def test_a_global_array_is_refused():
    with workspace(grid("AA")) as ws, pytest.raises(ValueError, match="each rank's own part"):
        jx.all_gather(X, ws)
