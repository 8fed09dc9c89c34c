"""A rank that skips a call pairs its next call of that site with its peers' present one.

Nothing in those messages is amiss, so the rank has to learn of it before its run ends.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from all_reduce_model import F32, Ranks, copies
from helpers import devices_of, mesh_of, on_gpu, put
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jax_ext as jx

TURNS = 3
SUMS = [[1, 3, 5]] * 2  # Rank r gives i + r in iteration i.


def timeout():
    return 2 if on_gpu() else 0.3


def by_cond(call, skips, x):
    return lax.cond(skips, lambda x: x, call, x)


def by_while(call, skips, x):
    return lax.while_loop(lambda c: ~c[0], lambda c: (True, call(c[1])), (skips, x))[1]


def in_scan(turn, skips, xs):
    return lax.map(lambda each: turn(*each), (skips, xs))


def in_while(turn, skips, xs):
    def body(carry):
        i, xs = carry
        return i + 1, xs.at[i].set(turn(skips[i], xs[i]))

    return lax.while_loop(lambda carry: carry[0] < TURNS, body, (0, xs))[1]


def inputs(absent=None):
    """For each rank and iteration. The rank or ranks `absent` skip the first."""
    skips = np.zeros((2, TURNS), bool)
    if absent is not None:
        skips[absent, 0] = True
    return skips, np.add.outer(np.arange(2), np.arange(TURNS)).astype(F32)


def warm_up(run, *workspaces):
    """Runs each branch. On the split GPU that first run can stall, as docs/hardware.md says."""
    jax.block_until_ready(run(*inputs([0, 1])))
    for ws in workspaces:
        ws.reset()


def assert_fails_in_the_run(result, ws, absent, message="the barrier that ends the run"):
    """As a user would find out who reads only that rank's copy of a replicated result."""
    result.addressable_shards[absent].data.block_until_ready()
    with pytest.raises(jx.CollectiveError, match=message):
        ws.check()
    result.block_until_ready()
    ws.reset()


@pytest.mark.parametrize("absent", [0, 1])
@pytest.mark.parametrize(
    ("loop", "choice"), [(in_scan, by_cond), (in_scan, by_while), (in_while, by_cond)]
)
def test_the_rank_that_skips_fails_in_that_run(loop, choice, absent):
    ranks = Ranks(2, timeout=timeout())

    def turn(skips, x):
        return choice(lambda x: jx.all_reduce(x, ranks.ws), skips, x)

    program = ranks.program(lambda skips, xs: loop(turn, skips, xs), check_vma=False)
    warm_up(program, ranks.ws)
    for _ in range(2):
        assert np.array(copies(program(*inputs()))).tolist() == SUMS
        assert_fails_in_the_run(program(*inputs(absent)), ranks.ws, absent)


@pytest.mark.usefixtures("each_partitioner")
def test_a_loop_outside_the_shard_map_with_a_donated_array():
    mesh = mesh_of(2)
    with jx.Workspace(mesh, "tp", timeout=timeout()) as ws:

        @jax.shard_map(mesh=mesh, in_specs=P("tp"), out_specs=P("tp"), check_vma=False)
        def turn(skips, x):
            return by_cond(lambda x: jx.all_reduce(x, ws), skips[0], x)

        program = jax.jit(lambda skips, xs: in_while(turn, skips, xs), donate_argnums=1)

        def placed(*own):
            return [put(x.T, mesh, P(None, "tp")) for x in own]

        warm_up(lambda *own: program(*placed(*own)), ws)
        skips, xs = placed(*inputs())
        xs += 0  # On CPU, what NumPy allocated cannot be donated.
        places = [shard.data.unsafe_buffer_pointer() for shard in xs.addressable_shards]
        sums = program(skips, xs)
        assert sums.T.tolist() == SUMS
        assert [shard.data.unsafe_buffer_pointer() for shard in sums.addressable_shards] == places
        assert_fails_in_the_run(program(*placed(*inputs(1))), ws, 1)


def test_a_function_that_was_lowered_before_the_loop():
    ranks = Ranks(2, timeout=timeout())
    call = jax.jit(lambda x: jx.all_reduce(x, ranks.ws))

    def body(skips, xs):
        return in_scan(partial(by_cond, call), skips, xs + call(0 * xs[0]))

    program = ranks.program(body, check_vma=False)
    warm_up(program, ranks.ws)
    assert np.array(copies(program(*inputs()))).tolist() == SUMS
    assert_fails_in_the_run(program(*inputs(1)), ranks.ws, 1)


def test_two_workspaces_in_one_program():
    first, second = Ranks(2, timeout=timeout()), Ranks(2, timeout=timeout())

    def body(skips, xs):
        def sums(ws, skips):
            return in_scan(lambda *each: by_cond(lambda x: jx.all_reduce(x, ws), *each), skips, xs)

        return jnp.maximum(sums(first.ws, skips & (xs < 0)), sums(second.ws, skips))

    program = first.program(body, check_vma=False)
    warm_up(program, first.ws, second.ws)
    assert np.array(copies(program(*inputs()))).tolist() == SUMS
    assert_fails_in_the_run(program(*inputs(1)), second.ws, 1, "all_reduce")
    first.ws.reset()  # Rank 0 was late for it.


