"""Every public call and gradient gives its usual result under JAX's strict and debugging modes."""

import contextlib
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import mesh_of, put
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

import jax_ext as jx

PROMOTION = [(jax.numpy_rank_promotion, "raise"), (jax.numpy_dtype_promotion, "strict")]
NANS = jax.debug_nans, True  # It reads results on the host, which the full guard forbids.
# Modes that can be on together are, since each tour is a compile.
MODES = {
    "checks": [
        *PROMOTION,
        NANS,
        (jax.debug_infs, True),
        (jax.debug_key_reuse, True),
        (jax.check_tracer_leaks, True),
        (jax.enable_checks, True),
    ],
    "x64": [*PROMOTION, (jax.enable_x64, True), (jax.transfer_guard, "disallow")],
    "eager": [
        *PROMOTION,
        NANS,
        (jax.disable_jit, True),
        (jax.transfer_guard_host_to_device, "disallow"),
    ],
}
INPUTS = {
    "x": np.random.default_rng(0).standard_normal((2, 32)).astype(jnp.bfloat16),
    "shard": np.linspace(-3, 3, 64, dtype=np.float32).reshape(2, 32),
    "weight": np.linspace(1, 2, 32, dtype=np.float32),
    "wide": np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32),
    "codes": np.stack([np.eye(32, k=k, dtype=np.int8) for k in (0, 1)]),
    "layer": np.int32(-1),
    "rows": np.int32([[1, -1], [0, 1]]),
    "gates": np.float32([[1, 2], [3, 4]]),
    "ids": np.int32([5, -1]),
    "flags": np.array([True, False]),
    "keys": np.uint32([[1, 2], [3, 4]]),
    "key": np.uint32([5, 6]),
    "experts": np.ones((3, 2, 32), np.float32),
    "beams": np.float32([[range(32), [-np.inf] * 32]]),  # The second has ended.
    "scores": np.float32([[0, -np.inf]]),
}


@contextlib.contextmanager
def under(mode):
    with contextlib.ExitStack() as stack:
        for setting, value in MODES[mode]:
            stack.enter_context(setting(value))
        yield


def collectives(ops, ws, a):
    x, weight = a["x"], a["weight"]
    norm = functools.partial(ops.all_reduce_norm, bias=weight, norm="layer", norm_bias=weight)
    quant = functools.partial(ops.all_reduce_norm_quant, x, weight, ws)

    def gradient(f, x=x):
        result, back = jax.vjp(f, x)
        # Without jit, JAX's own transposes make their constants on the host.
        with jax.transfer_guard_host_to_device("allow"):
            return result, ops.merge_logits(*back(result), ws)

    def chain(x):
        first = jx.Weight(a["codes"], layer=a["layer"], scale=0.25, bias=weight)
        second = jx.Weight(a["codes"], layer=0, contract=1, scale=weight)
        stages = [
            jx.Gated(first, first, activation="relu"),
            jx.RowParallel(second, norm=jx.Norm(None)),
        ]
        return ops.matmul_chain(x, stages, ws, residual=a["wide"])[0]

    return (
        chain(x),
        gradient(chain),
        gradient(lambda x: ops.all_reduce(x, ws)),
        gradient(lambda x: norm(x, weight, ws, residual=x).normed),
        gradient(lambda x: ops.log_probs(x, a["ids"], ws, vocab_size=30), a["shard"]),
        gradient(lambda x: norm(x, weight, ws, residual=a["wide"], post_weight=weight).normed),
        gradient(lambda x: ops.all_gather(x, ws, axis=1), a["shard"]),
        ops.all_gather(a["flags"], ws),
        quant(format="mxfp8"),
        quant(format="nvfp4", scale=0.5),
        jax.vmap(lambda x: ops.moe_all_reduce_norm(x, a["rows"], a["gates"], weight, ws))(
            a["experts"]
        ),
        ops.merge_logits(x, ws),
        ops.top_k(x, 3, ws),
        ops.sample(x, a["keys"], ws, temperature=0),
        ops.sample(x, a["key"], ws, top_k=a["ids"], top_p=0.9, softcap=5, num_logprobs=2),
        ops.beam_step(a["beams"], a["scores"], ws),
    )


def helpers(a):
    tables, history, steps = a["tables"], a["history"], a["steps"]
    fork = (
        jx.fork_pages(tables, [[1, 0]], 5, page_size=4),
        jx.fork_pages(tables, [[0, 0]], [5], page_size=4),
    )
    return (
        fork,
        jx.share_pages(tables),
        jx.trace_beams(steps, steps, history),
        jx.merge_fragments(history, [a["fragment"]], slots=[0], offsets=[1], counts=[1]),
        jx.copy_pages(history, [0], [0], dims="page a b c"),
    )


HELPERS = {
    "tables": np.int32([[[0, 1], [2, 3]]]),
    "history": np.arange(16, dtype=np.float32).reshape(1, 2, 2, 4),
    "steps": np.int32([[[0, 0]], [[1, 0]]]),
    "fragment": np.ones((1, 2, 4), np.float32),
}


