"""A whole decode step of a Llama-3-8B-shaped model, with random bf16 weights and top-p sampling.

    python -m benchmarks.step.decode_step --json decode.json
    tests/split_gpu/split-gpu 4 benchmarks/xla_kernels/with-xla-kernels \\
        python -m benchmarks.step.decode_step --kernels 12

"stock" is JAX alone: lax.psum, a plain norm, a gather and a plain sampler. "fused" has
all_reduce_norm and sample, and "our norm" and "our sampler" have one each. "unfused" is "stock"
with all_reduce and merge_logits as its collectives, for where XLA's do not run.
Each is timed with one dispatch a token, and in a loop on the devices, which leaves the host out.
"""

import argparse
import functools
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from benchmarks.harness import (
    chain,
    compile_all,
    is_split_gpu,
    microseconds,
    plain,
    psum_limit,
    report,
    table,
)
from benchmarks.traces import keep_graphs_while_tracing, trace_each
from jax_ext.examples._checkpoint import Config
from jax_ext.examples._engine import CACHE_SPEC, page_table
from jax_ext.examples._model import PAGE_SIZE, Pool, forward
from jax_ext.examples._weights import Layer, Weights, spec_of

LLAMA_3_8B = Config(32, 4096, 14336, 32, 8, 128, 128256, rope_theta=5e5, tied_embeddings=False)
TEMPERATURE, TOP_P = 1.0, 0.9
# What reduces and normalises, and what samples.
VARIANTS = {
    "fused": ("all_reduce_norm", "sample"),
    "our norm": ("all_reduce_norm", "gather"),
    "our sampler": ("psum", "sample"),
    "stock": ("psum", "gather"),
    "unfused": ("all_reduce", "merge_logits"),
}
WAITING_KERNELS = "(?i)jx::|all.?reduce|all.?gather|psum"
LOGITS_SPEC = P(None, "tp")


def random_model(c, mesh, layers, pages):
    """Weights and cache, made on the devices. Logits have a standard deviation of about 3."""
    scale = c.hidden**-0.5
    seeds = iter(range(1 << 30))

    @functools.cache
    def maker(shape, spec):
        def make(seed, mean, deviation):
            noise = jax.random.uniform(jax.random.key(seed), shape) - 0.5
            return (mean + deviation * 12**0.5 * noise).astype(jnp.bfloat16)

        return jax.jit(make, out_shardings=NamedSharding(mesh, spec))

    def array(*shape, mean=0.0, deviation=scale, spec=None):
        spec = spec or spec_of(jax.ShapeDtypeStruct(shape, jnp.bfloat16))
        return maker(shape, spec)(next(seeds), mean, deviation)

    def layer():
        return Layer(
            array(c.hidden, mean=1.0),
            array((c.heads + 2 * c.kv_heads) * c.head_dim, c.hidden),
            array(c.heads * c.head_dim, c.hidden),
            array(c.hidden, mean=1.0),
            array(c.intermediate * 2, c.hidden),
            array(c.intermediate, c.hidden),
        )

    weights = Weights(
        array(c.vocab_size, c.hidden, deviation=1.0),
        [layer() for _ in range(layers)],
        array(c.hidden, mean=1.0),
        array(c.vocab_size, c.hidden, deviation=3 * scale),
    )
    pool = functools.partial(array, pages, PAGE_SIZE, c.kv_heads, c.head_dim, spec=CACHE_SPEC)
    return weights, [Pool(pool(deviation=1.0), pool(deviation=1.0)) for _ in range(layers)]


def gather(logits):
    """XLA's own kernels only add, so the split GPU sums slices among zeros, 2 MiB at a time."""
    if not is_split_gpu():
        return lax.all_gather(logits, "tp", axis=1, tiled=True)
    (rows, width), ranks = logits.shape, lax.axis_size("tp")

    def among_zeros(some):
        wide = jnp.zeros((len(some), ranks, 1 << (width - 1).bit_length()), some.dtype)
        wide = lax.dynamic_update_slice(wide, some[:, None], (0, lax.axis_index("tp"), 0))
        return lax.psum(wide.reshape(len(some), -1), "tp").reshape(wide.shape)[..., :width]

    pieces = logits.reshape(-1, np.gcd(rows, 8), width)
    whole = among_zeros(logits) if len(pieces) == 1 else lax.map(among_zeros, pieces)
    return whole.reshape(rows, -1)


def step(variant, config, ws, weights, positions, table, state):
    cache, tokens, count, _ = state
    reducer, sampler = VARIANTS[variant]

    def reduce_norm(x, weight, residual):
        if reducer == "all_reduce_norm":
            return jx.all_reduce_norm(x, weight, ws, residual=residual, eps=config.eps)
        residual += lax.psum(x, "tp") if reducer == "psum" else jx.all_reduce(x, ws)
        return plain.rms_norm(residual, weight, config.eps), residual

    logits, cache = forward(config, reduce_norm, weights, cache, tokens[:, None], positions, table)
    key = jax.random.key(count)
    if sampler == "sample":
        tokens = jx.sample(logits, key, ws, temperature=TEMPERATURE, top_p=TOP_P).token
    else:
        whole = gather(logits) if sampler == "gather" else jx.merge_logits(logits, ws)
        tokens = plain.sample(whole.astype(jnp.float32), key, TEMPERATURE, 0, TOP_P)
    return cache, tokens, count + 1, logits


