"""Storing the logits of recent steps in a per-request history."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext._primitive.call import Named
from jax_ext._primitive.op import Op
from jax_ext._runtime import Logits
from jax_ext._spec.modes import default_modes
from jax_ext._spec.results import Merged
from jax_ext._spec.values import as_int32

# Up to here the kernel compares every pair of requests, which spares the launch of a sort.
_MOST_UNSORTED = 256


@default_modes()
def merge_fragments(
    history: Array,
    fragments: Array | Sequence[Array],
    *,
    slots: ArrayLike,
    offsets: ArrayLike,
    counts: ArrayLike | None = None,
) -> Merged:
    """Sets `history[slots[r], b, offsets[r] + f] = fragments[f, r, b]` for each `f < counts[r]`.

    It is local, copies for all requests in one launch, and is in place if `history` is donated.

    Args:
      history: `[slots, beams, steps, V]`.
      fragments: `[F, requests, beams, V]` or a list of F steps, of `history`'s dtype. They may
        have fewer beams than `history`.
      slots, offsets: `[requests]`. A request in slot -1 is skipped.
      counts: `[requests]` or `[requests, beams]`. By default F.

    Returns:
      `history` and one `status`. That is `BAD_INDEX`, and nothing at all is written, if a slot,
      an offset or a count is out of range or two requests would write the same row.

    Example:
      history, status = jx.merge_fragments(history, [logits], slots=slots, offsets=lengths)
    """
    listed = isinstance(fragments, list | tuple)
    parts = [jnp.asarray(part) for part in (fragments if listed else [fragments])]
    requests, beams = _check_arrays(jnp.asarray(history), parts, listed)
    indices = {
        "slots": _index("slots", slots, (requests,)),
        "offsets": _index("offsets", offsets, (requests,)),
    }
    if counts is not None:
        indices["counts"] = _index("counts", counts, (requests,), (requests, beams))
    if requests > _MOST_UNSORTED:
        order = jnp.arange(requests, dtype=jnp.int32)
        indices["by_row"] = lax.sort((indices["slots"], indices["offsets"], order), num_keys=2)[-1]
    if len(parts) > Logits.MOST_PARTS:  # A kernel's arguments have room for no more addresses.
        parts = [jnp.stack(parts)]
    return Merged(**_op(None, {"history": history, "fragments": parts, **indices}))


def _check_arrays(history: Array, parts: list[Array], listed: bool) -> tuple[int, int]:
    """Returns the numbers of requests and beams."""
    if history.dtype.itemsize < 2:
        raise TypeError(f"history has dtype {history.dtype}: use one of 16 bits or more")
    if history.ndim != 4:
        raise ValueError(f"history has shape {history.shape}: pass [slots, beams, steps, V]")
    if dtypes := {part.dtype for part in parts} - {history.dtype}:
        raise TypeError(f"fragments has dtype {dtypes.pop()}: cast it to history's {history.dtype}")
    shapes = sorted({part.shape for part in parts})
    if len(shapes) != 1 or len(shapes[0]) != 4 - listed:
        raise ValueError(
            f"fragments has shapes {shapes}: pass [F, requests, beams, V], or a list of one or "
            "more equal [requests, beams, V]"
        )
    requests, beams, vocab = shapes[0][-3:]
    if beams > history.shape[1] or vocab != history.shape[3]:
        raise ValueError(
            f"fragments has {beams} beams of {vocab} logits: history of shape {history.shape} "
            f"takes at most {history.shape[1]} of {history.shape[3]}"
        )
    return requests, beams


def _index(name: str, value: ArrayLike, *shapes: tuple[int, ...]) -> Array:
    array = as_int32(name, value)
    if array.shape not in shapes:
        raise ValueError(f"{name} has shape {array.shape}: pass {' or '.join(map(str, shapes))}")
    return array


def _results(operands: Named) -> Named:
    return {"status": ()}


_op = Op("merge_fragments", _results, follows={"status": ["slots", "offsets", "counts"]})
