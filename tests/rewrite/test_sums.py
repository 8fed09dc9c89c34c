"""The sums that are found, under each kind of mesh and control flow."""

import contextlib
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_bits, put
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P
from rewrite_model import (
    BF16,
    EPS,
    F32,
    B,
    D,
    F,
    V,
    array,
    assert_close,
    block,
    census,
    check,
    check_decoder,
    decoder,
    mesh_with,
    rms,
    workspace,
)

import jax_ext as jx

STYLES = ["auto", "explicit", "manual"]
FUSED = {"all_reduce_norm": 1}


@pytest.mark.parametrize("style", STYLES)
def test_every_layer_and_the_lookup(style):
    assert check_decoder(style, (2, 2)) == {"all_reduce_norm": 4 + (style != "manual")}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("settings", "lookups"),
    [
        ({}, 0),
        ({"norm": "gpt2", "bias": True, "rows": (1,)}, 0),
        ({"norm": "gemma", "post": True, "dtype": BF16}, 1),
        ({"int8": True, "dtype": BF16, "stream_dtype": F32}, 0),
    ],
    ids=["llama", "gpt2", "gemma", "int8"],
)
def test_a_sum_meets_its_norm_in_the_next_iteration_of_a_scan(style, settings, lookups):
    found = check_decoder(style, loop="scan", layers=5, **settings)  # Five are not unrolled.
    assert found.pop("all_reduce", 0) == lookups * (style != "manual")
    is_16_bit = settings.get("dtype") == BF16
    assert found == (
        {"all_reduce_norm": 1, "matmul_chain": 2} if is_16_bit else {"all_reduce_norm": 3}
    )


def test_a_scan_that_stacks_its_carry_is_not_rotated():
    def make(mesh):
        def function(x, up, down):
            def turn(x, w):
                x += rms(x, 1) @ w[0] @ w[1]
                return x, x

            return lax.scan(turn, x, (up, down), reverse=True)

        up, down = (
            array(mesh, (3, D, F), P(None, None, "tp")),
            array(mesh, (3, F, D), P(None, "tp")),
        )
        return function, (array(mesh, (B, D)), up, down)

    assert check(make, mesh_with()) == {"all_reduce": 1}


@pytest.mark.parametrize("style", STYLES)
def test_a_tuple_of_axes_among_spare_ones(style):
    mesh = mesh_with(style, (1, 2, 1, 2), ("dp", "a", "spare", "b"))
    make = functools.partial(decoder, style=style, tp=("a", "b"), loop="scan", shard_norms=True)
    assert check(make, mesh, ("a", "b")) == {"all_reduce_norm": 3, "all_gather": 1}


def with_custom_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return wrapped


def in_while(function):
    def looped(x, w, r, g):
        def turn(state):
            x @ w
            return state[0] + 1, function(x, w, state[1] + np.arange(D, dtype="f4"), g)[0]

        return lax.while_loop(lambda state: state[0] < 3, turn, (0, r))

    return looped


def in_cond(function):
    return lambda x, w, r, g: lax.cond(g[0] < 9, function, lambda x, w, r, g: (r, r), x, w, r, g)


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, with_custom_jvp, in_while, in_cond])
def test_inside_calls_and_control_flow(wrap):
    def make(mesh):
        function, args = block(mesh)
        return wrap(function), args

    assert check(make, mesh_with()) == FUSED


def test_across_calls():
    assert check_decoder(wrap=lambda f: jax.jit(jax.checkpoint(f))) == {"all_reduce_norm": 5}


@pytest.mark.parametrize("context", ["with mesh", "none"])
def test_without_set_mesh(context):
    mesh = mesh_with()
    function, args = block(mesh)
    want, step = function(*jax.device_get(args)), jx.jit(function, workspace(mesh))
    quiet = warnings.catch_warnings(action="ignore", category=DeprecationWarning)
    with quiet, mesh if context == "with mesh" else contextlib.nullcontext():
        assert census(step.lower(*args).compile()) == FUSED
        assert_close(step(*args), want)


def test_weights_that_only_constraints_split():
    def make(mesh):
        function, args = block(mesh)

        def constrained(x, w, r, g):
            x, w = lax.with_sharding_constraint((x, w), (P(None, "tp"), P("tp")))
            return function(x, w, r, g)

        return constrained, put(jax.device_get(args), mesh, P())

    assert check(make, mesh_with()) == FUSED


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("style", ["auto", "explicit"])
def test_experts_in_a_shard_map_meet_the_norm_outside(style, check_vma):
    def make(mesh):
        specs = {"in_specs": (P("dp"), P("dp", "tp"), P("tp")), "out_specs": P("dp")}

        @jax.shard_map(mesh=mesh, check_vma=check_vma, **specs)
        def experts(x, gates, w):
            return lax.psum(jnp.einsum("be,bd,edk->bk", gates, x, w), "tp").reshape(-1, 1, D) / 2

        def function(x, gates, w, norm_weight):
            return rms(x[:, None] + experts(x, gates, w), norm_weight)

        x, gates = array(mesh, (B, D), P("dp")), array(mesh, (B, 4), P("dp", "tp"))
        return function, (x, gates, array(mesh, (4, D, D), P("tp")), array(mesh, (D,)))

    assert check(make, mesh_with(style, (2, 2))) == FUSED


