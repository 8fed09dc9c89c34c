"""Runs a Python program with `jax.jit` replaced by `jx.jit`."""

import argparse
import runpy
import sys
from pathlib import Path

from jax_ext._rewrite.install import install

USAGE = "python -m jax_ext run [--explain] (script.py | -m module) [arguments]"


def main(words: list[str]) -> None:
    """The program's arguments, devices and exit status are its own."""
    parser = argparse.ArgumentParser(usage=USAGE, prog="python -m jax_ext run", description=__doc__)
    parser.add_argument("--explain", action="store_true", help="print what each program became")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("program", help="a script, or with -m a module")
    own = next((i + 1 for i, word in enumerate(words) if not word.startswith("-")), len(words))
    options = parser.parse_args(words[:own])
    path = Path(options.program)
    if not options.is_module and not path.exists():
        parser.error(f"there is no file {options.program}")
    install(explain=options.explain)
    sys.argv = [options.program, *words[own:]]
    if options.is_module:
        runpy.run_module(options.program, run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:  # As `python script.py` does, in place of the working directory.
        sys.path[0] = str(path.resolve().parent)
    runpy.run_path(options.program, run_name="__main__")
