"""`jx.jit` without a workspace, over a jitted function, and in place of `jax.jit`."""

import copy
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import devices_of, mesh_of, put, run_python
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from rewrite_model import B, D, F, array, assert_close, block, census, decoder, mesh_with, rms

import jax_ext as jx
from jax_ext._rewrite import pipeline
from jax_ext._setup import workspace as workspace_module
from jax_ext._setup.topology import Unreachable

FUSED = {"all_reduce_norm": 1}


def on_host(function, args):
    return jax.jit(function)(*jax.device_get(args))


def calls(step, *args):
    return census(step.lower(*args).compile())


@pytest.mark.parametrize("decorator", [jx.jit, jx.jit(), jx.jit(donate_argnums=2)])
def test_functions_share_the_workspace_that_it_makes(decorator):
    function, args = block(mesh_with())
    first, second = decorator(function), decorator(lambda *args: function(*args)[1])
    assert jx.workspaces() == []
    assert calls(first, *args) == FUSED
    assert calls(second, *args) == {"all_reduce": 1}
    want = on_host(function, args)
    assert_close(first(*args), want)
    assert [ws.size for ws in jx.workspaces()] == [2]


@pytest.mark.parametrize("style", ["auto", "explicit", "manual"])
def test_no_workspace_is_made_for_the_batch_axis(style):
    mesh = mesh_with(style, (2, 2))
    function, args = decoder(mesh, style, loop="scan")
    with jax.set_mesh(mesh):
        assert calls(jx.jit(function), *args) == {"all_reduce_norm": 3}
    assert [ws._axes for ws in jx.workspaces()] == [("tp",)]


def test_sums_over_different_axes_and_over_a_second_mesh():
    mesh, other = mesh_of((2, 2), ("ep", "tp")), mesh_of(4, "expert")

    @jax.shard_map(mesh=other, in_specs=(P(), P("expert")), out_specs=P())
    def experts(x, w):
        return lax.psum(x @ w[0], "expert")

    def function(x, out, up, down):
        h = x @ out
        h += (rms(h, 1) @ up) @ down
        return rms(h, 1)

    both = ("ep", "tp")
    args = array(mesh, (B, F), P(None, "tp")), array(mesh, (F, D), P("tp"))
    args += array(mesh, (D, F), P(None, both)), array(mesh, (F, D), P(both))
    step = jx.jit(function)
    assert calls(step, *args) == {"all_reduce_norm": 2}
    assert_close(step(*args), on_host(function, args))
    x, w = np.ones((1, 2), "f"), put(np.ones((4, 2, 2), "f"), other, P("expert"))
    assert jx.jit(experts)(x, w).tolist() == [[8, 8]]
    assert sorted(ws.size for ws in jx.workspaces()) == [2, 4]


def test_axes_on_which_our_kernels_cannot_run_are_left(monkeypatch):
    def refuse(*args, **kwargs):
        raise Unreachable("the devices have no peer access")

    monkeypatch.setattr(workspace_module, "require_fit", refuse)
    monkeypatch.setitem(jx.workspaces.__globals__, "_made", {})
    function, args = block(mesh_with())
    said = jx.jit(function).explain(*args)
    assert "our kernels cannot run over ('tp',): the devices have no peer access" in said
    assert "XLA runs its own all-reduce" in said
    assert jx.workspaces() == []


@pytest.mark.parametrize("first", [jax.jit, jx.jit])
def test_a_jitted_function_keeps_its_options(first):
    mesh = mesh_with()
    function, args = block(mesh)
    want, rows = on_host(function, args), NamedSharding(mesh, P("tp"))

    def picked(x, w, residual, norm_weight, i):
        return function(x, w, residual, norm_weight)[::i]

    jitted = first(
        picked, static_argnames="i", donate_argnames="residual", out_shardings=(rows, None)
    )
    got = jx.jit(jitted)(*args, -1)
    assert_close(got, want[::-1])
    assert got[0].sharding == rows
    donated = jx.jit(jitted).lower(*block(mesh)[1], 1).args_info[0]
    assert [info.donated for info in donated] == [False, False, True, False]


def test_a_jitted_method_keeps_its_donation():
    function, args = block(mesh_with())

    class Model:
        @functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
        def step(self, *args):
            return function(*args)

    step, want = jx.jit(Model().step), on_host(function, block(mesh_with())[1])
    assert "became all_reduce_norm" in step.explain(*args)
    assert_close(step(*args), want)
    assert args[2].is_deleted()
    with pytest.raises(TypeError, match="donates arguments"):
        jx.jit(Model().step, keep_unused=True)


@pytest.mark.parametrize(("module", "name"), [("flax.nnx", "jit"), ("equinox", "filter_jit")])
def test_a_library_s_own_jit_is_refused_with_the_remedy(module, name):
    decorate = getattr(pytest.importorskip(module, exc_type=ImportError), name)
    with pytest.raises(TypeError, match=r"jax_ext.install\(\)"):
        jx.jit(decorate(lambda x: x))


