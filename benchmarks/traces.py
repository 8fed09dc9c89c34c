"""What the GPU's kernels took, from a `jax.profiler` trace."""

import collections
import os
import re
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jax

# Between traced runs: far more than the host's and the device's clocks disagree by.
GAP_SECONDS = 0.01


class Trace(NamedTuple):
    """One run, on one rank."""

    kernels: list[dict]  # Each has "kernel", "launches" and "us". The slowest is first.
    graphs: float  # Launches of CUDA graphs.

    def total(self, column):
        return sum(kernel[column] for kernel in self.kernels)


def keep_graphs_while_tracing():
    """Call it before JAX starts. Otherwise XLA uses no CUDA graphs while it is traced."""
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"--xla_enable_command_buffers_during_profiling=true {flags}"


def trace_each(runs, ranks, waiting):
    """A `Trace` of one call of each function in `runs`.

    A kernel whose name matches `waiting` spins until the last rank comes, which may be the host's
    fault. So each of its launches counts as long as it took on the quickest rank.
    """
    with tempfile.TemporaryDirectory() as folder:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level, options.enable_hlo_proto = 0, False
        with jax.profiler.trace(folder, profiler_options=options):
            for run in runs:
                with jax.profiler.TraceAnnotation("one run"):
                    time.sleep(GAP_SECONDS)
                    jax.block_until_ready(run())
                    time.sleep(GAP_SECONDS)
        data = jax.profiler.ProfileData.from_file(str(max(Path(folder).rglob("*.xplane.pb"))))
    windows, graphs, kernels = [], [], []
    for plane in data.planes:
        for line in plane.lines:
            if plane.name.startswith("/device:") and line.name.startswith("Stream"):
                kernels += [(e.start_ns, e.duration_ns, e.name) for e in line.events]
            elif plane.name.startswith("/host:"):
                windows += [(e.start_ns, e.end_ns) for e in line.events if e.name == "one run"]
                graphs += [e.start_ns for e in line.events if e.name.startswith("cuGraphLaunch")]
    return [
        Trace(
            _by_name([kernel for kernel in kernels if start <= kernel[0] < end], ranks, waiting),
            sum(start <= launch < end for launch in graphs) / ranks,
        )
        for start, end in sorted(windows)
    ]


def _by_name(kernels, ranks, waiting):
    times = collections.defaultdict(list)
    for _, duration, name in sorted(kernels):
        times[name].append(duration / 1e3)
    launches, us = collections.Counter(), collections.Counter()
    for name, each in times.items():
        family = re.sub(r"[_.]\d+$", "", name)[:70]
        launches[family] += len(each) / ranks
        if re.search(waiting, name):
            us[family] += sum(min(each[i : i + ranks]) for i in range(0, len(each), ranks))
        else:
            us[family] += sum(each) / ranks
    return [{"kernel": name, "launches": launches[name], "us": t} for name, t in us.most_common()]
