"""The all-reduce contract in NumPy, and a way to run an op on W ranks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from helpers import assert_same_bits, mesh_of, put
from jax.sharding import PartitionSpec as P

import jax_ext as jx

BF16, F16, F32 = jnp.bfloat16, np.float16, np.float32
MIB = 1 << 20


class Ranks:
    def __init__(self, size, **options):
        self.size, self.mesh = size, mesh_of(size)
        self.ws = jx.Workspace(self.mesh, "tp", **{"timeout": 30, "transport": "peer"} | options)

    def program(self, body, check_vma=True, out_specs=None):
        """`body(*own, **common)`, where each of `own` has a leading axis of ranks."""

        def on_rank(own, common):
            return body(*jax.tree.map(lambda x: x[0], own), **common)

        specs = {"in_specs": (P("tp"), P()), "out_specs": P() if out_specs is None else out_specs}
        mapped = jax.jit(jax.shard_map(on_rank, mesh=self.mesh, check_vma=check_vma, **specs))
        return lambda *own, **common: mapped(
            put(own, self.mesh, P("tp")), put(common, self.mesh, P())
        )

    def run(self, body, /, *own, **common):
        """The results as NumPy arrays, which must have the same bits on every rank."""
        results = jax.tree.map(agreed, self.program(body)(*own, **common))
        self.ws.check()
        return results


ranks_of = functools.cache(Ranks)


def copies(array):
    return [np.asarray(shard.data) for shard in array.addressable_shards]


def agreed(array):
    first, *others = copies(array)
    for other in others:
        assert_same_bits(other, first)
    return first


def normal(seed, shape, dtype=BF16):
    return np.random.default_rng(seed).standard_normal(shape, F32).astype(dtype)


def stamp(i, size, shape, dtype=BF16):
    """Every rank's input for call `i`, and the exact sum. Stale data would give another."""
    parts = np.stack([np.full(shape, i % 31 + rank, dtype) for rank in range(size)])
    return parts, np.full(shape, size * (i % 31) + size * (size - 1) // 2, dtype)


def add(*terms):
    """In float32, from left to right, rounded once."""
    with np.errstate(all="ignore"):
        return functools.reduce(np.add, [term.astype(F32) for term in terms]).astype(terms[0].dtype)


def new_residual(x, residual=None, bias=None, **_):
    h = add(*x)
    for term in (bias, residual):
        h = h if term is None else add(h, term)
    return h


def assert_normed(
    got, h, weight, eps=1e-6, norm="rms", weight_offset=0.0, norm_bias=None, dtype=None, **_
):
    """Within a unit in the last place of a 16-bit type, beside the rounding of float32 terms."""
    n = h.astype(np.float64)
    mean = n.mean(-1, keepdims=True) * (norm == "layer")
    factor = weight_offset + weight.astype(np.float64)
    factor = factor / np.sqrt(((n - mean) ** 2).mean(-1, keepdims=True) + eps)
    shift = 0 if norm_bias is None else norm_bias.astype(np.float64)
    want = (n - mean) * factor + shift
    terms = (abs(n) + abs(n).mean(-1, keepdims=True) * (norm == "layer")) * abs(factor) + abs(shift)
    facts = jnp.finfo(dtype or h.dtype)
    unit = 2.0 ** np.floor(np.log2(np.maximum(abs(want), float(facts.tiny)))) * float(facts.eps)
    assert (got.shape, got.dtype) == (h.shape, dtype or h.dtype)
    excess = abs(got.astype(np.float64) - want) - unit - terms * 2.0**-21
    assert (excess <= 0).all(), f"{(~(excess <= 0)).sum()} are wrong, by up to {excess.max()}"


def quantised(normed, format, scale=None, group_size=None, power_of_two=False):
    """The exact codes and scales of finite rows."""
    codes, largest = {"int8": (np.int8, 127), "nvfp4": (jnp.float4_e2m1fn, 6)}.get(
        format, (jnp.float8_e4m3fn, 448)
    )
    group_size = {"mxfp8": 32, "nvfp4": 16}.get(format, group_size or normed.shape[-1])
    groups = normed.astype(F32).reshape(*normed.shape[:-1], -1, group_size)
    needed = abs(groups).max(-1) / F32(largest)
    if format == "nvfp4":
        scales = np.clip(needed / F32(scale or 1), 2.0**-9, 448).astype(jnp.float8_e4m3fn)
    elif scale is not None:
        scales = np.full_like(needed, scale)
    else:
        scales = np.maximum(needed, np.finfo(F32).tiny)
    if format == "mxfp8" or power_of_two:
        scales = 2.0 ** np.ceil(np.log2(scales.astype(np.float64)))
        scales = scales.astype(F32 if power_of_two else jnp.float8_e8m0fnu)
    divisors = scales.astype(F32) * F32(scale if format == "nvfp4" and scale else 1)
    values = np.clip(groups / divisors[..., None], -largest, largest)
    values = np.rint(values) if format == "int8" else values
    return values.astype(codes).reshape(normed.shape), scales
