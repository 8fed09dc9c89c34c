"""All-reduce + residual + RMSNorm in bf16: jax_ext beside FlashInfer, a bare kernel and lax.psum.

    python -m benchmarks.all_reduce.norm --json all_reduce.json         # on all GPUs
    tests/split_gpu/split-gpu 4 python -m benchmarks.all_reduce.norm    # on one GPU
    JAX_NUM_CPU_DEVICES=2 python -m benchmarks.all_reduce.norm          # 4 KiB on CPU devices

"jax_ext_fp8" adds per-row fp8. The "_sum" contenders are the all-reduce alone. "psum" is stock JAX.
On the split GPU it needs benchmarks/xla_kernels/with-xla-kernels in front of `python`.
"""

import argparse
import faulthandler
import functools
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from benchmarks.all_reduce.contenders import CONTENDERS, Shape, supports
from benchmarks.harness import chain, compile_all, microseconds, plain, report, table
from benchmarks.traces import keep_graphs_while_tracing, trace_each

HANG_SECONDS = 15
FLASHINFER = ["flashinfer_one_shot", "flashinfer_two_shot"]


def problem(shape):
    """One rank's inputs, and the right results. Every sum is exact in bf16, in any order."""

    def noise(seed, *dims):
        bits = jnp.arange(np.prod(dims), dtype=jnp.uint32).reshape(dims) + jnp.uint32(seed) * 40503
        for _ in range(2):
            bits = (bits ^ bits >> 15) * jnp.uint32(0x2C1B3C6D)
        return ((bits >> 28).astype(jnp.float32) - 8) / 4

    dims = shape.tokens, shape.hidden
    x, residual = noise(jax.lax.axis_index("tp"), *dims), noise(100, *dims)
    weight = noise(101, shape.hidden) + 0.125
    total = sum(noise(rank, *dims) for rank in range(shape.ranks))
    h = total + residual
    want = {"sum": total, "residual": h, "normed": plain.rms_norm(h, weight)}
    return jax.tree.map(lambda a: a.astype(jnp.bfloat16), ((x, residual, weight), want))


def count_wrong(got, want):
    """Sums must be exact, the norm within one unit in the last place, fp8 within its rounding."""
    wrong = sum(jnp.sum(got[name] != want[name]) for name in ("sum", "residual") if name in got)
    normed = want["normed"].astype(jnp.float32)
    if "normed" in got:
        wrong += jnp.sum(~(abs(got["normed"] - normed) <= abs(normed) * 2**-7))
    if "fp8" in got:
        values, scales = got["fp8"]
        allowed = abs(normed) * (2**-4 + 2**-7) + scales * 2**-10
        wrong += jnp.sum(~(abs(values.astype(jnp.float32) * scales - normed) <= allowed))
    return wrong[None]


def chain_length(shape):
    """A power of two that makes one run last about 8 ms, against which dispatch is negligible."""
    bytes_per_us = 5e2 if jax.default_backend() == "cpu" else 4e5
    guess_us = 3 + shape.ranks * shape.nbytes / bytes_per_us
    return int(np.clip(2 ** round(np.log2(7000 / guess_us)), 8, 2048))


def chained(call, calls):
    def step(inputs):
        out = call(*inputs)
        x, residual, weight = inputs
        return out.get("normed", out.get("sum", x)), out.get("residual", residual), weight

    return lambda inputs: chain(step, inputs, calls, unroll=min(calls, 64))


def build(mesh, contenders, shapes):
    """For each (name, shape), four programs: make inputs, call once, count wrong, call often."""

    def lower(function, *arguments, **options):
        mapped = jax.shard_map(
            function, mesh=mesh, in_specs=P("tp"), out_specs=P("tp"), check_vma=False
        )
        sharding = jax.NamedSharding(mesh, P("tp"))
        return jax.jit(mapped, in_shardings=sharding, out_shardings=sharding, **options).lower(
            *jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), arguments)
        )

    cases = {}
    for shape in shapes:
        make, counters = lower(lambda shape=shape: problem(shape)), {}
        inputs, want = make.out_info
        for name, (call, _) in contenders.items():
            if supports(name, shape):
                once = lower(call, *inputs)
                parts = tuple(once.out_info)
                if parts not in counters:
                    counters[parts] = lower(count_wrong, once.out_info, want)
                often = lower(chained(call, chain_length(shape)), inputs, donate_argnums=0)
                cases[name, shape] = make, once, counters[parts], often
    distinct = {id(program): program for case in cases.values() for program in case}
    compiled = dict(zip(distinct, compile_all(distinct.values()), strict=True))
    return {key: [compiled[id(program)] for program in case] for key, case in cases.items()}


