"""A chain among other calls, and when its ranks disagree or one does not come."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from all_reduce_model import BF16, F32, Ranks
from jax import lax
from jax.sharding import PartitionSpec as P
from matmul_model import assert_equal, expected, layer_call, on_each_rank

import jax_ext as jx


@pytest.mark.parametrize(("size", "one_shot_bytes"), [(2, None), (3, 0)])
def test_a_loop_across_the_wrap_of_the_epoch(size, one_shot_bytes):
    """Each stage moves its input by a column, so stale data would show. A GPU splits K."""
    ranks, width = Ranks(size, one_shot_bytes=one_shot_bytes), 1024
    x = np.random.default_rng(0).integers(1, 64, (3, width)).astype(BF16)
    shift = np.roll(np.eye(width, dtype=F32), 1, 1)
    parts = np.stack([k * shift for k in ([2, -1], [2, 1, -2])[size - 2]]).astype(BF16)

    def body(part, x, shift):
        mlp = [jx.Gated(None, shift, activation="relu"), jx.RowParallel(part)]
        last = jx.ColumnParallel(shift)

        def step(x, _):
            (x,), _ = jx.matmul_chain(x, [*mlp, last], ranks.ws)
            x = jx.all_reduce(jnp.where(lax.axis_index("tp") == 1, x, 0), ranks.ws)
            return jx.matmul_all_reduce(x, part, ranks.ws), None

        return lax.scan(step, x, length=30, unroll=3)[0]

    got = ranks.run(body, parts, x=x, shift=shift.astype(BF16))
    assert_equal(got, np.roll(x, 4 * 30, 1))


def another_op(call, ws):
    return jx.all_reduce(call.x, ws)


def another_activation(call, ws):
    out, mlp, *others = call.stages
    return jx.matmul_chain(
        call.x, [out, jx.Gated(mlp.gate, mlp.up), *others], ws, residual=call.residual
    )[1]


def nothing(call, ws):
    return call.x


@pytest.mark.parametrize("instead", [another_op, another_activation, nothing])
def test_the_ranks_that_run_the_chain_get_nan_and_recover(instead):
    ranks = Ranks(2, timeout=2)
    case = on_each_rank(2, functools.partial(layer_call, rows=3, k=2048))

    def body(call, strays):
        def chain():
            return jx.matmul_chain(call.x, call.stages, ranks.ws, residual=call.residual)

        def stray():
            first = instead(call, ranks.ws)[0, 0]
            return jax.tree.map(lambda y: jnp.full(y.shape, first), jax.eval_shape(chain))

        return jax.tree.map(lambda y: y[None], lax.cond(strays, stray, chain))

    stacked = jax.tree.map(lambda *each: np.stack(each), *case)
    program = functools.partial(ranks.program(body, False, P("tp")), stacked)
    want = jax.tree.map(lambda *each: np.stack(each), *expected(case))
    # Once each branch has run, ranks wait in the kernel, and not on the host.
    jax.block_until_ready(program(np.array([True, True])))
    jax.tree.map(assert_equal, jax.device_get(program(np.array([False, False]))), want)
    for y in jax.tree.leaves(jax.device_get(program(np.array([False, True])))):
        assert np.isnan(y[0].astype(F32)).all()
    with pytest.raises(jx.CollectiveError, match="matmul_chain"):
        ranks.ws.check()
    ranks.ws.reset()
    jax.tree.map(assert_equal, jax.device_get(program(np.array([False, False]))), want)
    ranks.ws.close()
