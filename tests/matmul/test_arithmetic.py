"""Activations, norms, rounding, overflow and NaN in a chain."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from all_reduce_model import BF16, F16, F32, ranks_of
from helpers import assert_same_bits
from hypothesis import given, settings
from hypothesis import strategies as st
from matmul_model import (
    ACTIVATIONS,
    Call,
    check,
    expected,
    layer_call,
    norm_options,
    on_each_rank,
    partial_sums,
    run,
)

import jax_ext as jx


def within_one_unit(got, want):
    """Of the last place, or of 1e-5, below which an activation's tail has few true digits."""
    unit = float(jnp.finfo(want.dtype).eps)
    np.testing.assert_allclose(got.astype(F32), want.astype(F32), rtol=unit, atol=1e-5)


@pytest.mark.parametrize(("width", "fused"), [(512, True), (511, False)])
def test_every_activation(width, fused):
    def make(activation, gated, dtype, draw):
        points = np.r_[np.linspace(-12, 12, 8 * width - 6), -6e4, -200, -90, 90, 200, 2e4]
        gate, up = points.reshape(8, width).astype(dtype), draw.integers(8, width, dtype=dtype)
        stage = jx.Gated(*((gate, up) if gated else (None, gate)), activation=activation)
        return Call(np.eye(8, dtype=F32).astype(dtype), [stage])

    choices = itertools.product(ACTIVATIONS, [False, True], [BF16, F16] if fused else [F16])
    makers = {each: functools.partial(make, *each) for each in choices}
    check(ranks_of(1), makers, compare=within_one_unit, calls=len(makers) * fused)


NORMS = [
    {},
    {"norm": "layer", "norm_bias": True, "eps": 0.5},
    {"weight_offset": 1.0, "post_weight": True},
    {"norm": "layer", "post_weight": True, "stacked": True, "norm_bias": True},
    {"weight": False, "weight_offset": 1.0},
]


def normed_call(draw, rows, hidden, dtype, residual, parameters, options):
    options = {"weight": True} | options
    layers = (3,) * options.pop("stacked", False)
    for role in {"weight", "norm_bias", "post_weight"} & set(options):
        vector = np.cos(len(role) * np.arange(np.prod([*layers, hidden]))).astype(parameters)
        options[role] = vector.reshape(*layers, hidden) if options[role] else None
    bias = draw.common.normal(hidden, dtype=parameters) if "norm_bias" in options else None
    w = jx.Weight(draw.integers(24, hidden, dtype=dtype), bias=bias)
    stage = jx.RowParallel(w, norm=jx.Norm(**options, layer=np.int32(-2) if layers else None))
    old = residual and draw.common.normal(rows, hidden, dtype=residual)
    return Call(draw.integers(rows, 24, dtype=dtype), [stage], old)


