"""Programs that are stored, and loaded again."""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_same_bits, devices_of, mesh_of, put, run_python
from jax.experimental import serialize_executable
from jax.sharding import PartitionSpec as P

import jax_ext as jx

X, CACHE = np.arange(8, dtype=np.float32), np.arange(16, dtype=np.int32).reshape(2, 1, 2, 4)
HEADS, NBYTES = P(None, None, "tp"), 6 << 20  # No other test has this size, or this link.


def set_up():
    mesh = mesh_of(2)
    x, cache = put(X, mesh, P("tp")), put(CACHE, mesh, HEADS)
    layout = jx.KVLayout(cache, mesh, "tp")
    return jx.Workspace(mesh, "tp", nbytes=NBYTES), jx.KVLink(layout, layout, capacity=3), x, cache


def step(ws, link):
    def body(x, cache):
        cache, sent = jx.send_kv(cache, [0], link, request=1)
        cache, _ = jx.recv_kv(cache, [1], link, request=1 + sent)
        return jx.all_reduce(x, ws), cache

    specs = {"in_specs": (P("tp"), HEADS), "out_specs": (P(), HEADS)}
    return jax.jit(jax.shard_map(body, mesh=mesh_of(2), **specs))


def load(stored, count):
    return serialize_executable.deserialize_and_load(*stored, execution_devices=devices_of(count))


def assert_runs(stored, x, cache):
    total, cache = load(stored, 2)(x, cache)
    assert_same_bits(total, X[:4] + X[4:])
    assert_same_bits(cache, CACHE[[0, 0]])


def test_a_stored_program_runs_here_and_in_another_process(tmp_path):
    ws, link, x, cache = set_up()
    stored = serialize_executable.serialize(step(ws, link).lower(x, cache).compile())
    assert_runs(stored, x, cache)
    local = jax.jit(lambda cache: jx.copy_pages(cache, [1], [0])[0]).lower(CACHE).compile()
    (tmp_path / "stored").write_bytes(pickle.dumps([stored, serialize_executable.serialize(local)]))
    run_python(__file__, tmp_path / "stored")

    with pytest.raises(ValueError, match=r"jax\.export cannot take .*serialize_executable"):
        jax.export.export(step(ws, link))(x, cache)
    ws.close()
    link.close()
    with pytest.raises(ValueError, match="is not open here"):
        load(stored, 2)


if __name__ == "__main__":
    stored, local = pickle.loads(Path(sys.argv[1]).read_bytes())
    assert_same_bits(load(local, 1)(CACHE), CACHE[[1, 1]])
    unlike = jx.Workspace(mesh_of(2), "tp", nbytes=1)
    with pytest.raises(ValueError, match="is not open here"):
        load(stored, 2)
    ws, link, x, cache = set_up()
    assert_runs(stored, x, cache)