def parse_arguments():
    variants = list(VARIANTS) if psum_limit() else ["fused", "unfused"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, choices=[1, 2, 4, 8], default=jax.device_count())
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--context", type=int, default=256, help="tokens in each row's cache")
    parser.add_argument("--layers", type=int, default=LLAMA_3_8B.layers)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=variants)
    parser.add_argument("--loop", type=int, default=16, help="tokens in the loop; 1 leaves it out")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each timing of a round")
    parser.add_argument("--kernels", type=int, default=0, help="list this many of the slowest")
    parser.add_argument("--json", metavar="PATH")
    return parser.parse_args()


def main():
    keep_graphs_while_tracing()
    options, config = parse_arguments(), LLAMA_3_8B
    mesh = Mesh(jax.devices()[: options.ranks], ("tp",))
    tables = {batch: page_table([options.context] * batch) for batch in options.batch}
    pages = 1 + int(tables[max(tables)].max())
    weights, cache = random_model(config, mesh, options.layers, pages)
    ws = jx.Workspace(mesh, "tp", timeout=10, transport="peer")

    def inputs(batch):
        """What stays as it is, and all of the state but the cache."""
        positions = np.full((batch, 1), options.context - 1, np.int32)
        arrays = positions, tables[batch], np.arange(batch, dtype=np.int32), np.int32(0)
        positions, table, tokens, count = jax.device_put(arrays, NamedSharding(mesh, P()))
        logits = np.zeros((batch, config.vocab_size), jnp.bfloat16)
        logits = jax.device_put(logits, NamedSharding(mesh, LOGITS_SPEC))
        return (weights, positions, table), (tokens, count, logits)

    def lower(batch, variant, steps):
        def decode(fixed, state):
            one = functools.partial(step, variant, config, ws, *fixed)
            return one(state) if steps == 1 else chain(one, state, steps, unroll=1)

        specs = (jax.tree.map(spec_of, weights), P(), P()), (CACHE_SPEC, P(), P(), LOGITS_SPEC)
        mapped = jax.shard_map(
            decode, mesh=mesh, in_specs=specs, out_specs=specs[1], check_vma=False
        )
        # Every result takes an argument's place: a new address would make XLA update its graph.
        fixed, rest = inputs(batch)
        return jax.jit(mapped, donate_argnums=1, keep_unused=True).lower(fixed, (cache, *rest))

    def runner(batch, program):
        fixed, rest = inputs(batch)

        def run():
            nonlocal cache, rest
            cache, *rest = program(fixed, (cache, *rest))
            return rest[-1]

        return run

    cases = list(itertools.product(options.batch, options.variants))
    keys = [(*case, steps) for steps in sorted({1, options.loop}) for case in cases]
    programs = zip(keys, compile_all(lower(*key) for key in keys), strict=True)
    runs = {key: runner(key[0], program) for key, program in programs}
    logits = {case: np.array(runs[*case, 1](), np.float32) for case in cases}
    # The programs take turns, so that a drift in the card's clocks touches them all.
    samples = {key: [] for key in keys}
    for key in keys * 3:
        samples[key].append(microseconds(runs[key], key[-1], seconds=options.seconds) / 1e3)
        print(*key, f"{samples[key][-1]:.3f} ms", file=sys.stderr, flush=True)
    ms = {key: float(np.median(each)) for key, each in samples.items()}
    ws.check()

    rows = []
    traces = trace_each([runs[*case, 1] for case in cases], mesh.size, WAITING_KERNELS)
    for (batch, variant), trace in zip(cases, traces, strict=True):
        first = logits[batch, options.variants[0]]
        error = np.linalg.norm(logits[batch, variant] - first) / np.linalg.norm(first)
        rows.append(
            {
                "ranks": mesh.size,
                "batch": batch,
                "variant": variant,
                "ms a token": ms[batch, variant, 1],
                "in a loop": ms[batch, variant, options.loop] if options.loop > 1 else None,
                "kernel ms": trace.total("us") / 1e3,
                "logits differ by %": 100 * float(error),
                "kernels": round(trace.total("launches")),
                "graphs": round(trace.graphs),
            }
        )
        if options.kernels:
            slowest = table(trace.kernels[: options.kernels])
            print(f"{variant}, batch {batch}\n{slowest}\n", flush=True)
    title = f"Llama-3-8B-shaped decode, {options.layers} layers, context {options.context}"
    report(title, rows, options.json)


if __name__ == "__main__":
    main()
