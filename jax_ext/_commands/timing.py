"""Times calls that take a few microseconds, which is far less than one dispatch."""

import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

Carry = TypeVar("Carry")

_SAMPLES = 5
_MAX_QUEUED = 8


def compile_all(lowered: Iterable[jax.stages.Lowered]) -> list[jax.stages.Compiled]:
    """Compiles on all cores, and keeps the order."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda program: program.compile(), lowered))


def chain(step: Callable[[Carry], Carry], carry: Carry, calls: int, *, unroll: int = 32) -> Carry:
    """Applies `step` `calls` times in a scan, each call fed by the last so that none is removed.

    On a GPU each turn of `unroll` calls is one CUDA graph. XLA makes none of under five kernels.
    """
    return jax.lax.scan(lambda c, _: (step(c), None), carry, length=calls, unroll=unroll)[0]


def microseconds(run: Callable[[], object], calls: int = 1, *, seconds: float = 0.05) -> float:
    """The median time of one call, where `run` dispatches `calls` of them and returns the results.

    After a warm-up, each sample queues several runs and waits once, which hides the dispatch.
    Sampling takes about `seconds`, or five runs if that is longer.
    """

    def sample(runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            results = run()
        jax.block_until_ready(results)
        return (time.perf_counter() - start) / runs

    sample(1)
    runs = max(1, min(_MAX_QUEUED, round(seconds / _SAMPLES / sample(1))))
    return statistics.median(sample(runs) for _ in range(_SAMPLES)) / calls * 1e6
