"""What `explain` says, what is left to XLA, and the warnings."""

import inspect
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import mesh_of, put, run_script
from jax import lax
from jax.sharding import PartitionSpec as P
from rewrite_model import (
    F32,
    B,
    D,
    F,
    V,
    array,
    assert_close,
    block,
    census,
    decoder,
    mesh_with,
    rms,
    workspace,
)

import jax_ext as jx
from jax_ext import _compat_jaxpr
from jax_ext._rewrite.source import Frame, line_in


def model(table, ids, up, down, norm_weight):
    x = jnp.take(table, ids, axis=0)
    y = rms(x + rms(x, norm_weight) @ up @ down, 1)
    logits = y @ table.T
    return logits.argmax(-1), logits.prod(-1)


def test_a_line_for_each_site():
    mesh = mesh_with()
    up, down = array(mesh, (D, F), P(None, "tp")), array(mesh, (F, D), P("tp"))
    args = array(mesh, (V, D), P("tp")), np.arange(B), up, down, array(mesh, (D,), P("tp"))
    first = inspect.getsourcelines(model)[1]
    lines = jx.jit(model, workspace(mesh)).explain(*args).splitlines()
    assert lines.pop(0).endswith(f": a gather of float32[{D}] became all_gather")
    left = [line for line in lines if "is left to XLA, because it is in float32" in line]
    assert [int(line.split(":")[1]) - first for line in left] == [2, 2, 3]
    lines = [line for line in lines if line not in left]
    assert lines.pop(-2).startswith(
        f"{__file__}:{first + 4}: XLA runs its own all-reduce (f32[{B}]"
    )
    rows, logits = f"(float32[{B}, {D}])", f"(float32[{B}, {V}])"
    assert [line.removeprefix(f"{__file__}:") for line in lines] == [
        f"{first + 1}: a lookup became all_reduce_norm, with its RMS norm {rows}",
        f"{first + 2}: a matmul became all_reduce_norm, with its residual and RMS norm {rows}",
        f"{first + 4}: argmax became top_k {logits}",
        f"{first + 4}: reduce_prod over a sharded axis is left to XLA, because jax_ext has no op "
        f"for it {logits}",
        "In all: 4 rewritten, 1 not rewritten, 3 matmuls left to XLA, "
        "and 1 of XLA's collectives in the compiled program.",
    ]


def test_repeated_layers_are_one_line():
    function, args = decoder(mesh_with(), layers=3)
    lines = jx.jit(function, workspace(mesh_with())).explain(*args).splitlines()
    _, up, down, layers, totals = lines
    assert up.endswith("6 times)") and down.endswith("6 times)")
    assert layers.endswith(f"its residual and RMS norm (float32[{B}, 3, {D}], 6 times)")
    assert totals.startswith("In all: 7 rewritten, 0 not rewritten, 12 matmuls left to XLA")


@pytest.mark.parametrize(
    ("files", "shown"),
    [
        (["{site}/flax/linen/linear.py:dot", "/app/model.py:mlp", "/app/main.py:step"], 1),
        (["{ours}/_all_reduce/sum.py:all_reduce", "/app/model.py:mlp"], 1),
        (["{site}/llm/layers.py:Einsum.__call__", "{site}/llm/block.py:Mlp.__call__"], 1),
        (["{site}/llm/block.py:Mlp.__call__", "{ours}/_rewrite/jit.py:call", "/app/a.py:main"], 0),
    ],
)
def test_the_line_is_the_user_s_own_or_else_the_model_s(files, shown):
    places = {"site": "/venv/lib/python3.12/site-packages", "ours": Path(jx.__file__).parent}
    stack = [Frame(*file.format(**places).split(":"), 7) for file in files]
    assert line_in(stack) == f"{stack[shown].file}:7"


