"""Mixtures of experts that become one stage, and near misses that must not."""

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
from mixture_styles import D, E, F, Style, model
from rewrite_model import BF16, F32, array, assert_close, census, mesh_with, rms, workspace

import jax_ext as jx
from jax_ext._rewrite.edits import chain
from jax_ext._rewrite.passes import unroll_scans

MANUAL = Style(manual=True)
BY_EXPERT = Style(by_expert=("tp",), by_neuron=())
GPT_OSS = Style(gate_and_up="interleaved", activation="clamped", bias=True)


@pytest.fixture(autouse=True)
def whatever_the_size(monkeypatch):
    monkeypatch.setattr(chain, "why_not_faster", lambda *_, **__: None)
    monkeypatch.setattr(unroll_scans, "_MAX_UNROLL", 1)


def run(function, args, mesh, axes="tp"):
    """Holds `jx.jit` to `jax.jit`. Returns what XLA still runs, and the calls that exchange."""
    with jax.set_mesh(mesh):
        lowered = jx.jit(function, workspace(mesh, axes)).lower(*args)
        compiled = lowered.compile()
        assert_close(compiled(*args), jax.jit(function)(*args), 2e-2)
    workspace(mesh, axes).check()
    left = re.findall(r"stablehlo\.(sort|scatter|dot_general)\b", lowered.as_text())
    return set(left), census(compiled)


def fused(style, mesh=None, axes="tp", route=None):
    mesh = mesh or mesh_with()
    left, calls = run(*model(mesh, style, route), mesh, axes)
    assert not left
    return calls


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
        Style(dense="set"),
        Style(dense="added", tokens=1, stored="scaled results", gate_and_up="no gate"),
        replace(BY_EXPERT, dense="one-hot", bias=True),
        replace(GPT_OSS, dense="einsum", manual=True),
        GPT_OSS,
        replace(BY_EXPERT, bias=True, experts="sorted"),
        replace(MANUAL, gate_and_up="halves", bias=True, stored="scaled results"),
        replace(MANUAL, collective="early psum", bias="divided"),
        replace(MANUAL, collective="psum_scatter", stored="float32"),
        replace(MANUAL, collective="early psum_scatter", sums="choice-major"),
        replace(BY_EXPERT, manual=True, bias=True),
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


def as_given(ids):
    """A router whose ids could be any integers, for all that the rewrite knows."""
    return lambda scores, k: (scores[:, :k], lax.optimization_barrier(jnp.array(ids)))


WILD = [[-1, 3], [E, 0], [-E - 5, 2**31 - 1], [-(2**31), -3]]


@pytest.mark.parametrize("style", [Style(), Style(sorts=False), replace(BY_EXPERT, manual=True)])
def test_ids_out_of_range_mean_what_they_meant(style):
    """`bincount` counts a negative id as 0 and drops a large one. `w[ids]` wraps and clamps."""
    assert fused(style, route=as_given(WILD)) == {"matmul_chain": 1}


def test_idle_rows():
    def route(scores, k):
        gates, ids = lax.top_k(scores, k)
        return gates, jnp.where(scores[:, :1] > 0, ids, E)

    assert fused(Style(sizes="one-hot"), route=route) == {"matmul_chain": 1}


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
    mesh = mesh_with()
    left, calls = run(*model(mesh, NEAR_MISSES[name]), mesh)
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
    mesh = mesh_with()
    assert "dot_general" in run(*model(mesh, style), mesh)[0]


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

    _, args = model(mesh := mesh_with(), Style(gate_and_up="no gate", bias=True))
    assert ("dot_general" in run(function, args, mesh)[0]) == has_bias


def test_negative_ids_that_shift_the_groups_are_a_near_miss():
    """They sort first and are not counted, so other rows go to the wrong experts."""
    mesh = mesh_with()
    left, calls = run(*model(mesh, Style(sizes="one-hot"), as_given(WILD)), mesh)
    assert "sort" in left and calls["matmul_chain"] == 3


