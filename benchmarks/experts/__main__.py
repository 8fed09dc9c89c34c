"""A layer of experts with its router, beside plain JAX's three spellings of it.

    python -m benchmarks.experts qwen3 qwen3+int8 qwen3+same mixtral gpt-oss

Each rank has the shapes of one rank of 4. With +same, every row chooses the same experts.

"ours" is `jx.Experts` with the router's logits, and "ours+ids" leaves the top k to XLA.
"jx.jit" is the `ragged` program under `jx.jit`. `ragged` sorts the rows
for `lax.ragged_dot`, `gather` takes `w[ids]`, and `dense` runs every expert. "tokamax" is `ragged`
with that package's `ragged_dot`. "reading %" is the time that the chosen experts take at the rate
of a long sum, as a share of ours.
"""

import argparse
import functools
import itertools
import math
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from benchmarks.experts.programs import MODELS, PLAIN, layer_of, logits_of, route
from benchmarks.harness import L2_BYTES, compile_all, microseconds, read_rate, report
from benchmarks.matmul.programs import DTYPES, noise

LAYERS, LAPS = 6, 6  # A lap's chosen experts do not fit L2.
MAX_GATHERED_BYTES = 1 << 30
MAX_PERCENT_OFF = 3


class Case(NamedTuple):
    name: str
    rows: int

    @property
    def model(self):
        return MODELS[self.name.split("+")[0]]

    @property
    def dtype(self):
        return next((DTYPES[word] for word in self.name.split("+") if word in DTYPES), jnp.bfloat16)

    @property
    def expert_bytes(self):
        return sum(map(math.prod, self.model.matrices.values())) * jnp.dtype(self.dtype).itemsize

    def takes(self, contender):
        gathered = self.rows * self.model.per_row * self.expert_bytes
        return contender != "gather" or gathered <= MAX_GATHERED_BYTES


def program(mesh, ws, case, contender, *, with_ids=False):
    """`LAPS` laps of the layers. It gives the first layer's result too, to compare."""
    layer = functools.partial(layer_of(contender, ws), case.model)

    def on_rank(x, layers):
        def lap(state, _):
            results, chosen = [], []
            for weights in layers:
                logits = logits_of(case.model, state[0], weights, same="+same" in case.name)
                state = layer(*state, logits, weights)
                results.append(state[1])
                chosen.append(route(case.model, logits)[0])
            return state, jnp.stack(chosen) if with_ids else results[0]

        # The first run of a loop can stall on the split GPU.
        state, each_lap = lax.scan(lap, (x, x), length=LAPS, unroll=mesh.size > 1)
        return state, each_lap if with_ids else each_lap[0] - x

    mapped = jax.shard_map(on_rank, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    return jx.jit(mapped, ws) if contender == "jx.jit" else jax.jit(mapped)


@functools.lru_cache(maxsize=1)
def layers_of(model, dtype, sharding):
    make = jax.jit(functools.partial(model.weights, dtype), out_shardings=sharding)
    return [make(np.int32(seed)) for seed in range(LAYERS)]


def shapes_of(case, sharding):
    layer = jax.eval_shape(functools.partial(case.model.weights, case.dtype, 0))
    x = jax.ShapeDtypeStruct((case.rows, case.model.hidden), jnp.bfloat16)
    placed = functools.partial(jax.ShapeDtypeStruct.update, sharding=sharding)
    return jax.tree.map(placed, (x, [layer] * LAYERS))


def measure(case, programs, sharding, rate, seconds):
    x = noise((case.model.hidden, case.rows), np.float32, 7).T * case.model.hidden**0.5
    arrays = (
        jax.device_put(x.astype(jnp.bfloat16), sharding),
        layers_of(case.model, case.dtype, sharding),
    )
    runs = {name: functools.partial(each, *arrays) for name, each in programs.items()}
    ids = np.asarray(runs.pop("ids")()[1]).reshape(LAPS * LAYERS, -1)
    row = {"case": case.name, "rows": case.rows}
    row["experts"] = float(np.mean([len(set(each)) for each in ids]))
    for name, run in runs.items():
        row[f"{name} us"] = microseconds(run, LAPS * LAYERS, seconds=seconds)
    row["reading %"] = 100 * row["experts"] * case.expert_bytes / rate / row["ours us"]
    results = [np.asarray(run()[1], np.float32) for run in runs.values()]
    # The median over the rows, since a tie in the router may send one of them to another expert.
    off = [np.linalg.norm(y - results[0], axis=1) / np.linalg.norm(y, axis=1) for y in results]
    return row | {"% off": float(100 * np.median(off, 1).max())}


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="+", metavar="CASE")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 32])
    beside = ["jx.jit", "ragged", "gather", "dense"]
    parser.add_argument(
        "--beside", nargs="*", choices=["ours+ids", "jx.jit", *PLAIN], default=beside
    )
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.1, help="to time each program for")
    parser.add_argument("--json", metavar="PATH")
    return parser.parse_args()


def main():
    options = parse_arguments()
    mesh = Mesh(jax.devices()[: options.ranks], ("tp",))
    sharding, rows = NamedSharding(mesh, P()), []
    cases = list(itertools.starmap(Case, itertools.product(options.cases, options.rows)))
    with jx.Workspace(mesh, "tp", timeout=10, transport="peer") as ws:
        jitted = {(case, "ids"): program(mesh, ws, case, "ours", with_ids=True) for case in cases}
        for case, name in itertools.product(cases, ["ours", *options.beside]):
            if case.takes(name):
                jitted[case, name] = program(mesh, ws, case, name)
        lowered = (each.lower(*shapes_of(case, sharding)) for (case, _), each in jitted.items())
        compiled = dict(zip(jitted, compile_all(lowered), strict=True))
        rate = read_rate(mesh, (40 if jax.default_backend() == "gpu" else 2) * L2_BYTES)
        for case in cases:
            own = {name: each for (of, name), each in compiled.items() if of == case}
            row = measure(case, own, sharding, rate, options.seconds)
            rows.append(
                dict.fromkeys(["case", "rows", "experts", "ours us"])
                | {f"{name} us": None for name in options.beside}
                | row
            )
            ws.check()
            print(
                *(f"{x:.1f}" if type(x) is float else x for x in rows[-1].values()), file=sys.stderr
            )
    report(f"One rank's experts. A sum reads {rate / 1e3:.0f} GB/s", rows, options.json)
    sys.exit(not all(row["% off"] < MAX_PERCENT_OFF for row in rows))


if __name__ == "__main__":
    main()
