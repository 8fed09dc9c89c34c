"""Compiles and times the benchmark's programs."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor

import jax
from jax.sharding import Mesh

from benchmarks.step.workloads import WORKLOADS, Maker, shapes_of
from benchmarks.traces import trace_each

MAX_QUEUED = 30
WAITING_KERNELS = "(?i)jx::|all.?reduce|all.?gather|psum"


def timed(function, *args):
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


class Runner:
    """A program is named by its case, its rows, and "jax.jit" or a name in `packages`."""

    def __init__(self, options, packages):
        self.options = options
        self.mesh = Mesh(jax.devices()[: options.ranks], ("tp",))
        self.builds = {
            name: (jx, jx.Workspace(self.mesh, "tp", timeout=10, transport="peer"))
            for name, jx in packages.items()
        }
        self.compilers = [*packages, *([] if options.no_stock else ["jax.jit"])]
        self.workloads = {case: WORKLOADS[case.model](case, self.mesh) for case in options.cases}
        keys = [(case, r, c) for case in options.cases for r in case.rows for c in self.compilers]
        self.lowered = {key: timed(self._lower, *key) for key in keys}
        self.case = None

    def _lower(self, case, rows, compiler):
        workload = self.workloads[case]
        weights, state = shapes_of((workload.weights(), workload.state(rows)))
        settings = {"donate_argnums": 1, "out_shardings": jax.tree.map(lambda x: x.sharding, state)}
        if compiler == "jax.jit":
            return jax.jit(workload.step(None, None), **settings).lower(weights, state)
        jx, ws = self.builds[compiler]
        return jx.jit(workload.step(jx, ws), ws, **settings).lower(weights, state)

    def compile(self):
        """Returns each program's seconds from the function to the executable."""
        recipes = [(w.weights(), [*map(w.state, c.rows)]) for c, w in self.workloads.items()]
        with ThreadPoolExecutor(1 if self.options.serial else len(self.lowered) + 1) as pool:
            maker = pool.submit(Maker, recipes)
            done = {key: pool.submit(timed, low.compile) for key, (low, _) in self.lowered.items()}
        self.make = maker.result()
        self.programs = {key: future.result()[0] for key, future in done.items()}
        return {key: self.lowered[key][1] + future.result()[1] for key, future in done.items()}

    def start(self, key):
        """Runs a program's first step, and returns numbers that depend on all its layers."""
        case, rows, _ = key
        workload = self.workloads[case]
        if case != self.case:
            self.case, self.weights, self.states = case, None, {}  # The old weights go first.
            self.weights = self.make(workload.weights())
        self.states[rows] = self.make(workload.state(rows))
        return workload.result(self._steps(key, 1))

    def _steps(self, key, count):
        program, state = self.programs[key], self.states[key[1]]
        for _ in range(count):
            state = program(self.weights, state)
        self.states[key[1]] = jax.block_until_ready(state)
        for _, ws in self.builds.values():
            ws.check()
        return state

    def milliseconds(self, key):
        """Of one step, among many that are queued together, which hides their dispatch."""
        self._steps(key, 1)
        count = min(MAX_QUEUED, 1 + int(self.options.seconds / timed(self._steps, key, 1)[1]))
        return timed(self._steps, key, count)[1] / count * 1e3

    def weight_bytes(self):
        """What one step reads, which is all but the embedding table."""
        table = self.weights["table"].nbytes if "table" in self.weights else 0
        return sum(x.nbytes for x in jax.tree.leaves(self.weights)) - table

    def trace(self, key):
        run = functools.partial(self._steps, key, 1)
        return trace_each([run], self.mesh.size, WAITING_KERNELS)[0]
