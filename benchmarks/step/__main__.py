"""The whole-step benchmark. options.py has its usage."""

import statistics
import tempfile

import numpy as np

import jax_ext
from benchmarks.harness import report, table
from benchmarks.step import dispatch
from benchmarks.step.options import parse_arguments
from benchmarks.step.other_checkout import import_other
from benchmarks.step.runner import Runner
from benchmarks.traces import keep_graphs_while_tracing


def show(row):
    cells = (f"{k} {v:.3f}" if isinstance(v, float) else f"{k} {v}" for k, v in row.items())
    print(", ".join(cells), flush=True)
    return row


def measure(options, runner, compile_seconds, case, rows):
    """One row of the report. Every ratio is a contender's figure over that of jx.jit."""
    keys = {name: (case, rows, name) for name in runner.compilers}
    results = {name: runner.start(key) for name, key in keys.items()}
    # The programs take turns, so that a drift in the card's clocks touches them all.
    samples = {name: [] for name in keys}
    for name, key in [*keys.items()] * options.rounds:
        samples[name].append(runner.milliseconds(key))
    ms = {name: statistics.median(each) for name, each in samples.items()}
    seconds = {name: compile_seconds[key] for name, key in keys.items()}
    row = {"case": case.name, "rows": rows, "jx.jit ms": ms["jx.jit"]}
    row["weights TB/s"] = runner.weight_bytes() / ms["jx.jit"] / 1e9
    row["jx.jit compile s"] = seconds["jx.jit"]
    ours = results.pop("jx.jit")
    for name, theirs in results.items():
        row[f"{name} ms"], row[f"speed-up on {name}"] = ms[name], ms[name] / ms["jx.jit"]
        row[f"% off {name}"] = 100 * float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
    if "jax.jit" in seconds:
        row["compile / jax.jit's"] = seconds["jx.jit"] / seconds["jax.jit"]
    show(row)
    for name, key in keys.items() if options.kernels else ():
        trace = runner.trace(key)
        print(f"{name}: {trace.total('launches'):.0f} kernels in {trace.graphs:.0f} graphs")
        print(table(trace.kernels[: options.kernels]), flush=True)
    return row


def main(options, scratch):
    if options.kernels:
        keep_graphs_while_tracing()
    packages = {"jx.jit": jax_ext}
    if options.other:
        packages["other"] = import_other(options.other, scratch)
    runner = Runner(options, packages)
    compile_seconds = runner.compile()
    rows = [
        measure(options, runner, compile_seconds, case, count)
        for case in options.cases
        for count in case.rows
    ]
    if ratios := [row["speed-up on jax.jit"] for row in rows if "jax.jit ms" in row]:
        print(f"Speed-up on jax.jit by geometric mean: {statistics.geometric_mean(ratios):.3f}")
    for case in dispatch.CASES if options.dispatch else ():
        rows.append(show(dispatch.measure(case, runner.mesh, runner.builds, options.turns)))
    sizes = dict.fromkeys(f"{case.model}: {case.config}" for case in options.cases)
    report("\n".join([f"\nA decode step on {runner.mesh.size} ranks", *sizes]), rows, options.json)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(parse_arguments(), folder)
