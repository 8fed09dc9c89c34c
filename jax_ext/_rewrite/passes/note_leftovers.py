"""Records, for `explain`, the collectives for which no pass had an op."""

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
    params = node.params
    if node.name.startswith("jax_ext_"):
        node.notes.append(Stays(node.origin, f"a call of {node.name.removeprefix('jax_ext_')}"))
    elif node.name in _COLLECTIVES:
        named = params.get("axes", params.get("axis_name"))
        if set(named if isinstance(named, tuple) else [named]) & set(target.axes):
            leave(node, node.name, "jax_ext has no op for it")
    elif node.name in UNMATCHED:
        keys = ("axis", "dimension", "reduction_dimension")
        along = params.get("axes") or [params[key] for key in keys if key in params]
        if set(along) & set(target.sharded_dims(sharding_of(node.inputs[0]))):
            leave(node, f"{node.name} over a sharded axis", "jax_ext has no op for it")
