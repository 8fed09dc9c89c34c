"""What `explain` says."""

from jax_ext import _compat_jaxpr as compat
from jax_ext._rewrite.ir.graph import Graph, Node, Note
from jax_ext._rewrite.ir.notes import Became, Joined, Left


def lines(graph: Graph) -> list[str]:
    """One for each site, in the order in which they run."""
    nodes = [*(node for _, node in graph.walk()), graph.result]
    return [
        f"{compat.file_and_line(note.origin.shown)}: {note.what} {_outcome(node, note)}"
        for node in nodes
        for note in node.notes
    ]


def _outcome(node: Node, note: Note) -> str:
    match note:
        case Became():
            return f"became {node.op.describe()}"
        case Joined(call=call):
            return f"joined {call}"
        case Left(reason=reason):
            return f"is left to XLA, because {reason}"
    return "stays"