@pytest.mark.parametrize(("size", "one_shot_bytes"), [(2, None), (3, 0)])
def test_every_norm_has_the_bits_of_all_reduce_norm(size, one_shot_bytes):
    ranks = ranks_of(size, one_shot_bytes=one_shot_bytes)
    shapes = itertools.cycle(
        [(1, 4096), (64, 72), (7, 1096), (3, 8192), (40, 576), (16, 4104), (2, 8)]
    )
    cases = []
    for options, residual in itertools.product(NORMS, [None, "same", F32]):
        dtype = [BF16, F16][len(cases) % 2]
        types = dtype, dtype if residual == "same" else residual, [dtype, F32][len(cases) // 2 % 2]
        arguments = *next(shapes), *types, options
        cases.append(on_each_rank(size, lambda d, a=arguments: normed_call(d, *a), len(cases)))

    def unfused(case):
        (stage,), residual = case[0][1:]
        parts = partial_sums([call.x for call in case], [call.stages[0] for call in case])
        norm = jx.Norm(**norm_options(stage.norm))
        if norm.weight is None:
            norm = jx.Norm(np.ones(parts[0].shape[1], F32))
        return [(part, stage.weight.bias, norm, residual) for part in parts]

    def all_reduce_norm(part, bias, norm, residual):
        options = {key: x for key, x in vars(norm).items() if key != "layer"}
        return tuple(jx.all_reduce_norm(part, ws=ranks.ws, residual=residual, bias=bias, **options))

    want = run(ranks, list(map(unfused, cases)), calls=0, op=all_reduce_norm)
    jax.tree.map(assert_same_bits, run(ranks, cases), want)


def random_call(draw, rows, dtype, widths, kinds, letters, activation, norm):
    stages, k, hidden = [], widths[0], widths[1]
    kinds, widths = itertools.cycle(kinds), itertools.cycle(widths)

    def weight(n):
        kind, transposed = next(kinds)
        quantised = jnp.dtype(kind or dtype).itemsize == 1
        deviation = 20 if quantised else k**-0.5
        w = draw.normal(
            *(k, n)[:: -1 if transposed else 1], dtype=kind or dtype, deviation=deviation
        )
        scale = draw.normal(n, dtype=F32, deviation=k**-0.5 / 20) if quantised else None
        return jx.Weight(w, contract=+transposed, scale=scale)

    x = draw.normal(rows, k, dtype=dtype)
    for letter in letters:
        n = hidden if letter == "R" else next(widths)
        if letter == "R":
            norm_weight = draw.common.normal(n, dtype=dtype)
            stages.append(jx.RowParallel(weight(n), norm=jx.Norm(norm_weight, norm=norm)))
        elif letter == "G":
            stages.append(jx.Gated(weight(n), weight(n), activation=activation))
        else:
            stages.append(jx.ColumnParallel(weight(n)))
        k = n
    return Call(
        x, stages, draw.common.normal(rows, hidden, dtype=dtype) if "R" in letters else None
    )


@settings(max_examples=10)
@given(
    size=st.sampled_from([1, 2, 3, 4]),
    rows=st.integers(1, 64),
    dtype=st.sampled_from([BF16, F16]),
    widths=st.lists(st.integers(2, 90).map(lambda n: 16 * n), min_size=2, max_size=3),
    kinds=st.lists(
        st.tuples(st.sampled_from([None, np.int8, jnp.float8_e4m3fn, F32]), st.booleans()),
        min_size=1,
        max_size=4,
    ),
    letters=st.text("RGC", min_size=2, max_size=6),
    activation=st.sampled_from(list(ACTIVATIONS)),
    norm=st.sampled_from(["rms", "layer"]),
)
def test_a_random_chain_is_its_stages_and_each_is_numpys(size, **choices):
    ranks, case = ranks_of(size), on_each_rank(size, functools.partial(random_call, **choices))

    def whole_and_in_turn(x, stages, residual):
        steps = [jx.matmul_chain(x, stages, ranks.ws, residual=residual)]
        for stage in stages:
            adds = isinstance(stage, jx.RowParallel)
            y, new = jx.matmul_chain(x, [stage], ranks.ws, residual=residual if adds else None)
            steps.append(((x, residual if adds else None), (y, new)))
            x, residual = jax.tree.leaves(y)[0], new if adds else residual
        return *steps, (y, residual)

    def near(got, want):
        """A sum in another order changes the last bit of a few elements."""
        got, unit, want = got.astype(float), float(jnp.finfo(want.dtype).eps), want.astype(float)
        assert np.linalg.norm(got - want) <= unit / 4 * np.linalg.norm(want)
        assert abs(got - want).max() <= 2 * unit * abs(want).max()

    (results,) = run(ranks, [case], calls=1 + len(case[0].stages), op=whole_and_in_turn)
    whole, *steps, last = zip(*results, strict=True)
    jax.tree.map(assert_same_bits, whole, last)
    for i, step in enumerate(steps):
        inputs, outputs = zip(*step, strict=True)
        calls = [Call(x, [call.stages[i]], h) for (x, h), call in zip(inputs, case, strict=True)]
        jax.tree.map(near, list(outputs), expected(calls))


def test_nothing_overflows_float16_but_a_result_that_it_cannot_hold():
    def full(value, *shape, dtype=F16):
        return np.full(shape, value, dtype)

    def alternating(k, n):
        return np.repeat([1, -1], k // 2)[:, None].astype(F16) * full(1, k, n)

    norm = jx.Norm(full(1, 64))
    quantised = jx.Weight(full(127, 256, 64, dtype=np.int8), scale=F32(2**-16))
    chains = {
        "terms that cancel": (6e4, [jx.ColumnParallel(alternating(256, 64))]),
        "a sum before its scale": (4096, [jx.RowParallel(quantised)]),
        "a gate before up": (
            1024, [jx.Gated(full(1, 256, 8), full(2**-22, 256, 8), activation="relu")],
        ),
        "squares in the norm, and a matmul after it": (
            112, [jx.RowParallel(full(1, 256, 64), norm=norm), jx.ColumnParallel(full(512, 64, 8))],
        ),
        "float32 results": (6e4, [jx.ColumnParallel(full(4, 256, 8), dtype=F32)]),
    }  # fmt: skip

    def finite_and_equal(got, want):
        assert np.isfinite(want).all() and (got == want).all()

    makers = {name: lambda _, c=c: Call(full(c[0], 2, 256), c[1]) for name, c in chains.items()}
    check(ranks_of(2), makers, compare=finite_and_equal)
    too_large = Call(full(-256, 2, 256), [jx.ColumnParallel(full(1, 256, 8))])
    check(ranks_of(1), {"-inf": lambda _: too_large})


@pytest.mark.parametrize("poison", [np.nan, np.array(0xFFFF, np.uint16).view(BF16)], ids=str)
def test_a_nan_reaches_every_rank_and_stays_in_its_row(poison):
    """With every bit set it is the sentinel of the Lamport buffers."""
    ranks = ranks_of(3, one_shot_bytes=0)
    cases = [on_each_rank(3, functools.partial(layer_call, rows=n, k=2048)) for n in (3, 40)]
    wanted = list(map(expected, cases))
    for case in cases:
        case[2].x[1, -1] = poison

    def compare(got, want):
        assert np.isnan(got[1].astype(F32)).all()
        assert (np.delete(got, 1, 0) == np.delete(want, 1, 0)).all()

    jax.tree.map(compare, run(ranks, cases), wanted)
