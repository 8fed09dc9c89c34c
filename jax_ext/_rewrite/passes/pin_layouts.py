"""Keeps a KV cache in the layout in which it comes and goes.

XLA's layout assignment gives an updated cache the layout that attention's matmul prefers. It then
transposes the whole cache before the update, and back after it, in every step. With the layout
pinned the update is in place, and the matmul reads the cache as it lies.
"""

from dataclasses import dataclass

from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint

from jax_ext._rewrite.analysis.dataflow import reached
from jax_ext._rewrite.ir.graph import Graph, Node, Value, add, replace
from jax_ext._rewrite.ir.op import Global, Scan, ShardMap
from jax_ext._rewrite.ir.sharding import is_ordinary
from jax_ext._rewrite.target import Target

_UPDATES = ("dynamic_update_slice", "scatter")
_COPIES = ("sharding_constraint", "reshard", "pvary", "copy")


def pin_layouts(target: Target, program: Graph) -> None:
    if target.transformed or target.has_own_layouts:
        return

    # Not into a loop's carry, which XLA transposes only once for all the iterations.
    def passes(node: Node, to: Value) -> bool:
        if isinstance(node.op, Scan):
            return to in node.bodies[0].inputs[node.op.consts + node.op.carries :]
        return isinstance(node.op, ShardMap) or node.name in (*_UPDATES, *_COPIES)

    arguments = reached(program, (x for x in program.inputs if len(x.shape) >= 3), passes)
    for _, node in program.walk():
        if node.name in _UPDATES and node.inputs[0] in arguments and _is_stored(old := node.output):
            new = add(PinLayout(), node.origin, [old], [old.aval]).output
            new.sharding = old.sharding
            replace(old, new)


def _is_stored(value: Value) -> bool:
    """Whether it is, or is updated into, one of its graph's results."""
    pending = [value] if is_ordinary(value) and len(value.shape) >= 3 else []
    for each in pending:
        for user in each.users:
            if user.name == "Result":
                return True
            if user.name in (*_UPDATES, *_COPIES) and user.inputs[0] is each:
                pending.append(user.output)
    return False


@dataclass(frozen=True)
class PinLayout(Global):
    def lower(self, *args: Array) -> list[Array]:
        return [with_layout_constraint(args[0], Layout(tuple(range(args[0].ndim))))]
