"""Keeps a KV cache in the layout in which it comes and goes.

XLA's layout assignment gives an updated cache the layout that attention's matmul prefers. It then
transposes the whole cache before the update, and back after it, in every step. With the layout
pinned the update is in place, and the matmul reads the cache as it lies.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, dtypes
from jax.experimental.layout import Layout, with_layout_constraint

from jax_ext._rewrite.analysis.dataflow import reached
from jax_ext._rewrite.analysis.propagate import UPDATES
from jax_ext._rewrite.ir.graph import Graph, Node, Value, replace
from jax_ext._rewrite.ir.op import PerRank, Scan, ShardMap
from jax_ext._rewrite.ir.sharding import is_ordinary, sharding_of
from jax_ext._rewrite.target import Target
from jax_ext._setup.workspace import Workspace

_COPIES = ("sharding_constraint", "reshard", "pvary", "copy")


def pin_layouts(target: Target, program: Graph) -> None:
    if target.transformed or target.has_own_layouts:
        return

    # Not into a loop's carry, which XLA transposes only once for all the iterations.
    def passes(node: Node, to: Value) -> bool:
        if isinstance(node.op, Scan):
            return to in node.op.stacks_in(node.bodies[0].inputs)
        return isinstance(node.op, ShardMap) or node.name in (*UPDATES, *_COPIES)

    arguments = reached(program, filter(_may_be_cache, program.inputs), passes)
    updates = [(graph, node) for graph, node in program.walk() if node.name in UPDATES]
    # All are found before the first pin, which would hide the later updates of the same cache.
    for graph, node in [(g, node) for g, node in updates if node.inputs[0] in arguments]:
        if _is_stored(node.output):
            _pin(target, graph, node)


def _may_be_cache(value: Value) -> bool:
    """An order of the axes is not the whole layout of PRNG keys, or of packed 4-bit numbers."""
    is_number = is_ordinary(value) and jnp.issubdtype(value.dtype, jnp.number)
    return is_number and len(value.shape) >= 3 and dtypes.itemsize_bits(value.dtype) >= 8


def _pin(target: Target, graph: Graph, node: Node) -> None:
    old, mesh, dims = node.output, target.mesh_at(node.origin), sharding_of(node.output)
    is_unknown = old.sharding is None and any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    if not is_unknown and not target.objection(node.origin, 0, (old.shape, dims)):
        pin = target.per_rank(graph, node.origin, PinLayout(), [(old, dims)], [(old.aval, dims)])
        replace(old, pin.output)


def _is_stored(value: Value) -> bool:
    """Whether it is, or is updated into, one of its graph's results."""
    pending = [value] if _may_be_cache(value) else []
    for each in pending:
        for user in each.users:
            if user.name == "Result":
                return True
            if user.name in (*UPDATES, *_COPIES) and user.inputs[0] is each:
                pending.append(user.output)
    return False


@dataclass(frozen=True)
class PinLayout(PerRank):
    """On each shard, because with jax 0.10 XLA gathers a sharded array to constrain its layout."""

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        return [with_layout_constraint(shards[0], Layout(tuple(range(shards[0].ndim))))]
