"""What `explain` says."""

from jax_ext import _compat_jaxpr as compat
from jax_ext._rewrite.graph import Graph, Node


def leave(node: Node, what: str, reason: str) -> None:
    note = node.origin, f"{what} is left to XLA, because {reason}"
    if note not in node.notes:
        node.notes.append(note)


def lines(graph: Graph) -> list[str]:
    """One for each site, in the order in which they run."""
    nodes = [*(node for _, node in graph.walk()), graph.result]
    notes = [note for node in nodes for note in node.notes]
    return [f"{compat.file_and_line(origin.shown)}: {text}" for origin, text in notes]
