"""Chains of small integers, whose sums are exact in any order, against NumPy."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from all_reduce_model import BF16, F16, F32, MIB, Ranks, ranks_of
from matmul_model import Call, cases_of, check, layer_call

import jax_ext as jx

FP8 = jnp.float8_e4m3fn
# Each side of every row count at which the GPU takes another kernel.
ROWS = 1, 8, 9, 16, 17, 32, 33, 64


def stored(w, transposed, **options):
    return jx.Weight(
        np.ascontiguousarray(w.T) if transposed else w, contract=+transposed, **options
    )


def wide(*weights):
    """One stage, whose sums are not rounded."""
    return [jx.ColumnParallel(*weights, dtype=F32)]


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_every_type_of_weight_in_both_orders(dtype):
    def make(kind, transposed, rows, draw):
        w = draw.integers(400, 208, dtype=kind, most=7)
        return Call(draw.integers(rows, 400, dtype=dtype), wide(stored(w, transposed)))

    check(ranks_of(1), cases_of(make, [dtype, np.int8, FP8, F32], [False, True], [3, 16, 20, 64]))


def test_every_quantised_value_and_the_rounding_of_float32():
    def make(dtype, kind, transposed, draw):
        codes = np.arange(256, dtype=np.uint8).reshape(16, 16)
        w = draw.normal(16, 16, dtype=F32) if kind is F32 else codes.view(kind)
        return Call(np.eye(16, dtype=F32).astype(dtype), wide(stored(w, transposed)))

    check(ranks_of(1), cases_of(make, [BF16, F16], [np.int8, FP8, F32], [False, True]))


@pytest.mark.parametrize(
    ("size", "shots"), [(1, 1), (2, 1), (3, 1), (3, 2), (4, 1), (4, 2), (8, 1), (8, 2)]
)
def test_a_layer_on_any_number_of_ranks(size, shots):
    def make(rows, draw):
        return layer_call(draw, rows, F16 if rows % 2 else BF16)

    check(ranks_of(size, one_shot_bytes=0 if shots == 2 else 1 << 30), cases_of(make, ROWS))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_layer_with_every_number_of_rows(dtype):
    make = functools.partial(layer_call, dtype=dtype)
    check(ranks_of(3, one_shot_bytes=0), {n: functools.partial(make, rows=n) for n in range(1, 65)})


def test_more_rows_than_the_kernel_takes():
    check(ranks_of(2), {n: functools.partial(layer_call, rows=n) for n in (65, 130)}, calls=0)


def one_stage(kind, rows, k, n, draw):
    w = functools.partial(draw.integers, k, n, most=1)
    stages = {
        "column": lambda: wide(w()),
        "row": lambda: [jx.RowParallel(w())],
        "gated": lambda: [jx.Gated(w(), jx.Weight(w(dtype=np.int8)), activation="relu")],
    }
    return Call(draw.integers(rows, k, most=1), stages[kind]())


def test_few_tiles_and_a_deep_k():
    """A GPU splits K. The last slice is short, or its last step is."""
    makers = {}
    for k, n in (1160, 16), (4104, 80), (2304, 336):
        makers |= cases_of(one_stage, ["column", "row", "gated"], [1, 11, 23, 64], [k], [n])
    check(ranks_of(2), makers)


def test_several_waves_of_tiles():
    """On 132 SMs, or a half or a quarter of them, the last wave of 136 tiles is split along K."""
    makers = cases_of(one_stage, ["column", "gated"], [5, 40], [1032], [8656])
    check(ranks_of(1), makers | cases_of(one_stage, ["column"], [2, 17], [136], [27000]))


@pytest.mark.parametrize("shots", [1, 2])
def test_rows_of_which_a_thread_holds_two_vectors(shots):
    def make(rows, hidden, draw):
        return layer_call(draw, rows, k=24, hidden=hidden, mlp=32)

    ranks = ranks_of(3, one_shot_bytes=0 if shots == 2 else 1 << 30)
    check(ranks, cases_of(make, [2, 50], [4104, 8192]))


def test_the_layouts_of_real_models():
    """D is the hidden size, H heads, e their size, F the MLP's size and L layers."""
    D, H, e, F, L, s = 80, 3, 64, 144, 3, np.s_
    layer = {"layer": np.int32(1), "layer_axis": 1}
    layouts = {
        "[D, H, e]": ((D,), (D, H, e), [{}]),
        "[D, H, e], with small heads": ((D,), (D, 6, 8), [{}]),
        "[H, D, e]": ((D,), (H, D, e), [{"contract": 1}]),
        "[2, H, D, e]": ((D,), (2, H, D, e), [{"contract": 1, "index": i} for i in (0, 1)]),
        "[D, 3, H, e]": ((D,), (D, 3, H, e), [{"index": s[:, i]} for i in range(3)]),
        "q and k side by side": ((D,), (D, 5, e), [{"index": s[:, :3]}, {"index": s[:, 3:]}]),
        "[D, L, H, e]": ((D,), (D, L, H, e), [layer]),
        "[H, e, D]": ((H, e), (H, e, D), [{"contract": (0, 1)}]),
        "[H, e, D], with a flat x": ((H * e,), (H, e, D), [{"contract": (0, 1)}]),
        "[H, L, e, D]": ((H, e), (H, L, e, D), [layer | {"contract": (0, 1)}]),
        "[D, H, e], contracting heads": ((H, e), (D, H, e), [{"contract": (1, 2)}]),
        "[H, D, e], contracting heads": ((H, e), (H, D, e), [{"contract": (0, -1)}]),
        "[D, 2, F]": ((D,), (D, 2, F), [{"index": s[:, i]} for i in (0, 1)]),
        "[D, L, 2, F]": ((D,), (D, L, 2, F), [layer | {"index": s[:, i]} for i in (0, -1)]),
        "[2, F, D]": ((D,), (2, F, D), [{"contract": 1, "index": i} for i in (0, 1)]),
        "[L, F, D], scaled": ((D,), (L, F, D), [{"contract": 1, "index": 2, "scale": F32(0.5)}]),
        "a part of K": ((48,), (D, F), [{"index": s[16:64]}]),
    }  # fmt: skip

    def make(name, kind, draw):
        k_shape, shape, views = layouts[name]
        array = draw.integers(*shape, dtype=kind)
        weights = [jx.Weight(array, **view) for view in views]
        stages = [jx.Gated(*weights, activation="relu")] if "2, F" in name else wide(*weights)
        return Call(draw.integers(2, 3, *k_shape), stages)

    check(ranks_of(1), cases_of(make, layouts, [BF16, np.int8, F32]))


