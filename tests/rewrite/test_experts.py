"""Mixtures of experts that become one stage."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import mixture_styles as styles
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import PartitionSpec as P
from mixture_checks import BY_EXPERT, GPT_OSS, MANUAL, WILD, as_given, fused, on_shards, run
from mixture_styles import D, E, F, Style, model
from rewrite_model import BF16, F32, array, assert_close, mesh_with, rms, workspace

import jax_ext as jx
from jax_ext._matmul import choice
from jax_ext._rewrite.edits import chain

pytestmark = pytest.mark.usefixtures("however_small", "not_unrolled")


def report(style, route=None):
    with jax.set_mesh(mesh := mesh_with()):
        function, args = model(mesh, style, route)
        return jx.jit(function, workspace(mesh)).explain(*args)


@pytest.mark.parametrize(
    "style",
    [
        Style(),
        Style(tokens=1, k=1),
        Style(k=1, sums="added"),
        Style(tokens=1, rows="repeated", sizes="sorted", sums="float32", gate_and_up="no gate"),
        Style(rows="along axis", sizes="one-hot", sums="scattered", stored="float32"),
        Style(rows="by a table", sizes="compared", sums="added", stored="scaled weights"),
        Style(sizes="segments", experts="repeated", stored="scaled results", activation="gelu"),
        Style(sorts=False, bias=True, dtype=jnp.float16),
        Style(sorts=False, k=1),
        Style(sums="averaged"),
        replace(MANUAL, sums="averaged"),
        Style(dense="set"),
        Style(dense="added", tokens=1, stored="scaled results", gate_and_up="no gate"),
        replace(BY_EXPERT, dense="one-hot", bias=True),
        replace(GPT_OSS, dense="einsum", manual=True),
        GPT_OSS,
        replace(BY_EXPERT, bias=True, experts="sorted"),
        replace(MANUAL, bias=True, stored="scaled results"),
        replace(MANUAL, collective="early psum", bias="divided"),
        replace(MANUAL, collective="psum_scatter", stored="float32"),
        replace(MANUAL, collective="early psum_scatter", sums="choice-major"),
        replace(BY_EXPERT, manual=True, bias=True, gate_and_up="halves"),
        replace(BY_EXPERT, manual=True, sorts=False),
    ],
)
def test_a_mixture_its_sum_and_its_norm_are_one_call(style):
    assert fused(style) == {"matmul_chain": 1}


@pytest.mark.parametrize("manual", [False, True])
def test_split_by_expert_and_by_neuron(manual):
    style = replace(GPT_OSS, manual=manual, by_expert=("ep",))
    assert fused(style, mesh_with(shape=(2, 2), names=("ep", "tp")), ("ep", "tp")) == {
        "matmul_chain": 1
    }


@pytest.mark.parametrize("style", [Style(), MANUAL])
def test_rows_stay_sharded_over_a_batch_axis(style):
    """XLA would gather the scores for a `top_k`."""

    def route(scores, k):
        return scores[:, :k], jnp.stack([scores.argmax(1), scores.argmin(1)], 1)

    assert fused(style, mesh_with(shape=(2, 2)), route=route) == {"matmul_chain": 1}


def test_a_batch_axis_with_no_workspace_given():
    """The sorts and gathers reach across that axis, which must not be rewritten first."""
    with jax.set_mesh(mesh := mesh_with(shape=(2, 2))):
        function, args = model(mesh, Style())
        text = jx.jit(function).explain(*args)
    assert "became an Experts stage" in text and "a lookup" not in text


def test_results_that_are_scattered_onto_the_residual():
    def make(mesh):
        def function(h, scores, _, weights):
            def onto_residual(y, order, gates):
                return h.at[order // 2].add(y * gates.ravel()[order, None])

            gates, ids = lax.top_k(scores, 2)
            style = Style(sums=onto_residual)
            return rms(styles.experts(style, 9 * h, ids, gates.astype(BF16), weights[0]), 1)

        return function, model(mesh, Style())[1]

    assert run(make, mesh_with()) == (set(), {"matmul_chain": 1})


def _mapped(x, ids, gates, w):
    def expert(x, i):
        return (jax.nn.silu(x @ w["gate"][i]) * (x @ w["up"][i])) @ w["down"][i]

    return jax.vmap(lambda x, ids, gates: gates @ jax.vmap(expert, (None, 0))(x, ids))(
        x, ids, gates
    )


def _chosen_afterwards(x, ids, gates, w):
    gate, up = (jnp.einsum("td,edf->tef", x, w[name]) for name in ("gate", "up"))
    y = jnp.einsum("tef,efd->ted", jax.nn.silu(gate) * up, w["down"])
    return (jnp.take_along_axis(y, ids[..., None], 1) * gates[..., None]).sum(1)


@pytest.mark.parametrize("mixture", [_mapped, _chosen_afterwards])
def test_spellings_with_no_sort(mixture):
    def function(x, scores, _, weights):
        gates, ids = lax.top_k(scores, 2)
        return mixture(9 * x, ids, gates.astype(BF16), weights[0])

    found = run(lambda mesh: (function, model(mesh, Style())[1]), mesh_with())
    assert found == (set(), {"matmul_chain": 1})


@pytest.mark.parametrize("manual", [False, True])
def test_one_expert_on_each_rank(manual):
    style = replace(BY_EXPERT, manual=manual, bias=True, layer_axis=1, layers=2)
    assert fused(style, mesh_with(shape=(1, E))) == {"all_reduce_norm": 1, "matmul_chain": 1}


def test_scales_by_expert_or_by_column_and_several_factors_of_the_gates():
    def function(x, scores, by_column, weights):
        (w,), (gates, ids) = weights, lax.top_k(scores, 2)
        order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=E)
        by_expert = scores[0].astype(BF16)[ids.ravel()[order], None]
        hidden = jax.nn.relu(lax.ragged_dot((9 * x)[order // 2], w["up"], sizes) * by_expert)
        y = (
            lax.ragged_dot(hidden, w["down"], sizes)
            * by_column
            * scores[:, :1].astype(BF16)[order // 2]
        )
        return styles.SUMS["argsort"](y, order, gates.astype(BF16)) * 2

    style = Style(gate_and_up="no gate")
    found = run(lambda mesh: (function, model(mesh, style)[1]), mesh_with())
    assert found == (set(), {"matmul_chain": 1})


def test_explicit_axes():
    assert fused(replace(GPT_OSS, manual=True), mesh_with("explicit")) == {"matmul_chain": 1}


@pytest.mark.parametrize("style", [Style(layers=2), MANUAL])
def test_a_workspace_of_one_rank(style):
    assert fused(style, mesh_with(shape=(1, 1)))["matmul_chain"] == 1


@pytest.mark.parametrize("style", [Style(), MANUAL])
def test_a_shared_expert_is_added_before_the_one_all_reduce(style):
    """The first call is the shared expert's own matmuls."""
    assert fused(replace(style, shared=True)) == {"matmul_chain": 2}


