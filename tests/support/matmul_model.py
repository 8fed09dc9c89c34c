"""The contract of `matmul_chain` in NumPy, and a way to run many chains in one program."""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from all_reduce_model import BF16, F32, add
from helpers import assert_same_bits, put
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from jax_ext._spec.stages import Ragged

_erfc = np.vectorize(math.erfc, otypes=[float])
ACTIVATIONS = {
    "relu": lambda x: np.where(x < 0, 0, x),
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * _erfc(-x / 2**0.5) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}


class Call(NamedTuple):
    """One rank's arguments."""

    x: Any
    stages: list
    residual: Any = None


class Draw:
    """Random arrays for one rank. Those of `common` are the same on every rank."""

    def __init__(self, seed, rank=None):
        self.random = np.random.default_rng([seed] if rank is None else [seed, 1 + rank])
        self.rank = rank
        self.common = self if rank is None else Draw(seed)

    def integers(self, *shape, dtype=BF16, most=3):
        return self.random.integers(-most, most + 1, shape, np.int8).astype(dtype)

    def sparse(self, k, n, dtype=BF16):
        """Each column adds or subtracts two rows, so a chain's integers stay small."""
        w = np.zeros((k, n), F32)
        for _ in range(2):
            w[self.random.integers(0, k, n), range(n)] = self.random.choice([-1, 1], n)
        return w.astype(dtype)

    def normal(self, *shape, dtype=BF16, deviation=1.0):
        return (self.random.standard_normal(shape, F32) * F32(deviation)).astype(dtype)


def on_each_rank(size, make, seed=0):
    """`make(draw)` for each rank."""
    return [make(Draw(seed, rank)) for rank in range(size)]


def cases_of(make, *choices):
    return {each: functools.partial(make, *each) for each in itertools.product(*choices)}


def stacked(trees):
    return jax.tree.map(lambda *each: np.stack(each), *trees)


def layer_call(draw, rows, dtype=BF16, k=136, hidden=264, mlp=208):
    """The matmuls between two attentions, in small integers and so without norms."""
    gate, up = (draw.sparse(hidden, mlp, dtype) for _ in range(2))
    down = jx.Weight(draw.sparse(mlp, hidden, np.int8).T, contract=1, scale=F32(0.25))
    stages = [
        jx.RowParallel(draw.sparse(k, hidden, dtype)),
        jx.Gated(gate, up, activation="relu"),
        jx.RowParallel(down),
        jx.ColumnParallel(*(draw.sparse(hidden, n, dtype) for n in (72, 8, 64))),
    ]
    residual = draw.common.integers(rows, hidden, dtype=dtype)
    return Call(draw.integers(rows, k, dtype=dtype, most=2), stages, residual)


def at_layer(array, layer, axis=0):
    count = array.shape[axis]
    return array.take(np.clip(int(layer) + count * (layer < 0), 0, count - 1), axis)


def _viewed(weight):
    weight = weight if isinstance(weight, jx.Weight) else jx.Weight(weight)
    w = weight.array
    w = w if weight.layer is None else at_layer(w, weight.layer, weight.layer_axis)
    return weight, w[tuple(slice(*e) if isinstance(e, tuple) else e for e in weight.index)]


def _dense(weight, dtype):
    """The `[K, ...]` matrix in float64, and its scale and bias."""
    weight, w = _viewed(weight)
    contract = np.atleast_1d(weight.contract).tolist()
    w = np.moveaxis(w.astype(F32).astype(dtype).astype(float), contract, range(len(contract)))
    w = w.reshape(-1, *w.shape[len(contract) :])
    scale, bias = (
        at_layer(each, weight.layer) if np.ndim(each) == w.ndim else each
        for each in (weight.scale, weight.bias)
    )
    return w, 1.0 if scale is None else np.asarray(scale, float), bias


def affine(x, weight, *, with_bias=True):
    """In float64, with one axis of rows."""
    w, scale, bias = _dense(weight, x.dtype)
    y = np.tensordot(x.astype(float).reshape(-1, len(w)), w, 1) * scale
    return y + np.asarray(bias, float) if with_bias and bias is not None else y


def rounded(y, dtype):
    return y.astype(F32).astype(dtype)


