"""The choice between one shot and two."""

import functools
import re

import jax
import numpy as np
import pytest
from all_reduce_model import BF16, MIB, Ranks, add, normal, ranks_of
from helpers import assert_same_bits, mesh_of

import jax_ext as jx


def shots(ranks, nbytes, op=jx.all_reduce):
    x = np.zeros((ranks.size, nbytes // 2), BF16)
    program = jax.make_jaxpr(ranks.program(functools.partial(op, ws=ranks.ws)))(x)
    return int(re.search(r"shots\W+(\d)", str(program))[1])


# 1.5 us at 360 GB/s is 540,000 bytes, and a second shot saves (W - 1)(W - 2) / W of a message.
@pytest.mark.parametrize(("size", "most"), [(3, 809_998), (4, 359_998), (8, 102_856)])
def test_the_default_follows_the_model_of_the_link(size, most):
    assert [shots(ranks_of(size), nbytes) for nbytes in (most, most + 4)] == [1, 2]


def test_two_ranks_always_take_one_shot():
    assert shots(Ranks(2, one_shot_bytes=0), 8 * MIB) == 1


def test_a_row_that_only_two_shots_have_room_for():
    def norm(x, ws):
        return jx.all_reduce_norm(x, np.ones(x.shape, BF16), ws)

    assert shots(ranks_of(4), 300_000, norm) == 1
    assert shots(ranks_of(4, nbytes=2 * MIB), 300_000, norm) == 2


def test_a_workspace_sets_the_change_over_and_no_bit_changes():
    x, weight, w = normal(0, (3, 4, 1000)), normal(1, 1000), normal(2, (3, 1000, 1000))
    results = []
    for most, expected in (8000, 1), (7999, 2):
        ranks = Ranks(3, one_shot_bytes=most)
        assert shots(ranks, 8000) == expected

        def body(x, w, ws=ranks.ws):
            normed = jx.all_reduce_norm(x, weight, ws)
            return jx.all_reduce(x, ws), normed, jx.matmul_all_reduce_norm(x, w, weight, ws)

        results.append(ranks.run(body, x, w))
    assert_same_bits(results[0][0], add(*x))
    jax.tree.map(assert_same_bits, *results)


@pytest.mark.parametrize(("most", "error"), [(-1, ValueError), (1.5, TypeError), (True, TypeError)])
def test_mistakes(most, error):
    with pytest.raises(error, match="one_shot_bytes"):
        jx.Workspace(mesh_of(1), "tp", one_shot_bytes=most)
