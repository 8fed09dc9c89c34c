"""What a beam search needs around `beam_step`: its history and its page tables. Plain JAX."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext._spec.logits_arguments import static_int
from jax_ext._spec.modes import default_modes
from jax_ext._spec.results import Beams, Fork
from jax_ext._spec.unreduced import whole
from jax_ext._spec.values import as_int32


def _pick(values: Array, beams: Array) -> Array:
    """`values[r, beams[r, b]]`, or -1 where that is no beam."""
    beams = lax.expand_dims(beams, range(beams.ndim, values.ndim))
    return jnp.take_along_axis(
        values, beams, axis=1, mode="fill", fill_value=-1, wrap_negative_indices=False
    )


@default_modes()
def trace_beams(parents: ArrayLike, tokens: ArrayLike, history: Array | None = None) -> Beams:
    """Follows each final beam back through its parents.

    `parents` and `tokens` are `[steps, requests, beams]`: the results of `beam_step`, stacked.
    `history` is `[requests, beams, at least steps, ...]`, as `merge_fragments` fills it: at
    `[r, b, t]`, the logits that position b gave to step t. The result has tokens
    `[requests, beams, steps]` and logits `[requests, beams, steps, ...]`. From a failed step
    (parent -1) backwards they are -1 and NaN.

    >>> _, (parents, tokens) = lax.scan(search_step, state, length=steps)
    >>> tokens, logits = jx.trace_beams(parents, tokens, history)
    """
    parents, tokens = as_int32("parents", parents), as_int32("tokens", tokens)
    if parents.ndim != 3 or tokens.shape != parents.shape:
        raise ValueError(
            f"parents has shape {parents.shape} and tokens {tokens.shape}: pass both as "
            "[steps, requests, beams]"
        )
    steps, requests, beams = parents.shape

    def step_back(places: Array, step: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        sources = _pick(step[0], places)
        return sources, (sources, _pick(step[1], places))

    last = jnp.zeros_like(parents, shape=(requests, beams)) + jnp.arange(beams, dtype=jnp.int32)
    _, path = lax.scan(step_back, last, (parents, tokens), reverse=True)
    sources, tokens = (jnp.moveaxis(part, 0, -1) for part in path)
    if history is None:
        return Beams(tokens, None)
    history = whole("history", jnp.asarray(history))
    shape = history.shape
    if len(shape) < 3 or shape[0] != requests or shape[1] < beams or shape[2] < steps:
        raise ValueError(
            f"history has shape {shape}: parents of shape {parents.shape} need "
            f"[{requests}, at least {beams}, at least {steps}, ...]"
        )
    rows = history.at[jnp.arange(requests)[:, None, None], sources, jnp.arange(steps)]
    return Beams(tokens, rows.get(mode="fill", wrap_negative_indices=False))


def _page_tables(tables: ArrayLike) -> Array:
    tables = as_int32("tables", tables)
    if tables.ndim != 3:
        raise ValueError(f"tables has shape {tables.shape}: pass [requests, beams, pages]")
    return tables


@default_modes()
def share_pages(tables: ArrayLike) -> Array:
    """Puts every beam on beam 0's pages, for a cache that is written once: cross-attention's.

    `tables` is `[requests, beams, pages]`, as is the result.

    >>> cross_tables = jx.share_pages(cross_tables)
    """
    tables = _page_tables(tables)
    return jnp.broadcast_to(tables[:, :1], tables.shape)


@default_modes()
def fork_pages(
    tables: ArrayLike, parents: ArrayLike, lengths: ArrayLike, *, page_size: int
) -> Fork:
    """Gives each beam its parent's tokens: full pages are shared, and only the open one is copied.

    `tables` is `[requests, beams, pages]`, `parents` is `[requests, beams]`, and `lengths`
    (`[requests]` or a scalar) counts the tokens in the cache. From the page that takes the next
    token on, each beam must have pages of its own, and it has again afterwards. No spare page is
    needed: a parent's first child keeps its open page, and the other children take those of the
    beams that ended. A request with a parent out of range keeps its tables.

    After a prefill into beam 0, fork once with parents of 0.

    >>> tables, sources, targets = jx.fork_pages(tables, step.parents, lengths, page_size=16)
    >>> cache, status = jx.copy_pages(cache, sources, targets)
    """
    tables, parents = _page_tables(tables), as_int32("parents", parents)
    lengths = as_int32("lengths", lengths)
    page_size = static_int("page_size", page_size, 1, 2**31 - 1, "the tokens in a page")
    requests, beams, pages = tables.shape
    if parents.shape != (requests, beams) or lengths.shape not in [(), (requests,)]:
        raise ValueError(
            f"parents has shape {parents.shape} and lengths {lengths.shape}: tables of shape "
            f"{tables.shape} need {(requests, beams)}, and {(requests,)} or a scalar"
        )
    beam = jnp.arange(beams, dtype=jnp.int32)
    parents = jnp.where(((parents >= 0) & (parents < beams)).all(1, keepdims=True), parents, beam)
    full, filled = jnp.divmod(jnp.broadcast_to(lengths, requests)[:, None], page_size)

    children = parents[:, :, None] == beam
    younger = _pick(children.argmax(axis=1), parents) != beam
    ended_first = jnp.argsort(children.any(axis=1), axis=1)
    turn = jnp.maximum(jnp.cumsum(younger, axis=1) - 1, 0)
    donors = jnp.where(younger, _pick(ended_first, turn), parents)

    place, inherited = jnp.arange(pages), _pick(tables, parents)
    is_open = place == full[..., None]
    forked = jnp.where(place < full[..., None], inherited, tables)
    forked = jnp.where(is_open, _pick(tables, donors), forked)
    copied = is_open & (younger & (filled > 0))[..., None]
    sources, targets = (
        jnp.where(copied.any(axis=-1), part.sum(axis=-1, dtype=jnp.int32, where=copied), -1)
        for part in (inherited, forked)
    )
    return Fork(forked, sources.ravel(), targets.ravel())
