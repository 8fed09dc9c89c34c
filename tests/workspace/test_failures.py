"""Ranks that skip a call or disagree. A case that could end its process runs in a child."""

import contextlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from all_reduce_model import BF16, F32, MIB, Ranks, copies, stamp
from helpers import assert_same_bits, devices_of, on_gpu, raises_at_start, run_python
from jax import lax

import jax_ext as jx

TIMEOUT = 2


def unchecked(ranks, body):
    return ranks.program(body, check_vma=False)


def is_nan(array, on=slice(None)):
    return all(np.isnan(copy.astype(F32)).all() for copy in copies(array)[on])


def assert_works(ranks):
    x, want = stamp(5, ranks.size, (3, 64))
    assert_same_bits(ranks.run(lambda x: jx.all_reduce(x, ranks.ws), x), want)


def skipping(ranks, op):
    """A program in which the ranks that are told so leave out the call."""

    def body(x, skips):
        nothing = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(op, x))
        return lax.cond(skips, lambda x: nothing, op, x)

    return unchecked(ranks, body)


@pytest.mark.parametrize("warm", [False, True])
def test_a_rank_skips(warm):
    ranks = Ranks(4, timeout=TIMEOUT)
    program, (x, want) = skipping(ranks, lambda x: jx.all_reduce(x, ranks.ws)), stamp(1, 4, 4096)
    nobody, last = np.zeros(4, bool), np.arange(4) == 3
    if warm:
        assert_same_bits(program(x, nobody), want)
    assert is_nan(program(x, last), on=slice(3))
    with pytest.raises(jx.CollectiveError, match=r"all_reduce\(.*timed out.* 2 s for rank 3"):
        ranks.ws.check()
    for _ in range(3):
        with raises_at_start("for rank 3"):
            copies(program(x, nobody))
    ranks.ws.reset()
    assert_same_bits(program(x, nobody), want)
    assert_works(ranks)


@pytest.mark.parametrize(("calls_before", "runs_before"), [(0, 1), (1, 1), (1, 2)])
def test_a_rank_that_skips_does_not_pair_its_next_run_with_its_peers(calls_before, runs_before):
    """With a call before, its next call is from the neighbouring site, and otherwise the same."""
    ranks = Ranks(2, timeout=TIMEOUT if on_gpu() else 0.3)

    def body(x, skips):
        for _ in range(calls_before):
            x = jx.all_reduce(x, ranks.ws) / 2
        return lax.cond(skips, lambda x: x, lambda x: jx.all_reduce(x, ranks.ws), x)

    program, (x, want), nobody = unchecked(ranks, body), stamp(1, 2, 64), np.zeros(2, bool)
    for _ in range(runs_before):
        assert_same_bits(program(x, nobody), want)
    skipped = program(x, np.arange(2) == 1)
    with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):  # It may be refused.
        assert is_nan(program(x, nobody))
    assert is_nan(skipped, on=slice(1))
    ranks.ws.reset()
    assert_same_bits(program(x, nobody), want)


def test_ranks_disagree():
    ranks = Ranks(4, timeout=TIMEOUT)

    def shaped(*shape):
        return lambda x: jx.all_reduce(x.reshape(shape), ranks.ws).ravel()

    program = unchecked(ranks, lambda x, odd: lax.cond(odd, shaped(8, 4096), shaped(16, 2048), x))
    x, want = stamp(1, 4, 32768)
    for _ in ("first run", "later run"):
        assert is_nan(program(x, np.arange(4) == 2))
        with pytest.raises(jx.CollectiveError, match="the ranks disagree") as caught:
            ranks.ws.check()
        assert "bfloat16[8, 4096]" in str(caught.value)
        assert "bfloat16[16, 2048]" in str(caught.value)
        ranks.ws.reset()
        for odd in (True, False):
            assert_same_bits(program(x, np.full(4, odd)), want)


