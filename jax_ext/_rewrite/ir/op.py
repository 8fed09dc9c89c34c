"""What a node does: one of JAX's equations, control flow, or an op that a pass put in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from jax import Array

from jax_ext._setup.workspace import Workspace

_T = TypeVar("_T")


@dataclass(frozen=True)
class Op:
    """A node's static part. Equal ops on equal types are traced once."""

    is_kernel: ClassVar[bool] = False  # Whether it lowers to a call of jax_ext.
    fails_to_minus_one: ClassVar[bool] = False  # Whether its integers are -1 after any failure.

    @property
    def name(self) -> str:
        return type(self).__name__

    def describe(self) -> str:
        """What `explain` says that a site became."""
        return self.name


@dataclass(frozen=True)
class Global(Op):
    """An op on the arrays as the program sees them."""

    def lower(self, *args: Array) -> Sequence[Array]:
        raise NotImplementedError


@dataclass(frozen=True)
class PerRank(Op):
    """An op on each rank's shards. `Target.per_rank` makes its node."""

    def lower(self, ws: Workspace, *shards: Array) -> Sequence[Array]:
        raise NotImplementedError


@dataclass(frozen=True)
class Sealed(PerRank):
    """A finished call of one workspace, which the passes for the next workspace do not match."""

    is_kernel = True

    op: PerRank

    def describe(self) -> str:
        return self.op.describe()

    def lower(self, ws: Workspace, *shards: Array) -> Sequence[Array]:
        return self.op.lower(ws, *shards)


@dataclass(frozen=True, eq=False)
class Primitive(Op):
    """The equation of the node's origin, which is bound again as it was."""

    primitive: str
    params: Mapping[str, Any]

    @property
    def name(self) -> str:
        return self.primitive


@dataclass(frozen=True)
class Scan(Op):
    """Its inputs are constants, carries and stacked arrays, in that order."""

    consts: int
    carries: int
    length: int
    reverse: bool
    unroll: int

    def carries_in(self, inputs: Sequence[_T]) -> Sequence[_T]:
        """Among the node's inputs, or its body's."""
        return inputs[self.consts : self.consts + self.carries]

    def stacks_in(self, inputs: Sequence[_T]) -> Sequence[_T]:
        return inputs[self.consts + self.carries :]


@dataclass(frozen=True)
class While(Op):
    """Its bodies are the test and the loop. Its inputs are their constants, then the carries."""

    cond_consts: int
    consts: int


@dataclass(frozen=True)
class ShardMap(Op):
    mesh: Any
    in_specs: tuple[Any, ...]
    out_specs: tuple[Any, ...]
    axis_names: frozenset[Any]
    check_vma: bool


@dataclass(frozen=True)
class Result(Op):
    """Its inputs are a graph's outputs."""

    shardings: tuple[Any, ...] = ()  # The program's `out_shardings`, with None where it has none.
    donated: tuple[int, ...] = ()  # The program's inputs that are donated.
    restored: tuple[tuple[int, Any], ...] = ()  # Outputs that a pass replicated, as they were.