def test_ranks_may_make_their_calls_in_different_iterations():
    ranks = Ranks(2, timeout=timeout())

    def turn(skips, x):
        return by_cond(lambda x: jx.all_reduce(x, ranks.ws), skips, x)

    program = ranks.program(lambda *own: in_scan(turn, *own), check_vma=False)
    warm_up(program, ranks.ws)
    sums = program(np.array([[True, False, False], [False, False, True]]), inputs()[1])
    assert np.array(copies(sums)).tolist() == [[0, 2, 4], [2, 4, 3]]
    ranks.ws.check()


def in_a_linear_solve(tokens, xs):
    """A primitive whose bodies the rewrite does not read."""
    return lax.custom_linear_solve(lambda xs: xs, xs, lambda _, xs: tokens(xs))


@pytest.mark.filterwarnings("ignore:jx.jit found nothing to rewrite")
@pytest.mark.parametrize("how", ["psum", "all_reduce", "hidden"])
def test_the_rank_that_skips_gets_no_token_from_jx_jit(how):
    mesh = mesh_of(2)
    with jx.Workspace(mesh, "tp", timeout=timeout()) as ws:
        call = (lambda x: lax.psum(x, "tp")) if how == "psum" else lambda x: jx.all_reduce(x, ws)

        @jax.shard_map(mesh=mesh, in_specs=P("tp"), out_specs=P(), check_vma=False)
        def tokens(skips, xs):
            def sums(xs):
                return in_scan(partial(by_cond, call), skips[0], xs)

            new = in_a_linear_solve(sums, xs[0]) if how == "hidden" else sums(xs[0])
            return jnp.concatenate([jnp.array([7]), new.astype(int)])  # After a prompt.

        step = jx.jit(tokens, ws)
        warm_up(lambda *own: step(*put(own, mesh, P("tp"))), ws)
        for absent, want in (None, [7, *SUMS[0]]), (0, [-1] * 4):
            got = step(*put(inputs(absent), mesh, P("tp")))
            assert np.array(copies(got)).tolist() == [want] * 2
        ws.reset()


@pytest.mark.cpu_only
def test_a_callback_after_the_loop_gets_no_token_from_jx_jit():
    mesh, streamed = mesh_of(2), []
    with jx.Workspace(mesh, "tp", timeout=timeout()) as ws:

        @jax.shard_map(mesh=mesh, in_specs=P("tp"), out_specs=(), check_vma=False)
        def stream(skips, xs):
            sums = in_scan(partial(by_cond, partial(lax.psum, axis_name="tp")), skips[0], xs[0])
            jax.debug.callback(lambda tokens: streamed.append(tokens.tolist()), sums.astype(int))
            return ()

        for absent in None, 0:
            jx.jit(stream, ws)(*put(inputs(absent), mesh, P("tp")))
            jax.effects_barrier()
        assert streamed == [*SUMS, [-1] * 3, [-1] * 3]
        ws.reset()


def test_an_unreduced_result_stays_a_partial_sum():
    mesh = Mesh(devices_of(2), ("tp",), axis_types=(AxisType.Explicit,))
    with jx.Workspace(mesh, "tp") as ws, jax.set_mesh(mesh):

        @jax.shard_map(out_specs=P("tp"), check_vma=False)
        def sums(skips, xs):
            return in_scan(partial(by_cond, call), skips[0], xs[0])

        def call(x):
            return jx.all_reduce(x, ws)

        left = put(np.array([[1, 2]], F32), mesh, P(None, "tp"))
        right = put(np.array([[3], [4]], F32), mesh, P("tp"))
        terms = jnp.matmul(left, right, out_sharding=P(unreduced={"tp"}))
        step = jax.jit(lambda own, terms: (sums(*own), terms + terms))
        warm_up(lambda *own: step(put(own, mesh, P("tp")), terms), ws)
        _, doubled = step(put(inputs(), mesh, P("tp")), terms)
        assert np.sum(copies(doubled)) == 22


def test_only_a_program_that_could_mix_iterations_has_the_barrier():
    mesh = mesh_of(2)
    with jx.Workspace(mesh, "tp") as ws:

        def call(x):
            return jx.all_reduce(x, ws)

        def calls(body):
            mapped = jax.shard_map(body, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
            skips, xs = inputs()
            return jax.jit(mapped).lower(skips[0], xs[0]).as_text().count("@jax_ext_all_reduce")

        assert calls(lambda skips, xs: in_while(lambda _, x: call(x), skips, xs)) == 1
        assert calls(lambda skips, xs: by_cond(lambda xs: lax.map(call, xs), skips[0], xs)) == 1
        assert calls(lambda *own: in_scan(partial(by_cond, call), *own)) == 2
