"""Calls meet their like on other ranks, and never see another call's data."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from all_reduce_model import BF16, F16, F32, MIB, agreed, ranks_of, stamp
from helpers import assert_same_bits, on_gpu, put
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_ext as jx


def delayed(x, turns):
    """`x`, after a loop that XLA cannot remove."""
    spun = lax.fori_loop(0, turns, lambda _, y: jnp.sin(y), x.ravel()[:1].astype(F32))
    return jnp.where(spun[0] > 1e9, 0, x)


@pytest.mark.parametrize("size", [3, 4])
def test_no_buffer_is_reused_too_soon(size):
    """Epochs start 64 short of their limit, so this crosses the wrap too."""
    ranks, turns = ranks_of(size, nbytes=2 * MIB), 500 if on_gpu() else 40
    calls = [(1, BF16), (2048, BF16), (3, F32), (513, F16), (2, BF16)]

    def body(waits):
        def turn(wrong, step):
            first, wait = step
            for j, (rows, dtype) in enumerate(calls):
                i = (first + j) % 31
                x = jnp.full((rows, 64), i + lax.axis_index("tp"), dtype)
                x = delayed(x, wait[j] + (wrong < 0))
                if j == 2:
                    got = jx.merge_logits(x, ranks.ws).reshape(rows, size, 64).sum(1)
                elif j == 3:
                    got = jx.all_reduce_norm(x, np.ones(64, F32), ranks.ws).residual
                else:
                    got = jx.all_reduce(x, ranks.ws)
                wrong += (got != size * i + size * (size - 1) // 2).sum()
            return wrong, None

        return lax.scan(turn, 0, (len(calls) * jnp.arange(turns), waits))[0]

    late = np.random.default_rng(0).integers(0, 4 * size, (turns, len(calls)))
    waits = np.stack([20 * (late == rank) for rank in range(size)])
    assert ranks.run(body, waits) == 0


def test_a_thousand_replays_of_one_program():
    ranks = ranks_of(4)

    def body(x):
        # XLA makes a CUDA graph of five kernels or more.
        return [jx.all_reduce(x[i : i + 1], ranks.ws) for i in range(6)]

    program = jax.jit(jax.shard_map(body, mesh=ranks.mesh, in_specs=P(None, "tp"), out_specs=P()))
    inputs = [
        put(np.stack([stamp(i + j, 4, 8)[0].ravel() for j in range(6)]), ranks.mesh, P(None, "tp"))
        for i in range(31)
    ]
    compiled = program.lower(inputs[0]).compile()
    assert compiled.as_text().count('custom_call_target="jax_ext_all_reduce"') == 6
    sums = [np.stack([stamp(i + j, 4, (1, 8))[1] for j in range(6)]) for i in range(31)]
    for i, got in enumerate([compiled(inputs[i % 31]) for i in range(1000)]):
        assert_same_bits(np.stack(got), sums[i % 31])


def test_independent_calls_each_get_their_own_sum():
    ranks = ranks_of(4)
    widths = [8, 384, 16, 256, 4, 320, 32, 2, 192, 64, 1, 128]

    def body(x):
        sums = []
        for i, width in enumerate(widths):
            square = jnp.full((width, width), x[i])
            sums.append(jx.all_reduce((square @ jnp.eye(width)).max(keepdims=True)[0], ranks.ws))
        return jnp.concatenate(sums)

    program = ranks.program(body)
    for turn in range(30):
        x = (turn + 10 * np.arange(12) + np.arange(4)[:, None]).astype(F32)
        assert_same_bits(agreed(program(x)), x.sum(0))


def test_two_threads_on_one_workspace():
    ranks = ranks_of(4)

    def work(offset):
        program = programs[offset]
        for i in range(offset, offset + 100):
            x, want = stamp(i, 4, 64)
            assert_same_bits(agreed(program(x)), want)

    programs = {offset: ranks.program(lambda x: jx.all_reduce(x, ranks.ws)) for offset in (0, 7)}
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, programs))
    ranks.ws.check()


@pytest.mark.xla_collectives
def test_beside_psum():
    ranks = ranks_of(4)

    def body(x):
        return [(jx.all_reduce(x + i, ranks.ws), lax.psum(x - i, "tp")) for i in range(6)]

    got = ranks.run(body, np.arange(4, dtype=F32))
    assert [tuple(pair) for pair in got] == [(6 + 4 * i, 6 - 4 * i) for i in range(6)]
