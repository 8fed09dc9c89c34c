"""Plots the JSON files of benchmarks/step/decode_step.py, one panel for each.

python -m benchmarks.step.plot decode.json --output docs/decode_step.png
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np


def plot_bars(axes, rows):
    variants, batches = (list(dict.fromkeys(r[key] for r in rows)) for key in ("variant", "batch"))
    places, width = np.arange(len(batches)), 0.8 / len(variants)
    for i, variant in enumerate(variants):
        times = [row["ms a token"] for row in rows if row["variant"] == variant]
        axes.bar_label(
            axes.bar(places + (i + 0.5) * width - 0.4, times, width, label=variant), fmt="%.1f"
        )
    axes.set(xticks=places, xticklabels=batches, xlabel="batch", ylabel="ms a token")
    axes.margins(y=0.1)
    axes.legend(loc="upper left")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--output", default="decode_step.png")
    options = parser.parse_args()
    records = [json.loads(path.read_text()) for path in options.files]
    figure = plt.figure(figsize=(4.6 * len(records), 3.6), layout="constrained")
    panels = figure.subplots(1, len(records), sharey=True, squeeze=False)[0]
    for record, axes in zip(records, panels, strict=True):
        axes.set_title(record["hardware"], fontsize=10)
        plot_bars(axes, record["rows"])
    figure.suptitle(records[0]["title"])
    figure.savefig(options.output, dpi=100)


if __name__ == "__main__":
    main()
