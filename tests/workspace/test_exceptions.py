"""A run that starts after a failure raises, however it is started, and no failure goes untold."""

import jax
import numpy as np
import pytest
from all_reduce_model import F32, MIB
from helpers import mesh_of, put, raises_at_start, run_script
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_ext as jx

X = np.ones((2, 8), F32)


def mapped(function, mesh):
    return jax.shard_map(function, mesh=mesh, in_specs=P("tp"), out_specs=P(), check_vma=False)


def workspace(mesh, timeout=2):
    return jx.Workspace(mesh, "tp", nbytes=MIB, timeout=timeout)


def fail(ws, mesh):
    """Rank 1 skips a call. Returns what rank 0 gets."""

    def body(x):
        return lax.cond(lax.axis_index("tp") == 1, lambda x: x, lambda x: jx.all_reduce(x, ws), x)

    return jax.jit(mapped(body, mesh))(X).block_until_ready().addressable_data(0)


def ways_to_run(ws, mesh):
    """Each gives an array of twos."""

    def total(x):
        return jx.all_reduce(x, ws)

    def chain(x):
        for _ in range(8):  # Enough for a CUDA graph.
            x = total(x) / 2
        return 2 * x

    def loop(x):
        return lax.while_loop(lambda x: x[0, 0] != 2, total, x)

    def unused(x):
        return lax.cond(x[0, 0] < 0, total, lambda x: 2 * x, x)

    unnamed = jax.jit(mapped(total, None))

    def under_set_mesh(x):
        with jax.set_mesh(mesh):
            return unnamed(put(x, mesh, P("tp")))

    return {
        **{f.__name__: jax.jit(mapped(f, mesh)) for f in (total, chain, loop, unused)},
        "compiled": jax.jit(mapped(total, mesh)).lower(X).compile(),
        "eager": mapped(total, mesh),
        "pmap": jax.pmap(total, "tp", devices=list(mesh.devices)),
        "set_mesh": under_set_mesh,
        "global arrays": lambda x: jx.merge_logits(put(2 * x, mesh, P(None, "tp")), ws),
    }


def test_every_run_raises_the_first_cause_until_reset():
    mesh = mesh_of(2)
    with workspace(mesh) as ws, workspace(mesh) as other:
        ways = ways_to_run(ws, mesh)
        ways["two workspaces"] = jax.jit(
            mapped(lambda x: jx.all_reduce(jx.all_reduce(x, other), ws) / 2, mesh)
        )

        def assert_all_work():
            for name, run in ways.items():
                assert (np.asarray(run(X)) == 2).all(), name

        assert_all_work()
        assert_all_work()
        assert np.isnan(fail(ws, mesh)).all()
        with pytest.raises(jx.CollectiveError, match=r"timed out: rank 0 .* for rank 1") as cause:
            ws.check()
        for name, run in [*ways.items()] * 2:
            with raises_at_start("timed out") as raised:
                np.asarray(run(X))
            assert str(cause.value) in str(raised.value), name
        ws.reset()
        assert_all_work()


def test_a_failure_in_one_group_stops_the_whole_mesh():
    mesh = mesh_of((2, 2), ("dp", "tp"))
    with workspace(mesh) as ws:

        def body(x, absent):
            skips = lax.axis_index(("dp", "tp")) == absent
            return lax.cond(skips, lambda x: x, lambda x: jx.all_reduce(x, ws), x)

        specs = {"in_specs": P(), "out_specs": P(("dp", "tp")), "check_vma": False}
        program = jax.jit(jax.shard_map(body, mesh=mesh, **specs))
        np.testing.assert_array_equal(program(X[0, :1], 3), [2, 2, np.nan, 1])
        with raises_at_start("timed out"):
            np.asarray(program(X[0, :1], -1).addressable_data(0))


def test_close_raises_a_failure_that_nothing_else_has():
    mesh = mesh_of(2)
    with pytest.raises(jx.CollectiveError, match="for rank 1"), workspace(mesh, 0.1) as ws:
        fail(ws, mesh)
        with pytest.raises(jx.CollectiveError):
            ws.check()
        ws.reset()
        fail(ws, mesh)
    ws.close()
    with pytest.raises(jx.CollectiveError, match="closed"):
        ws.check()


def test_a_failure_that_nothing_raised_is_printed_on_dropping_and_at_exit():
    source = """
        import gc, time
        from jax_ext._setup import members
        from workspace.test_exceptions import fail, jax, mesh_of, workspace

        mesh = mesh_of(2)
        fail(workspace(mesh, 0.1), mesh)
        jax.clear_caches()
        gc.collect()
        while members._living:  # The collector waits only for a second.
            time.sleep(0.01)
        fail(open_at_exit := workspace(mesh, 0.2), mesh)
    """
    stderr = run_script(source).stderr
    assert "waited 0.1 s for rank 1" in stderr and "waited 0.2 s for rank 1" in stderr


def test_close_is_quiet_after_a_run_has_raised():
    mesh = mesh_of(2)
    with workspace(mesh, 0.1) as ws:
        fail(ws, mesh)
        with raises_at_start("for rank 1"):
            fail(ws, mesh)


def test_another_exception_leaves_a_with_block_with_a_note():
    mesh = mesh_of(2)
    with pytest.raises(KeyError, match=r"found a failure: .* rank 1"), workspace(mesh, 0.1) as ws:
        fail(ws, mesh)
        raise KeyError
