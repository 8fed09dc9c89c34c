"""The op that replicates sharded arrays."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jax_ext._all_gather import all_gather
from jax_ext._rewrite.ir.op import PerRank
from jax_ext._setup.workspace import Workspace


@dataclass(frozen=True)
class AllGather(PerRank):
    """One call for all its inputs, which have one dtype."""

    is_kernel = True

    along: tuple[int, ...]  # Each input's sharded dimension.

    def describe(self) -> str:
        count = len(self.along)
        return "all_gather" if count == 1 else f"all_gather, in one call for {count} arrays"

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        if len(shards) == 1:
            return [all_gather(shards[0], ws, axis=self.along[0])]
        packed = all_gather(jnp.concatenate([x.reshape(1, -1) for x in shards], axis=1), ws)
        results, start = [], 0
        for x, dim in zip(shards, self.along, strict=True):
            by_rank = packed[:, start : start + math.prod(x.shape)].reshape(ws.size, *x.shape)
            start += math.prod(x.shape)
            shape = (*x.shape[:dim], ws.size * x.shape[dim], *x.shape[dim + 1 :])
            results.append(jnp.moveaxis(by_rank, 0, dim).reshape(shape))
        return results
