"""The passes in order, and the driver that runs them. docs/internals/rewrite.md has the design."""

import functools
import itertools
import os
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jax_ext._rewrite.ir.graph import Graph, serials
from jax_ext._rewrite.ir.op import PerRank, Sealed
from jax_ext._rewrite.ir.printer import show
from jax_ext._rewrite.lower import Lowering
from jax_ext._rewrite.passes.batch_gathers import batch_gathers
from jax_ext._rewrite.passes.batch_sums import batch_sums
from jax_ext._rewrite.passes.canonicalise import canonicalise
from jax_ext._rewrite.passes.complete_experts import complete_experts
from jax_ext._rewrite.passes.find_mixtures import find_mixtures, find_mixtures_early
from jax_ext._rewrite.passes.fuse_column_matmuls import fuse_column_matmuls
from jax_ext._rewrite.passes.fuse_experts import fuse_experts
from jax_ext._rewrite.passes.fuse_norms import fuse_norms, fuse_norms_early
from jax_ext._rewrite.passes.fuse_ragged_matmuls import fuse_ragged_matmuls
from jax_ext._rewrite.passes.fuse_routers import fuse_routers
from jax_ext._rewrite.passes.fuse_row_matmuls import fuse_row_matmuls
from jax_ext._rewrite.passes.gather_for_sorts import gather_for_sorts
from jax_ext._rewrite.passes.infer_shardings import infer_shardings
from jax_ext._rewrite.passes.insert_gathers import insert_gathers
from jax_ext._rewrite.passes.join_sums import finish_joins, join_sums
from jax_ext._rewrite.passes.lift_experts import lift_experts
from jax_ext._rewrite.passes.lift_sums import lift_sums
from jax_ext._rewrite.passes.mark_failures import mark_failures
from jax_ext._rewrite.passes.merge_chains import merge_chains
from jax_ext._rewrite.passes.note_leftovers import note_leftovers
from jax_ext._rewrite.passes.pin_layouts import pin_layouts
from jax_ext._rewrite.passes.prove_uniform import prove_uniform
from jax_ext._rewrite.passes.reduce_shards import reduce_shards
from jax_ext._rewrite.passes.replace_sorts import replace_sorts
from jax_ext._rewrite.passes.replicate_residual import replicate_residual, restore_results
from jax_ext._rewrite.passes.rotate_scans import rotate_scans
from jax_ext._rewrite.passes.scatter_sums import scatter_sums
from jax_ext._rewrite.passes.shard_samplers import shard_samplers
from jax_ext._rewrite.passes.sink_weights import sink_experts, sink_weights
from jax_ext._rewrite.passes.split_sums import split_sums, split_sums_early
from jax_ext._rewrite.passes.sum_on_one_rank import sum_on_one_rank
from jax_ext._rewrite.passes.top_k import fuse_top_k
from jax_ext._rewrite.passes.unroll_scans import unroll_scans
from jax_ext._rewrite.passes.unrotate_scans import unrotate_scans
from jax_ext._rewrite.passes.widen_scatters import widen_scatters
from jax_ext._rewrite.target import Target

Pass = Callable[[Target, Graph], None]

_MATMULS = (
    # A router and a shared expert may be inside the shard_map of the experts, or outside it.
    *(complete_experts, fuse_routers, lift_experts, complete_experts, fuse_routers),
    *(sink_weights, fuse_column_matmuls, unrotate_scans),
    *(fuse_experts, fuse_row_matmuls, merge_chains),
    *(unroll_scans, pin_layouts),  # What XLA would run between the chains.
)

PASSES: tuple[Pass, ...] = (
    # Which values are the same on all ranks, and how each is sharded.
    canonicalise,
    prove_uniform,
    sink_experts,
    find_mixtures_early,
    widen_scatters,
    replicate_residual,
    infer_shardings,
    # Mixtures of experts, before their gathers and sums are taken for collectives of their own.
    find_mixtures,
    fuse_ragged_matmuls,
    # Sorts, before their gathers are taken for embedding lookups.
    replace_sorts,
    gather_for_sorts,
    # All-reduces, each brought to its norm.
    split_sums_early,
    sum_on_one_rank,
    join_sums,
    lift_sums,
    join_sums,
    fuse_norms_early,
    rotate_scans,
    fuse_norms,
    # The other collectives, which might have been part of a norm.
    shard_samplers,
    split_sums,
    fuse_norms,
    scatter_sums,
    finish_joins,
    batch_sums,
    reduce_shards,
    fuse_top_k,
    # Gathers, among them those that the ops above need.
    insert_gathers,
    batch_gathers,
    restore_results,
    # Matmuls, a stage at a time, and then the chains that the stages make.
    *_MATMULS,
    # What a failed call leaves behind, and what is left to XLA.
    mark_failures,
    note_leftovers,
)

