"""Samplers as models write them: `jx.jit` on sharded logits, beside `jax.jit` on whole logits.

    tests/split_gpu/split-gpu 4 python -m benchmarks.logits.jit

"whole" has the logits on every rank already, so it is spared the gather that a model would need.
"gathered" includes one, by `merge_logits`. "wrong" counts the rows in which `jx.jit` ever
draws another token, which rounding can cause.
"""

import argparse
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from benchmarks.harness import chain, compile_all, despite_stalls, microseconds, report

VOCAB, TEMPERATURE, TOP_K, TOP_P = 128_256, 0.8, 50, 0.9


def take(x, indices):
    return jnp.take_along_axis(x, indices, -1)


def by_sort(x, key):
    """As gemma and MaxText."""
    x = x / TEMPERATURE
    ordered = jnp.sort(x, descending=True)
    inside = (jax.nn.softmax(ordered).cumsum(-1) < TOP_P).sum(-1, keepdims=True)
    return jax.random.categorical(key, jnp.where(x < take(ordered, inside), -jnp.inf, x))


def by_argsort(x, key):
    x = x / TEMPERATURE
    order = jnp.argsort(-x)
    probs = jax.nn.softmax(take(x, order))
    kept = take(probs.cumsum(-1) - probs < TOP_P, jnp.argsort(order))
    return jax.random.categorical(key, jnp.where(kept, x, -jnp.inf))


def softmax_top_k(x, key):
    """As keras-hub."""
    probs, ids = lax.top_k(jax.nn.softmax(x / TEMPERATURE), TOP_K)
    return take(ids, jax.random.categorical(key, jnp.log(probs))[:, None])[:, 0]


SAMPLERS = {
    "sort": by_sort,
    "argsort": by_argsort,
    "softmax_top_k": softmax_top_k,
    "categorical": lambda x, key: jax.random.categorical(key, x / TEMPERATURE),
    "greedy": lambda x, key: x.argmax(-1),
}
CONTENDERS = ["jx.jit", "whole", "gathered"]


def repeated(sampler, in_turn, turns, x, key):
    """The tokens of the last turn. No kernel but the samplers' runs between two calls."""

    def turn(carry):
        words, tokens = carry[0], []
        for i in range(in_turn):
            # The barrier keeps XLA from merging the calls, or moving them off the loop.
            logits, words = lax.optimization_barrier((x, words))
            tokens.append(sampler(logits, words + i))
        return words + in_turn, tokens

    return jnp.stack(chain(turn, (key, [jnp.zeros(len(x), int)] * in_turn), turns, unroll=1)[1])


def schedule(name, rows):
    """Calls in a turn, and turns. Each turn's CUDA graph must outlast its launch by the host."""
    if jax.default_backend() == "cpu":
        return 2, 2
    quick, slow, turns = (64, 8, 16) if rows < 8 else (64, 4, 4) if rows < 128 else (16, 4, 2)
    return quick if name in ("greedy", "categorical") else slow, turns


def lower(ws, name, contender, logits, key):
    def sampler(x, key):
        return SAMPLERS[name](jx.merge_logits(x, ws) if contender == "gathered" else x, key)

    program = functools.partial(repeated, sampler, *schedule(name, len(logits)))
    return (jx.jit(program, ws) if contender == "jx.jit" else jax.jit(program)).lower(logits, key)


def measure(run, calls):
    return microseconds(run, calls), np.asarray(run())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    parser.add_argument("--json", metavar="PATH")
    options = parser.parse_args()

    mesh = Mesh(jax.devices(), ("tp",))
    key = jax.device_put(jax.random.PRNGKey(0), NamedSharding(mesh, P()))
    host = 3 * np.random.default_rng(0).standard_normal((max(options.rows), VOCAB), np.float32)

    @functools.cache
    def logits(rows, contender):
        spec = P() if contender == "whole" else P(None, "tp")
        return jax.device_put(host[:rows], NamedSharding(mesh, spec))

    cases = [(s, rows, c) for s in options.samplers for rows in options.rows for c in CONTENDERS]
    table = {}
    with jx.Workspace(mesh, "tp", timeout=0.5, transport="peer") as ws:
        programs = compile_all(lower(ws, s, c, logits(rows, c), key) for s, rows, c in cases)
        for (name, rows, contender), program in zip(cases, programs, strict=True):
            run = functools.partial(program, logits(rows, contender), key)
            timed = functools.partial(measure, run, math.prod(schedule(name, rows)))
            row = table.setdefault((name, rows), {"sampler": name, "rows": rows})
            row[contender], tokens = despite_stalls(ws, timed)
            if contender == "jx.jit":
                ours = tokens
            elif contender == "whole":
                row["wrong"] = int(np.any(ours != tokens, 0).sum())
                row["lead"] = row["whole"] / row["jx.jit"]
    report(f"Samplers, W={mesh.size}, microseconds", list(table.values()), options.json)


if __name__ == "__main__":
    main()