def test_equal_calls_at_two_places_do_not_pair():
    ranks = Ranks(2, timeout=TIMEOUT)

    def scaled(factor):
        return lambda x: jx.all_reduce(factor * x, ranks.ws)

    program = unchecked(ranks, lambda x, odd: lax.cond(odd, scaled(2), scaled(3), x))
    x, want = stamp(1, 2, 64)
    for factor in (2, 3):
        assert_same_bits(program(x, np.full(2, factor == 2)), (factor * want).astype(BF16))
    assert is_nan(program(x, np.arange(2) == 1))
    with pytest.raises(jx.CollectiveError, match=r"disagree.* at another place in the program"):
        ranks.ws.check()


def test_every_kernel_shows_a_failure():
    ranks = Ranks(4, timeout=0.5)
    shapes = [(1, 4096), (70, 4096), (2, 16384), (2, 7)]
    xs = [np.ones((4, *shape), BF16) for shape in shapes]

    def ops(xs):
        results = []
        for x in xs:
            weight = np.ones(x.shape[-1], BF16)
            results += [jx.all_reduce(x, ranks.ws), *jx.all_reduce_norm(x, weight, ranks.ws)]
            for options in [{}, {"scale": 1.0}]:
                out = jx.all_reduce_norm_quant(x, weight, ranks.ws, format="int8", **options)
                results += [out.scales, out.residual]
        return results

    program = skipping(ranks, ops)
    jax.block_until_ready(program(xs, np.zeros(4, bool)))
    ranks.ws.reset()
    for result in program(xs, np.arange(4) == 0):
        assert is_nan(result, on=slice(1, None))


def a_refused_run_leaves_no_device_in_a_psum():
    """With this many independent operations, XLA:CPU starts some beside the marker."""
    ranks = Ranks(4, timeout=0.1)

    def body(xs):
        ys = [jnp.sin(x) for x in xs]
        return ys, jx.all_reduce(lax.psum(ys[-1], "tp"), ranks.ws)

    program, xs = unchecked(ranks, body), [np.ones((4, 1024), F32)] * 40
    failing = skipping(ranks, lambda x: jx.all_reduce(x, ranks.ws))
    failing(xs[0], np.arange(4) == 3).block_until_ready()
    for _ in range(20):
        with raises_at_start("for rank 3"):
            jax.block_until_ready(program(xs))


def test_an_old_program_after_close():
    old = Ranks(4, timeout=TIMEOUT)
    program = old.program(lambda x: [jx.all_reduce(x + i, old.ws) for i in range(6)])
    x, want = stamp(1, 4, 64)
    queued = [program(x)[0] for _ in range(20)]
    old.ws.close()
    for got in queued:
        assert_same_bits(got, want)

    new = Ranks(4, timeout=TIMEOUT)
    for _ in range(3):
        with raises_at_start("the workspace is closed"):
            jax.block_until_ready(program(x))
        assert_works(new)
    with pytest.raises(jx.CollectiveError, match="closed"):
        old.ws.check()


def exit_with_work_queued():
    ranks = Ranks(4, nbytes=MIB)
    program = ranks.program(lambda x: jx.all_reduce(x, ranks.ws))
    for _ in range(100):
        program(stamp(1, 4, 4096)[0])


def exit_with_refused_runs_queued():
    ranks = Ranks(2, nbytes=MIB)
    program = ranks.program(lambda x: jx.all_reduce(x, ranks.ws))
    x = program(np.ones(2, F32)).block_until_ready() * np.ones(2, F32)
    ranks.ws.close()
    for _ in range(20):
        with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
            program(x)


CASES = [exit_with_work_queued, exit_with_refused_runs_queued]


@pytest.mark.parametrize("case", CASES)
def test_in_a_child(case):
    devices_of(4)
    assert run_python(__file__, case.__name__).stdout == "done\n"


@pytest.mark.xla_collectives
def test_a_refused_run_leaves_no_device_in_a_psum():
    test_in_a_child(a_refused_run_leaves_no_device_in_a_psum)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("done")
