"""Runs many mixed calls with exactly known results, with ranks delayed at random."""

import ctypes
import functools
import gc
import math
import os
import resource
import signal
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from tqdm import tqdm

import jax_ext as jx
from jax_ext._commands import soak_calls
from jax_ext._commands.ranks import AXIS, CACHE_SPEC, halves, on_ranks, put
from jax_ext._commands.report import hardware
from jax_ext._commands.timing import compile_all

_TIMEOUT = 30.0
_DTYPES = ["float32", "bfloat16", "float16"]
_OPS = soak_calls.SUMS + soak_calls.OTHERS
_WORKSPACE_BYTES = 64 << 20
# Allocators round up and keep spare blocks, so host memory moves a little without any leak.
_HOST_SLACK = 32 << 20
_M_TRIM_THRESHOLD = -1  # Of <malloc.h>.


class Mix(NamedTuple):
    """What one program's calls are drawn from, and how often they repeat."""

    rows: list[int]
    widths: list[int]
    rounds: int  # In a burst, during which a GPU's host does not wait for it.
    bursts: int  # In a run.


def _mixes(shrink: int) -> list[Mix]:
    """In turn, so that messages shrink and grow. The last is too large to go in one piece."""
    small = Mix([1, 2, 3, 8, 16], [1, 7, 576, 2880, 4096, 4097], rounds=8, bursts=32)
    medium = Mix([1, 33, 128 // shrink + 1], [576, 4097, 7168], rounds=1, bursts=16)
    large = Mix([3, 512 // shrink + 1, 2048 // shrink], [4096], rounds=1, bursts=1)
    return [small, medium, small, large]


class Call(NamedTuple):
    op: soak_calls.Call
    shape: soak_calls.Shape
    dtype: str

    def __str__(self) -> str:
        return f"{self.op.__name__} on {self.dtype}{list(self.shape)}"


def _draw(mix: Mix, random: np.random.Generator) -> list[Call]:
    calls = []
    for index in random.permutation(len(_OPS)):
        rows, width = int(random.choice(mix.rows)), int(random.choice(mix.widths))
        rows = rows if _OPS[index] in soak_calls.SUMS else min(rows, 64)
        calls.append(Call(_OPS[index], (rows, width), random.choice(_DTYPES).item()))
    return calls


def _delayed(stamp: Array) -> Array:
    """`stamp`, after a wait that this rank has in one burst of four."""
    luck = soak_calls.scramble(soak_calls.scramble(stamp) + lax.axis_index(AXIS).astype(jnp.uint32))
    spins = 1 << (12 if jax.default_backend() == "cpu" else 0)  # A GPU's turn takes microseconds.
    turns = jnp.where(luck >> 30 == 0, (luck >> 8) % 16 * spins, 0).astype(jnp.int32)
    odd = lax.fori_loop(0, turns, lambda _, bits: soak_calls.scramble(bits) | 1, luck | 1)
    return jnp.asarray(stamp * (odd & 1))


def _bursts(ws: jx.Workspace, calls: list[Call], rounds: int, first: Array, count: Array) -> Array:
    """How many elements each of the calls got wrong over `count` bursts, and last the guards.

    XLA lays out a program's buffers by size, so guards of the calls' own sizes lie among theirs.
    Each burst adds one to them, which keeps them in memory and keeps any damage.
    """

    def one_round(wrong: Array, stamp: Array) -> tuple[Array, None]:
        found = [op(ws, stamp + i, shape, dtype) for i, (op, shape, dtype) in enumerate(calls)]
        return wrong + jnp.minimum(jnp.stack(found), 1 << 20), None

    def one_burst(index: Array, state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        wrong, guards = state
        stamp = _delayed(first + index.astype(jnp.uint32) * rounds * len(calls))
        wrong, _ = lax.scan(one_round, wrong, stamp + len(calls) * lax.iota(jnp.uint32, rounds))
        return wrong, [guard + 1 for guard in guards]

    sizes = sorted({math.prod(shape) * jnp.dtype(dtype).itemsize for _, shape, dtype in calls})
    start = jnp.zeros(len(calls), jnp.int32), [jnp.zeros(size, jnp.uint8) for size in sizes]
    wrong, guards = lax.fori_loop(0, count, one_burst, start)
    return jnp.append(wrong, sum(jnp.sum(guard != count.astype(jnp.uint8)) for guard in guards))


class _Pages:
    """Moves random pages between two pools. Every page that is not listed is a guard."""

    def __init__(self, mesh: Mesh, random: np.random.Generator) -> None:
        self.random, meshes = random, halves(mesh)
        self.sent, self.want = random.integers(0, 256, (2, 24, 16, meshes[0].size, 72), np.uint8)
        self.source = put(self.sent, meshes[0], CACHE_SPEC)
        self.target = put(self.want.copy(), meshes[1], CACHE_SPEC)
        layouts = map(jx.KVLayout, (self.source, self.target), meshes, (AXIS, AXIS))
        self.link = jx.KVLink(*layouts, capacity=8, timeout=_TIMEOUT)

    def move(self, request: int) -> int:
        """One send and one receive. Returns how many statuses and bytes are wrong."""
        listed = np.arange(8) <= self.random.integers(8)
        sources, targets = (np.where(listed, self.random.permutation(24)[:8], -1) for _ in "st")
        wrong = int(int(self.link.send(self.source, sources, request=request)) != jx.Status.OK)
        self.target, status = self.link.recv(self.target, targets, request=request)
        self.want[targets[listed]] = self.sent[sources[listed]]
        wrong += int(status) != jx.Status.OK
        return wrong + int(np.count_nonzero(np.array(self.target) != self.want))


def _usage(mesh: Mesh) -> dict[str, int]:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    on_devices = [(device.memory_stats() or {}).get("bytes_in_use", 0) for device in mesh.devices]
    return {
        "bytes on devices": sum(on_devices),
        "bytes on the host": resident_pages * resource.getpagesize(),
        "file descriptors": len(os.listdir("/proc/self/fd")),
    }


def _on_interrupt() -> threading.Event:
    """Set by the first Ctrl-C. A second one ends the process."""
    event = threading.Event()

    def handle(*_: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    signal.signal(signal.SIGINT, handle)
    return event


def run(mesh: Mesh, calls: int, seed: int) -> bool:
    # By default each thread's heap keeps tens of MiB that were freed, which would look like a leak.
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 17)
    random = np.random.default_rng(seed)
    print(f"soaking {mesh.size} ranks of {hardware()}, seed {seed}", flush=True)
    shrink = 8 if jax.default_backend() == "cpu" else 1
    mixes, nbytes = _mixes(shrink), _WORKSPACE_BYTES // shrink
    with jx.Workspace(mesh, AXIS, nbytes=nbytes, timeout=_TIMEOUT, transport="peer") as ws:
        plans = [_draw(mix, random) for mix in mixes]
        programs = compile_all(
            on_ranks(functools.partial(_bursts, ws, plan, mix.rounds), mesh, P()).lower(
                np.uint32(0), np.int32(0)
            )
            for mix, plan in zip(mixes, plans, strict=True)
        )
        pages = _Pages(mesh, random)
        faults: dict[str, int] = {}
        done = 0

        def turn(most_bursts: int) -> None:
            nonlocal done
            for mix, plan, program in zip(mixes, plans, programs, strict=True):
                bursts = min(mix.bursts, most_bursts)
                wrong: Any = np.asarray(program(np.uint32(done % 2**32), np.int32(bursts))).sum(0)
                ws.check()
                done += bursts * mix.rounds * len(plan) + 2
                counts = [*wrong, pages.move(done % 99)]
                for name, count in zip([*plan, "guard bytes", "KV"], counts, strict=True):
                    if count:
                        faults[str(name)] = faults.get(str(name), 0) + int(count)

        for _ in range(2):  # Loads every program, and fills the allocators' pools.
            turn(1)
        before, start, interrupted = _usage(mesh), time.perf_counter(), _on_interrupt()
        with tqdm(total=calls, unit="call", unit_scale=True, leave=False, disable=None) as bar:
            while done < calls and not faults and not interrupted.is_set():
                turn(1 + (calls - done) // (len(_OPS) * sum(mix.rounds for mix in mixes)))
                bar.update(min(done, calls) - bar.n)
        growth = {name: now - before[name] for name, now in _usage(mesh).items()}
        pages.link.close()

    print(f"{done} calls in {time.perf_counter() - start:.1f} s: {sum(faults.values())} wrong")
    for name, count in faults.items():
        print(f"  {count} wrong in {name}")
    print("growth: " + ", ".join(f"{count} {name}" for name, count in growth.items()))
    growth["bytes on the host"] -= _HOST_SLACK
    passed = not faults and max(growth.values()) <= 0
    print("ok" if passed else "FAILED")
    return passed