def test_what_the_kernel_cannot_read_in_place_is_left_to_xla():
    layouts = {
        "odd sizes": (7, (7, 13), {}),
        "gate and up interleaved": (16, (16, 24, 2), {"index": np.s_[:, :, 1]}),
        "small heads before D": (16, (3, 16, 8), {"contract": 1}),
        "an unaligned slice": (16, (16, 24), {"index": np.s_[:, 4:20]}),
        "layers on the last axis": (16, (16, 24, 8), {"layer": np.int32(-2), "layer_axis": 2}),
    }

    def make(name, draw):
        k, shape, view = layouts[name]
        return Call(draw.integers(3, k), wide(jx.Weight(draw.integers(*shape), **view)))

    check(ranks_of(1), cases_of(make, layouts), calls=0)


def test_scales_and_biases_of_every_shape_with_any_layer():
    def make(layer, shape, dtype, draw):
        def weight(k, n, biases=draw):
            channels = {"scalar": (), "vector": (n,), "stack": (3, n)}[shape]
            return jx.Weight(
                np.stack([draw.sparse(k, n, np.int8) for _ in range(3)]),
                layer=np.int32(layer),
                scale=np.asarray(2.0 ** draw.integers(*channels, dtype=F32, most=1), dtype),
                bias=biases.integers(*channels, dtype=dtype),
            )

        stages = [
            jx.Gated(weight(32, 80), weight(32, 80), activation="relu"),
            jx.RowParallel(weight(80, 48, draw.common)),
            *wide(weight(48, 16), weight(48, 80)),
        ]
        return Call(draw.integers(3, 32, most=1), stages)

    makers = cases_of(make, [0, 2, -1, -3, 3, -4, 2**31 - 1, -(2**31)], ["stack"], [F32])
    check(ranks_of(2), makers | cases_of(make, [1], ["scalar", "vector", "stack"], [BF16, F32]))


def sequence(letters, rows, draw, width=72):
    """R, G, P and C are row-parallel, gated, plain MLP and column-parallel. X is for XLA alone."""
    w = functools.partial(draw.sparse, width, width)
    halved = functools.partial(jx.Weight, scale=F32(0.5))
    stages = {
        "R": lambda: jx.RowParallel(halved(w())),
        "G": lambda: jx.Gated(w(), halved(w()), activation="relu"),
        "P": lambda: jx.Gated(None, w(), activation="relu"),
        "C": lambda: jx.ColumnParallel(w()),
        "8": lambda: jx.ColumnParallel(*(w() for _ in range(8))),
        "9": lambda: jx.ColumnParallel(*(w() for _ in range(9))),
        "X": lambda: jx.RowParallel(jx.Weight(np.dstack([w(), w()]), index=np.s_[:, :, 0])),
    }
    residual = draw.common.integers(rows, width, dtype=F32) if {*"RX"} & {*letters} else None
    return Call(draw.integers(rows, width, most=1), [stages[x]() for x in letters], residual)


def test_stages_in_any_order_and_more_than_one_launch_takes():
    orders = ["G", "RR", "CC", "PG", "CR", "GRC", "RRRRR", "RGRPRCRPRC", "GR8"]
    check(ranks_of(3), cases_of(sequence, orders, [1, 19]))


def test_a_stage_that_xla_takes_cuts_the_call_in_two():
    check(ranks_of(2), cases_of(sequence, ["RGXPRC", "XC", "R9"], [3]), calls=2 + 1 + 1)


def test_a_small_workspace():
    """It has room for one of the two all-reduces, and on a GPU none for split-K."""
    make = functools.partial(layer_call, k=2048, hidden=2048, mlp=16)
    ranks = Ranks(2, nbytes=2 * MIB)
    check(ranks, {"two launches": functools.partial(make, rows=64)})
    too_wide = functools.partial(make, rows=64, k=16, hidden=4096)
    check(ranks, {"XLA's row-parallel matmuls": too_wide}, calls=2)


def test_split_k_on_a_partial_tile_and_then_two_all_reduces():
    """Only some lanes of a warp have columns, and the warp must stay whole at every barrier."""
    makers = {k: functools.partial(layer_call, rows=40, k=k) for k in (2048, 3072)}
    check(ranks_of(1), makers)
