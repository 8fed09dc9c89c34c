"""merge_logits and merge_fragments beside a contiguous copy of the same bytes on the same devices.

    tests/split_gpu/split-gpu 4 python -m benchmarks.logits.merge

The bytes are those of each device's result. "share" is the copy's time over ours.
"""

import argparse
import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from benchmarks.harness import chain, microseconds, report

VOCAB = 128_256
CALLS = 256


def timed(mesh, step, carry, *arguments, specs):
    """The time of `step(carry, *arguments)`, and the carry that it leaves."""

    def loop(carry, *arguments):
        return chain(lambda carry: step(carry, *arguments), carry, CALLS, unroll=8)

    mapped = jax.shard_map(loop, mesh=mesh, in_specs=(P(), *specs), out_specs=P())
    program = jax.jit(mapped, donate_argnums=0, keep_unused=True)
    carry = jax.device_put(carry, NamedSharding(mesh, P()))
    arguments = jax.device_put(arguments, tuple(NamedSharding(mesh, spec) for spec in specs))

    def run():
        nonlocal carry
        carry = program(carry, *arguments)
        return carry

    return microseconds(run, CALLS), np.asarray(carry)


def copy(mesh, ws, logits):
    return timed(mesh, lambda x: jax.lax.optimization_barrier(-x), logits, specs=())[0], 0


def merge_logits(mesh, ws, logits):
    def step(_, shard):
        return jx.merge_logits(shard, ws)

    time, merged = timed(mesh, step, np.zeros_like(logits), logits, specs=[P(None, "tp")])
    return time, int(np.sum(merged != logits))


def merge_fragments(mesh, ws, logits):
    """One step of one beam for each request, into shuffled slots."""
    rows = np.arange(len(logits), dtype=np.int32)
    slots, offsets = np.random.default_rng(0).permutation(rows), rows % 2

    def step(history, fragment, slots, offsets):
        return jx.merge_fragments(history, [fragment], slots=slots, offsets=offsets).history

    history = np.zeros((len(logits), 1, 2, VOCAB), np.float32)
    time, history = timed(mesh, step, history, logits[:, None], slots, offsets, specs=[P()] * 3)
    return time, int(np.sum(history[slots, 0, offsets] != logits))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=jax.device_count())
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 32, 131], help="131 is 64 MiB")
    parser.add_argument("--json", metavar="PATH")
    options = parser.parse_args()

    mesh, table = Mesh(jax.devices()[: options.ranks], ("tp",)), []
    with jx.Workspace(mesh, "tp", timeout=5, transport="peer") as ws:
        for rows in options.rows:
            logits = np.random.default_rng(0).random((rows, VOCAB), np.float32)
            floor, _ = copy(mesh, ws, logits)
            for op in (merge_logits, merge_fragments):
                time, wrong = op(mesh, ws, logits)
                ws.check()
                row = {"op": op.__name__, "MiB": logits.nbytes / 2**20, "jax_ext": time}
                table.append(row | {"copy": floor, "share": floor / time, "wrong": wrong})
    report(f"Merging float32 logits, W={mesh.size}, microseconds", table, options.json)
    sys.exit(any(row["wrong"] for row in table))


if __name__ == "__main__":
    main()
