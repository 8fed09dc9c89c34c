"""Describes this machine's devices and links, and runs each family of ops against its reference."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from jax_ext._commands import machine
from jax_ext._commands.ranks import AXIS, CACHE_SPEC, halves, on_ranks, put

_TIMEOUT = 30.0
_LATE = "Stop other programs on these GPUs, and unset CUDA_LAUNCH_BLOCKING: ranks must run at once."
_WRONG = (
    "Find the pair with --ranks and CUDA_VISIBLE_DEVICES, and check the machine's IOMMU and PCIe "
    'ACS settings. Until then, use transport="xla".'
)


def _expect(name: str, got: Any, want: Any, tolerance: float = 0.0) -> None:
    """`got` may have a leading axis of ranks."""
    got, want = (np.asarray(array).astype(np.float64) for array in (got, want))
    if wrong := np.count_nonzero(~(abs(got - want) <= tolerance * abs(want))):
        count = f"{wrong} of {got.size} elements"
        raise ValueError(f"{name}: {count} differ from the reference. {_WRONG}")


def _all_reduce(mesh: Mesh, ws: jx.Workspace) -> None:
    def ops(module: Any, group: Any, x: Any, weight: Any, residual: Any) -> Any:
        normed, residual = module.all_reduce_norm(x, weight, group, residual=residual)
        return module.all_reduce(x, group), normed, residual

    # The references run on one device, since XLA's own collectives may be what is broken.
    ours = on_ranks(lambda x, *rest: ops(jx, ws, x[0], *rest), mesh, (P(AXIS), P(), P()))
    reference = jax.jit(lambda x, *rest: ops(jx.reference, (), x.sum(0), *rest))
    random = np.random.default_rng(0)
    for rows in 3, 160:  # One for each algorithm.
        shapes = (mesh.size, rows, 4096), (4096,), (rows, 4096)
        # Quarters this small add up exactly, in any order.
        inputs = [(random.integers(-8, 8, shape) / 4).astype(jnp.bfloat16) for shape in shapes]
        got, want = jax.device_get(ours(*inputs)), reference(*inputs)
        _expect("all_reduce", got[0], want[0])
        _expect("all_reduce_norm", got[1], want[1], tolerance=2**-7)
        _expect("the residual of all_reduce_norm", got[2], want[2])


def _picking(random: np.random.Generator, *shape: int) -> Any:
    """`[..., K, N]` weights whose columns each pick one row, so every sum is a small integer."""
    *experts, k, n = shape
    return (np.arange(k)[:, None] == random.integers(0, k, (*experts, 1, n))).astype(jnp.bfloat16)


def _matmuls(mesh: Mesh, ws: jx.Workspace) -> None:
    def layer(module: Any, group: Any, x: Any, out: Any, gate: Any, up: Any, down: Any) -> Any:
        mlp = jx.Gated(gate, up, activation="relu")
        return module.matmul_chain(x, [jx.RowParallel(out), mlp, jx.RowParallel(down)], group)[0]

    random, width, split = np.random.default_rng(0), 128 * mesh.size, P(None, AXIS)
    shapes = (width, 4096), (4096, width), (4096, width), (width, 4096)
    weights = [_picking(random, *shape) for shape in shapes]
    specs = split, P(AXIS), split, split, P(AXIS)
    ours = on_ranks(functools.partial(layer, jx, ws), mesh, specs)
    reference = jax.jit(functools.partial(layer, jx.reference, ()))
    for rows in 3, 64:  # One for each algorithm of the all-reduce.
        x = random.integers(-8, 8, (rows, width)).astype(jnp.bfloat16)
        _expect("matmul_chain", jax.device_get(ours(x, *weights)), reference(x, *weights))


def _experts(mesh: Mesh, ws: jx.Workspace) -> None:
    def layer(module: Any, group: Any, x: Any, ids: Any, *weights: Any) -> Any:
        stage = jx.Experts(*weights, ids=ids, gates=jnp.ones(ids.shape), activation="relu")
        return module.matmul_chain(x, [stage], group)[0]

    random, width, split = np.random.default_rng(0), 64 * mesh.size, P(None, None, AXIS)
    weights = [_picking(random, 8, *shape) for shape in [(1024, width)] * 2 + [(width, 1024)]]
    specs = P(), P(), split, split, P(None, AXIS)
    ours = on_ranks(functools.partial(layer, jx, ws), mesh, specs)
    reference = jax.jit(functools.partial(layer, jx.reference, ()))
    for rows in 3, 96:  # The smallest tile of rows, and the largest.
        x = random.integers(-8, 8, (rows, 1024)).astype(jnp.bfloat16)
        inputs = x, random.integers(-1, 8, (rows, 2), np.int32), *weights
        _expect("the Experts stage", jax.device_get(ours(*inputs)), reference(*inputs))


def _logits(mesh: Mesh, ws: jx.Workspace) -> None:
    def ops(module: Any, group: Any, logits: Any) -> Any:
        settings = {
            "temperature": jnp.array([0, 1, 0.8, 1.2]),
            "top_p": jnp.array([1, 1, 0.9, 0.5]),
        }
        drawn = module.sample(logits, jax.random.key(0), group, **settings)
        return module.merge_logits(logits, group), drawn, module.top_k(logits, 8, group).ids

    logits = 3 * np.random.default_rng(0).standard_normal((4, 1000 * mesh.size), np.float32)
    ours = on_ranks(lambda logits: ops(jx, ws, logits), mesh, P(None, AXIS))
    merged, drawn, ids = jax.device_get(ours(logits))
    _, want, want_ids = jax.jit(lambda logits: ops(jx.reference, (), logits))(logits)
    _expect("merge_logits", merged, logits)
    _expect("sample", drawn.token, want.token)
    _expect("the log-probability of sample", drawn.logprob, want.logprob, tolerance=1e-4)
    _expect("top_k", ids, want_ids)


def _kv(mesh: Mesh, ws: jx.Workspace) -> None:
    meshes, sent, received = halves(mesh), np.array([5, 0, 3]), np.array([2, 7, 1])
    shape = 8, 16, 2 * meshes[0].size, 64
    pool, want = np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8)
    source, target = put(pool, meshes[0], CACHE_SPEC), put(want.copy(), meshes[1], CACHE_SPEC)
    layouts = jx.KVLayout(source, meshes[0], AXIS), jx.KVLayout(target, meshes[1], AXIS)
    link = jx.KVLink(*layouts, capacity=len(sent), timeout=_TIMEOUT)
    _expect("the status of send", link.send(source, sent, request=1), jx.Status.OK)
    target, status = link.recv(target, received, request=1)
    _expect("the status of recv", status, jx.Status.OK)
    link.close()
    want[received] = pool[sent]
    _expect("the target's pages", target, want)


_FAMILIES: dict[str, Callable[[Mesh, jx.Workspace], None]] = {
    "all-reduce": _all_reduce,
    "matmuls": _matmuls,
    "experts": _experts,
    "logits": _logits,
    "KV transfer": _kv,
}


def run(mesh: Mesh) -> bool:
    problems = machine.describe(list(mesh.devices))
    for problem in problems:
        machine.say("FAILED", problem)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "this KVLink is not promised")  # That has been said.
        return _run_families(mesh) and not problems


def _run_families(mesh: Mesh) -> bool:
    """With our kernels even where they are not promised, which is what transport="peer" gets."""
    passed = True
    with jx.Workspace(mesh, AXIS, timeout=_TIMEOUT, transport="peer") as ws:
        machine.say("transport", f"{ws.transport}, {ws.size} ranks")
        for name, family in _FAMILIES.items():
            try:
                try:
                    family(mesh, ws)
                finally:
                    ws.check()  # A failed call explains wrong numbers, so its error comes first.
                verdict = "ok"
            except jx.CollectiveError as error:
                passed, verdict = False, f"FAILED: {error} {_LATE}"
            except (RuntimeError, ValueError) as error:
                passed, verdict = False, f"FAILED: {error}"
            if verdict != "ok":
                ws.reset()
            machine.say(name, verdict)
    return passed
