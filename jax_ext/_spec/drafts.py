"""The arguments of `verify`, and its result."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext._spec.logits_arguments import SamplingSettings, traced_settings
from jax_ext._spec.results import Verified
from jax_ext._spec.unreduced import require_summed
from jax_ext._spec.values import as_int32, floats


def draft_arguments(
    logits: Array, drafts: ArrayLike, draft_logits: Array | None, *given: ArrayLike
) -> tuple[Array, SamplingSettings]:
    """Checks the shapes. `given` are the traced settings."""
    if logits.ndim < 2 or logits.shape[-2] == 0:
        raise ValueError(f"logits has shape {logits.shape}: pass [..., K + 1, V/W] for K drafts")

    def require(name: str, array: Array, shape: tuple[int, ...], why: str) -> None:
        if array.shape != shape:
            raise ValueError(
                f"{name} has shape {array.shape}: logits of shape {logits.shape} need "
                f"{shape}, {why}"
            )

    *requests, positions, width = logits.shape
    drafts = as_int32("drafts", drafts)
    require("drafts", drafts, (*requests, positions - 1), "one for each position but the last")
    if draft_logits is not None:
        draft_logits = floats("draft_logits", draft_logits)
        require_summed("draft_logits", jax.typeof(draft_logits))
        require("draft_logits", draft_logits, (*drafts.shape, width), "a row for each draft")
    settings = traced_settings(*given)
    for name, value in settings._asdict().items():
        if value.ndim:
            require(name, value, tuple(requests), "one a request")
    return drafts, settings


def per_position(settings: SamplingSettings, rows: Array) -> dict[str, Any]:
    """A request's settings, for each of its `rows`."""
    return {
        name: jnp.broadcast_to(x[..., None], rows.shape[:-1]) if x.ndim else x
        for name, x in settings._asdict().items()
    }


def padded(drafts: Array) -> Array:
    """With -1 for the last position, which has no draft."""
    return jnp.pad(drafts, [(0, 0)] * (drafts.ndim - 1) + [(0, 1)], constant_values=-1)


def keep_matching(drawn: Array, drafts: Array) -> Verified:
    """The tokens `[..., K + 1]` up to the first that is not its draft. Nothing if that is -1."""
    position = lax.broadcasted_iota(jnp.int32, drawn.shape, drawn.ndim - 1)
    ends = (drawn != padded(drafts)) | (drawn < 0)
    # Each end offers twice its position, and one more if it is bad, so one reduction finds both.
    end = jnp.where(ends, 2 * position + (drawn < 0), 2 * drawn.shape[-1]).min(axis=-1)
    count = jnp.where(end % 2 == 1, 0, end // 2 + 1)
    return Verified(jnp.where(position < count[..., None], drawn, -1), count)