def norm_options(norm):
    """As the keywords of `all_reduce_norm`."""
    options = dataclasses.asdict(norm)
    layer = options.pop("layer")
    return {key: at_layer(x, layer) if np.ndim(x) == 2 else x for key, x in options.items()}


def _normalised(h, weight, eps, norm, weight_offset, norm_bias=None, **_):
    h = h.astype(float)
    h = h - h.mean(-1, keepdims=True) * (norm == "layer")
    h = h / np.sqrt((h * h).mean(-1, keepdims=True) + eps)
    h = h if weight is None else h * (weight.astype(float) + weight_offset)
    return h if norm_bias is None else h + norm_bias.astype(float)


def partial_sums(xs, stages):
    sums = (affine(x, stage.weight, with_bias=False) for x, stage in zip(xs, stages, strict=True))
    return [rounded(y, xs[0].dtype).reshape(len(y), -1) for y in sums]


def _expert(weight, expert):
    """One expert's matrix, as a dense `Weight`."""
    weight, w = _viewed(weight)
    scale, bias = (
        each
        if np.ndim(each) == 0
        else (at_layer(each, weight.layer) if each.ndim == 3 else each)[expert]
        for each in (weight.scale, weight.bias)
    )
    return len(w), jx.Weight(w[expert], contract=weight.contract, scale=scale, bias=bias)


def _expert_mlp(x, stage, expert, ranks):
    (_, down), *others = (_expert(w, expert) for w in reversed(stage.weights))
    sums = [affine(x, weight) for _, weight in reversed(others)]
    sums = [sums[0][:, 0::2], sums[0][:, 1::2]] if stage.interleaved else sums
    if stage.activation == "clamped_swiglu":
        gate, up = np.minimum(sums[0], stage.limit), sums[1].clip(-stage.limit, stage.limit)
        neurons = gate * (1 + np.tanh(1.702 * gate / 2)) / 2 * (up + 1)
    else:
        neurons = math.prod(sums[1:], start=ACTIVATIONS[stage.activation](sums[0]))
    y = affine(rounded(neurons, x.dtype), down, with_bias=False).astype(F32)
    share = 1 / F32(stage.ranks_per_expert or ranks)
    return rounded(y if down.bias is None else y + np.asarray(down.bias, F32) * share, x.dtype)


def top_k(logits, k):
    """The ids and their softmax. NaN is the highest, and of equal logits the first wins."""
    logits = logits.astype(float)
    ids = np.argsort(-np.nan_to_num(logits, nan=np.inf, neginf=-np.inf), -1, kind="stable")[..., :k]
    chosen = np.take_along_axis(logits, ids, -1)
    weights = np.exp(chosen - chosen[..., :1])
    return ids, weights / weights.sum(-1, keepdims=True)


def mixture(x, stage, ranks):
    """A rank's partial sums of an `Experts` stage."""
    x, held = x.reshape(-1, x.shape[-1]), _expert(stage.down, 0)[0]
    routing = (stage.ids, stage.gates) if stage.top_k is None else top_k(stage.logits, stage.top_k)
    ids, gates = (np.reshape(each, (len(x), -1)) for each in routing)
    local, terms = ids.astype(int) - int(stage.first_expert or 0), None
    for expert in range(held):
        rows, choices = np.nonzero((local == expert) & (ids >= 0))
        y = _expert_mlp(x[rows], stage, expert, ranks).astype(F32)
        terms = np.zeros((*ids.shape, y.shape[1]), F32) if terms is None else terms
        terms[rows, choices] = y * gates[rows, choices, None].astype(F32)
    terms[(ids < -1) | (ids >= (stage.num_experts or held))] = np.nan
    total = functools.reduce(np.add, terms.swapaxes(0, 1))
    if isinstance(shared := stage.shared, tuple):
        neurons = _column_parallel(x, jx.Gated(*shared[:2], activation=stage.activation))
        (shared,) = _column_parallel(neurons, jx.ColumnParallel(shared[2]))
    return rounded(
        total if shared is None else total + shared.reshape(total.shape).astype(F32), x.dtype
    )