ON_ONE_RANK: tuple[Pass, ...] = (
    sink_experts,
    infer_shardings,
    find_mixtures,
    fuse_ragged_matmuls,
    sum_on_one_rank,
    fuse_norms_early,
    rotate_scans,
    fuse_norms,
    *_MATMULS,
)
"""The passes that also run for a workspace of one rank. None is made for their sake alone."""

# Shardings are inferred once, and the passes that come before that run once too.
_ON_FIRST_TARGET = (canonicalise, widen_scatters, replicate_residual, infer_shardings)

checks: list[Callable[[Graph], None]] = []
"""Run after every pass. The tests put the verifier here."""

_dumps = itertools.count()


class Rewritten(NamedTuple):
    program: Graph
    results: Sequence[Any] | None  # None if the program calls no kernel, and so stays as it was.
    failures: dict[str, str]  # The traceback of each pass that failed, by its name.


class _PassFailed(Exception):
    """Its argument is the pass, and its cause is what the pass raised."""


def rewrite(
    name: str, read: Callable[[], Graph], targets: Sequence[Target], args: Sequence[Any]
) -> Rewritten:
    """Runs the passes on `read()` for each target in turn, and traces the result on `args`.

    A pass that fails may leave the graph half edited, so the others run again on a new one.
    """
    passes = list(PASSES)
    failures: dict[str, str] = {}
    while True:
        program = read()
        try:
            return Rewritten(program, _attempt(name, passes, targets, program, args), failures)
        except _PassFailed as error:
            (failed,) = error.args
            failures[failed.__name__] = "".join(traceback.format_exception(error.__cause__))
            passes = [run for run in passes if run is not failed]


def _attempt(
    name: str,
    passes: Sequence[Pass],
    targets: Sequence[Target],
    program: Graph,
    args: Sequence[Any],
) -> Sequence[Any] | None:
    if program.result.origin.eqn is None:
        return None
    dump, starts = _dumper(name), []
    dump("read", program)
    for target, run in itertools.product(targets, passes):
        if run is passes[0] and target is not targets[0]:
            _seal(program)
        target.is_last = target is targets[-1]
        if not _applies(run, target, is_first=target is targets[0]):
            continue
        starts.append((next(serials), run))
        try:
            run(target, program)
            for check in checks:
                check(program)
        except Exception as error:
            raise _PassFailed(run) from error
        dump(run.__name__, program)
    if not any(node.op.is_kernel for _, node in program.walk()):
        return None
    lowering = Lowering()
    try:  # In a jit of its own, so that a failure half way leaves nothing behind.
        results: Sequence[Any] = jax.jit(functools.partial(lowering.graph, program))(*args)
    except Exception as error:
        makers = [
            run for start, run in starts if lowering.failed and start < lowering.failed.serial
        ]
        if makers:
            raise _PassFailed(makers[-1]) from error
        raise
    return results


def _applies(run: Pass, target: Target, *, is_first: bool) -> bool:
    if not target.axes or run in _MATMULS:
        return target.has_workspace and run in ON_ONE_RANK
    return is_first or run not in _ON_FIRST_TARGET


def _seal(program: Graph) -> None:
    for _, node in program.walk():
        node.replicated = ()
        if node.op.is_kernel and isinstance(node.op, PerRank) and not isinstance(node.op, Sealed):
            node.op = Sealed(node.op)


def _dumper(name: str) -> Callable[[str, Graph], object]:
    if not (root := os.environ.get("JAX_EXT_DUMP_PASSES")):
        return lambda step, graph: None
    folder, steps = Path(root, f"{os.getpid()}.{next(_dumps)}.{name}"), itertools.count()
    folder.mkdir(parents=True, exist_ok=True)
    return lambda step, graph: (folder / f"{next(steps):02}.{step}.txt").write_text(show(graph))
