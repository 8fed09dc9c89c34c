"""Records, for `explain`, the collectives for which no pass had an op."""

from jax_ext._rewrite.analysis.dataflow import named_axes
from jax_ext._rewrite.analysis.patterns import reduced_dims
from jax_ext._rewrite.analysis.propagate import UNMATCHED
from jax_ext._rewrite.ir.graph import Graph, Node
from jax_ext._rewrite.ir.notes import Stays, leave
from jax_ext._rewrite.ir.sharding import sharding_of
from jax_ext._rewrite.target import Target

_COLLECTIVES = ("pmax", "pmin", "all_to_all", "ragged_all_to_all", "ppermute")


def note_leftovers(target: Target, program: Graph) -> None:
    for _, node in program.walk():
        _note(target, node)


def _note(target: Target, node: Node) -> None:
    if node.name.startswith("jax_ext_"):
        node.notes = [Stays(node.origin, f"a call of {node.name.removeprefix('jax_ext_')}")]
    elif node.name in _COLLECTIVES:
        if set(named_axes(node)) & set(target.axes):
            leave(node, node.name, "jax_ext has no op for it")
    elif node.name in UNMATCHED and node.output.size:
        sharded = target.sharded_dims(sharding_of(node.inputs[0]))
        if set(reduced_dims(node)) & set(sharded):
            leave(node, f"{node.name} over a sharded axis", "jax_ext has no op for it")
