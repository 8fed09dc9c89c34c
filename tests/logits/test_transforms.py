"""The logits ops under JAX's transformations, on other meshes, and on the "xla" transport."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import devices_of, mesh_of
from jax.sharding import PartitionSpec as P
from logits_model import logits_of

import jax_ext as jx

VOCAB = 200
LOGITS = logits_of("peaked", 12, VOCAB).reshape(2, 2, 3, VOCAB)
KEYS = np.random.default_rng(0).integers(2**32, size=(2, 2, 3, 2), dtype=np.uint32)
TOP_P = np.float32([0.3, 0.95])


def every_op(ops, ws, logits, keys, top_p):
    """`logits` is `[requests, beams, V/W]`."""
    drawn = ops.sample(logits, keys, ws, temperature=2.0, top_p=top_p, num_logprobs=2)
    return (
        drawn,
        ops.merge_logits(logits, ws),
        ops.top_k(logits, 4, ws),
        ops.log_probs(logits, drawn.token, ws),
        ops.beam_step(logits, drawn.logprob, ws),
        ops.verify(logits, drawn.token[:, 1:], keys, ws, draft_logits=logits[:, 1:], top_p=top_p),
    )


@pytest.fixture(scope="module")
def want():
    both = jax.vmap(lambda *arguments: every_op(jx.reference, (), *arguments))
    return jax.device_get(jax.jit(both)(LOGITS, KEYS, TOP_P))


def assert_close(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=2e-6, strict=True)


@pytest.mark.parametrize("check_vma", [True, False])
def test_scan(ranks, want, check_vma):
    group = ranks(2)

    def loop(*stacked):
        return jax.lax.map(lambda step: every_op(jx, group.ws, *step), stacked)

    assert_close(group.map(loop, out_specs=P(), check_vma=check_vma)(LOGITS, KEYS, TOP_P), want)


def test_vmap_makes_one_call(ranks, want):
    group = ranks(2)
    both = jax.vmap(lambda *arguments: every_op(jx, group.ws, *arguments), in_axes=(1, 0, 0))
    mapped, arguments = group.map(both, out_specs=P()), (LOGITS.swapaxes(0, 1), KEYS, TOP_P)
    assert str(jax.make_jaxpr(mapped)(*arguments)).count("jax_ext_sample[") == 1
    assert_close(mapped(*arguments), want)


def test_vmap_over_a_setting_alone(ranks):
    group, logits = ranks(2), np.float32([[0, 0, 9, 0], [9, 0, 0, 0]])

    def tokens(x, top_k):
        hot = np.float32([1e9, 0])
        return jx.sample(x, KEYS[0, 0, :2], group.ws, temperature=hot, top_k=top_k).token

    got = group.program(jax.vmap(tokens, in_axes=(None, 0)))(logits, np.int32([1, 1, 0]))
    free = group.program(tokens)(logits, 0)
    assert got.tolist() == [[2, 0], [2, 0], free.tolist()]


def test_pmap(want):
    devices = devices_of(2)
    with jx.Workspace(devices, "tp", timeout=20) as ws:
        mapped = jax.pmap(
            lambda x: every_op(jx, ws, x, KEYS[0], TOP_P[0]), "tp", devices=devices, out_axes=0
        )
        got = jax.device_get(mapped(np.stack(np.split(LOGITS[0], 2, axis=-1))))
    assert_close(got, jax.tree.map(lambda x: np.stack([x[0]] * 2), want))


def test_eager_shard_map(ranks, want):
    group = ranks(2)
    best = jax.shard_map(
        lambda x: jx.top_k(x, 4, group.ws),
        mesh=group.mesh,
        in_specs=P(None, None, "tp"),
        out_specs=P(),
    )
    assert_close(best(LOGITS[0]), jax.tree.map(lambda x: x[0], want[2]))


@pytest.mark.parametrize(
    "transport", ["peer", pytest.param("xla", marks=pytest.mark.xla_collectives)]
)
def test_each_group_of_a_permuted_mesh_has_its_own_rows(want, transport):
    mesh = mesh_of((2, 2), ("tp", "dp"), order=[2, 0, 3, 1])
    with jx.Workspace(mesh, "tp", timeout=20, transport=transport) as ws:
        mapped = jax.shard_map(
            jax.vmap(lambda *arguments: every_op(jx, ws, *arguments)),
            mesh=mesh,
            in_specs=(P("dp", None, None, "tp"), P("dp"), P("dp")),
            out_specs=P("dp"),
        )
        assert_close(jax.jit(mapped)(LOGITS, KEYS, TOP_P), want)


def test_no_rows(ranks, want):
    group = ranks(2)
    got = group.program(lambda x, keys: every_op(jx, group.ws, x, keys, 0.5))(
        LOGITS[0, :0], KEYS[0, :0]
    )
    assert_close(got, jax.tree.map(lambda x: x[0, :0], want))


@pytest.mark.slow
def test_many_calls_of_changing_size_between_all_reduces_stay_exact(ranks):
    group, turns = ranks(4), 100

    def turn(x, stamp):
        wrong = 0
        for rows in (1, 70, 3):
            best = (stamp * 37 + jnp.arange(rows)) % 2400
            whole = jnp.float32(jnp.arange(2400) == best[:, None])
            shard = jax.lax.dynamic_slice_in_dim(whole, 600 * jax.lax.axis_index("tp"), 600, 1) + x
            drawn = jx.sample(shard, jax.random.key(stamp), group.ws, temperature=0.1, top_p=0.5)
            wrong += jnp.sum(drawn.token != best)
            wrong += jnp.sum(jx.all_reduce(shard.sum(axis=1), group.ws) != 1)
            wrong += jnp.sum(jx.top_k(shard, 200, group.ws).ids[:, 0] != best)
            wrong += jnp.sum(jx.merge_logits(shard, group.ws) != whole)
        return x, wrong

    loop = group.program(lambda x: jax.lax.scan(turn, x, jnp.arange(turns))[1])
    assert loop(np.zeros(2400, np.float32)).tolist() == [0] * turns
