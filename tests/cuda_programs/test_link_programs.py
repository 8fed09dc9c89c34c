"""A link's own programs have no kernel of XLA's, which could not load beside a waiting receive."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from kv.rig import Side

import jax_ext as jx
from jax_ext._kv.directory import SOURCE, TARGET
from jax_ext._kv.layout import specs_of
from jax_ext._kv.transfers import RECEIVE, SEND_ONLY

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(
    ("grid", "each"), [({"tp": 2}, ()), ({"tp": 2}, (3,)), ({"dp": 2, "tp": 1}, (3,))]
)
@pytest.mark.parametrize("side", [SOURCE, TARGET])
def test_it_only_copies_and_calls_us(cuda_mesh, tmp_path, grid, each, side):
    both, mesh = Side(2, grid=grid), Mesh(cuda_mesh.devices.reshape(*grid.values()), tuple(grid))
    ids = np.zeros((2,) * (both.replicas > 1) + each, np.int32)
    op, numbers = (
        (SEND_ONLY, [ids, ids, np.stack([ids, ids], -1)]) if side == SOURCE else (RECEIVE, [ids])
    )

    def moved(x):
        spec = x.sharding.spec if isinstance(x, jax.Array) else jax.P()
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    with jx.KVLink(both.layout, both.layout, capacity=2, metadata_size=2) as link:
        end, specs = link._state.sides[side], specs_of(both.cache, both.layout)
        arguments = both.cache, end._indices(ids[..., None], *numbers), end._replica_numbers
        both.layout._mesh, end._by_replica = mesh, NamedSharding(mesh, end._by_replica.spec)
        form = (each, each, (*each, 2)) if side == SOURCE else (each, None, None)
        program = end._program(op, form, {}, specs)
        program.lower(*jax.tree.map(moved, arguments)).compile({"xla_dump_to": str(tmp_path)})
    (thunks,) = tmp_path.glob("*thunk_sequence.txt")
    kinds = set(re.findall(r"\bk[A-Z]\w+", thunks.read_text()))
    assert "kCustomCall" in kinds and not any("Kernel" in kind for kind in kinds), kinds
