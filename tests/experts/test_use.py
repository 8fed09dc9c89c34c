"""Experts under JAX's transformations and on global arrays, a failure, and mistakes."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from all_reduce_model import BF16, F32, Ranks, ranks_of
from experts_model import choose, experts_call, sparse_experts
from helpers import mesh_of, put
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P
from matmul_model import Draw, assert_equal, expected, on_each_rank, run, stacked

import jax_ext as jx


def small_call(draw, rows=4, **options):
    return experts_call(draw, choose(draw, rows, 4, 2), 4, hidden=32, neurons=16, **options)


def test_a_loop_whose_routing_changes_across_the_wrap_of_the_epoch():
    """Expert e moves a row by e columns, so stale data would show. A GPU splits K."""
    ranks, width, turns = Ranks(2), 1024, 80
    x = np.random.default_rng(0).integers(1, 64, (3, width)).astype(BF16)
    ids = np.random.default_rng(1).integers(0, 3, (turns, 3, 1), np.int32)
    moves = np.stack([np.roll(np.eye(width, dtype=F32), e, 1) for e in range(3)]).astype(BF16)

    def body(gate, x, ids, moves):
        def step(x, ids):
            gates = jnp.full(ids.shape, gate)
            stage = jx.Experts(None, moves, moves, ids=ids, gates=gates, activation="relu")
            return jx.matmul_chain(x, [stage], ranks.ws)[0], None

        return lax.scan(step, x, ids, unroll=2)[0]

    got = ranks.run(body, F32([2, -1]), x=x, ids=ids, moves=moves)
    assert_equal(got, np.stack([np.roll(x[i], 2 * ids[:, i].sum()) for i in range(3)]))
    ranks.ws.close()


def test_a_rank_that_does_not_come_makes_the_others_nan_until_a_reset():
    ranks, case = Ranks(2, timeout=2), on_each_rank(2, small_call)

    def body(call, strays):
        def mixture():
            return jx.matmul_chain(call.x, call.stages, ranks.ws, residual=call.residual)[0]

        return lax.cond(strays, lambda: call.x, mixture)[None]

    program = functools.partial(ranks.program(body, False, P("tp")), stacked(case))
    want = stacked(expected(case))[0]
    jax.block_until_ready(program(np.array([True, True])))
    assert_equal(jax.device_get(program(np.array([False, False]))), want)
    assert np.isnan(jax.device_get(program(np.array([False, True])))[0].astype(F32)).all()
    with pytest.raises(jx.CollectiveError, match="matmul_chain"):
        ranks.ws.check()
    ranks.ws.reset()
    assert_equal(jax.device_get(program(np.array([False, False]))), want)
    ranks.ws.close()


@pytest.mark.parametrize("mapped", ["rows", "weights"])
def test_vmap(mapped):
    ranks, case = ranks_of(2), on_each_rank(2, small_call)

    def op(x, stages, residual):
        def part(x, residual, ids, gates, up):
            stage = dataclasses.replace(stages[0], ids=ids, gates=gates, up=up)
            return jx.matmul_chain(x, [stage], ranks.ws, residual=residual)

        rows = (y.reshape(2, 2, -1) for y in (x, residual, stages[0].ids, stages[0].gates))
        up, axis = (stages[0].up, None) if mapped == "rows" else (jnp.stack([stages[0].up] * 2), 0)
        return jax.vmap(part, (0, 0, 0, 0, axis))(*rows, up)

    got = run(ranks, [case], op=op, calls=int(mapped == "rows"))[0]
    jax.tree.map(assert_equal, got, expected(case))


@pytest.mark.parametrize("with_experts", [False, True])
def test_vmap_over_no_rows(with_experts):
    ranks, (x, (stage,), _) = ranks_of(2), small_call(Draw(0))
    stage = stage if with_experts else jx.RowParallel(stage.up[0])

    def body(xs):
        return jax.vmap(lambda x: jx.matmul_chain(x, [stage], ranks.ws)[0])(xs)

    assert ranks.run(body, xs=x[None][:0]).shape == (0, 4, 32 if with_experts else 16)


@pytest.mark.xla_collectives
def test_the_gradients_are_those_of_a_sum_over_all_experts():
    ranks, case = ranks_of(2), on_each_rank(2, small_call)
    stage = case[0].stages[0]

    def ours(x, gates, *weights):
        own = jx.Experts(*weights, ids=stage.ids, gates=gates, activation="relu")
        return jx.matmul_chain(x, [own], ranks.ws)[0]

    def plain(x, gates, gate, up, down):
        neurons = jax.nn.relu(jnp.einsum("td,edf->etf", x, gate)) * jnp.einsum("td,edf->etf", x, up)
        chosen = (neurons @ down)[stage.ids, np.arange(len(x))[:, None]]
        return lax.psum((chosen * gates[..., None]).sum(1), "tp")

    def gradients(function, dtype, weights, x, gates):
        def loss(*arguments):
            return function(*arguments)[:, 0].astype(F32).sum()

        weights = [w.astype(dtype) for w in weights]
        dx, dgates, *dw = jax.grad(loss, range(5))(x.astype(dtype), gates, *weights)
        return [y.astype(F32) for y in (dx, dgates, *(lax.psum(w, "tp") for w in dw))]

    weights = stacked([call.stages[0].weights for call in case])
    got, want = (
        ranks.run(functools.partial(gradients, *each), weights, x=case[0].x, gates=stage.gates)
        for each in ((ours, BF16), (plain, F32))
    )
    assert all(y.any() for y in want)
    jax.tree.map(assert_equal, got, want)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_global_arrays_are_split_by_neuron_and_stay_where_they_are(kind):
    mesh, draw = Mesh(mesh_of((2, 2), ("dp", "tp")).devices, ("dp", "tp"), (kind,) * 2), Draw(0)
    columns = P(None, None, "tp")
    arrays = [
        (draw.integers(4, 24, most=1), P("dp")),
        (choose(draw, 4, 3, 2), P("dp")),
        (draw.integers(4, 2, dtype=F32, most=1), P("dp")),
        (sparse_experts(draw, 3, 24, 64, np.int8), columns),
        (draw.integers(3, 64, most=1), P(None, "tp")),
        (sparse_experts(draw, 3, 32, 24), P(None, "tp")),
        (draw.integers(3, 24), P()),
        (draw.sparse(24, 16), P(None, "tp")),
        (draw.sparse(16, 24), P("tp")),
    ]

    def layer(module, ws, x, ids, gates, up, scale, down, bias, shared_up, shared_down):
        weights = None, jx.Weight(up, scale=scale), jx.Weight(down, bias=bias)
        options = {"shared": (None, shared_up, shared_down), "interleaved": True}
        stage = jx.Experts(*weights, ids=ids, gates=gates, activation="relu", **options)
        return module.matmul_chain(x, [stage, jx.ColumnParallel(shared_up)], ws, residual=x)

    want = jax.jit(functools.partial(layer, jx.reference, ()))(*(array for array, _ in arrays))
    with jx.Workspace(mesh, "tp", batch_axes="dp", timeout=30) as ws:
        placed = [put(array, mesh, spec) for array, spec in arrays]
        program = jax.jit(functools.partial(layer, jx, ws)).lower(*placed).compile()
        jax.tree.map(assert_equal, jax.device_get(program(*placed)), jax.device_get(want))
    text = program.as_text()
    assert text.count('custom_call_target="jax_ext_matmul_chain') == 2
    assert not any(name in text for name in ("all-gather", "all-reduce", "all-to-all"))


def zeros(*shape, dtype=BF16):
    return np.zeros(shape, dtype)


WITH_A_BIAS = {"down": jx.Weight(zeros(4, 16, 32), bias=1.0), "first_expert": 0, "num_experts": 8}
BY_LOGITS = {"ids": None, "gates": None, "logits": zeros(4, 4), "top_k": 2}


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"up": zeros(32, 16)}, ValueError, r"up has shape \(32, 16\): it must be \[experts,"),
        ({"gate": zeros(3, 32, 16)}, ValueError, "gate has 3 experts of 16 columns, but down"),
        ({"gate": None, "interleaved": True}, ValueError, "down needs 4 experts of 32 columns"),
        ({"interleaved": True}, ValueError, "pass None for gate"),
        ({"up": zeros(4, 8, 16)}, ValueError, "its input has 32 columns"),
        ({"ids": zeros(4, 2)}, TypeError, "ids has dtype bfloat16: pass integers"),
        ({"ids": zeros(4, 0, dtype=int)}, ValueError, "k of at least 1"),
        ({"ids": zeros(3, 2, dtype=int), "gates": zeros(3, 2)}, ValueError, "x's leading axes"),
        ({"top_k": 2}, TypeError, "pass either ids and gates, or logits and top_k"),
        (BY_LOGITS | {"top_k": 5}, ValueError, "pass an int from 1 to 4"),
        (BY_LOGITS | {"logits": zeros(4, 5)}, ValueError, r"it must be \(4, 4\)"),
        ({"gates": zeros(4, 3)}, ValueError, r"gates has shape \(4, 3\): it must be \(4, 2\)"),
        ({"activation": "swish"}, ValueError, "clamped_swiglu"),
        ({"gate": None, "activation": "clamped_swiglu"}, ValueError, "has no gate"),
        ({"limit": 0}, ValueError, "must be positive"),
        ({"first_expert": 4}, ValueError, "pass both first_expert and num_experts"),
        ({"num_experts": 8}, ValueError, "pass both first_expert and num_experts"),
        ({"first_expert": 0, "num_experts": 3}, ValueError, "at least 4"),
        ({"first_expert": 6, "num_experts": 8}, ValueError, "from 6 on, but there are only 8"),
        (WITH_A_BIAS, ValueError, "Pass ranks_per_expert"),
        (WITH_A_BIAS | {"ranks_per_expert": 0}, ValueError, "pass a positive Python int"),
        ({"shared": zeros(4, 8)}, ValueError, r"shared has shape \(4, 8\)"),
        ({"shared": (zeros(32, 8),) * 3}, ValueError, r"must be \[32, F\] twice"),
    ],
)  # fmt: skip
def test_a_mistake_is_named(changes, error, words):
    call = small_call(Draw(0))
    with pytest.raises(error, match=words):
        jx.reference.matmul_chain(call.x, [dataclasses.replace(call.stages[0], **changes)], ())
