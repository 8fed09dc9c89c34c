"""What became of each site of the user's program. `explain` is made from these."""

from dataclasses import dataclass

from jax_ext._rewrite.ir.graph import Node, Note


@dataclass(frozen=True)
class Became(Note):
    """The node that holds this note does the site's work. Its op describes itself."""

    role: str = ""  # The site's part in an op that has several.


@dataclass(frozen=True)
class Joined(Note):
    """The site's work is part of another site's call."""

    call: str


@dataclass(frozen=True)
class Left(Note):
    reason: str


@dataclass(frozen=True)
class LeftLocal(Left):
    """A matmul that needs no other rank, and that is left to XLA."""


@dataclass(frozen=True)
class Stays(Note):
    """The user's own call of jax_ext."""


def leave(node: Node, what: str, reason: str, kind: type[Left] = Left) -> None:
    """Records that `what`, at this node, is left to XLA."""
    if (note := kind(node.origin, what, reason)) not in node.notes:
        node.notes.append(note)
