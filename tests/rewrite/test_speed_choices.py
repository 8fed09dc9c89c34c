"""Choices that change only speed: unrolled scans, pinned caches, and matmuls left to XLA."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.layout import Format, Layout
from jax.sharding import PartitionSpec as P
from rewrite_model import (
    BF16,
    array,
    check,
    mesh_with,
    rms,
    workspace,
)

import jax_ext as jx

D, F, COLUMNS = 64, 128, P(None, "tp")


def lowered(make, style="auto", **options):
    with jax.set_mesh(mesh := mesh_with(style)):
        function, args = make(mesh)
        return jx.jit(function, workspace(mesh), **options).lower(*args).as_text()


def mlps(layers, stacks_results, mesh):
    def layer(x, w):
        x += jax.nn.silu(rms(x, 1) @ w[0]) @ w[1]
        return x, x if stacks_results else None

    up = array(mesh, (layers, D, F), P(None, None, "tp"), BF16, scale=D**-0.5)
    down = array(mesh, (layers, F, D), P(None, "tp"), BF16, scale=F**-0.5)
    return lambda x, w: lax.scan(layer, x, w), (array(mesh, (2, D), dtype=BF16), (up, down))


@pytest.mark.parametrize(
    ("layers", "stacks_results", "unroll"),
    [(8, False, 4), (6, False, 3), (5, False, 1), (8, True, 1)],
)
def test_a_scan_of_chains_is_unrolled(layers, stacks_results, unroll):
    make = functools.partial(mlps, layers, stacks_results)
    loop = lowered(make).split("stablehlo.while")[1].split("cond {")[1]
    assert re.search(r"dense<(\d+)>", loop)[1] == str(layers // unroll)
    check(make, mesh_with())


def cached(how, mesh):
    def attend(x, cache):
        keys = lax.dynamic_update_slice_in_dim(cache, x.reshape(2, 1, 2, -1), 3, 1)
        return x + jnp.einsum("bthe->bhe", keys).reshape(2, D) @ jnp.eye(D, dtype=BF16), keys

    def step(x, w, cache):
        x = (x @ w[0]) @ w[1]
        if how == "stacked":
            return lax.scan(attend, x, cache)
        if how == "carried":
            return lax.scan(lambda c, _: (attend(*c), None), (x, cache), length=2)[0]
        x, keys = attend(x, cache * 2 if how == "computed" else cache)
        return x if how == "dropped" else (x, keys)

    stack = (2,) * (how == "stacked")
    cache = array(mesh, (*stack, 2, 8, 2, D // 2), P(*[None] * len(stack), None, None, "tp"), BF16)
    w = array(mesh, (D, F), COLUMNS, BF16), array(mesh, (F, D), P("tp"), BF16)
    return step, (array(mesh, (2, D), dtype=BF16), w, cache)


@pytest.mark.parametrize("how", ["returned", "stacked", "carried", "computed", "dropped"])
def test_an_updated_cache_keeps_its_layout(how):
    make = functools.partial(cached, how)
    assert lowered(make).count("@LayoutConstraint") == (how in ("returned", "stacked"))


def updated_twice(make_cache, mesh):
    def step(x, up, down, cache):
        for place in 3, 5:
            cache = lax.dynamic_update_slice_in_dim(cache, cache[:, :1], place, 1)
        typed = P("dp") if mesh.explicit_axes else None
        return jnp.dot(jax.nn.silu(x @ up), down, out_sharding=typed), cache

    weights = array(mesh, (D, F), COLUMNS, BF16), array(mesh, (F, D), P("tp"), BF16)
    return step, (array(mesh, (2, D), P("dp"), BF16), *weights, make_cache(mesh))


@pytest.mark.parametrize("style", ["auto", "explicit"])
@pytest.mark.parametrize("dtype", [BF16, jnp.int8])
def test_each_update_of_a_cache_is_pinned_with_no_gather(style, dtype):
    def cache(mesh):
        return array(mesh, (2, 8, 2, 16), P("dp", None, "tp"), dtype, scale=9)

    make = functools.partial(updated_twice, cache)
    assert check(make, mesh_with(style, (2, 2))) == {"matmul_chain": 1}
    assert lowered(make, style).count("call @PinLayout") == 2


def test_prng_keys_are_not_pinned():
    make = functools.partial(
        updated_twice, lambda _: jax.random.split(jax.random.key(0), (2, 8, 2))
    )
    text = lowered(make, "explicit")
    assert "@jax_ext_" in text and "@LayoutConstraint" not in text


def test_a_cache_in_a_layout_of_the_user_s_is_not_pinned():
    own = Format(Layout((0, 2, 1, 3)), jax.NamedSharding(mesh_with(), P(None, None, "tp")))
    text = lowered(functools.partial(cached, "returned"), out_shardings=(None, own))
    assert "@jax_ext_" in text and "@LayoutConstraint" not in text


@pytest.mark.filterwarnings("ignore:jx.jit found nothing")
@pytest.mark.parametrize(
    ("ranks", "rows", "k", "dtype", "is_mlp", "is_ours"),
    [
        (2, 8, 4096, BF16, False, False),
        (2, 8, 4096, np.int8, False, True),
        (2, 8, 2048, np.int8, False, False),
        (2, 64, 64, BF16, True, True),
        (1, 16, 512, BF16, True, True),
        (1, 16, 256, BF16, True, False),
        (1, 17, 2048, BF16, True, False),
        (1, 17, 4096, BF16, True, True),
    ],
)
def test_a_matmul_is_left_where_xla_is_as_fast(ranks, rows, k, dtype, is_mlp, is_ours):
    def step(x, up, down):
        y = x @ up.astype(BF16)
        return rms(x + jax.nn.silu(y) @ down, 1) if is_mlp else y

    def like(shape, spec, dtype=BF16):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    mesh = mesh_with(shape=(1, ranks))
    ws = workspace(mesh)
    args = like((rows, k), P()), like((k, 4096), COLUMNS, dtype), like((4096, k), P("tp"))
    with jax.set_mesh(mesh):
        text = jx.jit(step, ws).explain(*args)
    assert ("matmul_chain" in text, "as fast" in text) == (is_ours, not is_ours), text
