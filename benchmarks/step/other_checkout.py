"""A `Runner` in a child process that imports another checkout's jax_ext.

Two builds cannot share a process, since they register the same FFI targets.
"""

import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.machinery import PathFinder

_runner = None  # In the child.


def _start(options):
    global _runner
    # An editable install has a finder of its own, which would otherwise be asked first.
    sys.meta_path.sort(key=lambda finder: finder is not PathFinder)
    sys.path.insert(0, str(options.other.resolve()))
    package = importlib.import_module("jax_ext")
    del sys.path[0]
    _runner = importlib.import_module("benchmarks.step.runner").Runner(options, ["jx.jit"])
    return package.__path__[0]


def _call(method, *args):
    return getattr(_runner, method)(*args)


class OtherCheckout:
    def __init__(self, options):
        self._child = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.folder = self._child.submit(_start, options)

    def __getattr__(self, method):
        return lambda *args: self._child.submit(_call, method, *args).result()
