"""Any routing against NumPy, with experts that are split by neuron, by expert or both."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from all_reduce_model import BF16, F16, F32, ranks_of
from experts_model import choose, experts_call, sparse_experts
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P
from matmul_model import Call, assert_equal, check, expected, on_each_rank, stacked

import jax_ext as jx

ROWS, PER_ROW, HELD = (3, 21), 3, 3


@functools.cache
def program_of(size):
    ranks = ranks_of(size, one_shot_bytes=2000)  # The larger batch is two-shot.

    def body(calls):
        results = [jx.matmul_chain(x, stages, ranks.ws, residual=h) for x, stages, h in calls]
        return jax.tree.map(lambda y: y[None], results)

    return ranks.ws, ranks.program(body, False, P("tp"))


@st.composite
def routings(draw):
    """Ids are fractions of the experts, or whole numbers that stand for themselves."""
    pool = draw(st.lists(st.floats(0, 0.999), min_size=1, max_size=12))
    choice = st.sampled_from([*pool * 4, -1, -1, *draw(st.sampled_from([[], [-2, 2**31 - 1]]))])
    row = st.lists(choice, min_size=PER_ROW, max_size=PER_ROW) | st.just([-1] * PER_ROW)
    return draw(st.lists(row, min_size=max(ROWS), max_size=max(ROWS)))


@pytest.mark.parametrize(
    ("size", "sharers"), [(1, 1), (2, 1), (2, 2), (3, 1), (3, 3), (4, 2), (8, 4)]
)
@settings(max_examples=12)
@given(routing=routings(), seed=st.integers(0, 99))
@example(routing=[[0.0] * PER_ROW] * max(ROWS), seed=0)
@example(routing=[[-1] * PER_ROW] * max(ROWS), seed=0)
def test_a_routing_with_idle_rows_empty_experts_and_repeated_ids(size, sharers, routing, seed):
    count = HELD * size // sharers
    ids = np.int32([[i * count if isinstance(i, float) else i for i in row] for row in routing])

    def make(rows, draw):
        down = jx.Weight(sparse_experts(draw, HELD, 80, 136), bias=draw.integers(HELD, 136))
        first = np.int32(draw.rank // sharers * HELD)
        held = {"first_expert": first, "num_experts": count, "ranks_per_expert": sharers}
        return experts_call(draw, ids[:rows], HELD, down=down, **held)

    cases = [on_each_rank(size, functools.partial(make, rows), seed) for rows in ROWS]
    ws, program = program_of(size)
    got = jax.device_get(program([stacked(case) for case in cases]))
    ws.check()
    want = [stacked(expected(case)) for case in cases]
    jax.tree.map(assert_equal, got, want)


def test_an_id_out_of_range_is_nan_for_its_row_alone():
    ids = np.int32([[0, 4], [1, 2], [-2, 3], [3, -1]])
    (case,) = expected(on_each_rank(1, lambda draw: experts_call(draw, ids, 4)))
    assert np.isnan(case[0].astype(F32)).all(1).tolist() == [True, False, True, False]
    check(ranks_of(2), {"bad ids": lambda draw: experts_call(draw, ids, 4)})


@pytest.mark.parametrize(("count", "sharers"), [(6, 1), (4, 2), (16, 1), (2, 4)])
def test_the_bias_of_down_counts_once(count, sharers):
    """Four ranks hold two experts each. With 6 experts the last rank's are padding."""

    def body(first, x):
        up, down = (jnp.zeros((2, 8, 8), BF16) for _ in range(2))
        held = {"first_expert": first, "num_experts": count, "ranks_per_expert": sharers}
        routing = {"ids": np.int32([[1]]), "gates": F32([[1]])}
        stage = jx.Experts(None, up, jx.Weight(down, bias=3.0), **routing, **held)
        return jx.matmul_chain(x, [stage], ranks.ws)[0]

    ranks = ranks_of(4)
    got = ranks.run(body, np.arange(4, dtype=np.int32) // sharers * 2, x=np.ones((1, 8), BF16))
    assert_equal(got, np.full((1, 8), 3, BF16))


def test_nan_reaches_only_the_rows_that_chose_it():
    """Expert 1's weights, an unused gate and the last row of x are NaN."""

    def make(role, draw):
        call = experts_call(draw, np.int32([[0, 2], [1, 0], [2, -1], [0, 2]]), 4)
        getattr(call.stages[0], role)[[1, 3]] = np.nan
        call.stages[0].gates[2, 1] = call.x[3] = np.nan
        return call

    (case,) = expected(on_each_rank(1, functools.partial(make, "down")))
    assert np.isnan(case[0].astype(F32)).any(1).tolist() == [False, True, False, True]
    check(ranks_of(2), {role: functools.partial(make, role) for role in ("gate", "down")})


@pytest.mark.parametrize("shots", [1, 2])
def test_every_size_of_tile_with_even_and_lopsided_routings(shots):
    """A GPU's tiles have 8, 16, 32 or 64 rows, and a popular expert takes several."""

    def make(rows, experts, per_row, lopsided, draw):
        ids = choose(draw, rows, experts, per_row)
        ids[:, 0] = ids[0, 0] if lopsided else ids[:, 0]
        return experts_call(draw, ids, experts, dtype=F16 if lopsided else BF16)

    shapes = [(1, 16, 8), (8, 5, 2), (9, 40, 9), (70, 40, 2), (33, 6, 2), (130, 3, 2), (256, 64, 8)]
    makers = {
        (*shape, lopsided): functools.partial(make, *shape, lopsided)
        for shape in shapes
        for lopsided in (False, True)
    }
    check(ranks_of(3, one_shot_bytes=0 if shots == 2 else 1 << 30), makers)


def test_the_most_experts_that_a_rank_may_have():
    def make(draw):
        ids = choose(draw, 256, 512, 8)
        ids[0] = np.arange(504, 512)
        return experts_call(draw, ids, 512, hidden=16, neurons=8)

    check(ranks_of(2), {512: make})


def test_what_is_past_the_kernels_limits_is_left_to_xla():
    def make(rows, experts, per_row, dtype, draw):
        ids = choose(draw, rows, experts, per_row)
        ids[0, 0], ids[-1, -1] = -1, experts
        return experts_call(draw, ids, experts, hidden=16, neurons=8, dtype=dtype)

    shapes = [(257, 4, 2, BF16), (200, 12, 11, BF16), (3, 513, 2, F16), (3, 4, 2, F32)]
    check(ranks_of(2), {shape: functools.partial(make, *shape) for shape in shapes}, calls=0)


def by_logits(draw, logits, top_k, held, **options):
    call = experts_call(draw, np.zeros((len(logits), 1), np.int32), held, hidden=16, neurons=8)
    stage = dataclasses.replace(call.stages[0], ids=None, gates=None, logits=logits, top_k=top_k)
    return call._replace(stages=[dataclasses.replace(stage, **options)])


def test_the_top_k_of_logits_with_ties_infinities_and_nan():
    """A row has 1, 2, 4 or more highest logits, and the others' gates are 0. So sums are exact."""

    def make(rows, experts, top_k, dtype, draw):
        logits = draw.common.random.choice([-np.inf, -300, -200], (rows, experts))
        for row in logits:
            highest = min(2 ** draw.common.random.integers(6), experts)
            row[draw.common.random.permutation(experts)[:highest]] = draw.common.integers()
        logits[2:3], logits[3:4, -1], logits[4:5, 1] = -np.inf, np.nan, np.inf
        held = {"first_expert": np.int32(draw.rank * experts // 2), "num_experts": experts}
        return by_logits(draw, logits.astype(dtype), top_k, experts // 2, **held)

    in_kernel = [(1, 128, 8), (7, 2, 2), (33, 130, 4), (64, 512, 16), (17, 8, 1)]
    shapes = [*in_kernel, (65, 8, 2), (5, 514, 2), (5, 64, 32)]
    makers = {(*s, t): functools.partial(make, *s, t) for s in shapes for t in (BF16, F32)}
    check(ranks_of(2), makers)


def test_the_gates_are_the_softmax_of_the_chosen_logits():
    """Expert e gives 1 in column e, so a row's result is its gates, rounded to float16."""

    def make(draw):
        up, down = np.zeros((2, 24, 24, 24), F16)
        up[:, 0, 0] = down[range(24), 0, range(24)] = 1
        logits = draw.normal(9, 24, dtype=F32)
        return Call(
            np.ones((9, 24), F16),
            [jx.Experts(None, up, down, logits=logits, top_k=5, activation="relu")],
        )

    def within_one_unit(got, want):
        assert ((got > 0).sum(1) == 5).all()
        np.testing.assert_allclose(got, want, rtol=2**-10)

    check(ranks_of(1), {"softmax": make}, compare=within_one_unit)
