"""The programs that the whole-step benchmark times, and their random weights.

A step is `step(weights, state) -> state`. The state is donated, so that every result takes an
argument's place: a result at a new address would make XLA update its CUDA graph.
"""

import functools
import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.harness import compile_all, is_split_gpu, plain
from benchmarks.step import by_psum
from tests.support import plain_llama as llama

TOP_P = 0.9
WEIGHT_DTYPES = {"int8": jnp.int8, "fp8": jnp.float8_e4m3fn, "f32": jnp.float32}
# The standard deviation of quantised weights, which fill the range of int8.
QUANTISED_DEVIATION = 73


class Workload:
    """One case on one mesh."""

    def __init__(self, case, mesh):
        self.case, self.config, self.mesh = case, case.config, mesh
        self.stack = (case.config.layers,) if "scan" in case.styles else ()

    def array(self, shape, *spec, dtype=jnp.bfloat16, mean=0.0, deviation=1.0, stack=()):
        """A recipe for `make`. It also serves to lower a program."""
        sharding = NamedSharding(self.mesh, P(*[None] * len(stack), *spec))
        return _Recipe((*stack, *shape), dtype, sharding, mean, deviation)

    def matrix(self, name, shape):
        """Weights that keep the size of their input."""
        styles, array = self.case.styles, functools.partial(self.array, stack=self.stack)
        dtype = next((WEIGHT_DTYPES[s] for s in styles if s in WEIGHT_DTYPES), jnp.bfloat16)
        spec = ("tp", None) if name in llama.ROW_PARALLEL else (None, "tp")
        deviation, scale = shape[0] ** -0.5, None
        if jnp.dtype(dtype).itemsize == 1:
            size = deviation / QUANTISED_DEVIATION
            scale = array(shape[1:], spec[1], mean=size, deviation=size / 10)
            deviation = QUANTISED_DEVIATION
        order = -1 if "nk" in styles else 1
        values = array(shape[::order], *spec[::order], dtype=dtype, deviation=deviation)
        return llama.Matrix(values, scale, "nk" in styles)

    def each_layer(self, one):
        return one if self.stack else [one] * self.config.layers


class Layers(Workload):
    """Layers without attention, embedding or head: the matmuls, all-reduces and norms alone."""

    def weights(self):
        shapes = llama.matrix_shapes(self.config)
        return self.each_layer({n: self.matrix(n, s) for n, s in shapes.items() if n not in "kv"})

    def state(self, rows):
        return self.array((rows, self.config.hidden))

    def step(self, jx, ws):
        norm = functools.partial(llama.rms_norm, weight=None, eps=self.config.eps)

        def layer(x, w):
            x += llama.matmul(jnp.sin(llama.matmul(norm(x), w["q"])), w["o"])
            return x + llama.mlp(norm(x), w), None

        return lambda weights, x: norm(llama.through_layers(layer, x, weights)[0])

    def result(self, state):
        return np.asarray(state, np.float32)


class Llama(Workload):
    """A whole decode step, from token to token. The embedding and the head stay in bfloat16."""

    def weights(self):
        c = self.config
        norm = functools.partial(self.array, (c.hidden,), mean=1.0, deviation=0.02)
        layer = {name: self.matrix(name, s) for name, s in llama.matrix_shapes(c).items()}
        layer |= {name: norm(stack=self.stack) for name in ("attention_norm", "mlp_norm")}
        head = self.array((c.hidden, c.vocab), None, "tp", deviation=3 * c.hidden**-0.5)
        return {
            "table": self.array((c.vocab, c.hidden), "tp"),
            "layers": self.each_layer(layer),
            "norm": norm(),
            "head": llama.Matrix(head),
        }

    def state(self, rows):
        c = self.config
        shape = (rows, c.context, c.kv_heads, c.head_dim)
        cache = self.each_layer((self.array(shape, None, None, "tp", stack=self.stack),) * 2)
        tokens = self.array((rows,), dtype=jnp.int32, mean=c.vocab / 2, deviation=c.vocab / 4)
        return cache, tokens, self.array((), dtype=jnp.int32, mean=c.context - 1, deviation=0)

    def step(self, jx, ws):
        """For the package `jx`, or else `jax.jit`. The two differ in their top-p sampler."""
        by_sums = ws is None and is_split_gpu() and self.mesh.size > 1
        lookup = functools.partial(by_psum.lookup, self.mesh) if by_sums else operator.getitem

        def choose(logits, key):
            if "top_p" not in self.case.styles:
                return by_psum.argmax(self.mesh, logits) if by_sums else logits.argmax(-1)
            if ws is not None:
                return jx.sample(logits, key, ws, top_p=TOP_P).token
            if by_sums:
                logits = by_psum.all_gather(self.mesh, logits)
            logits = lax.with_sharding_constraint(logits, NamedSharding(self.mesh, P()))
            return plain.sample(logits.astype(jnp.float32), key, 1.0, 0, TOP_P)

        def decode(weights, state):
            cache, tokens, position = state
            y, cache = llama.forward(self.config, weights, cache, tokens, position, lookup)
            return cache, choose(llama.logits(weights, y), jax.random.key(tokens[0])), position

        return decode

    def result(self, state):
        """The values that the last layer added to its cache."""
        shards = jax.tree.leaves(state[0])[-1].addressable_shards
        newest = [np.asarray(s.data)[(-1,) * len(self.stack)][:, -1] for s in shards]
        return np.concatenate(newest, axis=1).astype(np.float32)


WORKLOADS = {"llama": Llama, "layers": Layers}


class _Recipe:
    def __init__(self, shape, dtype, sharding, mean, deviation):
        self.like = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
        self.numbers = np.float32(mean), np.float32(deviation)


def shapes_of(recipes):
    return jax.tree.map(lambda recipe: recipe.like, recipes)


def _noise(like, seed, mean, deviation):
    uniform = jax.random.uniform(jax.random.key(seed), like.shape) - 0.5
    return (mean + deviation * 12**0.5 * uniform).astype(like.dtype)


class Maker:
    """Fills arrays on their devices. The same recipes give the same numbers in every process."""

    def __init__(self, recipes):
        likes = list(dict.fromkeys(jax.tree.leaves(shapes_of(recipes))))
        scalars = np.int32(0), np.float32(0), np.float32(0)
        programs = compile_all(
            jax.jit(functools.partial(_noise, like), out_shardings=like.sharding).lower(*scalars)
            for like in likes
        )
        self._programs = dict(zip(likes, programs, strict=True))

    def __call__(self, recipes):
        seeds = map(np.int32, itertools.count())
        arrays = jax.tree.map(lambda r: self._programs[r.like](next(seeds), *r.numbers), recipes)
        return jax.block_until_ready(arrays)
