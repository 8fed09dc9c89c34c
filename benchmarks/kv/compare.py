"""The suites of transfer.py, with this jax_ext and with another version of it.

python -m benchmarks.kv.compare FOLDER [arguments of benchmarks.kv.transfer]

FOLDER has the other version's built `jax_ext` package. Each version runs in a process of its own.
The two take short turns on the devices, so that a drift in the machine's speed reaches both.
"""

import argparse
import contextlib
import fcntl
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import jax_ext
from benchmarks.harness import table

PARTNER = "KV_BENCHMARK_PARTNER"  # A socket to the other process, and whether that goes first.


@contextlib.contextmanager
def alone():
    """KV benchmarks that are started together compile at the same time, and measure one by one."""
    with Path(tempfile.gettempdir(), f"jax_ext_kv_benchmark.{os.getuid()}").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def turn():
    """Runs alone, and alternates with the other version's process if there is one."""
    if PARTNER not in os.environ:
        with alone():
            yield
        return
    line, is_second = map(int, os.environ[PARTNER].split())

    def meet(times):
        for _ in range(times):
            os.write(line, b".")
            if not os.read(line, 1):
                raise SystemExit("the other version's process has ended")

    meet(1 + is_second)
    with alone():
        yield
    meet(2 - is_second)


def start(folder, package, line, is_second, arguments):
    """Python looks in `folder` first, where it finds these benchmarks and that package alone."""
    folder.mkdir()
    (folder / "jax_ext").symlink_to(package.resolve(strict=True))
    (folder / "benchmarks").symlink_to(Path(__file__).resolve().parents[1])
    settings = {PARTNER: f"{line.fileno()} {is_second}", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with line:
        return subprocess.Popen(
            [sys.executable, "-m", "benchmarks.kv.transfer", *arguments, "--json", folder],
            cwd=folder,
            env=os.environ | settings,
            pass_fds=[line.fileno()],
            stdout=sys.stderr,  # It shows the progress.
        )


def side_by_side(own, other):
    row = {}
    for name, value in own.items():
        row[name] = value
        if name in ("send us", "recv us", "us"):
            row |= {f"other {name}": other[name], f"{name[:-2]}speed-up": other[name] / value}
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    packages = Path(jax_ext.__file__).parent, options.folder / "jax_ext"
    with tempfile.TemporaryDirectory() as top:
        folders, lines = [Path(top, name) for name in ("own", "other")], socket.socketpair()
        both = [start(folders[i], packages[i], lines[i], i, options.arguments) for i in (0, 1)]
        if any([process.wait() for process in both]):
            raise SystemExit(1)
        for path in sorted(folders[0].glob("*.json")):
            own, other = (json.loads((folder / path.name).read_text()) for folder in folders)
            rows = table(list(map(side_by_side, own["rows"], other["rows"])))
            print(f"{own['title']}\n{own['hardware']}, jax {own['jax']}\n\n{rows}\n")


if __name__ == "__main__":
    main()
