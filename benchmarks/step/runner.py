"""Compiles and times the programs of one process."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from benchmarks.step.workloads import WORKLOADS, Maker, shapes_of
from benchmarks.traces import trace_each

MAX_QUEUED = 30
WAITING_KERNELS = "(?i)jx::|all.?reduce|all.?gather|psum"


def timed(function, *args):
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


class Runner:
    """A program is named by its case, its rows, and "jx.jit" or "jax.jit"."""

    def __init__(self, options, compilers):
        self.options = options
        self.mesh = Mesh(jax.devices()[: options.ranks], ("tp",))
        self.ws = jx.Workspace(self.mesh, "tp", timeout=10, transport="peer")
        self.workloads = {case: WORKLOADS[case.model](case, self.mesh) for case in options.cases}
        keys = [(case, r, c) for case in options.cases for r in case.rows for c in compilers]
        self.lowered = {key: timed(self._lower, *key) for key in keys}
        self.case = None

    def _lower(self, case, rows, compiler):
        workload = self.workloads[case]
        weights, state = shapes_of((workload.weights(), workload.state(rows)))
        settings = {"donate_argnums": 1, "out_shardings": jax.tree.map(lambda x: x.sharding, state)}
        if compiler == "jax.jit":
            return jax.jit(workload.step(None), **settings).lower(weights, state)
        return jx.jit(workload.step(self.ws), self.ws, **settings).lower(weights, state)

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
        result = workload.result(self._steps(key, 1))
        self.ws.check()
        return result

    def _steps(self, key, count):
        program, state = self.programs[key], self.states[key[1]]
        for _ in range(count):
            state = program(self.weights, state)
        self.states[key[1]] = jax.block_until_ready(state)
        return state

    def milliseconds(self, key):
        """Of one step, among many that are queued together, which hides their dispatch."""
        self._steps(key, 1)
        count = min(MAX_QUEUED, 1 + int(self.options.seconds / timed(self._steps, key, 1)[1]))
        seconds = timed(self._steps, key, count)[1]
        self.ws.check()
        return seconds / count * 1e3

    def weight_bytes(self):
        """What one step reads, which is all but the embedding table."""
        table = self.weights["table"].nbytes if "table" in self.weights else 0
        return sum(x.nbytes for x in jax.tree.leaves(self.weights)) - table

    def trace(self, key):
        run = functools.partial(self._steps, key, 1)
        return trace_each([run], self.mesh.size, WAITING_KERNELS)[0]

    def dispatch_microseconds(self, arguments=300):
        """Of one small program: under jx.jit, and with the same op by hand under jax.jit."""

        @jax.shard_map(mesh=self.mesh, in_specs=(P(None, "tp"), P("tp")), out_specs=P())
        def by_hand(x, w):
            return jx.all_reduce(x @ w, self.ws)

        steps = {
            "jx.jit": jx.jit(lambda x, w, *others: x @ w, self.ws, keep_unused=True),
            "jax.jit": jax.jit(lambda x, w, *others: by_hand(x, w), keep_unused=True),
        }
        specs = [P(None, "tp"), *[P("tp")] * (arguments - 1)]
        ones = np.ones((8 * self.mesh.size,) * 2, np.float32)
        args = jax.device_put([ones] * arguments, [NamedSharding(self.mesh, s) for s in specs])
        samples = {name: [] for name in steps}
        for name in [*steps] * 50 * self.options.rounds:
            result, seconds = timed(steps[name], *args)
            result.block_until_ready()
            samples[name].append(seconds * 1e6)
        return {name: float(np.median(each)) for name, each in samples.items()}
