"""Sampling from float32 logits: jax_ext beside FlashInfer and plain JAX.

    python -m benchmarks.logits.sample --ranks 1                           # a whole GPU
    tests/split_gpu/split-gpu 4 python -m benchmarks.logits.sample --rows 32
    python -m benchmarks.logits.sample --logits recorded.npy               # from record.py

On several ranks "plain" is merge_logits and then the plain sampler. "wrong" counts the tokens of
jax_ext that are not those of jx.reference, and "strays" those of FlashInfer outside the top k.
"jax_ext" has Python numbers for settings and gives only tokens, as the others do. "traced" has an
array for each setting and gives the raw log-probabilities too. "lead" and "traced_lead" are how
many times as fast those two are as the better of FlashInfer's two orders of filters.
"""

import argparse
import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from benchmarks.harness import chain, compile_all, despite_stalls, microseconds, report
from benchmarks.logits.contenders import CONTENDERS, MODES, supports

VOCAB = 128_256
KEYS = 16
SPECS = P(None, "tp"), P()
SYNTHETIC = {"flat": lambda x: x, "peaked": lambda x: 5 * x, "tied": np.round}


def logits_of(kind, rows):
    if kind in SYNTHETIC:
        return SYNTHETIC[kind](np.random.default_rng(0).standard_normal((rows, VOCAB), np.float32))
    recorded = np.load(kind).astype(np.float32)
    return np.resize(recorded, (rows, recorded.shape[1]))


def schedule(name, mode, rows):
    """Calls in a turn, each with its own keys, and turns: some 10 ms in all on a GPU."""
    if name == "plain" and mode.top_p < 1:
        return 2, max(2, 64 // rows)
    return KEYS, 1 if jax.default_backend() == "cpu" else 3200 // (24 + rows) + 1


def timed_program(ws, name, mode, rows):
    calls, turns = schedule(name, mode, rows)

    def program(logits, keys):
        def turn(token):
            # The barriers order the calls, and keep XLA from merging them, at no cost in kernels.
            x, tokens = logits, []
            for key in keys[:calls]:
                x, token = jax.lax.optimization_barrier((x, token))
                tokens.append(token)
                token = CONTENDERS[name](ws, x, key, mode)
            return functools.reduce(jnp.bitwise_xor, tokens, token)

        return chain(turn, jnp.zeros(len(logits), jnp.int32), turns, unroll=1)

    return program


def build(mesh, ws, cases, vocab):
    """A timed program for each (rows, mode, contender), and more that give tokens to check."""

    def lower(rows, mode, name, once=False):
        logits = jax.ShapeDtypeStruct((rows, vocab), jnp.float32)
        keys = jax.ShapeDtypeStruct((rows, 2), jnp.uint32)
        if name == "want":
            return jax.jit(wanted).lower(logits, keys, MODES["greedy"])
        if once:
            function = functools.partial(CONTENDERS[name], ws, mode=MODES[mode])
        else:
            function, keys = timed_program(ws, name, MODES[mode], rows), [keys] * KEYS
        mapped = jax.shard_map(function, mesh=mesh, in_specs=SPECS, out_specs=P(), check_vma=False)
        shardings = tuple(NamedSharding(mesh, spec) for spec in SPECS)
        return jax.jit(mapped, in_shardings=shardings).lower(logits, keys)

    def wanted(logits, keys, mode):
        return jx.reference.sample(logits, keys, (), **mode._asdict()).token

    checks = {(rows, mode, "jax_ext", True) for rows, mode, _ in cases}
    checks |= {(*c, True) for c in cases if c[2].startswith("flashinfer") and MODES[c[1]].top_k}
    checks |= {(rows, None, "want") for rows, _, _ in cases}
    cases = [*checks, *cases]
    return dict(zip(cases, compile_all(lower(*case) for case in cases), strict=True))


def measure(mesh, ws, programs, host_logits, options):
    rows = len(host_logits)
    words = np.random.default_rng(1).integers(2**32, size=(KEYS, rows, 2), dtype=np.uint32)
    logits = jax.device_put(host_logits, NamedSharding(mesh, SPECS[0]))
    keys = jax.device_put(list(words), NamedSharding(mesh, P()))
    whole = jnp.asarray(host_logits)
    for mode in options.modes:
        want = np.asarray(programs[rows, None, "want"](whole, words[0], MODES[mode]))
        got = np.asarray(
            jax.block_until_ready(programs[rows, mode, "jax_ext", True](logits, keys[0]))
        )
        row = {"mode": mode, "wrong": int(np.sum(got != want))}
        for name in options.contenders:
            if program := programs.get((rows, mode, name)):
                run = functools.partial(program, logits, keys)
                calls = np.prod(schedule(name, MODES[mode], rows))
                row[name] = despite_stalls(ws, functools.partial(microseconds, run, calls))
            if name != "jax_ext" and (once := programs.get((rows, mode, name, True))):
                drawn = host_logits[np.arange(rows), np.asarray(once(logits, keys[0]))]
                ahead = np.sum(host_logits > drawn[:, None], axis=1)
                row["strays"] = row.get("strays", 0) + int(np.sum(ahead >= MODES[mode].top_k))
        theirs = [us for name, us in row.items() if name.startswith("flashinfer")]
        for lead, name in ("lead", "jax_ext"), ("traced_lead", "traced"):
            if theirs and name in row:
                row[lead] = min(theirs) / row[name]
        yield row


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=jax.device_count())
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES)[:4])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--logits", nargs="+", default=list(SYNTHETIC), help="or .npy files")
    parser.add_argument("--json", metavar="PATH")
    return parser.parse_args()


def main():
    options = parse_arguments()
    mesh = Mesh(jax.devices()[: options.ranks], ("tp",))
    cases = [
        (rows, mode, name)
        for rows in options.rows
        for mode in options.modes
        for name in options.contenders
        if supports(name, MODES[mode], mesh.size)
    ]
    table = []
    with jx.Workspace(mesh, "tp", timeout=5, transport="peer") as ws:
        programs = functools.cache(lambda vocab: build(mesh, ws, cases, vocab))
        for kind in options.logits:
            logits = logits_of(kind, max(options.rows))
            vocab = logits.shape[1]
            for rows in options.rows:
                for figures in measure(mesh, ws, programs(vocab), logits[:rows], options):
                    ws.check()
                    table.append(
                        {"logits": Path(kind).stem, "vocab": vocab, "rows": rows} | figures
                    )
                    print(table[-1], file=sys.stderr, flush=True)
    report(f"Sampling from float32 logits, W={mesh.size}, microseconds", table, options.json)
    sys.exit(any(row["wrong"] for row in table))


if __name__ == "__main__":
    main()
