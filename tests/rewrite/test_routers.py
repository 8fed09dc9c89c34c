"""What of a router our kernels run."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import mixture_styles as styles
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from mixture_checks import (
    BY_EXPERT,
    GPT_OSS,
    MANUAL,
    run,
)
from mixture_styles import D, E, F, Style, model
from rewrite_model import (
    BF16,
    F32,
    array,
    mesh_with,
    rms,
    workspace,
)

import jax_ext as jx

pytestmark = pytest.mark.usefixtures("however_small", "not_unrolled")


def _qwen(scores, k, dtype=F32):
    chosen, ids = lax.top_k(jax.nn.softmax(scores.astype(dtype)), k)
    return chosen / chosen.sum(-1, keepdims=True), ids


def _routed(style, route, mesh):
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
        return rms(
            h + (mapped if style.manual else mixture)(x[None].squeeze(0), x @ router, weights), 1
        )

    # Each logit is one element of a row, and those that count are far apart.
    router = jnp.eye(D, E, dtype=BF16)
    h = h.at[:, :E].set(np.random.default_rng(0).permuted(np.tile(np.arange(E), (4, 1)), axis=1))
    a, out = array(mesh, (4, F), P(None, "tp"), BF16, scale=0.1), array(mesh, (F, D), P("tp"), BF16)
    return function, (h, a, out, router, weights)


def _softmax_after(scores, k, softmax=jax.nn.softmax):
    chosen, ids = lax.top_k(scores.astype(F32), k)
    return softmax(chosen), ids


def _runs_top_k(style, route):
    make, mesh = functools.partial(_routed, style, route), mesh_with()
    assert run(make, mesh) == (set(), {"matmul_chain": 2})
    with jax.set_mesh(mesh):
        function, args = make(mesh)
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
        lambda scores, k: _softmax_after(scores, k, lambda x: jax.nn.softmax(x.astype(BF16))),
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

    def make(mesh):
        function, args = _routed(Style(), route, mesh)
        return lambda *args: (function(*args), chosen[-1][1]), args

    chosen = []
    assert run(make, mesh_with())[0] == {"dot_general"}


def test_a_router_shares_its_norm_with_experts_that_reshape_the_rows():
    with jax.set_mesh(mesh := mesh_with()):
        function, args = _routed(MANUAL, _softmax_after, mesh)
        assert "rsqrt" not in jx.jit(function, workspace(mesh)).lower(*args).as_text()
