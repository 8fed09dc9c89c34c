"""A failure under `jx.jit` is an exception, and until then nothing looks like a result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import mesh_of, put
from jax import lax
from jax.experimental import io_callback
from jax.sharding import PartitionSpec as P

import jax_ext as jx


def summed(x, skips, mesh):
    """The sum over "tp", unless `skips` says that some rank leaves it out."""

    @jax.shard_map(mesh=mesh, in_specs=P("dp", "tp"), out_specs=P("dp"), check_vma=False)
    def total(x, skips):
        return lax.cond(skips[0, 0], lambda x: x * jnp.nan, lambda x: lax.psum(x, "tp"), x)

    return total(x, skips)


class Rig:
    """Row i has its largest logit at token i + 1. Under `bad`, the last rank skips the sum."""

    def __init__(self, dp=1):
        self.mesh = mesh = mesh_of((dp, 2), ("dp", "tp"))
        self.ws = jx.Workspace(mesh, "tp", timeout=0.3, nbytes=2 << 20)
        self.x = put(np.tile(np.eye(2, 8, k=1, dtype="f"), 2), mesh, P("dp", "tp"))
        skips = np.arange(2 * dp).reshape(dp, 2)
        self.good, self.bad = (put(skips == i, mesh, P("dp", "tp")) for i in (-1, 2 * dp - 1))

    def tokens(self, x, skips):
        return summed(x, skips, self.mesh).argmax(-1)


@pytest.fixture
def rig():
    rig = Rig()
    with rig.ws:
        yield rig
        rig.ws.reset()


def of_rank(array, rank=0):
    return np.asarray(array.addressable_shards[rank].data).tolist()


@pytest.mark.parametrize("ahead_of_time", [False, True])
def test_the_failing_run_has_no_token_and_the_next_raises(rig, ahead_of_time):
    def function(x, skips, cache, position):
        tokens = rig.tokens(x, skips)
        cache = cache.at[0].set(tokens[0].astype(jnp.int8))
        return tokens, tokens.astype(jnp.uint8), cache, position + 1

    def cache():
        return put(np.full(3, 5, np.int8), rig.mesh, P())

    step = jx.jit(function, rig.ws, donate_argnames="cache")
    if ahead_of_time:
        step = step.lower(rig.x, rig.good, cache(), 3).compile()
    healthy = [[1, 2], [1, 2], [1, 5, 5], 4]
    assert list(map(of_rank, step(rig.x, rig.good, cache(), 3))) == healthy
    tokens, small, updated, position = map(of_rank, step(rig.x, rig.bad, cache(), 3))
    assert (tokens, small, updated[1:], position) == ([-1, -1], [255, 255], [5, 5], 4)
    kept = cache()
    with pytest.raises(jx.CollectiveError, match="timed out"):
        step(rig.x, rig.good, kept, 3)
    rig.ws.reset()
    assert list(map(of_rank, step(rig.x, rig.good, kept, 3))) == healthy


@pytest.mark.cpu_only
@pytest.mark.parametrize("call", [jax.debug.callback, lambda f, x: io_callback(f, None, x)])
def test_tokens_that_a_loop_streams_to_the_host_are_marked(rig, call):
    streamed = []

    def function(x, skips):
        def turn(*_):
            return call(lambda tokens: streamed.append(tokens.tolist()), rig.tokens(x, skips)), None

        lax.scan(turn, None, length=2)

    for skips, tokens in (rig.good, [1, 2]), (rig.bad, [-1, -1]):
        streamed.clear()
        jx.jit(function, rig.ws)(rig.x, skips)
        jax.effects_barrier()
        assert streamed == [tokens] * 2


def test_a_nan_of_the_program_s_own_is_no_failure(rig):
    x = np.array(rig.x)
    x[1, 3] = np.nan
    x = put(x, rig.mesh, P("dp", "tp"))
    assert jx.jit(rig.tokens, rig.ws)(x, rig.good).tolist() == [1, 3]


def test_tokens_are_marked_beside_a_donated_array_of_their_type(rig):
    def function(x, skips, lengths):
        tokens = jnp.where(lengths < 9, rig.tokens(x, skips), 0)
        return tokens, lengths + (tokens != 7)

    lengths = put(np.array([3, 4], np.int32), rig.mesh, P())
    got = jx.jit(function, rig.ws, donate_argnums=2)(rig.x, rig.bad, lengths)
    assert list(map(of_rank, got)) == [[-1, -1], [4, 5]]


def test_a_loop_that_waits_for_a_token_ends(rig):
    def function(x, skips):
        def turn(carry):
            return carry[0] + 1, rig.tokens(x, skips)[0]

        return lax.while_loop(lambda c: (c[1] != 1) & (c[0] < 50), turn, (0.0, 0))

    step = jx.jit(function, rig.ws)
    assert list(map(of_rank, step(rig.x, rig.good))) == [1, 1]
    assert list(map(of_rank, step(rig.x, rig.bad))) == [1, -1]


@pytest.mark.xla_collectives
def test_a_failure_in_another_group_reaches_what_xla_shares_with_it():
    rig = Rig(dp=2)

    def function(x, skips):
        def turn(carry):
            return carry[0] + 1, rig.tokens(x, skips).sum()

        return lax.while_loop(lambda c: (c[1] != 3) & (c[0] < 50), turn, (0.0, 0))

    with rig.ws:
        step = jx.jit(function, rig.ws)
        assert list(map(of_rank, step(rig.x, rig.good))) == [1, 3]
        assert list(map(of_rank, step(rig.x, rig.bad))) == [1, -1]
        rig.ws.reset()


def test_a_step_pays_only_for_results_that_need_it(rig):
    def marks(function):
        return jx.jit(function, rig.ws).lower(rig.x).as_text().count("@jax_ext_mark_failed")

    def counted_loop(x):
        return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, x.sum(-1)), (0, x[:, 0]))

    assert marks(lambda x: x.argmax(-1)[:, None]) == marks(counted_loop) == 0
    assert marks(lambda x: (x.argmax(-1) + 1, x.argmax(-1) * 2)) == 1