def test_install_and_uninstall():
    (function, args), plain = block(mesh_with()), jax.jit
    jx.install()
    jx.install()
    inner = jax.jit(function)
    outer = jax.jit(keep_unused=True)(lambda *args: inner(*args))
    assert calls(outer, *args) == FUSED
    assert isinstance(outer, jax.stages.Wrapped)
    assert_close(copy.deepcopy(outer)(*args), inner(*jax.device_get(args)))
    jx.uninstall()
    assert jax.jit is plain


def test_a_program_on_one_device_is_plain_jit():
    traces = []

    def function(x):
        traces.append(1)
        return jnp.cumsum(x, 0) @ jax.device_put(x)

    x = jnp.ones((2, 2))
    want = jax.jit(function).lower(x).as_text()
    assert jx.jit(function).lower(x).as_text() == want
    assert jx.jit(function)(x).tolist() == [[2, 2], [4, 4]]
    assert (traces, jx.workspaces()) == ([1], [])


def test_wrapping_a_function_again_compiles_nothing_and_keeps_nothing(capsys):
    function, args = block(mesh_with())
    jx.install(explain=True)
    jax.jit(function)(*args)
    assert capsys.readouterr().err.count("became all_reduce_norm") == 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jax_ext._rewrite.specialised.rewrite", None)
        jax.jit(function)(*args)
    assert "became" not in capsys.readouterr().err
    gone = weakref.ref(function)
    del function
    gc.collect()
    assert gone() is None


PROGRAM = """
import sys, jax
from rewrite_model import block, mesh_with

function, args = block(mesh_with())
for _ in range(2):
    jax.block_until_ready(jax.jit(function)(*args))
print(__name__, sys.argv[1:])
sys.exit(3)
"""


@pytest.mark.cpu_only
@pytest.mark.parametrize("as_module", [False, True])
def test_run(tmp_path, monkeypatch, as_module):
    devices_of(2)
    (tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    program = ["-m", "program"] if as_module else ["--explain", tmp_path / "program.py"]
    done = run_python("-m", "jax_ext", "run", *program, "--explain", "-h", returncode=3)
    assert done.stdout == "__main__ ['--explain', '-h']\n"
    assert done.stderr.count("became all_reduce_norm") == (not as_module)


def test_a_workspace_that_it_made_is_made_again_once_closed():
    function, args = block(mesh_with())
    step = jx.jit(function)
    want = step(*args)
    for again in step, jx.jit(function):
        (ws,) = jx.workspaces()
        ws.close()
        assert_close(again(*args), want)
    assert len(jx.workspaces()) == 1


@pytest.mark.parametrize(
    ("function", "is_skipped"),
    [
        (lambda x, w: jax.nn.softmax(rms(x, 1) @ w).argmax(-1), True),
        (lambda x, w: lax.scan(lambda x, _: (x @ w, None), x, length=2)[0], True),
        (lambda x, w: x.sum(0), False),
        (lambda x, w: x.T @ w, False),
        (lambda x, w: w @ x, False),
        (lambda x, w: x[jnp.arange(8) // 2], False),
        (lambda x, w: lax.with_sharding_constraint(x, P()), False),
    ],
)
def test_a_data_parallel_program_is_not_even_analysed(monkeypatch, function, is_skipped):
    graphs, mesh = [], mesh_of(2)
    monkeypatch.setattr(pipeline, "checks", [graphs.append])
    with jax.set_mesh(mesh):
        text = jx.jit(function).lower(array(mesh, (8, 8), P("tp")), np.eye(8, dtype="f")).as_text()
    assert (not graphs, "jax_ext" not in text) == (is_skipped, is_skipped)


def test_an_export_is_of_the_plain_program():
    function, args = block(mesh_with())
    jx.install()
    module = jax.export.export(jax.jit(function))(*args).mlir_module()
    assert "dot_general" in module
    assert "jax_ext_" not in module


def test_the_tensor_axis_comes_first_where_the_model_shards_its_residual():
    mesh = mesh_with(shape=(2, 2))
    x, w, _, _ = block(mesh)[1]

    def function(x, w):
        return x.sum(), [lax.with_sharding_constraint(y @ w, P("dp", "tp")) for y in (x, 2 * x)]

    with jax.set_mesh(mesh):
        jx.jit(function).trace(x, w)
    assert [ws._axes for ws in jx.workspaces()] == [("tp",), ("dp", "tp")]


def test_sharded_weights_that_the_function_closes_over():
    function, (x, w, residual, weight) = block(mesh_with())
    step = jx.jit(lambda x: function(x, w, residual, weight))
    x = put(np.asarray(x), mesh_with(), P())
    assert calls(step, x) == FUSED
    assert_close(step(x), on_host(function, (x, w, residual, weight)))
