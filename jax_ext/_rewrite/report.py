"""What `explain` says."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax_ext import _compat_jaxpr as compat
from jax_ext._rewrite.ir.graph import Graph, Node, Note
from jax_ext._rewrite.ir.notes import Became, Joined, Left, LeftLocal
from jax_ext._rewrite.source import Frame, line_in, stacks_of

_COLLECTIVE = re.compile(
    r"= (.+?) (all-reduce|all-gather|all-to-all|ragged-all-to-all|reduce-scatter"
    r"|collective-permute|collective-broadcast)(-start)?\(.*"
)


class _Site(NamedTuple):
    eqn: Any
    kind: type[Note]
    text: str
    shape: str


@dataclass
class Report:
    """It holds nothing of the graph, and looks up lines of source only if it is shown."""

    sites: list[_Site] = field(default_factory=list)
    complaints: list[str] = field(default_factory=list)
    name: str = ""  # The function's.

    @classmethod
    def of(cls, program: Graph) -> "Report":
        nodes = [*(node for _, node in program.walk()), program.result]
        return cls([_site(node, note) for node in nodes for note in node.notes])

    @property
    def is_empty(self) -> bool:
        """Whether it found nothing to rewrite, and no collective."""
        return not self.complaints and all(site.kind is LeftLocal for site in self.sites)

    def text(self, compiled: str) -> str:
        """A line for each site in the order in which they run, with repeated ones folded."""
        ours = Counter((line_in(_frames(s.eqn)), s.text, s.shape) for s in self.sites)
        xla = Counter(_collectives(compiled))
        lines = [_line(*key, count) for key, count in [*ours.items(), *xla.items()]]
        kinds = Counter(site.kind for site in self.sites)
        totals = (
            f"In all: {kinds[Became] + kinds[Joined]} rewritten, {kinds[Left]} not rewritten, "
            f"{kinds[LeftLocal]} matmuls left to XLA, "
            f"and {xla.total()} of XLA's collectives in the compiled program."
        )
        return "\n".join([*lines, *self.complaints, totals])


def _site(node: Node, note: Note) -> _Site:
    aval = note.origin.aval
    has_shape = hasattr(aval, "shape") and not note.what.endswith("]")
    shape = f"{aval.dtype}{list(aval.shape)}" if has_shape else ""
    return _Site(note.origin.shown, type(note), f"{note.what} {_outcome(node, note)}", shape)


def _outcome(node: Node, note: Note) -> str:
    match note:
        case Became(role=role):
            return f"became {f'{role}, in ' * bool(role)}{node.op.describe()}"
        case Joined(call=call):
            return f"joined {call}"
        case Left(reason=reason):
            return f"is left to XLA, because {reason}"
    return "stays"


def _frames(eqn: Any) -> list[Frame]:
    return [Frame(*frame) for frame in compat.frames(eqn)]


def _collectives(hlo: str) -> Iterator[tuple[str, str, str]]:
    stack = stacks_of(hlo)
    for found in _COLLECTIVE.finditer(hlo):
        shapes = re.findall(r"\w+\[[\d,]+\]|\w{3,}\[\]", found[1])
        if found[3] and found[2] != "all-reduce":  # Its type has its operands too.
            shapes = shapes[1:2] or shapes
        frame = re.search(r"stack_frame_id=(\d+)", found[0])
        where = line_in(stack(int(frame[1])) if frame else [])
        yield where, f"XLA runs its own {found[2]}", " and ".join(shapes).replace(",", ", ")


def _line(where: str, text: str, shape: str, count: int) -> str:
    details = ", ".join(filter(None, [shape, f"{count} times" * (count > 1)]))
    return f"{where}: {text}" + f" ({details})" * bool(details)
