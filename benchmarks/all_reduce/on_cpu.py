"""all_reduce beside lax.psum on CPU devices, in each dtype.

JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=2 python -m benchmarks.all_reduce.on_cpu
"""

import argparse
import functools
import itertools

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from benchmarks.harness import chain, microseconds, report


def timer(mesh, op, x, calls):
    body = functools.partial(chain, op, calls=calls, unroll=min(calls, 8))
    specs = {"in_specs": P("tp"), "out_specs": P("tp"), "check_vma": False}
    program = jax.jit(jax.shard_map(body, mesh=mesh, **specs))
    return lambda: microseconds(lambda: program(x).block_until_ready(), calls, seconds=0.02)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kib", type=int, nargs="+", default=[4, 64, 512, 8192])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "float16"])
    parser.add_argument("--json", metavar="PATH")
    options, mesh, rows = parser.parse_args(), Mesh(jax.devices("cpu"), ("tp",)), []
    with jx.Workspace(mesh, "tp") as ws:
        ops = lambda x: jx.all_reduce(x, ws), lambda x: jax.lax.psum(x, "tp")
        for dtype, kib in itertools.product(options.dtypes, options.kib):
            length = mesh.size * (kib << 10) // jnp.dtype(dtype).itemsize
            x = jnp.zeros(length, dtype, device=NamedSharding(mesh, P("tp")))
            # A run's new buffers cost page faults, which a short chain would mostly be timing.
            timers = [timer(mesh, op, x, min(64, max(16, 8192 // kib))) for op in ops]
            # They take turns, and the best of three rounds counts: other programs share the cores.
            ours, theirs = map(min, zip(*([t() for t in timers] for _ in range(3)), strict=True))
            times = {"all_reduce us": ours, "psum us": theirs, "times as long": ours / theirs}
            rows.append({"dtype": dtype, "KiB": kib} | times)
        ws.check()
    report("The sum on CPU devices", rows, options.json)


if __name__ == "__main__":
    main()