@pytest.mark.parametrize(
    "style",
    [
        Style(layer_axis=0, stored="scaled results"),
        replace(MANUAL, layer_axis=1, stored="float32", collective="early psum_scatter"),
    ],
)
def test_a_scan_reads_its_stacks_in_place(style):
    """The first layer's norm is before the loop."""
    style, mesh = replace(style, layers=3), mesh_with()
    assert fused(style) == {"all_reduce_norm": 1, "matmul_chain": 1}
    with jax.set_mesh(mesh):
        function, args = model(mesh, style)
        text = jx.jit(function, workspace(mesh)).lower(*args).as_text()
    moved = re.findall(r"(?:slice|transpose|convert) .*-> tensor<([\dx]+)x[a-z]", text)
    assert max(np.prod([*map(int, shape.split("x"))]) for shape in moved) < E * D * F // 2


@pytest.mark.parametrize("style", [Style(), Style(sorts=False), replace(BY_EXPERT, manual=True)])
def test_ids_out_of_range_mean_what_they_meant(style):
    """`bincount` counts a negative id as 0 and drops a large one. `w[ids]` wraps and clamps."""
    assert fused(style, route=as_given(WILD)) == {"matmul_chain": 1}


def test_idle_rows():
    def route(scores, k):
        gates, ids = lax.top_k(scores, k)
        return gates, jnp.where(scores[:, :1] > 0, ids, E)

    assert fused(Style(sizes="one-hot"), route=route) == {"matmul_chain": 1}


@pytest.mark.parametrize(
    ("finish", "sums"),
    [
        (lambda y, unsorted: lax.psum(unsorted(y.astype(F32)), "tp").astype(BF16), {}),
        (lambda y, unsorted: lax.psum_scatter(unsorted(y), "tp", tiled=True), {}),
        (lambda y, unsorted: rms(lax.psum(2 * unsorted(y) + 1, "tp"), 1), {"all_reduce_norm": 1}),
    ],
)
def test_other_sums_in_a_shard_map(finish, sums):
    assert run(on_shards(finish), mesh_with()) == (set(), {"matmul_chain": 1} | sums)


def test_a_ragged_matmul_reads_a_stack_of_int8_in_place():
    """Its sizes differ by rank, and leave rows over."""
    mesh = mesh_with()

    @jax.shard_map(in_specs=(P(), P("tp"), P("tp")), out_specs=P("tp"))
    def matmul(x, w, sizes):
        return lax.ragged_dot(x, w.swapaxes(1, 2).astype(BF16), sizes, preferred_element_type=F32)

    def function(x, stack, sizes):
        return lax.scan(lambda _, w: (None, matmul(x, w, sizes)), None, stack)[1]

    stack = array(mesh, (2, E, F, D), P(None, "tp"), jnp.int8, scale=20)
    args = array(mesh, (9, D), P(), BF16), stack, jnp.array([0, 3, 1, 5, 2, 0, 0, 1])
    assert run(lambda _: (function, args), mesh, by_rank=True) == (set(), {"matmul_chain": 1})