def measure(shape, make, once, count, often):
    # Each program ends on every rank before the next is loaded.
    inputs, want = jax.block_until_ready(make())
    wrong = int(np.asarray(count(jax.block_until_ready(once(*inputs)), want)).sum())

    def run():
        nonlocal inputs
        inputs = often(inputs)
        return inputs

    return microseconds(run, chain_length(shape), seconds=0.12), wrong


def kernel_microseconds(cases, ranks):
    """The time of one call's kernels alone, without the host or the gaps between them."""
    runs = [
        functools.partial(often, jax.block_until_ready(make())[0])
        for make, _, _, often in cases.values()
    ]
    for (_, shape), trace in zip(cases, trace_each(runs, ranks, waiting=""), strict=True):
        yield trace.total("us") / chain_length(shape)


def summary(rows):
    """How many times faster one contender is than the best of some others, over a token range."""
    times = {(row["contender"], row["tokens"], row["hidden"]): row["us"] for row in rows}
    for name, rivals, low, high in [
        ("jax_ext", FLASHINFER, 1, 16),
        ("jax_ext", FLASHINFER, 128, 8192),
        ("jax_ext", ["spike"], 1, 16),
        ("jax_ext", ["psum"], 1, 16),
        ("jax_ext", ["psum"], 128, 8192),
        ("jax_ext_fp8", ["jax_ext"], 1, 8192),
        ("jax_ext_sum", ["psum_sum"], 1, 8192),
    ]:
        ratios = []
        for (contender, tokens, hidden), us in times.items():
            theirs = [times[key] for rival in rivals if (key := (rival, tokens, hidden)) in times]
            if contender == name and low <= tokens <= high and theirs:
                ratios.append(min(theirs) / us)
        if ratios:
            yield {
                "speed of": name,
                "against": " or ".join(rivals),
                "tokens": f"{low} to {high}",
                "geometric mean": statistics.geometric_mean(ratios),
                "worst": min(ratios),
                "best": max(ratios),
            }


def parse_arguments():
    tokens, hidden = [1, 8, 16, 128, 1024, 8192], [4096, 7168, 8192]
    contenders = ["jax_ext", "jax_ext_fp8", "psum", "spike", *FLASHINFER]
    if jax.default_backend() == "cpu":
        tokens, hidden, contenders = [1], [2048], ["jax_ext", "psum", "jax_ext_sum", "psum_sum"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=jax.device_count())
    parser.add_argument("--tokens", type=int, nargs="+", default=tokens)
    parser.add_argument("--hidden", type=int, nargs="+", default=hidden)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=contenders)
    parser.add_argument("--one-shot-bytes", type=int, help="the threshold, if not the default")
    parser.add_argument("--trace", action="store_true", help="also give the kernels' own time")
    parser.add_argument("--json", metavar="PATH")
    return parser.parse_args()


def main():
    keep_graphs_while_tracing()
    options, start = parse_arguments(), time.perf_counter()
    mesh = Mesh(jax.devices()[: options.ranks], ("tp",))
    shapes = [Shape(mesh.size, t, h) for t in options.tokens for h in options.hidden]
    names = [n for n in CONTENDERS if n in options.contenders]
    names = [n for n in names if any(supports(n, shape) for shape in shapes)]
    rows = []
    with jx.Workspace(
        mesh,
        "tp",
        timeout=HANG_SECONDS / 3,
        transport="peer",
        one_shot_bytes=options.one_shot_bytes,
    ) as ws:
        contenders = {name: CONTENDERS[name](ws, shapes) for name in names}
        cases = build(mesh, contenders, shapes)
        cases = dict(sorted(cases.items(), key=lambda item: names.index(item[0][0])))
        for name, shape in cases:
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            us, wrong = measure(shape, *cases[name, shape])
            faulthandler.cancel_dump_traceback_later()
            ws.check()
            link_bytes = contenders[name].link_bytes(shape)
            figures = {"us": us, "link_bytes": link_bytes, "wrong": wrong}
            rows.append(shape._asdict() | {"contender": name} | figures)
            progress = f"{time.perf_counter() - start:.1f}s {name} {shape.tokens}x{shape.hidden}"
            print(f"{progress} {us:.2f} us, {wrong} wrong", file=sys.stderr, flush=True)
        if options.trace:
            for row, us in zip(rows, kernel_microseconds(cases, mesh.size), strict=True):
                row["kernel us"] = us
            ws.check()
    rows.sort(key=lambda row: (row["tokens"], row["hidden"]))
    report("All-reduce + residual + RMSNorm, bf16", rows, options.json)
    print(table(list(summary(rows))))
    sys.exit(any(row["wrong"] for row in rows))


if __name__ == "__main__":
    main()
