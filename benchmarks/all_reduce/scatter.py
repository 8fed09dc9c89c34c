"""all_reduce_norm with scatter_residual, beside the same call with a whole residual, in bf16.

python -m benchmarks.all_reduce.scatter --json scatter.json
tests/split_gpu/split-gpu 4 python -m benchmarks.all_reduce.scatter
"""

import argparse
import functools
import statistics
import sys

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from benchmarks.all_reduce.contenders import Shape
from benchmarks.all_reduce.norm import chain_length, problem
from benchmarks.harness import chain, compile_all, microseconds, report


def start(shape, scatter):
    """One rank's x, residual and weight."""
    (x, residual, weight), _ = problem(shape)
    shard = residual.reshape(shape.ranks, -1, shape.hidden)[jax.lax.axis_index("tp")]
    return x, shard if scatter else residual, weight


def often(ws, shape, scatter, inputs):
    def step(inputs):
        x, residual, weight = inputs
        out = jx.all_reduce_norm(x, weight, ws, residual=residual, scatter_residual=scatter)
        return *out, weight

    return chain(step, inputs, chain_length(shape), unroll=min(chain_length(shape), 64))


def on_ranks(mesh, function, **options):
    specs = {"in_specs": P("tp"), "out_specs": P("tp"), "check_vma": False}
    return jax.jit(jax.shard_map(function, mesh=mesh, **specs), **options)


def measure(shape, make, program):
    """The time of a call, and the normalised rows after the first chain."""
    state = jax.block_until_ready(program(jax.block_until_ready(make())))
    normed = jax.block_until_ready(jnp.copy(state[0].addressable_data(shape.ranks - 1)))

    def run():
        nonlocal state
        state = program(state)
        return state

    return microseconds(run, chain_length(shape), seconds=0.08), jax.device_get(normed)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=jax.device_count())
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 4096, 8192])
    parser.add_argument("--hidden", type=int, nargs="+", default=[4096, 8192])
    parser.add_argument("--json", metavar="PATH")
    options = parser.parse_args()
    mesh = Mesh(jax.devices()[: options.ranks], ("tp",))
    shapes = [Shape(mesh.size, t, h) for t in options.tokens for h in options.hidden]
    rows = []
    with jx.Workspace(mesh, "tp", timeout=10, transport="peer") as ws:
        lowered = []
        for case in ((shape, scatter) for shape in shapes for scatter in (False, True)):
            make = on_ranks(mesh, functools.partial(start, *case)).lower()
            program = on_ranks(mesh, functools.partial(often, ws, *case), donate_argnums=0)
            lowered += make, program.lower(make.out_info)
        programs = iter(compile_all(lowered))
        for shape in shapes:
            (whole, want), (scattered, got) = (
                measure(shape, next(programs), next(programs)) for _ in range(2)
            )
            ws.check()
            figures = {
                "whole us": whole,
                "scattered us": scattered,
                "times as fast": whole / scattered,
            }
            rows.append(
                shape._asdict()
                | figures
                | {"wrong": int((got.view("u2") != want.view("u2")).sum())}
            )
            print(rows[-1], file=sys.stderr, flush=True)
    mean = statistics.geometric_mean(row["times as fast"] for row in rows)
    report(
        f"scatter_residual, bf16: {mean:.2f} times as fast by geometric mean", rows, options.json
    )
    sys.exit(any(row["wrong"] for row in rows))


if __name__ == "__main__":
    main()
