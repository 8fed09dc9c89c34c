"""Programs that look like a mixture of experts, and that the `Experts` stage would get wrong."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import mixture_styles as styles
import pytest
from jax import lax
from mixture_checks import BY_EXPERT, WILD, as_given, on_shards, run, run_style
from mixture_styles import Style, model
from rewrite_model import BF16, F32, mesh_with

pytestmark = pytest.mark.usefixtures("however_small", "not_unrolled")


def _sum_with(unsort):
    return lambda y, order, gates: (unsort(y, order).reshape(4, 2, -1) * gates[..., None]).sum(1)


NEAR_MISSES = {
    "sorted twice": Style(sums=_sum_with(lambda y, order: y[order])),
    "not unsorted": Style(sums=_sum_with(lambda y, order: y)),
    "unsorted backwards": Style(sums=_sum_with(lambda y, order: y[jnp.argsort(-order)])),
    "unsorted gates": Style(
        sums=lambda y, order, gates: jax.ops.segment_sum(y * gates.reshape(-1, 1), order // 2, 4)
    ),
    "added to other rows": Style(
        sums=lambda y, order, g: jax.ops.segment_sum(y * g.ravel()[order, None], order % 4, 4)
    ),
    "other rows, by expert": replace(BY_EXPERT, rows=lambda x, order, k: x[order % len(x)]),
    "other rows": Style(rows=lambda x, order, k: x[order % len(x)]),
    "sizes of other ids": Style(sizes=lambda ids, order, n: jnp.bincount(n - 1 - ids, length=n)),
    "sizes of some ids": Style(sizes=lambda ids, order, n: jnp.bincount(ids[1:], length=n)),
    "one id twice": Style(sizes=lambda ids, order, n: jnp.bincount(ids.at[3].set(0), length=n)),
    "a capacity": Style(sizes=lambda ids, order, n: jnp.bincount(ids, length=n).clip(max=1)),
    "another's bias": Style(bias=True, experts=lambda ids, order, sizes: ids),
    "other limits": Style(activation=lambda g, u: styles.clamped_swiglu(g, u.clip(-1, 1))),
    "a clamped SiLU": Style(activation=lambda g, u: jax.nn.silu(g.clip(max=1)) * u),
    "a softmax": Style(activation=lambda g, u: jax.nn.softmax(g, 0) * u),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_keep_their_sorts_and_get_ragged_stages(name):
    left, calls = run_style(NEAR_MISSES[name])
    assert "sort" in left and "dot_general" not in left
    assert calls["matmul_chain"] == 3


def _dense(change):
    return Style(dense=lambda ids, gates, n: change(styles.DENSE_GATES["set"], ids, gates, n))


@pytest.mark.parametrize(
    "style",
    [
        _dense(lambda combine, ids, gates, n: combine(ids, gates, n) + 0.25),
        _dense(lambda combine, ids, gates, n: combine(ids, gates, n)[::-1]),
        _dense(lambda combine, ids, gates, n: combine(ids, gates, n).at[:, 0].add(1)),
        _dense(lambda combine, ids, gates, n: combine(ids, gates, n) ** 2),
        _dense(lambda combine, ids, gates, n: combine(ids // 4, gates, n)),
        _dense(lambda combine, ids, gates, n: combine(ids, gates, n).sum(0, keepdims=True)),
        Style(
            dense=lambda ids, g, n: (
                jnp.zeros((1, n), g.dtype).at[0 * ids, ids].add(g) * jnp.ones((4, 1), g.dtype)
            )
        ),
        _dense(lambda combine, ids, gates, n: jax.nn.softmax(combine(ids, gates, n))),
        Style(dense=lambda ids, g, n: ((ids[..., None] >= jnp.arange(n)) * g[..., None]).sum(1)),
    ],
)
def test_dense_gates_that_are_not_each_pairs_own(style):
    assert "dot_general" in run_style(style)[0]


@pytest.mark.parametrize("has_bias", [False, True])
def test_gates_before_down_do_not_weight_its_bias(has_bias):
    def function(x, scores, _, weights):
        (w,), (gates, ids) = weights, lax.top_k(scores, 2)
        hidden = jax.nn.relu(jnp.einsum("td,tkdf->tkf", x, w["up"][ids])) * gates[..., None].astype(
            BF16
        )
        if not has_bias:
            return jnp.einsum("tkf,tkfd->td", hidden, w["down"][ids])
        return (jnp.einsum("tkf,tkfd->tkd", hidden, w["down"][ids]) + w["down bias"][ids]).sum(1)

    style = Style(gate_and_up="no gate", bias=True)
    left, _ = run(lambda mesh: (function, model(mesh, style)[1]), mesh_with())
    assert ("dot_general" in left) == has_bias


def test_negative_ids_that_shift_the_groups_are_a_near_miss():
    """They sort first and are not counted, so other rows go to the wrong experts."""
    left, calls = run_style(Style(sizes="one-hot"), route=as_given(WILD))
    assert "sort" in left and calls["matmul_chain"] == 3


ENDS = {
    "no sum": lambda y, unsorted: unsorted(y),
    "squared first": lambda y, unsorted: lax.psum(unsorted(y) ** 2, "tp"),
    "the partial sums too": lambda y, unsorted: (lax.psum(z := unsorted(y), "tp"), z),
    "the experts' results too": lambda y, unsorted: (lax.psum(unsorted(y), "tp"), y),
    "never rounded": lambda y, unsorted: lax.psum(unsorted(y.astype(F32)), "tp"),
    "by rank after": lambda y, unsorted: unsorted(lax.psum(y, "tp") * (y[:1, :1] > 0).astype(BF16)),
}


@pytest.mark.parametrize("name", ENDS)
def test_partial_sums_that_are_not_only_added_up(name):
    left, _ = run(on_shards(ENDS[name]), mesh_with())
    assert "sort" in left and "dot_general" not in left
