"""All else is as with `jax.jit`."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import devices_of, put, run_script
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from rewrite_model import (
    BF16,
    B,
    D,
    F,
    V,
    array,
    assert_close,
    block,
    census,
    mesh_with,
    rms,
    workspace,
)

import jax_ext as jx

FUSED = {"all_reduce_norm": 1}


@pytest.fixture
def mesh():
    return mesh_with()


def on_host(function, args):
    return jax.jit(function)(*jax.device_get(args))


def test_static_arguments_keywords_and_pytrees(mesh):
    function, args = block(mesh)

    def scaled(factor, arrays, *, pick):
        return {pick: function(*arrays)[["normed", "h"].index(pick)] * factor, "none": None}

    step = jx.jit(scaled, workspace(mesh), static_argnames=("factor", "pick"), static_argnums=0)
    normed, h = on_host(function, args)
    assert_close(step(2, args, pick="normed"), {"normed": 2 * normed, "none": None})
    assert_close(step(3, arrays=args, pick="h"), {"h": 3 * h, "none": None})
    assert_close(step(2, args, pick="h"), {"h": 2 * h, "none": None})
    assert step.__name__ == "scaled"


def test_donation(mesh):
    function, args = block(mesh)
    step = jx.jit(function, workspace(mesh), donate_argnames="residual")
    want, (x, w, residual, norm_weight) = on_host(function, block(mesh)[1]), args
    assert_close(step(x, w, residual, norm_weight), want)
    assert residual.is_deleted()
    again = block(mesh)[1][2]  # This call takes the fast path.
    assert_close(step(x, w, again, norm_weight), want)
    assert again.is_deleted()
    assert not x.is_deleted()


def test_in_and_out_shardings(mesh):
    function, args = block(mesh)
    split = NamedSharding(mesh, P(None, "tp"))
    options = {"in_shardings": tuple(x.sharding for x in args), "out_shardings": (split, None)}
    step, hosted = jx.jit(function, workspace(mesh), **options), jax.device_get(args)
    assert census(step.lower(*hosted).compile()) == FUSED
    assert step(*hosted)[0].sharding == split
    assert_close(step(*hosted), on_host(function, args))


def test_compiling_ahead_of_time_from_shapes(mesh):
    function, args = block(mesh)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in args]
    options = {"compiler_options": {"xla_embed_ir_in_executable": False}}
    compiled = jx.jit(function, workspace(mesh), **options).lower(*shapes).compile()
    assert census(compiled) == FUSED
    assert_close(compiled(*args), on_host(function, args))


def python_calls(function, *args):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return names


def test_later_calls_run_no_python_but_one_frame(mesh):
    function, args = block(mesh)
    step = jx.jit(function, workspace(mesh))
    step(*args)
    assert python_calls(step, *args) == ["__call__"]


def test_each_placement_gets_its_own_program(mesh):
    traces = []

    def matmul(x, w):
        traces.append(1)
        return x @ w

    step, x = jx.jit(matmul, workspace(mesh)), array(mesh, (B, F))
    by_rows, by_columns = (array(mesh, (F, D), spec) for spec in (P("tp"), P(None, "tp")))
    want = jnp.asarray(np.asarray(x) @ np.asarray(by_rows))
    assert_close(step(x, by_rows), want)
    with pytest.warns(UserWarning, match="found nothing"):
        assert_close(step(x, by_columns), want)
    assert step(x, by_rows).sharding.is_fully_replicated
    assert not step(x, by_columns).sharding.is_fully_replicated
    assert traces == [1]


def test_effects_keep_their_order(mesh):
    def function(kept, x, w, residual, norm_weight):
        matmul = x @ w
        kept[...] = residual  # The fused call needs what is read after this.
        h = matmul + kept[...]
        kept[...] = h
        return rms(h, norm_weight)

    plain, args = block(mesh)
    kept = jax.new_ref(put(np.zeros((B, D), np.float32), mesh, P()))
    step = jx.jit(function, workspace(mesh))
    assert "its residual and RMS norm" in step.explain(kept, *args)
    assert_close((step(kept, *args), kept[...]), on_host(plain, args))


def test_strict_modes(mesh):
    def function(table, ids, w, scale, norm_weight):
        x = table[ids] * scale[None] + scale[None] + norm_weight[None]
        return lax.top_k((y := rms(x, norm_weight[None]) @ w), 2), y.astype(BF16).argmax(-1)

    vectors = array(mesh, (D,), P("tp")), array(mesh, (D,), P("tp"), seed=1)
    args = array(mesh, (V, D), P("tp")), put(np.arange(B), mesh, P())
    args += array(mesh, (D, V), P(None, "tp")), *vectors
    want = on_host(function, args)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.enable_x64():
        got = jx.jit(function, workspace(mesh))(*args)
    np.testing.assert_allclose(got[0][0], want[0][0], rtol=1e-5)
    assert (got[0][1].tolist(), got[1].tolist()) == (want[0][1].tolist(), want[1].tolist())


def test_a_method_and_disable_jit(mesh):
    class Model:
        @functools.partial(jx.jit, ws=workspace(mesh), static_argnums=0)
        def step(self, x, w):
            return x @ w

    x, w, _, _ = block(mesh)[1]
    got = Model().step(x, w)
    with jax.disable_jit():
        assert_close(got, Model().step(*map(jnp.asarray, jax.device_get((x, w)))))


def test_the_persistent_cache(tmp_path):
    devices_of(2)
    source = """
        import sys, jax, jax_ext as jx
        from rewrite_model import census, decoder, mesh_with, workspace

        mesh = mesh_with()
        function, args = decoder(mesh, loop="scan", shard_norms=True)
        lowered = jx.jit(function, workspace(mesh)).lower(*args)
        jax.monitoring.register_event_listener(lambda event, **_: print(event))
        compiled = lowered.compile()
        print("result", census(compiled), jax.device_get(compiled(*args)).sum())
    """
    cache = {"JAX_COMPILATION_CACHE_DIR": tmp_path, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    first, second = (run_script(source, env=cache | {"PYTHONHASHSEED": i}).stdout for i in (1, 2))
    assert "cache_misses" in first
    assert "cache_hits" in second
    assert "cache_misses" not in second
    results = [line for line in (first + second).splitlines() if line.startswith("result")]
    assert "all_reduce_norm" in results[0]
    assert results[0] == results[1]


def test_bad_arguments(mesh):
    ws = jx.Workspace(mesh, "tp", transport="xla")
    with pytest.raises(TypeError, match="ws is"):
        jx.jit(abs, mesh)
    with pytest.raises(TypeError, match="max_bytes"):
        jx.jit(abs, ws, max_bytes="1")
    with pytest.raises(ValueError, match="max_bytes"):
        jx.jit(abs, ws, max_bytes=-1)
    with pytest.raises(TypeError, match="donate_args"):
        jx.jit(abs, ws, donate_args=0)
    with pytest.raises(ZeroDivisionError):
        jx.jit(lambda x: 1 / 0, ws)(1.0)
    step = jx.jit(abs, ws)
    ws.close()
    with pytest.raises(ValueError, match="closed"):
        step(1.0)


def test_under_vmap():
    mesh = mesh_with("explicit")
    x, w, residual, norm_weight = block(mesh)[1]

    def function(residual, x, w):
        return rms(jnp.dot(x, w, out_sharding=P()) + residual, norm_weight)

    with jax.set_mesh(mesh):
        step = jx.jit(function, workspace(mesh))
        got = jax.vmap(step, (0, None, None))(jnp.stack([residual, 2 * residual]), x, w)
        assert_close(list(got), [step(residual, x, w), step(2 * residual, x, w)])


def test_debug_nans_names_the_op(mesh):
    x, w, _, _ = block(mesh)[1]
    step, bad = jx.jit(lambda x, w: jnp.sin(x) @ w, workspace(mesh)), x + np.inf
    with jax.debug_nans(True):
        step(x, w)
        with pytest.raises(FloatingPointError, match="sin"):
            step(bad, w)


@jax.tree_util.register_pytree_node_class
class Box:
    def __init__(self, value):
        self.value = jnp.asarray(value)

    def tree_flatten(self):
        return [self.value], None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


def test_a_result_whose_constructor_needs_arrays(mesh):
    x, w, _, _ = block(mesh)[1]
    got = jx.jit(lambda x, w: Box(x @ w), workspace(mesh))(x, w)
    assert_close(got.value, on_host(jnp.matmul, (x, w)))