def _on_shards(mesh, finish, check_vma=False):
    """`finish(y, unsorted)` ends a shard_map. `unsorted(y)` is the weighted sum of such rows."""

    def body(x, scores, up, down):
        gates, ids = lax.top_k(scores, 2)
        order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=E)
        y = lax.ragged_dot(jax.nn.relu(lax.ragged_dot(x[order // 2], up, sizes)), down, sizes)
        return finish(y, lambda y: styles.SUMS["argsort"](y, order, gates.astype(y.dtype)))

    specs = P(), P(), P(None, None, "tp"), P(None, "tp")
    shapes, dtypes = [(4, D), (4, E), (E, D, F), (E, F, D)], (BF16, F32, BF16, BF16)
    args = [array(mesh, *each) for each in zip(shapes, specs, dtypes, strict=True)]
    return jax.shard_map(body, in_specs=specs, out_specs=P("tp"), check_vma=check_vma), args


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
    mesh = mesh_with()
    left, _ = run(*_on_shards(mesh, ENDS[name]), mesh)
    assert "sort" in left and "dot_general" not in left


@pytest.mark.parametrize(
    ("finish", "sums"),
    [
        (lambda y, unsorted: lax.psum(unsorted(y.astype(F32)), "tp").astype(BF16), {}),
        (lambda y, unsorted: lax.psum_scatter(unsorted(y), "tp", tiled=True), {}),
        (lambda y, unsorted: rms(lax.psum(2 * unsorted(y) + 1, "tp"), 1), {"all_reduce_norm": 1}),
    ],
)
def test_other_sums_in_a_shard_map(finish, sums):
    mesh = mesh_with()
    assert run(*_on_shards(mesh, finish), mesh) == (set(), {"matmul_chain": 1} | sums)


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
    assert run(function, args, mesh) == (set(), {"matmul_chain": 1})


def test_gate_and_up_on_an_axis_of_their_own():
    """Gemma 4 stores them as `[E, 2, F, D]`, and merges two axes of which the second is sharded."""
    mesh = mesh_with()

    def function(x, scores, both, down):
        gates, ids = lax.top_k(scores, 2)
        up = both.transpose(0, 3, 1, 2).reshape(E, D, 2 * F)
        weights = {"up": up, "down": down}
        return styles.experts(Style(gate_and_up="halves"), x, ids, gates.astype(BF16), weights)

    both, down = (
        array(mesh, (E, *n, F, D), P(None, *[None] * len(n), "tp"), BF16) for n in ([2], [])
    )
    args = array(mesh, (4, D), P(), BF16), array(mesh, (4, E)), both, down
    assert run(function, args, mesh) == (set(), {"matmul_chain": 1})


def test_the_next_matmuls_join_the_call():
    def function(*args):
        return [forward(*args[:-1]) @ args[-1]]

    forward, args = model(mesh := mesh_with(), MANUAL)
    args = *args, array(mesh, (D, F), P(None, "tp"), BF16)
    assert run(function, args, mesh) == (set(), {"matmul_chain": 1})


def _qwen(scores, k, dtype=F32):
    chosen, ids = lax.top_k(jax.nn.softmax(scores.astype(dtype)), k)
    return chosen / chosen.sum(-1, keepdims=True), ids


def _routed(style, mesh, route):
    """An out projection and a norm, a router, and the experts."""
    _, (h, _, _, (weights,)) = model(mesh, style)
    specs = jax.tree.map(lambda w: w.sharding.spec, weights)

    def mixture(x, logits, weights):
        gates, ids = route(logits, style.k)
        return styles.experts(style, x, ids, gates.astype(BF16), weights)

    def function(h, a, out, router, weights):
        h += a @ out
        x = rms(h, 1)
        mapped = jax.shard_map(mixture, in_specs=(P(), P(), specs), out_specs=P())
        return rms(h + (mapped if style.manual else mixture)(x, x @ router, weights), 1)

    # Each logit is one element of a row, and those that count are far apart.
    router = jnp.eye(D, E, dtype=BF16)
    h = h.at[:, :E].set(np.random.default_rng(0).permuted(np.tile(np.arange(E), (4, 1)), axis=1))
    a, out = array(mesh, (4, F), P(None, "tp"), BF16, scale=0.1), array(mesh, (F, D), P("tp"), BF16)
    return function, (h, a, out, router, weights)


def _softmax_after(scores, k, softmax=jax.nn.softmax):
    chosen, ids = lax.top_k(scores.astype(F32), k)
    return softmax(chosen), ids


def _runs_top_k(style, route):
    function, args = _routed(style, mesh := mesh_with(), route)
    assert run(function, args, mesh) == (set(), {"matmul_chain": 2})
    with jax.set_mesh(mesh):
        return "chlo.top_k" in jx.jit(function, workspace(mesh)).lower(*args).as_text()


@pytest.mark.parametrize(
    ("style", "route"),
    [
        (Style(), _softmax_after),
        (replace(BY_EXPERT, bias=True), _qwen),
        (replace(GPT_OSS, manual=True), _softmax_after),
        (replace(BY_EXPERT, manual=True, bias=True), _qwen),
    ],
)
def test_the_router_joins_the_call_before_and_its_top_k_the_experts(style, route):
    assert not _runs_top_k(style, route)


@pytest.mark.parametrize(
    "route",
    [
        lambda scores, k: lax.top_k(jax.nn.softmax(scores.astype(F32)), k),
        lambda scores, k: _qwen(scores, k, BF16),
        lambda scores, k: _softmax_after(scores, k, lambda x: jax.nn.softmax(x, 0)),
        lambda scores, k: _softmax_after(scores, k, lambda x: jax.nn.softmax(4 * x)),
        lambda scores, k: (_softmax_after(scores, k)[0], lax.top_k(-scores, k)[1]),
    ],
)
def test_other_gates_are_left_to_xla(route):
    assert _runs_top_k(Style(), route)


def test_a_router_whose_choices_are_returned_stays_xlas():
    """Our GEMM's bits follow the GPU's size, and results must be the same on all ranks."""

    def route(scores, k):
        chosen.append(_softmax_after(scores, k))
        return chosen[-1]

    chosen, mesh = [], mesh_with()
    function, args = _routed(Style(), mesh, route)
    left, _ = run(lambda *args: (function(*args), chosen[-1][1]), args, mesh)
    assert left == {"dot_general"}


def test_under_vmap_and_jacfwd_the_experts_stay_xlas():
    """JAX can map `w[ids]`, and cannot map the `ragged_dot` of our derivative."""
    with jax.set_mesh(mesh := mesh_with()):
        forward, (h, *rest) = model(mesh, Style(sorts=False))
        for transform in jax.vmap, jax.jacfwd:
            results = [
                transform(lambda factor, step=step: step(h * factor.sum(), *rest))(
                    jnp.ones(2, BF16)
                )
                for step in (jx.jit(forward), jax.jit(forward))
            ]
            assert_close(*results)


def test_explain_names_the_line_and_the_reason():
    text = report(Style())
    assert re.search(r"mixture_styles.py:\d+: a mixture of experts became an Experts stage", text)
    text = report(Style(tokens=1032))
    assert re.search(r"styles.py:\d+: the routing of a mixture .* left to XLA.* 1032 rows", text)
    assert re.search(r"styles.py:\d+: a ragged matmul is left to XLA.* 2064 rows", text)


def test_the_cost_model_decides(monkeypatch):
    monkeypatch.setattr(chain, "why_not_faster", lambda *_, **__: "XLA is as fast")
    assert not re.search("became .*matmul_chain", text := report(Style()))
    assert "a ragged matmul is left to XLA, because XLA is as fast" in text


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
        seed=st.integers(0, 99),
    ),
    st.booleans(),
)
def test_any_spelling_is_one_call_and_agrees_with_jit(style, by_expert):
    assume(style.tokens * style.k > 1)
    style = replace(style, by_expert=("tp",), by_neuron=()) if by_expert else style
    assert fused(style) == {"matmul_chain": 1}
