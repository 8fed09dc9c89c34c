"""A Llama-3-8B-shaped greedy step in plain JAX: under jax.jit, under jx.jit, and fused by hand.

    python -m benchmarks.step.jit_step --json jit.json
    JAX_NUM_CPU_DEVICES=4 python -m benchmarks.step.jit_step --tiny --serial --batch 1

docs/jit.md has the command for the split GPU.

Weights are random bf16. "stock" is the model under jax.jit. On the split GPU its lookup and its
argmax are psums, in place of XLA's all-gathers. "psum" is the same step in a shard_map, and
"by hand" that one with our ops after XLA's products. "products" fuses those too, as jx.jit does.
Where XLA's all-reduce cannot run, leave out "stock" and "psum".

"s to compile" is from the function to the executable. Unless --serial is given, the programs
compile side by side. Dispatch is the host's time for a call with 300 arguments, against jax.jit of
the same small program fused by hand.
"""

import argparse
import functools
import itertools
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from benchmarks.harness import is_split_gpu, microseconds, report, table
from benchmarks.step.decode_step import WAITING_KERNELS
from benchmarks.step.jit_step_models import TINY, Shape, arguments, jitted
from benchmarks.traces import keep_graphs_while_tracing, trace_each

RIVALS = ["products", "by hand", "psum", "stock"]


def filled(shapes, position):
    """Arrays made on the devices. Gains are near 1, and a matrix keeps the size of its input."""

    @functools.cache
    def maker(like):
        def make(seed):
            if like.dtype == jnp.int32:
                return jnp.arange(like.size).reshape(like.shape) + position
            noise = (jax.random.uniform(jax.random.key(seed), like.shape) - 0.5) * 12**0.5
            scale = like.shape[0] ** -0.5 if like.ndim < 3 else 1
            return ((like.ndim == 1) + scale * noise).astype(like.dtype)

        return jax.jit(make, out_shardings=like.sharding)

    seeds = itertools.count()
    return jax.tree.map(lambda like: maker(like)(next(seeds)), shapes)


def timed(function, *args):
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def dispatch_microseconds(ws, mesh, count=300, calls=200):
    """Of jax.jit and of jx.jit."""

    def plain(x, w, *others):
        return x @ w

    @jax.shard_map(mesh=mesh, in_specs=(P(None, "tp"), P("tp")), out_specs=P())
    def fused(x, w):
        return jx.all_reduce(x @ w, ws)

    specs = [NamedSharding(mesh, spec) for spec in [P(None, "tp"), *[P("tp")] * (count - 1)]]
    args = jax.device_put([np.ones((8, 8), np.float32) for _ in specs], specs)
    by_hand = jax.jit(lambda x, w, *others: fused(x, w), keep_unused=True)
    steps, samples = [by_hand, jx.jit(plain, ws, keep_unused=True)], []
    for _ in range(calls):
        samples.append([])
        for step in steps:
            result, seconds = timed(step, *args)
            result.block_until_ready()
            samples[-1].append(seconds * 1e6)
    return np.median(samples, axis=0).tolist()


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, choices=[2, 4, 8], default=jax.device_count())
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--context", type=int, default=256, help="tokens in each row's cache")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tiny", action="store_true", help="narrow layers, for CPU devices")
    parser.add_argument("--serial", action="store_true", help="compile one program at a time")
    parser.add_argument("--rivals", nargs="*", choices=RIVALS, default=RIVALS)
    parser.add_argument("--kernels", type=int, default=0, help="list this many of the slowest")
    parser.add_argument("--json", metavar="PATH")
    return parser.parse_args()


def main():
    keep_graphs_while_tracing()
    options = parse_arguments()
    mesh, shape = Mesh(jax.devices()[: options.ranks], ("tp",)), TINY if options.tiny else Shape()
    ws = jx.Workspace(mesh, "tp", timeout=10, transport="peer")
    shapes = {b: arguments(shape, mesh, options.layers, b, options.context) for b in options.batch}
    cases = list(itertools.product(options.batch, ["jx.jit", *options.rivals]))

    lowered = {}
    for batch, variant in cases:
        step = jitted(variant, ws, mesh, shapes[batch], can_gather=not is_split_gpu())
        lowered[batch, variant] = timed(step.lower, *shapes[batch])
    with ThreadPoolExecutor(1 if options.serial else len(cases)) as pool:
        compiled = dict(
            zip(cases, pool.map(lambda c: timed(lowered[c][0].compile), cases), strict=True)
        )
    weights = filled(shapes[options.batch[0]][0], 0)
    states = {batch: filled(shapes[batch][1], options.context - 1) for batch in options.batch}
    rows = {
        case: {
            "ranks": mesh.size,
            "batch": case[0],
            "variant": case[1],
            "s to lower": lowered[case][1],
            "s to compile": lowered[case][1] + compiled[case][1],
        }
        for case in cases
    }
    print(table(list(rows.values())), file=sys.stderr, flush=True)

    def run(batch, variant):
        states[batch] = compiled[batch, variant][0](weights, states[batch])
        return states[batch][1]

    def first_tokens(batch, variant):
        cache, _, position = states[batch]
        states[batch] = cache, filled(shapes[batch][1][1], 0), position
        return np.array(run(batch, variant))

    # The programs take turns, so that a drift in the card's clocks touches them all.
    runs, samples = {case: functools.partial(run, *case) for case in cases}, defaultdict(list)
    for case in cases * 3:
        samples[case].append(microseconds(runs[case], seconds=0.2) / 1e3)
        print(*case, f"{samples[case][-1]:.3f} ms", file=sys.stderr, flush=True)
    for case in cases:
        same = first_tokens(*case) == first_tokens(case[0], "jx.jit")
        rows[case]["ms a token"] = float(np.median(samples[case]))
        rows[case]["tokens as jx.jit's"] = f"{same.sum()}/{same.size}"
    ws.check()
    by_jax, by_jx = dispatch_microseconds(ws, mesh)
    print(f"Dispatch: jax.jit {by_jax:.1f} us, jx.jit {by_jx:.1f} us, ratio {by_jx / by_jax:.3f}")
    traces = trace_each(runs.values(), mesh.size, WAITING_KERNELS)
    for case, trace in zip(cases, traces, strict=True):
        rows[case] |= {"kernels": round(trace.total("launches")), "graphs": round(trace.graphs)}
        if options.kernels:
            print(*case, f"\n{table(trace.kernels[: options.kernels])}\n", flush=True)
    for (batch, _), row in rows.items():
        for name, column in (
            ("time / jx.jit's", "ms a token"),
            ("compile / jx.jit's", "s to compile"),
        ):
            row[name] = row[column] / rows[batch, "jx.jit"][column]
    title = f"Greedy step, {options.layers} layers of {shape}, context {options.context}"
    report(title, list(rows.values()), options.json)


if __name__ == "__main__":
    main()
