import jax
import jax.numpy as jnp
import numpy as np
import pytest
from all_reduce_model import BF16, F32, MIB, normal, ranks_of
from helpers import assert_same_bits
from jax.sharding import PartitionSpec as P

import jax_ext as jx

TRANSPORTS = ["peer", pytest.param("xla", marks=pytest.mark.xla_collectives)]


def any_bits(shape, dtype):
    """Every pattern is as likely, NaNs with payloads among them."""
    dtype, random = np.dtype(dtype), np.random.default_rng(0)
    if dtype.name in ("bool", "int4"):
        return random.integers(-8, 8, shape).astype(dtype)
    return random.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_any_dtype_and_axis_bit_for_bit(transport):
    ranks = ranks_of(3, transport=transport)
    dtypes = [F32, BF16, np.int32, np.int8, bool, jnp.float8_e4m3fn, jnp.int4]
    parts = [any_bits((3, 2, 5, 3), dtype) for dtype in dtypes]

    def body(*xs):
        return [[jx.all_gather(x, ranks.ws, axis=axis) for axis in (0, 1, -1)] for x in xs]

    for x, results in zip(parts, ranks.run(body, *parts), strict=True):
        for axis, got in zip((0, 1, -1), results, strict=True):
            assert_same_bits(got, np.concatenate(list(x), axis))


@pytest.mark.parametrize("shape", [(0, 4), (1,), (700, 1024)])
def test_any_size_through_a_small_workspace(shape):
    ranks, x = ranks_of(4, nbytes=2 * MIB), normal(0, (4, *shape), F32)
    assert_same_bits(ranks.run(lambda x: jx.all_gather(x, ranks.ws), x), np.concatenate(list(x)))


def test_keys_and_vmap():
    ranks, x = ranks_of(2), np.arange(24, dtype=np.uint32).reshape(2, 3, 2, 2)

    def gather(words):
        return jax.random.key_data(jx.all_gather(jax.random.wrap_key_data(words), ranks.ws))

    assert_same_bits(ranks.run(jax.vmap(gather), x), np.concatenate(list(x), 1))


@pytest.mark.parametrize(
    ("transport", "check_vma", "spec"),
    [
        ("peer", True, P("tp")),
        ("peer", True, P()),
        ("peer", False, P("tp")),
        pytest.param("peer", False, P(), marks=pytest.mark.xla_collectives),
        pytest.param("xla", True, P("tp"), marks=pytest.mark.xla_collectives),
        pytest.param("xla", False, P("tp"), marks=pytest.mark.xla_collectives),
    ],
)
def test_the_gradient(transport, check_vma, spec):
    ranks = ranks_of(2, transport=transport)
    specs = {"mesh": ranks.mesh, "in_specs": spec, "out_specs": P(), "check_vma": check_vma}
    gather = jax.shard_map(lambda x: jx.all_gather(x, ranks.ws), **specs)
    x, weights = jnp.ones(8 if spec == P("tp") else 4, BF16), np.arange(8, dtype=BF16)
    got = jax.jit(lambda x: jax.vjp(gather, x)[1](jnp.asarray(weights))[0])(x)
    assert got.tolist() == (list(range(8)) if spec == P("tp") else [4, 6, 8, 10])


@pytest.mark.parametrize(("axis", "error"), [(2, ValueError), (-3, ValueError), (0.0, TypeError)])
def test_a_bad_axis(axis, error):
    ranks = ranks_of(2)
    with pytest.raises(error, match="axis="):
        ranks.run(lambda x: jx.all_gather(x, ranks.ws, axis=axis), np.ones((2, 3, 4), F32))


@pytest.mark.parametrize("transport", ["peer", "xla"])
def test_a_wide_integer_does_not_wrap(transport):
    ranks = ranks_of(2, transport=transport)
    with pytest.raises(ValueError, match="x has a number that int32 cannot hold"):
        ranks.run(lambda _: jx.all_gather(np.int64([2**32 + 1]), ranks.ws), np.ones((2, 1), F32))
