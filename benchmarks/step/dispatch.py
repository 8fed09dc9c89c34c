"""The host's time for a call, beside `jax.jit`'s and beside another checkout's.

A call takes a few hundred microseconds, and that drifts by a tenth within seconds. So the
contenders take turns call by call, in every order, and a ratio is the median of the turns' ratios.
"""

import contextlib
import functools
import itertools
import time

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

# The number of arguments, the number of all-reduces, and whether a time includes the step itself.
CASES = {
    "dispatch": (300, 1, False),
    "tiny step": (2, 16, True),
    "tiny step, set_mesh": (2, 16, True),
}
WARM_UP_TURNS = 6


def measure(case, mesh, builds, turns):
    """One row of the report. `builds` has the package and the workspace of each `jx.jit`.

    Under "jax.jit" the all-reduces are ours too, written by hand.
    """
    count, sums, waits = CASES[case]

    def program(total):
        @jax.shard_map(mesh=mesh, in_specs=(P(), P("tp")), out_specs=P(), check_vma=False)
        def layers(x, w):
            for _ in range(sums):
                x = total(x * w)
            return x

        return lambda x, w, *others: layers(x, w)

    psum = functools.partial(jax.lax.psum, axis_name="tp")
    steps = {name: jx.jit(program(psum), ws, keep_unused=True) for name, (jx, ws) in builds.items()}
    jx, _ = builds["jx.jit"]
    ws = jx.Workspace(mesh, "tp", timeout=10, transport="peer")  # A shared one would be warmer.
    steps["jax.jit"] = jax.jit(program(lambda x: jx.all_reduce(x, ws)), keep_unused=True)
    x, w = np.ones((1, 256), np.float32), np.full((mesh.size, 256), 1 / mesh.size, np.float32)
    shardings = [NamedSharding(mesh, spec) for spec in [P(), *[P("tp")] * (count - 1)]]
    args = jax.device_put([x, *[w] * (count - 1)], shardings)

    seconds, orders = {name: [] for name in steps}, itertools.cycle(itertools.permutations(steps))
    with jax.set_mesh(mesh) if "set_mesh" in case else contextlib.nullcontext():
        for name in itertools.chain(*itertools.islice(orders, WARM_UP_TURNS + turns)):
            start = time.perf_counter()
            result = steps[name](*args)
            dispatched = time.perf_counter()
            result.block_until_ready()
            seconds[name].append((time.perf_counter() if waits else dispatched) - start)
    ws.close()
    us = {name: 1e6 * np.array(each[WARM_UP_TURNS:]) for name, each in seconds.items()}
    row = {"case": case} | {f"{name} us": float(np.median(each)) for name, each in us.items()}
    ours = us.pop("jx.jit")
    return row | {f"% over {name}": _percent_over(ours / theirs) for name, theirs in us.items()}


def _percent_over(ratios):
    """The median, and half the width of its 95% confidence interval, by order statistics."""
    spread = min(0.5, 0.98 / len(ratios) ** 0.5)
    low, median, high = 100 * (np.quantile(ratios, [0.5 - spread, 0.5, 0.5 + spread]) - 1)
    return f"{median:+.1f} ± {(high - low) / 2:.1f}"
