"""Checks of what `jx.jit` makes of mixtures of experts. None runs a collective of XLA's."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import mixture_styles as styles
from jax import lax
from jax.sharding import PartitionSpec as P
from mixture_styles import D, E, F, Style, model
from rewrite_model import (
    BF16,
    F32,
    array,
    assert_close,
    census,
    mesh_with,
    one_device_of,
    workspace,
)

import jax_ext as jx

MANUAL = Style(manual=True)
BY_EXPERT = Style(by_expert=("tp",), by_neuron=())
GPT_OSS = Style(gate_and_up="interleaved", activation="clamped", bias=True)


def run(make, mesh, axes="tp", *, by_rank=False, in_float32=None):
    """Holds `jx.jit` to `jax.jit` on one device, or with `by_rank` on the whole mesh.

    `make(mesh)` gives a function and its arguments. Returns XLA's ops, and the calls that exchange.
    `in_float32(mesh)` gives the oracle's function, where its own rounding would hide ours.
    """
    with jax.set_mesh(oracle := mesh if by_rank else one_device_of(mesh)):
        function, args = make(oracle)
        function = _widened(in_float32(oracle), function) if in_float32 else function
        plain = jax.jit(function).lower(*args).compile()
        assert not by_rank or not census(plain)
        want = plain(*args)
    with jax.set_mesh(mesh):
        function, args = make(mesh)
        lowered = jx.jit(function, workspace(mesh, axes)).lower(*args)
        compiled = lowered.compile()
        calls = census(compiled)
        assert not any("-" in name for name in calls)  # The split GPU cannot run those.
        assert_close(compiled(*args), want, 2e-2)
    workspace(mesh, axes).check()
    return set(
        re.findall(r"(?:stable|c)hlo\.(sort|scatter|dot_general|ragged_dot)\b", lowered.as_text())
    ), calls


def _widened(wide, narrow):
    def function(*args):
        y = wide(*jax.tree.map(lambda x: x.astype(F32), args))
        return y.astype(jax.eval_shape(narrow, *args).dtype)

    return function


def run_style(style, mesh=None, axes="tp", route=None):
    def wide(mesh):
        return model(mesh, replace(style, dtype=F32), route)[0]

    oracle = wide if style.layers > 2 else None
    return run(lambda mesh: model(mesh, style, route), mesh or mesh_with(), axes, in_float32=oracle)


def fused(*args, **kwargs):
    left, calls = run_style(*args, **kwargs)
    assert not left
    return calls


def as_given(ids):
    """A router whose ids could be any integers, for all that the rewrite knows."""
    return lambda scores, k: (scores[:, :k], lax.optimization_barrier(jnp.array(ids)))


WILD = [[-1, 3], [E, 0], [-E - 5, 2**31 - 1], [-(2**31), -3]]


def on_shards(finish):
    """`finish(y, unsorted)` ends a shard_map of two ranks, which `vmap` stands for on one device.

    `y` has the experts' sorted results, and `unsorted(y)` is the weighted sum of such rows.
    """

    def local(x, scores, up, down):
        gates, ids = lax.top_k(scores, 2)
        order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=E)
        y = lax.ragged_dot(jax.nn.relu(lax.ragged_dot(x[order // 2], up, sizes)), down, sizes)
        return y, lambda y: styles.SUMS["argsort"](y, order, gates.astype(y.dtype))

    def on_one_device(x, scores, up, down):
        shards = zip(jnp.split(up, 2, 2), jnp.split(down, 2, 1), strict=True)
        ys, (unsorted, _) = zip(*(local(x, scores, *each) for each in shards), strict=True)
        results = jax.vmap(lambda y: finish(y, unsorted), axis_name="tp")(jnp.stack(ys))
        return jax.tree.map(jnp.concatenate, results)

    def make(mesh):
        specs = P(), P(), P(None, None, "tp"), P(None, "tp")
        shapes, dtypes = [(4, D), (4, E), (E, D, F), (E, F, D)], (BF16, F32, BF16, BF16)
        args = [array(mesh, *each) for each in zip(shapes, specs, dtypes, strict=True)]
        options = {"in_specs": specs, "out_specs": P("tp"), "check_vma": False}
        mapped = jax.shard_map(lambda *shards: finish(*local(*shards)), **options)
        return mapped if mesh.size > 1 else on_one_device, args

    return make