def ragged_dot(x, stage):
    ends = np.cumsum(stage.sizes)
    groups = np.split(x, ends)
    ys = [affine(rows, _expert(stage.weight, i)[1]) for i, rows in enumerate(groups[:-1])]
    ys.append(np.zeros((len(groups[-1]), ys[0].shape[1])))
    return rounded(np.concatenate(ys), stage.dtype or x.dtype)


def _summed(xs, stages, residual):
    dtype = xs[0].dtype
    if isinstance(stages[0], jx.Experts):
        h = add(*(mixture(x, stage, len(xs)) for x, stage in zip(xs, stages, strict=True)))
    else:
        h = add(*partial_sums(xs, stages))
        if (bias := _dense(stages[0].weight, dtype)[2]) is not None:
            h = add(h, np.ravel(bias))
    options = norm_options(stages[0].norm) if stages[0].norm else {}
    if (post := options.get("post_weight")) is not None:
        h = rounded(_normalised(h, **options | {"weight": post, "norm_bias": None}), dtype)
    h = h if residual is None else add(residual.reshape(h.shape), h)
    return rounded(_normalised(h, **options) if options else h, dtype), h


def _column_parallel(x, stage):
    if isinstance(stage, Ragged):
        return ragged_dot(x, stage)
    ys = [affine(x, weight) for weight in stage.weights]
    if isinstance(stage, jx.ColumnParallel):
        return tuple(rounded(y, stage.dtype or x.dtype) for y in ys)
    return rounded(math.prod(ys[1:], start=ACTIVATIONS[stage.activation](ys[0])), x.dtype)


def expected(calls):
    """Each rank's result and residual, with one axis of rows. `calls` has each rank's `Call`."""
    ys, residual = [call.x for call in calls], calls[0].residual
    with np.errstate(all="ignore"):
        for stages in zip(*(call.stages for call in calls), strict=True):
            xs = [y[0] if isinstance(y, tuple) else y for y in ys]
            if isinstance(stages[0], jx.RowParallel | jx.Experts):
                y, residual = _summed(xs, stages, residual)
                ys = [y] * len(calls)
            else:
                ys = list(map(_column_parallel, xs, stages))
    return [(y, residual) for y in ys]


def run(ranks, cases, *, calls=None, op=None):
    """Runs every case in one program, and gives each rank's results of each.

    Args:
      cases: each has a `Call` for every rank.
      calls: how many calls of the kernel there must be. By default, one for each case.
      op: runs a `Call`, in place of `matmul_chain`.
    """
    op = op or (lambda x, stages, residual: jx.matmul_chain(x, stages, ranks.ws, residual=residual))

    def on_rank(shards):
        results = [op(*call) for call in jax.tree.map(lambda x: x[0], shards)]
        return jax.tree.map(lambda y: y[None], results)

    arrays = put([stacked(case) for case in cases], ranks.mesh, P("tp"))
    specs = {"in_specs": P("tp"), "out_specs": P("tp"), "check_vma": False}
    lowered = jax.jit(jax.shard_map(on_rank, mesh=ranks.mesh, **specs)).lower(arrays)
    found = lowered.as_text().count("@jax_ext_matmul_chain")
    assert found == (len(cases) if calls is None else calls), f"{found} calls of the kernel"
    results = jax.device_get(lowered.compile()(arrays))
    ranks.ws.check()
    return [
        [jax.tree.map(lambda y, rank=rank: y[rank], result) for rank in range(ranks.size)]
        for result in results
    ]


def assert_equal(got, want):
    """The same numbers in the same type. A sum's order decides the sign of a zero."""
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(got.astype(F32).reshape(want.shape), want.astype(F32))


def check(ranks, makers, *, compare=assert_equal, **options):
    """Compares with NumPy. `makers` maps a case's name to a function from `Draw` to `Call`."""
    cases = [on_each_rank(ranks.size, make, seed) for seed, make in enumerate(makers.values())]
    for name, case, results in zip(makers, cases, run(ranks, cases, **options), strict=True):
        try:
            jax.tree.map(compare, results, expected(case))
            for _, residual in results[1:]:
                jax.tree.map(assert_same_bits, residual, results[0][1])
        except AssertionError as error:
            raise AssertionError(f"in the case {name}: {error}") from None
