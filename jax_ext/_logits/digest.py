"""The scratch memory of the ops that start from a digest. ffi/core/logits/shard.h lays it out."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_ext._primitive.op import Named

_TILE, _CHUNK, _GROUP = 512, 16, 64


def per_row(logits: Any, dtype: Any, *tail: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*logits.shape[:-1], *tail), dtype)


def scratch(logits: Any, *, maxima: bool = True, ceilings: bool = False) -> Named:
    """It is typed as words, so that `jax.debug_nans` does not read what is never written."""
    width = logits.shape[-1]
    # A rank's first tile starts at the last multiple of a group that is not past its first id.
    tiles = -(-(width + (_GROUP - 1 if width % _GROUP else 0)) // _TILE)
    return {
        "summaries": per_row(logits, jnp.uint32, tiles, 4),
        "maxima": per_row(logits, jnp.uint32, tiles * _TILE // _CHUNK) if maxima else None,
        "ceilings": per_row(logits, jnp.uint32, tiles * _TILE // _GROUP) if ceilings else None,
    }