@pytest.fixture(scope="module")
def tours():
    """Gives a function, its argument, and its result in the default mode."""
    mesh, specs = mesh_of(2), dict.fromkeys(INPUTS, P()) | {"shard": P(None, "tp")}
    with jx.Workspace(mesh, "tp", nbytes=1, timeout=20) as ws:

        @functools.cache
        def tour(name):
            f, argument = {
                "kernels": (
                    jax.shard_map(
                        functools.partial(collectives, jx, ws),
                        mesh=mesh,
                        in_specs=(specs,),
                        out_specs=P(),
                    ),
                    {name: put(x, mesh, specs[name]) for name, x in INPUTS.items()},
                ),
                "reference": (
                    functools.partial(collectives, jx.reference, ()),
                    jax.device_put(INPUTS),
                ),
                "helpers": (helpers, jax.device_put(HELPERS)),
            }[name]
            return f, argument, jax.device_get(jax.jit(f)(argument))

        yield tour


def assert_alike(got, want):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert ours.dtype == theirs.dtype
        # Without jit, XLA fuses nothing, and rounds where it otherwise need not.
        loose = ours.dtype.itemsize < 4
        ours, theirs = (np.asarray(x).astype(np.float64) for x in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, rtol=2**-7 if loose else 1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *itertools.product(["kernels", "reference", "helpers"], ["checks", "x64"]),
        pytest.param("kernels", "eager", marks=[pytest.mark.cpu_only, pytest.mark.slow]),
        pytest.param("reference", "eager", marks=[pytest.mark.cpu_only, pytest.mark.slow]),
        pytest.param("helpers", "eager", marks=pytest.mark.cpu_only),
    ],
)
def test_a_tour_of_the_ops(tours, name, mode):
    f, argument, want = tours(name)
    with under(mode):
        got = jax.jit(f)(argument)
    assert_alike(got, want)


@pytest.mark.xla_collectives
@pytest.mark.parametrize("name", ["kernels", "reference", "helpers"])
def test_checkify_raises_no_alarm(tours, name):
    f, argument, want = tours(name)
    error, got = jax.jit(checkify.checkify(f, checkify.all_checks))(argument)
    error.throw()
    assert_alike(got, want)


@pytest.mark.parametrize("mode", MODES)
def test_a_tour_of_a_link(mode):
    mesh, spec = mesh_of(2), P(None, "tp")
    values = np.arange(16, dtype=np.float32).reshape(4, 2, 2)
    source, target = put(values, mesh, spec), put(0 * values, mesh, spec)
    two, pages = jax.device_put((np.uint8(2), np.int32([1])))
    layout = jx.KVLayout(source, mesh, "tp", dims="page head dim")

    def there_and_back(cache):
        cache, sent = jx.send_kv(cache, [3], link, request=4)
        cache, received = jx.recv_kv(cache, [0], link, request=4)
        return cache, (sent, received)

    mapped = jax.shard_map(there_and_back, mesh=mesh, in_specs=spec, out_specs=(spec, P()))
    with under(mode), jx.KVLink(layout, layout, capacity=4, timeout=20) as link:
        statuses = [link.send(source, pages, request=two), link.send(source, [two, 3], request=1)]
        link.release(two)
        link.release(7)
        target, received = link.recv(target, [2, 3], request=1)
        target, more = jax.block_until_ready(jax.jit(mapped)(target))
        assert link.stats().requests == 0
        link.check()
    assert jax.device_get([*statuses, received, *more]) == [jx.Status.OK] * 5
    np.testing.assert_array_equal(target, [values[3], 0 * values[1], values[2], values[3]])


@pytest.mark.parametrize("mode", MODES)
def test_a_tour_of_a_link_between_replicas(mode):
    mesh, values = mesh_of((2, 1), ("dp", "tp")), np.arange(8, dtype=np.float32).reshape(4, 2)
    cache, to = put(values.copy(), mesh, P("dp")), jax.device_put(np.int32(0))
    layout, none = jx.KVLayout(cache, mesh, "tp", dims="page dim"), np.zeros((2, 0), int)
    with under(mode), jx.KVLink(layout, layout, capacity=4, timeout=20) as link:
        link.cancel(2, replica=0)
        sent = link.send(cache, [[[0]], [[1]]], request=[[2], [1]], to=to)
        idle = link.send(cache, none[..., None], request=none, to=0)
        cache, received = link.recv(cache, [[0], [0]], request=[1, 1], wait=False)
        received.block_until_ready()  # Once the source has closed, an absent request is BROKEN.
    statuses = [x.tolist() for x in jax.device_get([sent, idle, received])]
    ok = jx.Status.OK
    assert statuses == [[[jx.Status.CANCELLED], [ok]], [[], []], [ok, jx.Status.NOT_READY]]
    np.testing.assert_array_equal(cache, values[[3, 1, 2, 3]])
