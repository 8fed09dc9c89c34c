"""The forms in which models store and combine their experts, against NumPy."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from all_reduce_model import BF16, F16, F32, ranks_of
from experts_model import choose, experts_call, sparse_experts
from matmul_model import Call, cases_of, check

import jax_ext as jx
from jax_ext._spec.stages import Ragged

E, D, F, L, s = 5, 144, 80, 3, np.s_


def by_reference(x, stages, residual):
    return jx.reference.matmul_chain(x, stages, "tp", residual=residual)


@pytest.fixture(params=["kernel", pytest.param("reference", marks=pytest.mark.xla_collectives)])
def way(request):
    return {"op": by_reference, "calls": 0} if request.param == "reference" else {}


def powers_of_two(draw, *shape, dtype=F32):
    return (2.0 ** draw.random.integers(-2, 1, shape)).astype(dtype)


def stored(draw, k, n, kind, transposed):
    w = sparse_experts(draw, E, k, n, kind)
    return jx.Weight(
        np.ascontiguousarray(w.swapaxes(1, 2)) if transposed else w,
        contract=+transposed,
        scale=powers_of_two(draw, E, n, dtype=BF16 if transposed else F32),
        bias=draw.integers(E, n, dtype=F32 if transposed else BF16),
    )


def test_every_type_of_weight_in_both_orders_with_scales_and_biases(way):
    def make(kind, transposed, rows, draw):
        shapes = {"gate": (D, F), "up": (D, F), "down": (F, D)}
        weights = {role: stored(draw, *shape, kind, transposed) for role, shape in shapes.items()}
        return experts_call(draw, choose(draw, rows, E, 2), E, hidden=D, **weights)

    kinds = [BF16, np.int8, jnp.float8_e4m3fn, F32]
    rows = [3] if way else [3, 70]
    check(ranks_of(2), cases_of(make, kinds, [False, True], rows), **way)


def test_layouts(way):
    def stack(draw, k, n, axis):
        layers = np.stack([sparse_experts(draw, E, k, n) for _ in range(L)], axis)
        scale = powers_of_two(draw, L, E, n)
        return jx.Weight(layers, layer=np.int32(-2), layer_axis=axis, scale=scale)

    def both(w, *indices):
        return {
            role: jx.Weight(w, index=i) for role, i in zip(("gate", "up"), indices, strict=True)
        }

    def interleaved(draw, transposed):
        return {"gate": None, "up": stored(draw, D, 2 * F, BF16, transposed), "interleaved": True}

    def stacks(draw, axis):
        up = stack(draw, D, F, axis)
        return {"gate": stack(draw, D, F, axis), "up": up, "down": stack(draw, F, D, axis)}

    wide = functools.partial(sparse_experts, experts=E, k=D, n=2 * F)
    layouts = {
        "halves": lambda draw: both(wide(draw), s[:, :, :F], s[:, :, F:]),
        "[E, D, 2, F]": lambda draw: both(wide(draw).reshape(E, D, 2, F), s[:, :, 0], s[:, :, 1]),
        "interleaved": functools.partial(interleaved, transposed=False),
        "interleaved, [E, 2F, D]": functools.partial(interleaved, transposed=True),
        "no gate": lambda draw: {"gate": None},
        "[L, E, K, N]": functools.partial(stacks, axis=0),
        "[E, L, K, N]": functools.partial(stacks, axis=1),
        "a scalar scale": lambda draw: {"up": jx.Weight(wide(draw)[..., :F], scale=F32(0.5))},
        "gates in x's dtype": lambda draw: {"gates": draw.common.integers(2, 3, 2)},
        "shared sums": lambda draw: {"shared": draw.integers(2, 3, D)},
    }

    def make(name, draw):
        ids = choose(draw, 6, E, 2).reshape(2, 3, 2)
        return experts_call(draw, ids, E, hidden=D, **layouts[name](draw))

    check(ranks_of(2), cases_of(make, layouts), **way)


def test_a_shared_experts_weights(way):
    def make(draw):
        down = jx.Weight(draw.sparse(32, D, np.int8), scale=powers_of_two(draw, D))
        shared = draw.sparse(D, 32), draw.sparse(D, 32), down
        call = experts_call(draw, choose(draw, 4, E, 2), E, hidden=D, shared=shared)
        return call._replace(stages=[jx.RowParallel(draw.sparse(D, D)), *call.stages])

    check(ranks_of(2), {"shared": make}, **{"calls": 3} | way)


def test_a_chain_with_experts_in_the_middle_is_one_call():
    def make(rows, draw):
        call = experts_call(draw, choose(draw, rows, E, 2), E, hidden=D, dtype=F16)
        before, after = (draw.sparse(D, n, F16) for n in (D, 24))
        return call._replace(
            stages=[jx.RowParallel(before), *call.stages, jx.ColumnParallel(after)]
        )

    check(ranks_of(2), cases_of(make, [2, 40]))


def test_a_deep_k_and_long_rows():
    """A GPU splits K in both stages, runs several waves, and has two vectors in a thread."""

    def make(rows, shape, draw):
        hidden, neurons, experts = shape
        ids = choose(draw, rows, experts, 2)
        return experts_call(draw, ids, experts, hidden=hidden, neurons=neurons)

    shapes = [(1160, 72, 3), (72, 2312, 2), (4104, 16, 12)]
    check(ranks_of(2), cases_of(make, [1, 13, 45], shapes))


def within_two_units(got, want):
    """The activation's rounding may move a neuron by one unit, which the result then has too."""
    unit = float(jnp.finfo(want.dtype).eps)
    np.testing.assert_allclose(got.astype(F32), want.astype(F32), rtol=2 * unit, atol=1e-5)


def test_every_activation_and_a_norm(way):
    def make(activation, interleaved, draw):
        gate = np.linspace(-9, 9, 8 * 64).reshape(1, 8, 64).astype(F16)
        up = draw.integers(1, 8, 64, dtype=F16, most=9)
        pair = {"gate": None, "up": np.stack([gate, up], -1).reshape(1, 8, 128)}
        stage = jx.Experts(
            **pair if interleaved else {"gate": gate, "up": up},
            down=np.eye(64, dtype=F16)[None],
            ids=np.zeros((8, 1), np.int32),
            gates=np.ones((8, 1), F32),
            activation=activation,
            limit=5.0,
            interleaved=interleaved,
            norm=jx.Norm(draw.normal(64, dtype=F16)) if activation == "relu" else None,
        )
        return Call(np.eye(8, dtype=F16), [stage])

    activations = ["silu", "gelu", "gelu_tanh", "relu", "clamped_swiglu"]
    check(ranks_of(1), cases_of(make, activations, [False, True]), compare=within_two_units, **way)


def test_a_ragged_dot(way):
    def make(sizes, spare, shape, draw):
        weight = stored(draw, *shape, np.int8 if spare else BF16, transposed=not spare)
        stage = Ragged(weight, np.int32(np.roll(sizes, draw.rank)), F32 if spare else None)
        return Call(draw.integers(sum(sizes) + spare or 1, shape[0]), [stage])

    sizes = [(0, 0, 0, 0, 0), (1, 0, 3, 0, 2), (0, 50, 1, 17, 0), (700, 0, 0, 1340, 1)]
    shapes = [(D, F)] if way else [(D, F), (1168, 48)]
    check(ranks_of(2), cases_of(make, sizes, [0, 7], shapes), **way)
