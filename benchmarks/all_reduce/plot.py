"""Plots the JSON files of benchmarks/all_reduce/norm.py, one column for each.

python -m benchmarks.all_reduce.plot w2.json w4.json --output all_reduce.png
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

CURVES = {
    "jax_ext": "o-C0",
    "jax_ext_fp8": ".:C0",
    "flashinfer_one_shot": "s--C1",
    "flashinfer_two_shot": "^--C3",
    "psum": "d--C2",
}
RIVALS = {"FlashInfer's better kernel": "flashinfer", "psum + norm": "psum"}


def plot_times(axes, rows):
    hidden = max(row["hidden"] for row in rows)
    for name, style in CURVES.items():
        curve = [r for r in rows if r["contender"] == name and r["hidden"] == hidden]
        if curve:
            axes.loglog([r["tokens"] for r in curve], [r["us"] for r in curve], style, label=name)
    axes.set_ylabel(f"µs a call at hidden {hidden}")


def plot_speedups(axes, rows):
    def best(prefix, ours):
        same = [r for r in rows if (r["tokens"], r["hidden"]) == (ours["tokens"], ours["hidden"])]
        times = [r["us"] for r in same if r["contender"].startswith(prefix)]
        return min(times, default=float("nan"))

    rows = [row for row in rows if row["contender"] in CURVES]
    for label, prefix in RIVALS.items():
        if not any(row["contender"].startswith(prefix) for row in rows):
            continue
        for hidden in sorted({row["hidden"] for row in rows}):
            ours = [r for r in rows if r["contender"] == "jax_ext" and r["hidden"] == hidden]
            ratios = [best(prefix, row) / row["us"] for row in ours]
            axes.semilogx([r["tokens"] for r in ours], ratios, "o-", label=f"{label}, {hidden}")
    axes.axhline(1, color="grey")
    axes.set(xlabel="tokens", ylabel="times faster than", ylim=(0, None))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--output", default="all_reduce.png")
    options = parser.parse_args()
    count = len(options.files)
    figure, grid = plt.subplots(
        2, count, figsize=(4.6 * count, 6.5), sharex=True, squeeze=False, layout="constrained"
    )
    for path, (top, bottom) in zip(options.files, grid.T, strict=True):
        record = json.loads(path.read_text())
        top.set_title(f"W = {record['rows'][0]['ranks']}\n{record['hardware']}", fontsize=10)
        plot_times(top, record["rows"])
        plot_speedups(bottom, record["rows"])
        for axes in top, bottom:
            axes.grid(alpha=0.3)
            axes.legend(fontsize=8)
    figure.suptitle(record["title"])
    figure.savefig(options.output, dpi=100)


if __name__ == "__main__":
    main()