@pytest.mark.parametrize("manual", ["dp", "tp"])
@pytest.mark.parametrize("style", ["auto", "explicit"])
def test_in_a_partly_manual_shard_map(style, manual):
    def make(mesh):
        def body(x, w, r, g):
            if manual == "tp":
                return rms(lax.psum(x @ w, "tp") + r, g)
            return rms(jnp.dot(x, w, out_sharding=P() if style == "explicit" else None) + r, g)

        specs = (
            (P(None, "tp"), P("tp"), P(), P()) if manual == "tp" else (P("dp"), P(), P("dp"), P())
        )
        mapped = jax.shard_map(body, in_specs=specs, out_specs=specs[2], axis_names={manual})
        return mapped, block(mesh)[1]

    found = check(make, mesh_with(style, (2, 2)))
    if jax.__version_info__ < (0, 11) and style == "explicit":
        del found["all-gather"]  # This shard_map gathers over the other axis, under jax.jit too.
    assert found == FUSED


def test_what_differs_between_ranks_without_check_vma():
    mesh = mesh_with()

    def body(x, own):
        return rms(lax.psum(x, "tp") + own, own[0]), rms(lax.psum(x, "tp") * own, 1)

    x, own = array(mesh, (2, 8), P("tp")), array(mesh, (2, 8), P("tp"), seed=1)
    mapped = jax.shard_map(body, mesh=mesh, in_specs=P("tp"), out_specs=P("tp"), check_vma=False)
    total, each = np.asarray(x).sum(0), np.asarray(own)
    want = rms(total + each, each), rms(total * each, 1)
    assert_close(jx.jit(mapped, workspace(mesh))(x, own), want)


def test_an_unreduced_matmul():
    def make(mesh):
        def function(x, w, r, g):
            parts = jnp.dot(x, w, out_sharding=P("dp", None, unreduced={"tp"}))
            return rms(jax.reshard(parts, P("dp")) + r, g)

        return function, block(mesh)[1]

    assert check(make, mesh_with("explicit", (2, 2))) == FUSED


def test_a_mesh_with_both_kinds_of_axes():
    kinds = AxisType.Explicit, AxisType.Auto
    assert check(block, Mesh(mesh_with(shape=(2, 2)).devices, ("dp", "tp"), kinds)) == FUSED


def test_matmuls_with_batch_dimensions_and_plain_sums():
    def make(mesh):
        def function(x, w):
            return jnp.einsum("ebfk,efkd->dbe", x, w), x.sum((0, 2))

        x, w = (
            array(mesh, (3, B, F, 2), P(None, "dp", "tp")),
            array(mesh, (3, F, 2, D), P(None, "tp")),
        )
        return function, (x, w)

    assert check(make, mesh_with(shape=(2, 2))) == {"all_reduce": 2}


@pytest.mark.parametrize("dtype", [F32, np.int8])
@pytest.mark.parametrize("mode", ["clip", "fill", None])
def test_a_lookup_keeps_its_bits_and_its_mode(mode, dtype):
    mesh = mesh_with(shape=(1, 4))
    table = np.array([[-0.0, 1], [0, -2], [3, 4], [5, 6]] * 2).astype(dtype)
    ids = np.array([[0, 7, 3], [-1, 8, -100]], np.int32)

    def lookup(table, ids):
        return table.at[ids].get(mode=mode)

    step, args = jx.jit(lookup, workspace(mesh)), (put(table, mesh, P("tp")), ids)
    assert census(step.lower(*args).compile()) == {"all_reduce": 1}
    # Adding -0.0 changes no number, but a GPU's adder gives a NaN bits of its own.
    assert_same_bits(step(*args), jax.jit(lookup)(table, ids) + np.array(-0.0).astype(dtype))


def test_calls_of_our_ops_pass_through():
    mesh = mesh_with()
    ws, (plain, args) = workspace(mesh), block(mesh)

    @jax.shard_map(mesh=mesh, in_specs=(P(None, "tp"), P("tp"), P(), P()), out_specs=P())
    def ported(x, w, r, g):
        return tuple(jx.all_reduce_norm(x @ w, g, ws, residual=r, eps=EPS))

    def both(*args):
        return ported(*args), plain(*args)

    step = jx.jit(both, ws)
    assert census(step.lower(*args).compile()) == {"all_reduce_norm": 2}
    jax.tree.map(assert_same_bits, *step(*args))
    jax.tree.map(assert_same_bits, jx.jit(ported, ws)(*args), jax.jit(ported)(*args))


@pytest.mark.parametrize("mapped", [False, True])
def test_a_lookup_of_one_row_as_equinox_has(mapped):
    def make(mesh):
        def embed(table, token):
            return rms(lax.dynamic_index_in_dim(table, token, keepdims=False), 1)

        tokens = np.array([V + 5, 3, -1]) if mapped else V - 2
        table = array(mesh, (V, D), P("tp"), scale=1)
        return jax.vmap(embed, (None, 0)) if mapped else embed, (table, tokens)

    assert check(make, mesh_with()) == FUSED


def test_a_norm_weight_that_differs_between_replicas_where_the_sum_does_not():
    mesh = mesh_with(shape=(2, 2))

    @jax.shard_map(mesh=mesh, in_specs=(P("tp"), P("dp")), out_specs=(P(), P("dp")))
    def function(x, norm_weight):
        return (h := lax.psum(x, "tp")), rms(h, norm_weight)

    args = array(mesh, (2, D), P("tp")), array(mesh, (2, D), P("dp"))
    step, total = jx.jit(function, workspace(mesh)), np.asarray(args[0]).sum(0, keepdims=True)
    assert census(step.lower(*args).compile()) == FUSED
    assert_close(step(*args), (jnp.asarray(total), rms(total, np.asarray(args[1]))))
