"""Times each family of ops beside plain JAX on this machine's devices."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tqdm import tqdm

import jax_ext as jx
from jax_ext._commands import one_shot_threshold, plain
from jax_ext._commands.ranks import AXIS, CACHE_SPEC, halves, on_ranks, put
from jax_ext._commands.report import is_split_gpu, report, table
from jax_ext._commands.timing import chain, microseconds

_HIDDEN, _VOCABULARY, _PAGE = 4096, 128256, (16, 8, 128)


class Sizes(NamedTuple):
    tokens: list[int]
    rows: list[int]
    pages: list[int]
    layers: int
    all_reduces: int  # In a chain of the smallest all-reduces.
    draws: int  # In a chain of samples.
    shots: list[int]  # The tokens at which one shot is timed against two.
    mlp: tuple[int, int]  # An MLP's hidden and inner sizes.
    mlps: int  # In a chain of MLPs.


_SHOTS = [1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128]
_GPU = Sizes(
    [1, 16, 128, 2048],
    [1, 32],
    [1, 256],
    layers=32,
    all_reduces=2048,
    draws=256,
    shots=_SHOTS,
    mlp=(_HIDDEN, 14336),
    mlps=64,
)
_CPU = Sizes(
    [1, 16],
    [1],
    [1, 16],
    layers=4,
    all_reduces=128,
    draws=2,
    shots=[1, 4, 8],
    mlp=(256, 1024),
    mlps=8,
)

# Times one contender: jax_ext if its argument is true, else plain JAX.
Case = Callable[[bool], float]


def _time_chain(
    mesh: Mesh, step: Any, carry: Any, constant: Any, spec: P, calls: int, unroll: int = 16
) -> float:
    """Of `step(carry, constant)`. The carry is replicated, and `spec` shards the constant."""

    def calls_in_a_row(carry: Any, constant: Any) -> Any:
        return chain(lambda carry: step(carry, constant), carry, calls, unroll=min(calls, unroll))

    program = on_ranks(calls_in_a_row, mesh, (P(), spec))
    inputs = put(carry, mesh, P()), put(constant, mesh, spec)
    return microseconds(lambda: program(*inputs), calls)


def _all_reduce(mesh: Mesh, ws: jx.Workspace, tokens: int, calls: int, ours: bool) -> float:
    def step(carry: tuple[Array, Array], weight: Array) -> Any:
        x, residual = carry
        if ours:
            return tuple(jx.all_reduce_norm(x, weight, ws, residual=residual))
        residual = lax.psum(x, AXIS) + residual
        return plain.rms_norm(residual, weight), residual

    x = np.random.default_rng(0).standard_normal((tokens, _HIDDEN)).astype(jnp.bfloat16)
    return _time_chain(mesh, step, (x, x), x[0], P(), calls)


def _mlp(mesh: Mesh, ws: jx.Workspace, tokens: int, ours: bool) -> float:
    """Calls go round four layers, whose weights are more than a GPU's cache holds."""
    (hidden, inner), layers = _sizes().mlp, 4

    def step(carry: tuple[Array, Any], weights: list[list[Array]]) -> Any:
        x, residual = carry
        weight = jnp.ones(hidden, x.dtype)
        for gate, up, down in weights:
            if ours:
                mlp = jx.Gated(jx.Weight(gate, contract=1), jx.Weight(up, contract=1))
                stages: Any = [mlp, jx.RowParallel(down, norm=jx.Norm(weight))]
                x, residual = jx.matmul_chain(x, stages, ws, residual=residual)
            else:
                residual += lax.psum((jax.nn.silu(x @ gate.T) * (x @ up.T)) @ down, AXIS)
                x = plain.rms_norm(residual, weight)
        return x, residual

    @functools.partial(jax.jit, out_shardings=NamedSharding(mesh, P(AXIS)))
    def matrix(seed: int) -> Array:
        shape = inner + -inner % (8 * mesh.size), hidden
        return jnp.divide(jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16), hidden**0.5)

    weights = [[matrix(3 * layer + i) for i in range(3)] for layer in range(layers)]
    x = np.random.default_rng(0).standard_normal((tokens, hidden)).astype(jnp.bfloat16)
    return _time_chain(mesh, step, (x, x), weights, P(AXIS), _sizes().mlps // layers, 1) / layers


def _sample(mesh: Mesh, ws: jx.Workspace, rows: int, top_p: float, calls: int, ours: bool) -> float:
    temperature = float(top_p < 1)

    def step(tokens: Array, logits: Array) -> Array:
        # The logits depend on the last call, as after a model step, so nothing leaves the loop.
        logits, key = logits + 1e-9 * tokens[:, None], jax.random.key(tokens[0])
        if ours:
            return jx.sample(logits, key, ws, temperature=temperature, top_p=top_p).token
        whole = lax.all_gather(logits, AXIS, axis=1, tiled=True)
        return plain.sample(whole, key, temperature, 0, top_p).astype(jnp.int32)

    shape = rows, _VOCABULARY // mesh.size * mesh.size
    logits = 3 * np.random.default_rng(0).standard_normal(shape, np.float32)
    return _time_chain(mesh, step, np.zeros(rows, np.int32), logits, P(None, AXIS), calls)


def _transfer(mesh: Mesh, pages: int, layers: int, ours: bool) -> float:
    """One request from one half of the devices to the other, from the host's first dispatch on."""
    meshes = halves(mesh)
    shardings = [NamedSharding(side, CACHE_SPEC) for side in meshes]
    shape = 2 * pages, _PAGE[0], -(-_PAGE[1] // meshes[0].size) * meshes[0].size, _PAGE[2]
    source, target = (
        [jnp.ones(shape, jnp.bfloat16, device=sharding) for _ in range(2 * layers)]
        for sharding in shardings
    )
    order = np.random.default_rng(0).permutation(2 * pages)[:pages].astype(np.int32)
    sources, targets = (put(order, side, P()) for side in meshes)
    gather = jax.jit(lambda cache, pages: [pool[pages] for pool in cache])

    @functools.partial(jax.jit, donate_argnums=0)
    def scatter(cache: list[Array], pages: Array, moved: list[Array]) -> list[Array]:
        return [pool.at[pages].set(some) for pool, some in zip(cache, moved, strict=True)]

    def by_copies() -> None:
        nonlocal target
        moved = jax.device_put(gather(source, sources), shardings[1])
        target = jax.block_until_ready(scatter(target, targets, moved))

    def by_link() -> None:
        nonlocal target
        sent = int(link.send(source, sources, request=0))
        target, received = link.recv(target, targets, request=0)
        if sent or int(received):
            raise RuntimeError(f"the KV link answered {sent} and {int(received)}")

    if not ours:
        return microseconds(by_copies)
    link = jx.KVLink(*map(jx.KVLayout, (source, target), meshes, (AXIS, AXIS)), capacity=pages)
    time = microseconds(by_link)
    link.close()
    return time


def _sizes() -> Sizes:
    return _CPU if jax.default_backend() == "cpu" else _GPU


def _report_threshold(mesh: Mesh) -> None:
    def time(ws: jx.Workspace, tokens: int) -> float:
        return _all_reduce(mesh, ws, tokens, _sizes().all_reduces // 2, ours=True)

    times = one_shot_threshold.measure(mesh, time, _sizes().shots, 2 * _HIDDEN)
    rows = [{"bytes": n, "one_shot_us": one, "two_shot_us": two} for n, (one, two) in times.items()]
    print(f"{table(rows)}\n\n{one_shot_threshold.advice(mesh.size, times)}")


def _cases(mesh: Mesh, ws: jx.Workspace) -> Iterator[tuple[str, str, Case, bool]]:
    """Each op, its size, its timer, and whether plain JAX needs a collective for it."""
    sizes, case = _sizes(), functools.partial
    for tokens in sizes.tokens:
        timer = case(
            _all_reduce, mesh, ws, tokens, sizes.all_reduces // (1 if tokens <= 16 else 16)
        )
        yield "all-reduce + residual + RMSNorm", f"{tokens} x {_HIDDEN} bf16", timer, True
    for tokens in sizes.tokens[:2]:
        size = "{} x {} x {} bf16".format(tokens, *sizes.mlp)
        yield "MLP + all-reduce + RMSNorm", size, case(_mlp, mesh, ws, tokens), True
    for name, top_p in ("greedy", 1.0), ("top-p 0.9", 0.9):
        for rows in sizes.rows:
            timer = case(_sample, mesh, ws, rows, top_p, sizes.draws)
            yield f"sample, {name}", f"{rows} x {_VOCABULARY} f32", timer, True
    for pages in sizes.pages if ws.transport == "peer" else []:
        size = f"{pages * _PAGE[0]} tokens, {sizes.layers} layers"
        yield "KV send + receive", size, case(_transfer, mesh, pages, sizes.layers), False


def run(mesh: Mesh, json: str | None) -> bool:
    rows = []
    with jx.Workspace(mesh, AXIS) as ws:
        cases = list(_cases(mesh, ws))
        for op, size, timer, collective in tqdm(cases, unit="case", leave=False, disable=None):
            ours = timer(True)
            ws.check()
            theirs = None if collective and is_split_gpu() and mesh.size > 1 else timer(False)
            times = {
                "jax_ext_us": ours,
                "plain_jax_us": theirs,
                "speedup": theirs and theirs / ours,
            }
            rows.append({"op": op, "size": size, **times})
        title = f"jax_ext beside plain JAX: {mesh.size} ranks, transport {ws.transport}"
    report(title, rows, json)
    if mesh.size > 2 and ws.transport == "peer":  # Two ranks always take one shot.
        _report_threshold(mesh)
    return True
