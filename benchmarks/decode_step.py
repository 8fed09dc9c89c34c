"""A whole decode step of a Llama-3-8B-shaped model, with random bf16 weights and top-p sampling.

    python benchmarks/decode_step.py --json decode.json
    tests/split_gpu/split-gpu 4 python benchmarks/decode_step.py --kernels 12

"fused" uses all_reduce_norm and sample. "unfused" uses all_reduce, XLA's norm, merge_logits and a
plain sampler. "xla" is the same with lax.psum and lax.all_gather, which the split GPU cannot run.
Each is timed with one dispatch a token, and in a loop on the devices, which leaves the host out.
"""

import argparse
import collections
import functools
import itertools
import os
import re
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from harness import chain, compile_all, is_split_gpu, microseconds, plain, report, table
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from jax_ext.examples._checkpoint import Config
from jax_ext.examples._engine import CACHE_SPEC, page_table
from jax_ext.examples._model import PAGE_SIZE, Pool, forward
from jax_ext.examples._weights import Layer, Weights, spec_of

LLAMA_3_8B = Config(32, 4096, 14336, 32, 8, 128, 128256, rope_theta=5e5, tied_embeddings=False)
TEMPERATURE, TOP_P = 1.0, 0.9
LOOP_TOKENS = 16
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


def step(variant, config, ws, weights, positions, table, state):
    cache, tokens, count, _ = state

    def reduce_norm(x, weight, residual):
        if variant == "fused":
            return jx.all_reduce_norm(x, weight, ws, residual=residual, eps=config.eps)
        residual += lax.psum(x, "tp") if variant == "xla" else jx.all_reduce(x, ws)
        return plain.rms_norm(residual, weight, config.eps), residual

    logits, cache = forward(config, reduce_norm, weights, cache, tokens[:, None], positions, table)
    key = jax.random.key(count)
    if variant == "fused":
        tokens = jx.sample(logits, key, ws, temperature=TEMPERATURE, top_p=TOP_P).token
    else:
        gather = functools.partial(lax.all_gather, axis_name="tp", axis=1, tiled=True)
        whole = gather(logits) if variant == "xla" else jx.merge_logits(logits, ws)
        tokens = plain.sample(whole.astype(jnp.float32), key, TEMPERATURE, 0, TOP_P)
    return cache, tokens, count + 1, logits


def profile(run, ranks):
    """Traces one step. Returns, for one rank, its kernels by time, and its CUDA graph launches."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(run())
        trace = jax.profiler.ProfileData.from_file(str(max(Path(folder).rglob("*.xplane.pb"))))
    kernels, graphs = collections.defaultdict(list), 0
    for plane in trace.planes:
        for line in plane.lines:
            for event in line.events:
                graphs += plane.name.startswith("/host:") and event.name.startswith("cuGraphLaunch")
                if plane.name.startswith("/device:") and line.name.startswith("Stream"):
                    kernels[re.sub(r"[_.]\d+$", "", event.name)[:70]].append(event.duration_ns)
    rows = [
        {"kernel": name, "launches": len(times) / ranks, "us": sum(times) / ranks / 1e3}
        for name, times in kernels.items()
    ]
    return sorted(rows, key=lambda row: -row["us"]), graphs / ranks


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, choices=[1, 2, 4, 8], default=jax.device_count())
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--context", type=int, default=256, help="tokens in each row's cache")
    parser.add_argument("--layers", type=int, default=LLAMA_3_8B.layers)
    parser.add_argument("--kernels", type=int, default=0, help="list this many of the slowest")
    parser.add_argument("--json", metavar="PATH")
    return parser.parse_args()


def main():
    # Otherwise XLA uses no CUDA graphs while it is traced.
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"--xla_enable_command_buffers_during_profiling=true {flags}"
    options, config = parse_arguments(), LLAMA_3_8B
    mesh = Mesh(jax.devices()[: options.ranks], ("tp",))
    variants = ["fused", "unfused"] + ["xla"] * (not is_split_gpu())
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

    cases = list(itertools.product(options.batch, variants))
    keys = [(*case, steps) for steps in (1, LOOP_TOKENS) for case in cases]
    programs = zip(keys, compile_all(lower(*key) for key in keys), strict=True)
    runs = {key: runner(key[0], program) for key, program in programs}
    logits = {case: np.array(runs[*case, 1](), np.float32) for case in cases}
    # The programs take turns, so that a drift in the card's clocks touches them all.
    samples = [[microseconds(runs[key], key[-1], seconds=0.3) for key in keys] for _ in range(3)]
    ms = dict(zip(keys, (np.median(samples, axis=0) / 1e3).tolist(), strict=True))
    ws.check()

    rows = []
    for batch, variant in cases:
        fused = logits[batch, "fused"]
        error = np.linalg.norm(logits[batch, variant] - fused) / np.linalg.norm(fused)
        kernels, graphs = profile(runs[batch, variant, 1], mesh.size)
        rows.append(
            {
                "ranks": mesh.size,
                "batch": batch,
                "variant": variant,
                "ms a token": ms[batch, variant, 1],
                "in a loop": ms[batch, variant, LOOP_TOKENS],
                "logits differ by %": 100 * float(error),
                "kernels": round(sum(kernel["launches"] for kernel in kernels)),
                "graphs": round(graphs),
            }
        )
        if options.kernels:
            print(f"{variant}, batch {batch}\n{table(kernels[: options.kernels])}\n", flush=True)
    title = f"Llama-3-8B-shaped decode, {options.layers} layers, context {options.context}"
    report(title, rows, options.json)


if __name__ == "__main__":
    main()
