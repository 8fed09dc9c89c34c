"""What the matmul benchmark times: one rank's work, as a `matmul_chain` and in plain JAX.

A call is `call(x, residual, weights) -> (x, residual, others)`. Every shape is one rank's.
"""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import jax_ext as jx
from benchmarks.harness import plain

DTYPES = {"bf16": jnp.bfloat16, "int8": jnp.int8, "fp8": jnp.float8_e4m3fn, "f32": jnp.float32}
# Hidden size, MLP size, and the columns of q, and of k or v, over all ranks.
MODELS = {
    "tiny": (128, 256, 128, 64),
    "8B": (4096, 14336, 4096, 1024),
    "70B": (8192, 28672, 8192, 1024),
}
# The standard deviation of quantised weights, which fill the range of int8.
QUANTISED_DEVIATION = 73


def noise(shape, dtype, seed):
    """As a `[K, N]` matrix with its scale, it keeps the size of its input."""
    deviation = QUANTISED_DEVIATION if jnp.dtype(dtype).itemsize == 1 else shape[0] ** -0.5
    uniform = jax.random.uniform(jax.random.key(seed, impl="rbg"), shape) - 0.5
    return (uniform * deviation * 12**0.5).astype(dtype)


def scale_of(w):
    if w.dtype.itemsize != 1:
        return None
    # Not all equal, or XLA would make a scalar of them.
    spread = np.linspace(0.9, 1.1, w.shape[1], dtype=np.float32)
    return spread / np.float32(QUANTISED_DEVIATION * len(w) ** 0.5)


def norm_weight_of(w):
    return np.linspace(0.9, 1.1, w.shape[1]).astype(jnp.bfloat16)


def weight(w, columns=slice(None)):
    scale = scale_of(w)
    return jx.Weight(w, index=np.s_[:, columns], scale=None if scale is None else scale[columns])


def row_parallel(w):
    return jx.RowParallel(weight(w), norm=jx.Norm(norm_weight_of(w)))


def dot(x, w):
    y, scale = x @ w.astype(x.dtype), scale_of(w)
    return y if scale is None else (y * scale).astype(x.dtype)


def dot_and_norm(ws, x, w, residual):
    """One rank needs no all-reduce. More ranks use ours, so that only the matmuls differ."""
    if ws.size > 1:
        return jx.all_reduce_norm(dot(x, w), norm_weight_of(w), ws, residual=residual)
    residual += dot(x, w)
    return plain.rms_norm(residual, norm_weight_of(w)), residual


class Work:
    """Subclasses have `shapes`, of the weights, and the calls `ours` and `xla`."""

    @functools.cached_property
    def elements(self):
        return sum(map(math.prod, self.shapes))


@dataclass(frozen=True)
class Layer(Work):
    """A Llama layer without its attention: q stands for the attention's result."""

    model: str
    ranks: int

    def __str__(self):
        return f"{self.model}/{self.ranks}"

    @property
    def shapes(self):
        hidden = MODELS[self.model][0]
        mlp, q, kv = (size // self.ranks for size in MODELS[self.model][1:])
        return (q, hidden), (hidden, mlp), (hidden, mlp), (mlp, hidden), (hidden, q + 2 * kv)

    @property
    def parts(self):
        """The columns of q, k and v, which are one matrix, as XLA likes best."""
        q, end = self.shapes[0][0], self.shapes[-1][1]
        return slice(0, q), slice(q, (q + end) // 2), slice((q + end) // 2, end)

    def ours(self, ws, x, residual, weights):
        out, gate, up, down, qkv = weights
        stages = [row_parallel(out), jx.Gated(weight(gate), weight(up)), row_parallel(down)]
        stages.append(jx.ColumnParallel(*(weight(qkv, part) for part in self.parts)))
        (q, *others), residual = jx.matmul_chain(x, stages, ws, residual=residual)
        return q, residual, others

    def xla(self, ws, x, residual, weights):
        out, gate, up, down, qkv = weights
        y, residual = dot_and_norm(ws, x, out, residual)
        y, residual = dot_and_norm(ws, jax.nn.silu(dot(y, gate)) * dot(y, up), down, residual)
        y = dot(y, qkv)
        q, *others = (y[:, part] for part in self.parts)
        return q, residual, others


@dataclass(frozen=True)
class Matmul(Work):
    """One matmul. A row-parallel one has its all-reduce, residual add and RMS norm."""

    k: int
    n: int
    is_row_parallel: bool

    def __str__(self):
        return f"{self.k}x{self.n}" + "+norm" * self.is_row_parallel

    @property
    def shapes(self):
        return ((self.k, self.n),)

    def ours(self, ws, x, residual, weights):
        if self.is_row_parallel:
            y, residual = jx.matmul_chain(x, [row_parallel(*weights)], ws, residual=residual)
            return x, residual, [y]
        return x, residual, [*jx.matmul_chain(x, [jx.ColumnParallel(weight(*weights))], ws)[0]]

    def xla(self, ws, x, residual, weights):
        if self.is_row_parallel:
            y, residual = dot_and_norm(ws, x, *weights, residual)
            return x, residual, [y]
        return x, residual, [dot(x, *weights)]


def work_of(name):
    """From such a name as 8B/4, 4096x1024 or 1024x4096+norm."""
    if "/" in name:
        model, ranks = name.split("/")
        return Layer(model, int(ranks))
    k, n = map(int, name.removesuffix("+norm").split("x"))
    return Matmul(k, n, name.endswith("+norm"))