def test_max_bytes_is_a_rank_s_message():
    mesh = mesh_with(shape=(2, 2))
    (function, args), nbytes = block(mesh), B // 2 * D * 4
    assert "became" in jx.jit(function, workspace(mesh), max_bytes=nbytes).explain(*args)
    step = jx.jit(function, workspace(mesh), max_bytes=nbytes - 1)
    assert f"message of {nbytes} bytes is over max_bytes={nbytes - 1}" in step.explain(*args)
    assert "jax_ext" not in step.lower(*args).as_text()


@pytest.mark.xla_collectives
@pytest.mark.parametrize(
    ("specs", "dtype", "reason"),
    [
        ((P(None, "tp"), P("tp")), np.int32, "it is in int32"),
        ((P(None, ("dp", "tp")), P(("dp", "tp"))), F32, "the workspace's axes are ('tp',)"),
    ],
)
def test_a_matmul_that_is_left(specs, dtype, reason):
    mesh = mesh_with(shape=(2, 2))
    args = [put(np.ones((8, 8), dtype), mesh, spec) for spec in specs]
    step = jx.jit(lambda x, w: x @ w, workspace(mesh))
    assert reason in step.explain(*args)
    assert step(*args).tolist() == [[8] * 8] * 8


@pytest.mark.xla_collectives
def test_a_psum_over_groups_is_left():
    mesh = mesh_with(shape=(1, 4))

    @jax.shard_map(mesh=mesh, in_specs=P("tp"), out_specs=P("tp"), check_vma=False)
    def pairs(x):
        return lax.psum(x, "tp", axis_index_groups=[[0, 1], [2, 3]])

    step = jx.jit(pairs, workspace(mesh))
    assert "groups of its own" in step.explain(jnp.arange(4.0))
    assert step(jnp.arange(4.0)).tolist() == [1, 1, 5, 5]


@pytest.mark.xla_collectives
def test_a_mesh_with_other_groups_is_left():
    function, args = block(mesh_of((2, 2), ("dp", "tp"), order=[0, 2, 1, 3]))
    step = jx.jit(function, workspace(mesh_with(shape=(2, 2))))
    assert "does not have the workspace's groups" in step.explain(*args)
    assert_close(step(*args), jax.jit(function)(*args))


def test_nothing_found_warns():
    mesh = mesh_with()
    step, x = jx.jit(lambda x: 2 * x, workspace(mesh)), put(np.ones(4), mesh, P("tp"))
    with pytest.warns(UserWarning, match="found nothing"):
        assert step(x).tolist() == [2] * 4
    with pytest.warns(UserWarning, match="found nothing"):
        assert "found nothing" in step.explain(x)


@pytest.mark.xla_collectives
def test_inside_another_jit_it_warns():
    mesh = mesh_with()
    function, args = block(mesh)
    step = jx.jit(function, workspace(mesh))
    want = step(*args)
    with pytest.warns(UserWarning, match="outermost"):
        assert_close(jax.jit(lambda *args: step(*args))(*args), want)


@pytest.mark.xla_collectives
def test_an_unknown_shardy_leaves_all_to_xla(monkeypatch):
    monkeypatch.setattr(_compat_jaxpr, "_PIPELINE", "builtin.module(renamed-pipeline)")
    mesh = mesh_with()
    function, args = block(mesh)
    step = jx.jit(function, workspace(mesh))
    with pytest.warns(UserWarning, match="(?s)to XLA.*renamed-pipeline"):
        assert_close(step(*args), jax.jit(function)(*args))
        assert jax.__version__ in step.explain(*args)


@pytest.mark.xla_collectives
@pytest.mark.parametrize("lacking", ["mesh", "source_info_util"])
def test_a_jax_without_a_private_module_leaves_all_to_xla(monkeypatch, lacking):
    private, mesh = _compat_jaxpr._private, mesh_with()
    monkeypatch.setattr(
        _compat_jaxpr, "_private", lambda name: private("gone" if name == lacking else name)
    )
    function, args = block(mesh)
    step = jx.jit(function, workspace(mesh))
    with pytest.warns(UserWarning, match="(?s)to XLA.*jax._src.gone"):
        assert_close(step(*args), jax.jit(function)(*args))
        assert jax.__version__ in step.explain(*args)
        assert census(step.lower(*args).compile()) == {"all-reduce": 1}


