"""The op that runs stages of `matmul_chain`, and the small ops that feed it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array, lax

from jax_ext import _compat_jaxpr as compat
from jax_ext._matmul.primitive import run_chain
from jax_ext._rewrite.ir.op import Global, PerRank
from jax_ext._setup.workspace import Workspace
from jax_ext._spec import chain_arguments as check
from jax_ext._spec.stages import Stage


@dataclass(frozen=True)
class Input:
    """Stands in a stage for a rank's shard of one of the node's inputs, reshaped and cast."""

    position: int
    shape: tuple[int, ...]
    dtype: Any
    plus: float = 0.0
    prepare: tuple[Callable[[Array], Array], ...] = ()  # What is done to the shard first.

    def of(self, shards: tuple[Array, ...]) -> Array:
        array = shards[self.position]
        for step in self.prepare:
            array = step(array)
        array = array.reshape(self.shape).astype(self.dtype)
        return array + self.plus if self.plus else array


@dataclass(frozen=True)
class Output:
    stage: int
    index: int | None  # Among the stage's results, or None for the residual after it.
    shape: tuple[int, ...]  # Of a rank's shard.
    is_replicated: bool = False  # Whether it is typed as the same on all ranks.


@dataclass(frozen=True)
class Chain(PerRank):
    """`x` is the node's first input. The stages have an `Input` in the place of each array."""

    is_kernel = True

    x: Input
    stages: tuple[Stage, ...]
    residual: Input | None
    outputs: tuple[Output, ...]

    def describe(self) -> str:
        return "matmul_chain" + f" of {len(self.stages)} stages" * (len(self.stages) > 1)

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        assert ws._group
        # Equal references give the same array, which the call then takes once.
        arrays: dict[Input, Array] = {}
        given = self.x, self.stages, self.residual
        for ref in jax.tree.leaves(given):
            arrays[ref] = arrays[ref] if ref in arrays else ref.of(shards)
        chain = check.chain(*jax.tree.map(arrays.get, given))
        results = run_chain(ws._group, chain.x, chain.stages, chain.residual)
        mesh = jax.sharding.get_abstract_mesh()
        spare = [axis for axis in ws._axes if mesh.shape[axis] == 1]
        outputs = []
        for output in self.outputs:
            ys, residual = results[output.stage]
            y: Any = residual if output.index is None else ys[output.index]
            y = compat.typed_invariant(y, ws._axes if output.is_replicated else spare)
            outputs.append(y.reshape(output.shape))
        return outputs


@dataclass(frozen=True)
class Transpose(Global):
    permutation: tuple[int, ...]

    def lower(self, *args: Array) -> list[Array]:
        return [lax.transpose(args[0], self.permutation)]


@dataclass(frozen=True)
class Slice(Global):
    spans: tuple[range, ...]

    def lower(self, *args: Array) -> list[Array]:
        return [lax.slice(args[0], [s.start for s in self.spans], [s.stop for s in self.spans])]


@dataclass(frozen=True)
class ClampIndex(Global):
    """A start of `dynamic_slice` as an int32 layer."""

    layers: int

    def lower(self, *args: Array) -> list[Array]:
        return [jax.numpy.clip(args[0], 0, self.layers - 1).astype("int32")]


@dataclass(frozen=True)
class Count(Global):
    """A scan's first index, or with an input that index plus `step`."""

    step: int

    def lower(self, *args: Array) -> list[Array]:
        return [sum(args, jax.numpy.int32(self.step))]


@dataclass(frozen=True)
class Layer(Global):
    """The entry of a stack, along its first axis, at a traced index."""

    def lower(self, *args: Array) -> list[Array]:
        return [lax.dynamic_index_in_dim(args[0], args[1], keepdims=False)]
