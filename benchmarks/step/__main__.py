"""The whole-step benchmark. options.py has its usage."""

import os
import statistics
import tempfile

import numpy as np

from benchmarks.harness import report, table
from benchmarks.step.options import parse_arguments
from benchmarks.step.other_checkout import OtherCheckout
from benchmarks.step.runner import Runner
from benchmarks.traces import keep_graphs_while_tracing


def show(row):
    cells = (f"{k} {v:.3f}" if isinstance(v, float) else f"{k} {v}" for k, v in row.items())
    print(", ".join(cells), flush=True)
    return row


def measure(options, contenders, compile_seconds, case, rows):
    """One row of the report. Every ratio is a contender's figure over that of jx.jit."""
    programs = {name: (runner, (case, rows, jit)) for name, (runner, jit) in contenders.items()}
    results = {name: runner.start(key) for name, (runner, key) in programs.items()}
    # The programs take turns, so that a drift in the card's clocks touches them all.
    samples = {name: [] for name in programs}
    for name, (runner, key) in [*programs.items()] * options.rounds:
        samples[name].append(runner.milliseconds(key))
    ms = {name: statistics.median(each) for name, each in samples.items()}
    seconds = {name: compile_seconds[runner][key] for name, (runner, key) in programs.items()}
    row = {"case": case.name, "rows": rows, "jx.jit ms": ms["jx.jit"]}
    row["weights TB/s"] = programs["jx.jit"][0].weight_bytes() / ms["jx.jit"] / 1e9
    row["jx.jit compile s"] = seconds["jx.jit"]
    ours = results.pop("jx.jit")
    for name, theirs in results.items():
        row[f"{name} ms"], row[f"speed-up on {name}"] = ms[name], ms[name] / ms["jx.jit"]
        row[f"% off {name}"] = 100 * float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
    if "jax.jit" in seconds:
        row["compile / jax.jit's"] = seconds["jx.jit"] / seconds["jax.jit"]
    show(row)
    for name, (runner, key) in programs.items() if options.kernels else ():
        trace = runner.trace(key)
        print(f"{name}: {trace.total('launches'):.0f} kernels in {trace.graphs:.0f} graphs")
        print(table(trace.kernels[: options.kernels]), flush=True)
    return row


def dispatch(name, runner):
    us = runner.dispatch_microseconds()
    row = {"case": f"dispatch of {name}"} | {f"{jit} us": value for jit, value in us.items()}
    return show(row | {"dispatch / jax.jit's": us["jx.jit"] / us["jax.jit"]})


def main(options, scratch):
    if options.kernels:
        keep_graphs_while_tracing()
    other = None
    if options.other:
        # The two processes share the card, and XLA's choices of matmul kernels. Tuned apart, the
        # same program would differ by a few percent.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.4")
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"--xla_gpu_per_fusion_autotune_cache_dir={scratch} {flags}"
        other = OtherCheckout(options)
    compilers = ["jx.jit"] if options.no_stock else ["jx.jit", "jax.jit"]
    here = Runner(options, compilers)
    contenders, runners = {jit: (here, jit) for jit in compilers}, {"this checkout": here}
    if other:
        print(f"other is {other.folder.result()}", flush=True)
        contenders["other"], runners["other"] = (other, "jx.jit"), other

    # One process after the other, because XLA times kernels as it compiles.
    compile_seconds = {runner: runner.compile() for runner in runners.values()}
    rows = [
        measure(options, contenders, compile_seconds, case, count)
        for case in options.cases
        for count in case.rows
    ]
    if ratios := [row["speed-up on jax.jit"] for row in rows if "jax.jit ms" in row]:
        print(f"Speed-up on jax.jit by geometric mean: {statistics.geometric_mean(ratios):.3f}")
    rows += [dispatch(*each) for each in runners.items() if options.dispatch]
    sizes = dict.fromkeys(f"{case.model}: {case.config}" for case in options.cases)
    report("\n".join([f"\nA decode step on {here.mesh.size} ranks", *sizes]), rows, options.json)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(parse_arguments(), folder)
