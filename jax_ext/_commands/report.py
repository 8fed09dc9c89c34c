"""Rows of figures, as a table and as JSON, with the hardware that gave them."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax

Row = Mapping[str, object]


def is_split_gpu() -> bool:
    """Whether the devices are slices of one card, as tests/split_gpu makes them."""
    return "SPLIT_GPU" in os.environ and jax.default_backend() == "gpu"


def hardware() -> str:
    """Such as "8 x NVIDIA H200", or "NVIDIA H200, split GPU (4 devices)"."""
    count, kind = jax.device_count(), jax.devices()[0].device_kind
    if is_split_gpu():
        return f"{kind}, split GPU ({count} devices)"
    return f"{count} x {kind}"


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2f}"
    return "" if value is None else str(value)


def table(rows: Sequence[Row]) -> str:
    """A Markdown table with a column for each key. Text goes left, and numbers right."""
    columns = []
    for name in dict.fromkeys(name for row in rows for name in row):
        head, *cells = name, *(_cell(row.get(name)) for row in rows)
        width = max(2, len(head), *map(len, cells))
        text = any(isinstance(row.get(name), str) for row in rows)
        rule = "-" * width if text else "-" * (width - 1) + ":"
        columns.append([c.ljust(width) if text else c.rjust(width) for c in (head, rule, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def report(title: str, rows: Sequence[Row], path: str | Path | None = None) -> None:
    """Prints the rows, and writes them as JSON if there is a `path`."""
    print(f"{title}\n{hardware()}, jax {jax.__version__}\n\n{table(rows)}\n", flush=True)
    if path is not None:
        record = {"title": title, "hardware": hardware(), "jax": jax.__version__, "rows": rows}
        Path(path).write_text(json.dumps(record, indent=1) + "\n")
