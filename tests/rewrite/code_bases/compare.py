"""Runs each code base with and without `python -m jax_ext run`, and prints what each gets.

It fails if the float32 tokens differ, if `jx.jit` warns, if a step has no call of jax_ext, or if a
mixture of experts is not fused.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
DRIVERS = [path.stem.removeprefix("drive_") for path in sorted(HERE.glob("drive_*.py"))]
DEVICES = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4", "PJRT_NPROC": "16"}
COLUMNS = {
    "Fused norms": r"became .*(RMS|layer) norm",
    "Matmuls in chains": r"in matmul_chain",
    # Attention's matmuls have a batch dimension, and no weights.
    "Weight matmuls left": r"matmul .*left to XLA, because (?!it has a batch|it is an outer)",
    "XLA's collectives": r"XLA runs its own",
}


def cases(name: str, *launcher: str, dtypes: list[str]) -> dict[tuple[str, str], str]:
    """The output of each case of a driver, by its name and its dtype."""
    command = [sys.executable, *launcher, str(HERE / f"drive_{name}.py"), *dtypes]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | DEVICES,
            text=True,
            timeout=1800,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    if done.returncode or re.search(r"Warning: jx\.jit", done.stdout):
        sys.exit(f"{name} failed:\n{done.stdout}")
    found = re.findall(r"(?ms)^case (.+?) in (\w+)$(.*?^tokens .*?$)", done.stdout)
    return {(case, dtype): output for case, dtype, output in found}


def count(pattern: str, report: str) -> int:
    lines = [line for line in report.splitlines() if re.search(pattern, line)]
    return sum(int((re.findall(r"(\d+) times\)$", line) or [1])[0]) for line in lines)


def main() -> None:
    rows, passed = [], True
    for name in sys.argv[1:] or DRIVERS:
        stock = cases(name, dtypes=["float32"])
        ours = cases(name, "-m", "jax_ext", "run", "--explain", dtypes=["float32", "bfloat16"])
        for (case, _), want in stock.items():
            is_same = ours[case, "float32"].splitlines()[-1] == want.splitlines()[-1]
            # The last program of a case is its decode step, or its loop of them.
            report = re.findall(r"(?ms)^jx.jit of .*?^In all.*?$", ours[case, "bfloat16"])[-1:]
            print(f"{case}\n{''.join(report)}\n", file=sys.stderr)
            counts = [count(pattern, "".join(report)) for pattern in COLUMNS.values()]
            rows.append([case, "yes" if is_same else "NO", *counts])
            passed &= is_same and counts[0] > 0
            passed &= "Mixtral" not in case or "became an Experts stage" in "".join(report)
    head = ["Code base", "Same tokens in float32", *COLUMNS]
    for row in head, ["---"] * len(head), *rows:
        print("| " + " | ".join(map(str, row)) + " |")
    sys.exit(0 if passed and rows else 1)


if __name__ == "__main__":
    main()
