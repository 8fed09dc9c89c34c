"""The ops that give the ranks' partial sums, stacked along a new first axis, to an `AllReduce`."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ext._rewrite.ir.op import Global, PerRank
from jax_ext._rewrite.ir.sharding import conform
from jax_ext._setup.workspace import Workspace


@dataclass(frozen=True)
class LocalMatmul(PerRank):
    """A rank's share of a row-parallel matmul. The fields are `lax.dot_general`'s."""

    dimension_numbers: Any
    precision: Any
    preferred_element_type: Any

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        return [lax.dot_general(shards[0], shards[1], **vars(self))[None]]


@dataclass(frozen=True)
class LocalSum(PerRank):
    axes: tuple[int, ...]

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        return [shards[0].sum(self.axes)[None]]


@dataclass(frozen=True)
class PsumOperand(Global):
    """The operand of a psum, inside the user's shard_map."""

    spare_axes: tuple[Any, ...]  # Of size 1. A psum over them only changes the type.

    def lower(self, *args: Array) -> list[Array]:
        return [lax.psum(args[0], self.spare_axes)[None]]


@dataclass(frozen=True)
class UnreducedOperand(Global):
    """An array that is typed as unreduced."""

    sharding: Any
    stacked: Any  # The result's PartitionSpec.

    def lower(self, *args: Array) -> list[Array]:
        specs = {"in_specs": self.sharding.spec, "out_specs": self.stacked}
        specs |= {"mesh": self.sharding.mesh, "check_vma": False}
        stack: Any = jax.shard_map(lambda x: x[None], **specs)
        return [stack(args[0])]


@dataclass(frozen=True)
class Scale(PerRank):
    """Multiplies or divides partial sums by a factor that is the same on every rank."""

    divide: bool
    dtype: Any

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        partial, factor = shards[0][0].astype(self.dtype), shards[1].astype(self.dtype)
        return [(partial / factor if self.divide else partial * factor)[None]]


@dataclass(frozen=True)
class Rearrange(Global):
    """Transposes partial sums or adds them along their own axes, and gives them the type `aval`."""

    aval: Any
    permutation: tuple[int, ...] = ()
    summed_axes: tuple[int, ...] = ()

    def lower(self, *args: Array) -> list[Array]:
        (x,) = args
        if self.permutation:
            x = lax.transpose(x, (0, *(i + 1 for i in self.permutation)))
        if self.summed_axes:
            x = x.sum([i + 1 for i in self.summed_axes], jnp.float32)
        return [conform(x, self.aval)]
