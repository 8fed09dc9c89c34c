"""A row-parallel product, its all-reduce, residual and RMSNorm in bf16, on weights not in cache.

    python -m benchmarks.matmul.matmul --json matmul.json
    tests/split_gpu/split-gpu 4 python -m benchmarks.matmul.matmul --shapes 4096x4096 --tokens 1 16

"fused" is matmul_all_reduce_norm. "apart" is XLA's product and all_reduce_norm, and "flashinfer" is
XLA's product and the faster of FlashInfer's two kernels. A shape is the whole K by the columns.
"reading %" is the time that the weights take at the rate of a long sum, as a share of the call's.
--always takes the fused kernel even where it is thought slower, to test that choice.
"""

import argparse
import functools
import statistics
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from benchmarks.all_reduce.contenders import CONTENDERS, Shape, supports
from benchmarks.harness import chain, compile_all, microseconds, report, table
from jax_ext._all_reduce import product

# Attention's and the MLP's last products, of Llama-3-8B and of Llama-3-70B.
SHAPES = ["4096x4096", "14336x4096", "8192x8192", "28672x8192"]
SPECS = P(None, "tp"), P("tp"), P(), P()
FLASHINFER = ["flashinfer_one_shot", "flashinfer_two_shot"]
# A chain goes round weights of ten times a GPU's cache, and a run reads these so many times.
WEIGHT_BYTES, LAPS = 512 << 20, 12


@functools.cache
def maker(mesh, shape, spec):
    """Sixteen values a power of two apart, whose products have exact sums in float32."""

    def make(seed, step):
        values = jax.random.randint(jax.random.key(seed), shape, -8, 8) + 0.5
        return (values * step).astype(jnp.bfloat16)

    return jax.jit(make, out_shardings=NamedSharding(mesh, spec))


@functools.cache
def weights(mesh, depth, columns):
    count = min(max(2, WEIGHT_BYTES // (2 * depth * columns)), 128)
    return [maker(mesh, (depth, columns), P("tp"))(i, 2.0**-8) for i in range(count)]


def inputs(mesh, tokens, depth, columns):
    """x, the weights, the residual and the gain."""
    x = maker(mesh, (tokens, depth), SPECS[0])(-1, 0.25)
    residual, gain = (
        maker(mesh, shape, P())(-2, 0.25) for shape in [(tokens, columns), (columns,)]
    )
    return x, weights(mesh, depth, columns), residual, gain


def contenders(ws, names, shapes):
    """By name: (x, w, residual, gain) -> (normed, residual)."""

    def fused(x, w, residual, gain):
        return tuple(jx.matmul_all_reduce_norm(x, w, gain, ws, residual=residual))

    def after_product(name):
        call = CONTENDERS[name](ws, shapes).call

        def pair(x, w, residual, gain):
            out = call(x @ w, residual, gain)
            return out["normed"], out["residual"]

        return pair

    calls = {"fused": fused, "apart": after_product("jax_ext")}
    return calls | {name: after_product(name) for name in FLASHINFER if "flashinfer" in names}


def lower(mesh, call, arguments):
    """A program that gives the residual after all its calls."""
    call = jax.jit(call)

    def on_rank(x, layers, residual, gain):
        def lap(results):
            for w in layers:  # The barrier makes each product wait for the call before it.
                later, (_, residual) = lax.optimization_barrier((x, results))
                results = call(later, w, residual, gain)
            return results

        return chain(lap, (residual, residual), LAPS, unroll=max(1, 16 // len(layers)))[1]

    mapped = jax.shard_map(on_rank, mesh=mesh, in_specs=SPECS, out_specs=P(), check_vma=False)
    return jax.jit(mapped).lower(*arguments)


def reader(mesh):
    """A function that gives the bytes that all ranks together read in a microsecond."""
    rows = jnp.ones((WEIGHT_BYTES // 4096, 4096), device=NamedSharding(mesh, P("tp")))
    total = jax.jit(lambda rows: rows.sum(1)).lower(rows).compile()
    return lambda: rows.nbytes / microseconds(lambda: total(rows))


def summary(rows):
    for shape in dict.fromkeys(row["shape"] for row in rows):
        own = [row for row in rows if row["shape"] == shape]
        for rival in (name for name in ("apart", "flashinfer") if f"{name} us" in own[0]):
            ratios = [row[f"{rival} us"] / row["fused us"] for row in own]
            mean = {"geometric mean": statistics.geometric_mean(ratios)}
            yield {"shape": shape, "fused against": rival} | mean | {"worst": min(ratios)}


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=jax.device_count())
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 8, 16])
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="KxN")
    parser.add_argument("--rivals", nargs="*", choices=["flashinfer"], default=["flashinfer"])
    parser.add_argument("--always", action="store_true")
    parser.add_argument("--json", metavar="PATH")
    return parser.parse_args()


def main():
    options = parse_arguments()
    if options.always:
        product._is_faster = lambda depth, columns: True
    mesh = Mesh(jax.devices()[: options.ranks], ("tp",))
    sizes = [(t, *map(int, shape.split("x"))) for shape in options.shapes for t in options.tokens]
    shapes = {size: Shape(mesh.size, size[0], size[2]) for size in sizes}
    with jx.Workspace(mesh, "tp", timeout=10, transport="peer") as ws:
        calls = contenders(ws, options.rivals, list(shapes.values()))
        arguments = {size: inputs(mesh, *size) for size in sizes}
        cases = [(size, name) for size in sizes for name in calls if supports(name, shapes[size])]
        programs = compile_all(lower(mesh, calls[name], arguments[size]) for size, name in cases)
        rate, times, results = reader(mesh)(), {}, {}
        for (size, name), program in zip(cases, programs, strict=True):
            run = functools.partial(program, *arguments[size])
            results[size, name] = np.asarray(run())
            times[size, name] = microseconds(run, LAPS * len(arguments[size][1]), seconds=0.06)
            ws.check()
            print(*size, name, f"{times[size, name]:.2f} us", file=sys.stderr, flush=True)

    rows = []
    for size in sizes:
        tokens, depth, columns = size
        us = {name: times[size, name] for name in ("fused", "apart")}
        if theirs := [times[size, name] for name in FLASHINFER if (size, name) in times]:
            us["flashinfer"] = min(theirs)
        row = {"ranks": mesh.size, "shape": f"{depth}x{columns}", "tokens": tokens}
        for name, time in us.items():
            row |= {f"{name} us": time, f"{name} reading %": 200 * depth * columns / rate / time}
        rows.append(row | {"wrong": int((results[size, "fused"] != results[size, "apart"]).sum())})
    report(
        f"Product, all-reduce and norm, bf16. A sum reads {rate / 1e3:.0f} GB/s", rows, options.json
    )
    print(table(list(summary(rows))))
    sys.exit(any(row["wrong"] for row in rows))


if __name__ == "__main__":
    main()
