"""One rank's matmuls in a `matmul_chain`, beside the same in XLA, which tunes them or calls cuBLAS.

    python -m benchmarks.matmul layers
    python -m benchmarks.matmul matmuls --dtypes bf16
    python -m benchmarks.matmul 8B/4 4096x1024 1024x4096+norm --rows 1 16

8B/4 is one rank of 4 of a Llama-3-8B layer, without attention. KxN is one matmul, and +norm adds
its all-reduce, residual and RMS norm. "layers" and "matmuls" stand for lists of such cases.

Calls go round several copies of the weights, so that none is in L2 unless the table says so.
"reading %" is the time that the weights take at the rate of a long sum, as a share of ours.
"""

import argparse
import functools
import itertools
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from benchmarks.harness import L2_BYTES, chain, compile_all, microseconds, read_rate, report
from benchmarks.matmul.programs import DTYPES, Work, noise, work_of

LISTS = {
    "layers": [f"{model}/{ranks}" for model in ("8B", "70B") for ranks in (2, 4, 8)],
    # Small ones, then those of 8B/4, with its LM head.
    "matmuls": [
        *["256x256", "1024x1024", "2048x2048", "16384x512"],
        *["4096x1536", "1024x4096+norm", "4096x7168", "3584x4096+norm", "4096x32064"],
    ],
}
# A lap is one CUDA graph, which XLA makes only of five kernels or more.
MIN_CALLS, MAX_CALLS, LAPS = 6, 32, 8
MAX_PERCENT_OFF = 3


class Case(NamedTuple):
    work: Work
    dtype: str
    rows: int

    @property
    def nbytes(self):
        return self.work.elements * jnp.dtype(DTYPES[self.dtype]).itemsize

    @property
    def copies(self):
        return min(max(2, -(-4 * L2_BYTES // self.nbytes)), MAX_CALLS)

    @property
    def calls(self):
        """In a lap."""
        return -(-MIN_CALLS // self.copies) * self.copies

    def arguments(self, mesh):
        """The shapes of x, the residual and the weights."""
        like = functools.partial(jax.ShapeDtypeStruct, sharding=NamedSharding(mesh, P()))
        x, residual = (like((self.rows, size), jnp.bfloat16) for size in self.work.shapes[0])
        weights = [like(shape, DTYPES[self.dtype]) for shape in self.work.shapes]
        return x, residual, [weights] * self.copies


def lower(mesh, ws, case, contender):
    """A program of `LAPS` laps. It returns each call's last results, so that XLA drops none."""
    call = jax.jit(functools.partial(getattr(case.work, contender), ws))

    def on_rank(x, residual, copies):
        def lap(carry):
            # Each barrier makes a call wait for the one before it.
            state, results = (x, residual, (*carry[:2], carry[2][-1])), []
            for weights in itertools.islice(itertools.cycle(copies), case.calls):
                state = call(*lax.optimization_barrier(state)[:2], weights)
                results.append(state[2])
            return *state[:2], results

        others = jax.tree.map(jnp.zeros_like, jax.eval_shape(call, x, residual, copies[0])[2])
        return chain(lap, (x, residual, [others] * case.calls), LAPS, unroll=1)

    mapped = jax.shard_map(on_rank, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    return jax.jit(mapped).lower(*case.arguments(mesh))


def lower_noise(like):
    fill = functools.partial(noise, like.shape, like.dtype)
    return jax.jit(fill, out_shardings=like.sharding).lower(np.int32(0))


def percent_off(got, want):
    """Of a lap's first call, which both start from the same input."""
    got, want = (np.asarray(results[2][0][0], np.float32) for results in (got, want))
    return float(100 * np.linalg.norm(got - want) / np.linalg.norm(want))


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="+", metavar="CASE")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 16, 64])
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["bf16", "int8"])
    parser.add_argument("--ranks", type=int, default=1, help="each has the whole case's shapes")
    parser.add_argument("--alone", action="store_true", help="leave out XLA, and its tuning")
    parser.add_argument("--seconds", type=float, default=0.1, help="to time each program for")
    parser.add_argument("--json", metavar="PATH")
    return parser.parse_args()


def main():
    options = parse_arguments()
    mesh = Mesh(jax.devices()[: options.ranks], ("tp",))
    works = [work_of(name) for each in options.cases for name in LISTS.get(each, [each])]
    cases = list(itertools.starmap(Case, itertools.product(works, options.dtypes, options.rows)))
    names = ["ours"] if options.alone else ["ours", "xla"]
    likes = list(dict.fromkeys(jax.tree.leaves([case.arguments(mesh) for case in cases])))
    rows = []
    with jx.Workspace(mesh, "tp", timeout=10, transport="peer") as ws:
        pairs = list(itertools.product(cases, names))
        lowered = itertools.chain(map(lower_noise, likes), (lower(mesh, ws, *p) for p in pairs))
        programs = dict(zip([*likes, *pairs], compile_all(lowered), strict=True))
        rate = read_rate(mesh, (40 if jax.default_backend() == "gpu" else 2) * L2_BYTES)
        for case in cases:
            shapes, tree = jax.tree.flatten(case.arguments(mesh))
            arrays = tree.unflatten(programs[like](np.int32(i)) for i, like in enumerate(shapes))
            runs = {name: functools.partial(programs[case, name], *arrays) for name in names}
            row = {"case": str(case.work), "weights": case.dtype, "rows": case.rows}
            for name, run in runs.items():
                row[f"{name} us"] = microseconds(run, LAPS * case.calls, seconds=options.seconds)
            row["reading %"] = 100 * case.nbytes / rate / row["ours us"]
            if "xla" in runs:
                row["speed-up"] = row["xla us"] / row["ours us"]
                row["% off"] = percent_off(runs["ours"](), runs["xla"]())
            notes = ["in L2"] * (case.copies * case.nbytes < 2 * L2_BYTES)
            notes += ["not fused"] * ("jax_ext_matmul" not in programs[case, "ours"].as_text())
            rows.append(row | {"notes": ", ".join(notes)})
            ws.check()
            print(*(f"{x:.2f}" if type(x) is float else x for x in row.values()), file=sys.stderr)
    report(f"One rank's matmuls. A sum reads {rate / 1e3:.0f} GB/s", rows, options.json)
    sys.exit(not all(row.get("% off", 0) < MAX_PERCENT_OFF for row in rows))


if __name__ == "__main__":
    main()
