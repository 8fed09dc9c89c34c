"""Verifying 4 drafts a request from float32 logits and draft logits: jax_ext beside FlashInfer.

    python -m benchmarks.logits.verify --ranks 1                    # a whole GPU
    tests/split_gpu/split-gpu 4 python -m benchmarks.logits.verify

FlashInfer's time is of its softmax, its filters and its chain sampling. "no draft logits" is
jax_ext without them. "wrong" counts the tokens of jax_ext that are not those of jx.reference.
"kept" is the mean number of tokens a request, and "their kept" that of FlashInfer.
"""

import argparse
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from benchmarks.harness import chain, compile_all, despite_stalls, microseconds, report
from benchmarks.logits.contenders import MODES, register_flashinfer, supports
from benchmarks.logits.sample import SYNTHETIC, VOCAB

DRAFTS, KEYS = 4, 8
SPECS = P(None, None, "tp"), P(None, None, "tp"), P(), P()


def ours(ws, logits, draft_logits, drafts, keys, mode):
    return jx.verify(logits, drafts, keys, ws, draft_logits=draft_logits, **mode._asdict()).tokens


def without_draft_logits(ws, logits, _, drafts, keys, mode):
    return ours(ws, logits, None, drafts, keys, mode)


def flashinfer(ws, logits, draft_logits, drafts, keys, mode):
    register_flashinfer()
    requests = len(drafts)
    rows = jax.ShapeDtypeStruct((requests * (2 * DRAFTS + 1), VOCAB), jnp.float32)
    integers = [jax.ShapeDtypeStruct(s, jnp.int32) for s in (logits.shape[:2], (2, requests))]
    return jax.ffi.ffi_call("flashinfer_verify", [*integers, rows, rows, rows])(
        logits,
        draft_logits,
        drafts,
        keys,
        temperature=np.float32(mode.temperature),
        top_k=np.int32(mode.top_k),
        top_p=np.float32(mode.top_p),
    )[0]


CONTENDERS = {"jax_ext": ours, "flashinfer": flashinfer, "no draft logits": without_draft_logits}


def turns(requests):
    return 1 if jax.default_backend() == "cpu" else 200 // (8 + requests)


def timed(contender, logits, draft_logits, drafts, keys):
    """The tokens for the first keys, which come last, and a mix of all others."""

    def turn(carry):
        # The barriers order the calls, and keep XLA from merging them, at no cost in kernels.
        operands, (tokens, mix) = (logits, draft_logits, drafts), carry
        for each in reversed(keys):
            operands, tokens = jax.lax.optimization_barrier((operands, tokens))
            tokens, mix = contender(*operands, each), mix ^ tokens
        return tokens, mix

    return chain(turn, (jnp.zeros(logits.shape[:2], jnp.int32),) * 2, turns(len(logits)), unroll=1)


def expected(logits, draft_logits, keys, mode):
    """Drafts that are sampled from their logits, and the tokens that the reference then gives."""
    settings = mode._asdict()
    drafts = jx.reference.sample(draft_logits, jax.random.key(0), (), **settings).token
    want = jx.reference.verify(logits, drafts, keys, (), draft_logits=draft_logits, **settings)
    return drafts, want.tokens


def build(mesh, ws, options):
    """A timed program for each (requests, mode, contender), and `expected` under None."""

    def shapes(requests):
        logits = [jax.ShapeDtypeStruct((requests, DRAFTS + n, VOCAB), jnp.float32) for n in (1, 0)]
        return *logits, jax.ShapeDtypeStruct((requests, DRAFTS + 1, 2), jnp.uint32)

    def lower(requests, mode, name):
        *logits, keys = shapes(requests)
        function = functools.partial(CONTENDERS[name], ws, mode=MODES[mode])
        mapped = jax.shard_map(
            functools.partial(timed, function),
            mesh=mesh,
            in_specs=SPECS,
            out_specs=P(),
            check_vma=False,
        )
        shardings = tuple(NamedSharding(mesh, spec) for spec in SPECS)
        drafts = jax.ShapeDtypeStruct((requests, DRAFTS), jnp.int32)
        return jax.jit(mapped, in_shardings=shardings).lower(*logits, drafts, [keys] * KEYS)

    lowered = {None: jax.jit(expected).lower(*shapes(max(options.requests)), MODES["greedy"])}
    for requests in options.requests:
        for mode in options.modes:
            for name in CONTENDERS:
                if supports(name, MODES[mode], mesh.size):
                    lowered[requests, mode, name] = lower(requests, mode, name)
    return dict(zip(lowered, compile_all(lowered.values()), strict=True))


def measure(mesh, ws, programs, kind, options):
    random, most = np.random.default_rng(0), max(options.requests)
    logits = SYNTHETIC[kind](random.standard_normal((most, DRAFTS + 1, VOCAB), np.float32))
    draft_logits = logits[:, :-1] + random.standard_normal((most, DRAFTS, VOCAB), np.float32) / 2
    keys = list(random.integers(2**32, size=(KEYS, most, DRAFTS + 1, 2), dtype=np.uint32))
    shardings = tuple(NamedSharding(mesh, spec) for spec in SPECS)
    for mode in options.modes:
        drafts, want = jax.device_get(programs[None](logits, draft_logits, keys[0], MODES[mode]))
        for requests in options.requests:
            everything = logits, draft_logits, drafts, keys
            first = jax.tree.map(lambda x, count=requests: x[:count], everything)
            arguments = jax.device_put(first, shardings)
            row = {"logits": kind, "mode": mode, "requests": requests}
            for name in CONTENDERS:
                if program := programs.get((requests, mode, name)):
                    run = functools.partial(program, *arguments)
                    timed = functools.partial(microseconds, run, KEYS * turns(requests))
                    row[name] = despite_stalls(ws, timed)
                    tokens = np.asarray(run()[0])
                    kept = int(np.sum(tokens >= 0)) / requests
                    if name == "jax_ext":
                        row["wrong"] = int(np.sum(tokens != want[:requests]))
                        row["kept"] = kept
                    elif name == "flashinfer":
                        row["their kept"] = kept
                        row["lead"] = row[name] / row["jax_ext"]
            yield row


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=jax.device_count())
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES)[1:4])
    parser.add_argument("--logits", nargs="+", choices=SYNTHETIC, default=["flat", "peaked"])
    parser.add_argument("--json", metavar="PATH")
    return parser.parse_args()


def main():
    options = parse_arguments()
    mesh, table = Mesh(jax.devices()[: options.ranks], ("tp",)), []
    with jx.Workspace(mesh, "tp", timeout=5, transport="peer") as ws:
        programs = build(mesh, ws, options)
        for kind in options.logits:
            for row in measure(mesh, ws, programs, kind, options):
                ws.check()
                table.append(row)
                print(row, file=sys.stderr, flush=True)
    report(f"Verifying {DRAFTS} drafts, W={mesh.size}, microseconds", table, options.json)
    sys.exit(any(row["wrong"] for row in table))


if __name__ == "__main__":
    main()