def test_gate_and_up_on_an_axis_of_their_own():
    """Gemma 4 stores them as `[E, 2, F, D]`, and merges two axes of which the second is sharded."""

    def function(x, scores, both, down):
        gates, ids = lax.top_k(scores, 2)
        up = both.transpose(0, 3, 1, 2).reshape(E, D, 2 * F)
        weights = {"up": up, "down": down}
        return styles.experts(Style(gate_and_up="halves"), x, ids, gates.astype(BF16), weights)

    def make(mesh):
        both = array(mesh, (E, 2, F, D), P(None, None, "tp"), BF16)
        down = array(mesh, (E, F, D), P(None, "tp"), BF16)
        return function, (array(mesh, (4, D), P(), BF16), array(mesh, (4, E)), both, down)

    assert run(make, mesh_with()) == (set(), {"matmul_chain": 1})


@pytest.mark.parametrize("layer_axis", [None, 0])
@pytest.mark.parametrize(("matmuls", "left"), [(1, {"dot_general"}), (3, set())])
def test_the_next_matmuls_join_the_call_if_there_are_several(
    matmuls, left, layer_axis, monkeypatch
):
    """They are a launch of their own, which is slower than XLA's for one matmul."""

    def make(mesh):
        forward, args = model(mesh, replace(MANUAL, layer_axis=layer_axis, layers=2))
        ws = [array(mesh, (D, F), P(None, "tp"), BF16, seed=i) for i in range(matmuls)]
        return lambda args, ws: [*map(forward(*args).__matmul__, ws)], (args, ws)

    monkeypatch.setattr(chain, "why_not_faster", choice.why_not_faster)
    assert run(make, mesh_with())[0] == left


@pytest.mark.xla_collectives
@pytest.mark.parametrize("transform", [jax.vmap, jax.jacfwd])
def test_under_a_transformation_the_experts_stay_xlas(transform):
    """JAX can map `w[ids]`, and cannot map the `ragged_dot` of our derivative."""

    def transformed(step):
        return transform(lambda factor: step(h * factor.sum(), *rest))(jnp.ones(2, BF16))

    with jax.set_mesh(mesh := mesh_with()):
        forward, (h, *rest) = model(mesh, Style(sorts=False))
        assert_close(transformed(jx.jit(forward)), transformed(jax.jit(forward)))


def test_explain_names_the_line_and_the_reason():
    text = report(Style())
    assert re.search(r"mixture_styles.py:\d+: a mixture of experts became an Experts stage", text)
    text = report(Style(sizes=lambda ids, order, n: jnp.bincount(ids[1:], length=n)))
    assert re.search(r"styles.py:\d+: the routing of a mixture .* its group sizes are not", text)
    text = report(Style(tokens=1032))
    assert re.search(r"styles.py:\d+: the routing of a mixture .* left to XLA.* 1032 rows", text)
    assert re.search(r"styles.py:\d+: a ragged matmul is left to XLA.* 2064 rows", text)


def test_the_cost_model_decides(monkeypatch):
    monkeypatch.setattr(chain, "why_not_faster", lambda *_, **__: "XLA is as fast")
    assert not re.search("became .*matmul_chain", text := report(Style()))
    assert "a ragged matmul is left to XLA, because XLA is as fast" in text


@pytest.mark.parametrize(("dense", "most"), [(None, 128), ("set", 32)])
def test_a_large_batch_of_few_experts_is_left_to_xla(monkeypatch, dense, most):
    monkeypatch.setattr(chain, "why_not_faster", choice.why_not_faster)
    assert "became an Experts stage" in report(Style(tokens=most, k=4, dense=dense))
    text = report(Style(tokens=most + 4, k=4, dense=dense))
    assert f"have {most // 2 + 2} rows each" in text and "became an Experts" not in text
    assert "ragged matmul became" not in text


@settings(max_examples=10)
@given(
    st.builds(
        Style,
        tokens=st.integers(1, 9),
        k=st.integers(1, 3),
        rows=st.sampled_from([*styles.ROWS]),
        sizes=st.sampled_from([*styles.SIZES]),
        sums=st.sampled_from([*styles.SUMS]),
        experts=st.sampled_from([*styles.EXPERTS]),
        activation=st.sampled_from([*styles.ACTIVATIONS]),
        gate_and_up=st.sampled_from(["apart", "interleaved", "no gate"]),
        stored=st.sampled_from(["as used", "float32", "scaled results", "scaled weights"]),
        bias=st.sampled_from([False, True, "divided"]),
        manual=st.booleans(),
        sorts=st.sampled_from([True, True, False]),
        seed=st.integers(0, 99),
    ),
    st.booleans(),
)
def test_any_spelling_is_one_call_and_agrees_with_jit(style, by_expert):
    assume(style.tokens * style.k > 1)
    style = replace(style, by_expert=("tp",), by_neuron=()) if by_expert else style
    assert fused(style) == {"matmul_chain": 1}
