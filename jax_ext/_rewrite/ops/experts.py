"""The op for a mixture of experts until it meets its all-reduce, and the steps that feed it."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ext._rewrite.ir.graph import Node
from jax_ext._rewrite.ir.op import PerRank
from jax_ext._rewrite.ops.chain import Chain, Input
from jax_ext._setup.workspace import Workspace
from jax_ext._spec.stages import Experts


@dataclass(frozen=True)
class LocalExperts(PerRank):
    """Gives a mixture's partial sums, which are used for nothing but their total over the ranks.

    The kernel's stage always ends with an all-reduce. So if no pass makes one call of this op and
    the all-reduce that follows, the last rank's partial sum is the total, and the others' are zero.
    """

    is_kernel = True

    chain: Chain

    def describe(self) -> str:
        return self.chain.describe()

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        (total,) = self.chain.lower(ws, *shards)
        if axes := tuple(axis for axis in ws._axes if lax.axis_size(axis) > 1):
            total = jnp.where(lax.axis_index(axes) == ws.size - 1, total, 0)
        return [total]


def stage_of(node: Node) -> Experts:
    assert isinstance(node.op, LocalExperts)
    (stage,) = node.op.chain.stages
    assert isinstance(stage, Experts)
    return stage


@dataclass(frozen=True)
class Gates(PerRank):
    """The product of its inputs after the first, as an element for each of that one's ids."""

    rows: int

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        product = jnp.ones(shards[0].shape, jnp.float32).reshape(self.rows, -1)
        factors = (x.reshape(min(self.rows, x.size), -1).astype(jnp.float32) for x in shards[1:])
        return [math.prod(factors, start=product).reshape(shards[0].shape)]


def _own(table: Any, axes: tuple[Any, ...]) -> Any:
    """This rank's row."""
    return jnp.asarray(table)[lax.axis_index(axes)] if len(table) > 1 else table[0]


@dataclass(frozen=True)
class LookUpIds:
    """Gives the kernel's ids for the program's. The fields are those of `Operands`."""

    lowest: int
    table: tuple[tuple[int, ...], ...] = field(repr=False)
    axes: tuple[Any, ...]

    def __call__(self, ids: Array) -> Array:
        own = _own(np.array(self.table, np.int32), self.axes)
        nearest = jnp.clip(ids, self.lowest, self.lowest + len(own) - 1).astype("int32")
        return jnp.asarray(own)[nearest - self.lowest]


@dataclass(frozen=True)
class Times:
    """Multiplies by one factor, or by one for each rank along `axes`."""

    factors: tuple[float, ...]
    axes: tuple[Any, ...] = ()

    def __call__(self, x: Array) -> Array:
        product: Array = x.astype(jnp.float32) * _own(np.float32(self.factors), self.axes)
        return product


@dataclass(frozen=True)
class Broadcast:
    shape: tuple[int, ...]
    to: tuple[int, ...]

    def __call__(self, x: Array) -> Array:
        return jnp.broadcast_to(x.reshape(self.shape), self.to)


def scaled(ref: Input, times: Times) -> Input:
    """The operand multiplied, in float32."""
    if set(times.factors) == {1}:
        return ref
    return dataclasses.replace(ref, dtype=jnp.dtype("float32"), prepare=(*ref.prepare, times))
