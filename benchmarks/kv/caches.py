"""The caches of the KV benchmarks, and how a call on one is timed."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from benchmarks.harness import compile_all
from benchmarks.kv.compare import turn

HEADS, DIM = 8, 128
UNROLL = 8
USUAL = "page token head dim"


@functools.cache
def filler(shape, sharding):
    """Finite bfloat16 values that differ from place to place and from seed to seed."""

    def fill(seed):
        mixed = seed
        for axis in range(len(shape)):
            mixed = (mixed + lax.broadcasted_iota(jnp.uint32, shape, axis)) * np.uint32(0x9E3779B1)
            mixed ^= mixed >> 15
        return lax.bitcast_convert_type((mixed >> 19 | 0x2000).astype(jnp.uint16), jnp.bfloat16)

    return jax.jit(fill, out_shardings=sharding)


class Sharded:
    def __init__(self, mesh, spec, arrays):
        self.mesh, self.spec, self.arrays, self.scratch_bytes = mesh, spec, arrays, 0

    def program(self, body, *others, gives=None):
        """`body(arrays, *rest) -> (arrays, more)` in place. `others` and `gives` are specs."""
        specs = {
            "in_specs": (self.spec, *others),
            "out_specs": (self.spec, P() if gives is None else gives),
        }
        return jax.jit(jax.shard_map(body, mesh=self.mesh, **specs), donate_argnums=0)


class Cache(Sharded):
    """Each layer's K and V, in a list or `stacked`, on the first or the `last` devices."""

    def __init__(
        self, ranks, layers, pool_tokens, *, dims=USUAL, page_size=16, stacked=False, last=False
    ):
        devices = jax.devices()[-ranks:] if last else jax.devices()[:ranks]
        mesh, self.layers, self.page_size = Mesh(np.array(devices), ("tp",)), layers, page_size
        self.dims, self.pool = f"layer {dims}" if stacked else dims, pool_tokens // page_size
        self.axes = self.dims.split()
        spec = P(*("tp" if axis == "head" else None for axis in self.axes))
        sizes = dict(layer=2 * layers, page=self.pool, token=page_size, head=HEADS, dim=DIM)
        fill = filler(tuple(sizes[axis] for axis in self.axes), NamedSharding(mesh, spec))
        seeds = np.arange(1 if stacked else 2 * layers, dtype=np.uint32) * 7919 + last
        super().__init__(mesh, spec, jax.block_until_ready([fill(seed) for seed in seeds]))
        self.layout = jx.KVLayout(self.arrays, self.mesh, "tp", dims=self.dims)
        self.random = np.random.default_rng(int(last))

    def replicated(self, array):
        return jax.device_put(array, NamedSharding(self.mesh, P()))

    def shuffled_pages(self, tokens, padding=1):
        pages = self.random.permutation(self.pool)[: tokens // self.page_size].astype(np.int32)
        return np.pad(pages, (0, len(pages) * (padding - 1)), constant_values=-1)

    def _at(self, pages):
        return (slice(None),) * self.axes.index("page") + (pages,)

    def gather(self, arrays, pages):
        promises = {"mode": "promise_in_bounds", "unique_indices": True}
        return [array.at[self._at(pages)].get(**promises) for array in arrays]

    def scatter(self, arrays, pages, values):
        promises = {"mode": "promise_in_bounds", "unique_indices": True}
        pairs = zip(arrays, values, strict=True)
        return [array.at[self._at(pages)].set(value, **promises) for array, value in pairs]

    def _tokens(self, pages):
        """The listed tokens of the last layer's V, on the host."""
        array = self.arrays[-1][-1] if "layer" in self.axes else self.arrays[-1]
        axes = [axis for axis in self.axes if axis != "layer"]
        ordered = np.asarray(array).transpose([axes.index(axis) for axis in USUAL.split()])
        return ordered[pages[pages >= 0]].reshape(-1, HEADS, DIM).view(np.uint16)

    def differences(self, pages, source, source_pages):
        return int((self._tokens(pages) != source._tokens(source_pages)).sum())

    def contiguous_copy_time(self, tokens):
        return _contiguous_copy_time(self.mesh, 2 * self.layers * tokens * HEADS * DIM * 2)


@functools.cache
def _contiguous_copy_time(mesh, nbytes):
    """Microseconds for the devices to read and write `nbytes` between them, in one flat pass."""
    words = jax.jit(lambda: jnp.arange(nbytes // 4), out_shardings=NamedSharding(mesh, P("tp")))()
    flat = Sharded(mesh, P("tp"), [words])
    return times_of([(flat, lambda arrays, i: ([arrays[0] ^ (i + 1)], jnp.int32(0)))], 30)[0]


def times_of(steps, calls, status_shape=()):
    """Microseconds for each `(cache, body)`, where `arrays, status = body(arrays, i)`.

    The steps take turns, so that a receive follows its send. Each runs as a loop of `calls` and as
    one a third as long. Both outlast a dispatch, and the difference leaves it out.
    """
    counts = calls // 3, calls
    # A turn of XLA's loop launches a graph from the host, which takes longer than one short call.
    unroll = UNROLL if calls > 99 and counts[0] % UNROLL == 0 else 1
    loops = (_loop(*step, count, unroll, status_shape) for count in counts for step in steps)
    programs, caches, samples = compile_all(loops), [cache for cache, _ in steps] * 2, []
    for _ in range(7):
        with turn():  # Its first round warms up.
            samples += [list(map(_time, programs, caches)) for _ in range(4)][1:]
    few, many = np.median(samples, axis=0).reshape(2, -1)
    return (many - few) / (counts[1] - counts[0])


def _loop(cache, body, count, unroll, status_shape):
    def step(i, carry):
        arrays, status = body(carry[0], i)
        return arrays, carry[1] | status

    def loop(arrays):
        status = jnp.zeros(status_shape, jnp.int32)
        return lax.fori_loop(0, count, step, (arrays, status), unroll=unroll)

    return cache.program(loop).lower(cache.arrays)


def _time(program, cache):
    start = time.perf_counter()
    cache.arrays, status = program(cache.arrays)
    status.block_until_ready()
    elapsed = time.perf_counter() - start
    assert not np.asarray(status).any(), status
    cache.scratch_bytes = program.memory_analysis().temp_size_in_bytes
    return elapsed * 1e6
