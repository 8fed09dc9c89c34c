"""Imports another checkout's jax_ext beside this one.

Two processes that run the same code differ by up to a fifth in their time to dispatch, so the
builds have to share one. The other build is copied, with every name changed that both register.
"""

import importlib
import shutil
import sys
from pathlib import Path

PYTHON_NAMES = {b"jax_ext": b"jax_ext_other", b"jx_marker": b"jx_other_marker"}
NATIVE_NAMES = {b"__nb_internals_": b"__nb_other_one_"}  # The key of nanobind's table of types.


def import_other(checkout, scratch):
    if not any((checkout / "jax_ext").glob("_native*.so")):
        raise SystemExit(
            f"{checkout}/jax_ext has no native module. Build that version with "
            "`pip install --no-deps --target FOLDER CHECKOUT`, and pass the folder."
        )
    package = shutil.copytree(
        checkout / "jax_ext",
        Path(scratch, "jax_ext_other"),
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    for pattern, names in ("*.py", PYTHON_NAMES), ("*.so", NATIVE_NAMES):
        for path in package.rglob(pattern):
            content = path.read_bytes()
            for old, new in names.items():
                content = content.replace(old, new)
            path.write_bytes(content)
    sys.path.append(scratch)
    return importlib.import_module(package.name)
