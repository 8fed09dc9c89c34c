"""Ops on rows of logits that are sharded over the vocabulary."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ext._all_gather import all_gather
from jax_ext._logits.cutoff import cutoff
from jax_ext._rewrite.ir.op import Global, PerRank
from jax_ext._setup.workspace import Workspace


@dataclass(frozen=True)
class PadRows(Global):
    """Makes a vocabulary divide among the ranks. A negative padding takes the columns off again."""

    padding: int

    def lower(self, *args: Array) -> list[Array]:
        (x,) = args
        widths = [(0, 0, 0)] * (x.ndim - 1) + [(0, self.padding, 0)]
        return [lax.pad(x, lax.full_like(x, 0, shape=()), widths)]


@dataclass(frozen=True)
class Reduce(PerRank):
    """A reduction that no all-reduce of ours does: the ranks gather their results."""

    is_kernel = True

    primitive: str
    axes: tuple[int, ...]

    def describe(self) -> str:
        return f"all_gather of each rank's {self.primitive.removeprefix('reduce_')}"

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        reduce = getattr(lax, self.primitive)
        return [reduce(all_gather(reduce(shards[0], self.axes)[None], ws), (0,))]


@dataclass(frozen=True)
class Pick(PerRank):
    """One element of each row, from the rank that holds it. Its inputs are the rows and the ids."""

    is_kernel = True

    vocab: int
    fill: Any  # For an id outside the row. With None, the id is clipped.

    def describe(self) -> str:
        return "all_gather of one element a row"

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        x, given = shards
        ids, width = jnp.clip(given, 0, self.vocab - 1), x.shape[-1]
        each = all_gather(jnp.take_along_axis(x, ids % width, -1, mode="clip"), ws, axis=-1)
        picked = jnp.take_along_axis(each, ids // width, -1, mode="clip")
        return [picked if self.fill is None else jnp.where(ids == given, picked, self.fill)]


@dataclass(frozen=True)
class Cutoff(PerRank):
    """The end of a `row_terms.Prefix`. Its inputs are the logits and the prefix's bound.

    Its results are the logit and the id of the token at which the measure reaches the bound, and
    the masks of the tokens inside and outside the prefix. Where the logit or the bound is NaN, a
    token is in neither mask, as a comparison with NaN is false either way.
    """

    is_kernel = True

    vocab: int
    measure: str
    strict: bool
    from_end: bool
    highest_id_first: bool

    def describe(self) -> str:
        return f"a {'top-k' if self.measure == 'rank' else 'top-p'} cutoff, with no sort"

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        # Without the barrier XLA may compute the logits again for the masks, with other rounding.
        x, bound = lax.optimization_barrier(shards[0]), shards[1]
        limit = jnp.broadcast_to(self._limit(bound), (*x.shape[:-1], 1))
        usable = jnp.where(limit > 0, limit, 0)  # A NaN keeps no token either.
        options: Any = {"vocab": self.vocab, "highest_id_first": self.highest_id_first}
        logit, last = (found[..., None] for found in cutoff(x, usable[..., 0], ws, **options))
        ids = lax.axis_index(ws._axes) * x.shape[-1] + jnp.arange(x.shape[-1], dtype=jnp.int32)
        earlier = ids > last if self.highest_id_first else ids < last
        inside = (x > logit) | ((x == logit) & earlier)
        if self.measure != "through":
            inside |= (ids == last) & (limit > 0)
        return [logit, last, inside, ~inside & ~jnp.isnan(logit) & ~jnp.isnan(limit)]

    def _limit(self, bound: Array) -> Array:
        """The k of top-k, or the p of top-p."""
        if self.measure == "rank":
            rank = jnp.clip(bound.astype(jnp.promote_types(bound.dtype, jnp.int32)), -1, self.vocab)
            rank = rank.astype(jnp.int32)
            return (self.vocab - 1 - rank if self.from_end else rank) + int(not self.strict)
        p = 1 - bound.astype(jnp.float32) if self.from_end else bound.astype(jnp.float32)
        # The next float up, which is not a subnormal.
        return p if self.strict else p + jnp.maximum(abs(p) * 2.0**-23, np.finfo("f").tiny)
