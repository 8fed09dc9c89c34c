import jax
import numpy as np
import pytest
from all_reduce_model import BF16, F16, F32, MIB, normal, quantised, ranks_of
from helpers import assert_same_bits

import jax_ext as jx
from jax_ext._spec.epilogue import corrected

SCHEMES = [
    {"format": "fp8"},
    {"format": "fp8", "scale": 0.01},
    {"format": "fp8", "group_size": 128},
    {"format": "int8"},
    {"format": "int8", "scale": 0.03},
    {"format": "int8", "group_size": 4},
    {"format": "mxfp8"},
    {"format": "nvfp4"},
    {"format": "nvfp4", "scale": 0.003},
]


def check(ranks, x, schemes, arrays, **options):
    """The residual and the norm are the unquantised op's, and the rest follows from them."""

    def body(x, **arrays):
        common = {"ws": ranks.ws} | arrays | options
        return jx.all_reduce_norm(x, **common), [
            jx.all_reduce_norm_quant(x, keep_normed=i % 2 == 0, **common, **scheme)
            for i, scheme in enumerate(schemes)
        ]

    plain, results = ranks.run(body, x, **arrays)
    for i, (got, scheme) in enumerate(zip(results, schemes, strict=True)):
        values, scales = quantised(plain.normed, **scheme)
        assert_same_bits(got.scales, scales)
        assert_same_bits(got.values, values)
        assert_same_bits(got.residual, plain.residual)
        if i % 2:
            assert got.normed is None
        else:
            assert_same_bits(got.normed, plain.normed)
    return results


@pytest.mark.parametrize(
    ("size", "shape", "dtype"),
    [
        (1, (3, 640), BF16),
        (2, (1, 4096), BF16),
        (2, (70, 1152), F16),
        (3, (2, 4096), F32),
        (3, (50, 2048), BF16),
        (4, (2, 7168), BF16),
        (4, (40, 4096), BF16),
        (4, (3, 16384), BF16),
        (2, (2, 32768), BF16),
        (8, (20, 4096), BF16),
    ],
)
def test_codes_and_scales_are_exact(size, shape, dtype):
    arrays = {"weight": normal(1, shape[-1], dtype), "residual": normal(2, shape, dtype)}
    check(ranks_of(size), normal(0, (size, *shape), dtype), SCHEMES, arrays)


@pytest.mark.parametrize("shape", [(2, 4096), (70, 1152), (2, 32768)])
def test_scales_that_are_powers_of_two(shape):
    schemes = [{"format": "fp8"}, {"format": "fp8", "group_size": 128}, {"format": "int8"}]
    schemes = [scheme | {"power_of_two": True} for scheme in schemes]
    x, weight = normal(0, (2, *shape)), normal(1, shape[-1])
    x[:, 1] = 0
    first, *_ = check(ranks_of(2), x, schemes, {"weight": weight})
    assert (np.frexp(first.scales)[0] == 0.5).all()


def test_a_scale_that_is_a_power_of_two_stays_and_so_does_nan():
    ranks, x = ranks_of(1), np.ones((1, 2, 8), F32)
    x[0, 1, 0] = np.nan
    options = {"weight": np.full(8, 224, F32), "eps": 0, "format": "fp8", "power_of_two": True}
    ours = ranks.run(lambda x: jx.all_reduce_norm_quant(x, ws=ranks.ws, **options), x)
    for got in ours, jx.reference.all_reduce_norm_quant(x[0], axis_name=(), **options):
        np.testing.assert_array_equal(got.scales, [[0.5], [np.nan]])
    for wrong in {"scale": 0.5}, {"format": "nvfp4"}:
        with pytest.raises(ValueError, match="power_of_two rounds the float32 scales"):
            jx.reference.all_reduce_norm_quant(
                np.ones(16, F32), axis_name=(), **options | {"weight": np.ones(16, F32)} | wrong
            )


@pytest.mark.parametrize("units", [-2, 0, 1])
def test_the_reference_corrects_a_gpu_s_rough_quotient(units):
    x, divisor = normal(0, 4096).astype(F32), abs(normal(1, 4096).astype(F32)) / F32(448)
    rough = ((x / divisor).view(np.int32) + units).view(F32)
    assert_same_bits(jax.jit(corrected)(rough, x, divisor), x / divisor)


@pytest.mark.parametrize("tokens", [2, 70])
@pytest.mark.parametrize("extra", ["bias", "norm_bias"])
def test_with_layer_norm_and_biases(tokens, extra):
    arrays = {name: normal(i, 2048, F32) for i, name in enumerate(["weight", extra])}
    check(ranks_of(2), normal(9, (2, tokens, 2048)), SCHEMES, arrays, norm="layer")


@pytest.mark.parametrize(("hidden", "group_size"), [(7, None), (4097, 17), (2880, 96), (1024, 512)])
def test_rows_and_groups_of_odd_sizes(hidden, group_size):
    schemes = [{"format": format, "group_size": group_size} for format in ("fp8", "int8")]
    check(ranks_of(3), normal(0, (3, 3, hidden)), schemes, {"weight": normal(1, hidden)})


def test_pieces_keep_their_own_scales():
    x = normal(0, (2, 130, 4096))
    check(ranks_of(2, nbytes=2 * MIB), x, SCHEMES[2::5], {"weight": normal(1, 4096)})


def test_a_zero_row_has_zero_codes_and_a_positive_scale():
    x, arrays = np.zeros((4, 1, 256), BF16), {"weight": np.ones(256, BF16)}
    for got in check(ranks_of(4), x, SCHEMES, arrays):
        assert not got.values.astype(F32).any()
        assert (got.scales.astype(np.float64) > 0).all()


def test_codes_saturate():
    schemes = [{"format": format, "scale": 1.0} for format in ("fp8", "int8")]
    arrays = {"weight": np.tile(np.array([1000, -1000], BF16), 4)}
    fp8, int8 = check(ranks_of(4), np.ones((4, 1, 8), BF16), schemes, arrays)
    assert fp8.values.astype(F32).tolist() == [[448, -448] * 4]
    assert int8.values.tolist() == [[127, -127] * 4]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_that_is_not_finite_shows_in_its_scales(bad):
    ranks, x = ranks_of(2), np.ones((2, 2, 128), BF16)
    x[0, 0, 0] = bad

    def body(x, weight):
        return [jx.all_reduce_norm_quant(x, weight, ranks.ws, **scheme) for scheme in SCHEMES]

    for got in ranks.run(body, x, weight=np.ones(128, BF16)):
        scales = got.scales.astype(F32)
        assert np.isnan(scales[0, 0])
        assert np.isfinite(scales[1]).all()


def test_the_scale_may_be_traced():
    ranks = ranks_of(2)
    program = ranks.program(
        lambda x, **arrays: jx.all_reduce_norm_quant(x, ws=ranks.ws, format="int8", **arrays)
    )
    x, weight = np.ones((2, 1, 8), BF16), np.ones(8, BF16)
    assert program(x, weight=weight, scale=F32(0.125)).values.tolist() == [[8] * 8]
    assert np.isnan(program(x, weight=weight, scale=F32(0)).scales).all()