@pytest.mark.cpu_only
def test_the_import_needs_none_of_the_rewrites_private_names():
    run_script("""
import jax
from jax._src import core, source_info_util
from jax.extend import core as public
del core.unsafe_am_i_under_a_jit, source_info_util.user_frames, public.unmapped_aval
import jax_ext
assert jax_ext.jit
""")


@pytest.mark.parametrize("mode", ["CONCURRENT", "concurrent_regions", 1])
def test_graphs_that_would_reorder_calls_are_refused(mode):
    ws, name = workspace(mesh_with()), "xla_gpu_command_buffer_scheduling_mode"
    with pytest.raises(ValueError, match=f"{name}={mode}, which may let each rank"):
        jx.jit(jnp.sin, ws, compiler_options={name: mode})
    assert isinstance(jx.jit(jnp.sin, ws, compiler_options={name: "LHS"}), jx.Jitted)


def test_an_unknown_dispatch_is_slower_and_still_rewrites(monkeypatch):
    monkeypatch.setattr(_compat_jaxpr, "fast_dispatch", None)
    mesh = mesh_with()
    function, args = block(mesh)
    with pytest.warns(UserWarning, match="dispatches in Python"):
        step = jx.jit(function, workspace(mesh))
    assert_close(step(*args), jax.jit(function)(*jax.device_get(args)))
    assert census(step.lower(*args).compile()) == {"all_reduce_norm": 1}


@pytest.mark.xla_collectives
def test_a_second_mesh_for_experts():
    mesh, experts = mesh_with(), mesh_of((1, 2), ("data", "expert"))
    dense, args = block(mesh)

    @jax.shard_map(mesh=experts, in_specs=(P(), P("expert")), out_specs=P())
    def mixture(x, w):
        return lax.psum(x @ w[0], "expert")

    def function(w, *args):
        return mixture(dense(*args)[0], w)

    args = array(experts, (2, D, D), P("expert")), *args
    step = jx.jit(function, workspace(mesh))
    assert_close(step(*args), jax.jit(function)(*args))
    assert census(step.lower(*args).compile()) == {"all_reduce_norm": 1, "all_reduce": 1}
    assert_close(jx.jit(function, workspace(mesh))(*args), jax.jit(function)(*args))


def test_a_complex_lookup_is_left():
    mesh = mesh_with()
    step = jx.jit(lambda table: jnp.take(table, np.arange(2), 0, fill_value=1j), workspace(mesh))
    assert "it is in complex64" in step.explain(array(mesh, (V, D), P("tp"), np.complex64))


def test_a_weight_that_no_layer_uses_is_not_gathered():
    def function(x, w, unused):
        return lax.scan(lambda total, _: (total + x @ w, None), jnp.zeros((B, D)), unused)[0]

    mesh = mesh_with()
    args = *block(mesh)[1][:2], array(mesh, (2, F, D), P(None, "tp"))
    matmul, total, _ = jx.jit(function, workspace(mesh)).explain(*args).splitlines()
    assert "the matmul before an all-reduce is left to XLA" in matmul
    assert total.endswith("a matmul became all_reduce (float32[4, 48])")


def test_your_own_call_on_global_arrays_has_your_line():
    ws = workspace(mesh := mesh_with())

    def step(logits):
        return jx.top_k(logits, 2, ws)

    text = jx.jit(step, ws).explain(array(mesh, (B, V), P(None, "tp")))
    assert text.startswith(f"{__file__}:{step.__code__.co_firstlineno + 1}: a call of top_k stays")
