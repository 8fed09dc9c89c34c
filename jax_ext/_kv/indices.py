"""Page lists and request ids as int32, without a wider number wrapping round to a valid one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._runtime import Kv
from jax_ext._spec.modes import default_modes
from jax_ext._spec.unreduced import require_summed

_LARGEST = np.iinfo(np.int32).max
_INVALID = -2
_MOST_LISTED = 2**29


class Entries(NamedTuple):
    """A call's requests. Every array may have an axis of replicas, and then one of entries."""

    pages: Any
    request: Any
    to: Any = None
    metadata: Any = None


def entries_of(
    op: str, pages: Any, request: Any, to: Any, replicas: int = 1, metadata: Any = None
) -> Entries:
    """`replicas` is how many the arrays are for. One has no axis."""
    _require_below_largest(op, request)
    pages = _int32(op, "pages", pages, None, "an array of integers")
    request = _int32(op, "request", request, None, "one integer, or an array of them")
    lead = (replicas,) * (replicas > 1)
    if (
        not pages.ndim
        or pages.shape[:-1] != request.shape
        or request.shape[: len(lead)] != lead
        or request.ndim > len(lead) + 1
    ):
        each = f" Both need a leading axis for the {replicas} replicas." * bool(lead)
        raise TypeError(
            f"{op}: pages has shape {pages.shape}, and request has shape {request.shape}. Pass "
            f"pages of shape [m] with one id, or [n, m] with request of shape [n].{each}"
        )
    count = request.size // replicas
    if count > Kv.MAX_ENTRIES or count * pages.shape[-1] > _MOST_LISTED:
        raise ValueError(
            f"{op}: pages has shape {pages.shape}, but a call takes at most {Kv.MAX_ENTRIES} "
            f"requests, and {_MOST_LISTED} entries in all their lists."
        )
    if to is not None:
        to = _int32(op, "to", to, None, "one integer, or one for each request")
        if to.shape not in ((), request.shape):
            raise TypeError(
                f"{op}: to has shape {to.shape}, and request has shape {request.shape}. Pass one "
                "replica, or one for each request."
            )
        with default_modes():
            to = (jnp if isinstance(to, jax.Array) else np).broadcast_to(to, request.shape)
    if metadata is not None:
        metadata = _words(f"{op}: metadata", metadata)
        if not metadata.ndim or metadata.shape[:-1] != request.shape:
            raise TypeError(
                f"{op}: metadata has shape {metadata.shape}, and request has shape "
                f"{request.shape}. Pass a row of the link's metadata_size for each request."
            )
    return Entries(never_empty(pages), request, to, metadata)


def _words(name: str, value: Any) -> Any:
    """As int32. Unlike an index, a word that does not fit has no invalid value to become."""
    if isinstance(value, list | tuple) and any(
        isinstance(x, jax.Array) for x in jax.tree.leaves(value)
    ):
        with default_modes():
            return jnp.stack([_words(name, x) for x in value])
    if isinstance(value, jax.Array):
        require_summed(name, jax.typeof(value))
        fits = jnp.issubdtype(value.dtype, jnp.integer) and np.can_cast(value.dtype, np.int32)
    else:
        value = np.asarray(value)
        fits = value.dtype.kind in "iu" or not value.size
        if fits and (value.astype(np.int32) != value).any():
            raise ValueError(f"{name} has a number that does not fit int32. Split it into words.")
    if not fits:
        raise TypeError(
            f"{name} has dtype {value.dtype}. Pass int32: convert the bits of a float32 or a "
            "uint32 with jax.lax.bitcast_convert_type, or with NumPy's view."
        )
    with default_modes():
        return value.astype(np.int32)


def page_list(op: str, name: str, pages: Any) -> Any:
    return _int32(op, name, pages, 1, "a one-dimensional array of integers")


def never_empty(pages: Any) -> Any:
    """The kernels need lists of at least one entry."""
    return pages if pages.shape[-1] else np.full((*pages.shape[:-1], 1), -1, np.int32)


def one_number(op: str, name: str, number: Any) -> int:
    _require_below_largest(op, number, name)
    return int(jax.device_get(_int32(op, name, number, 0, "one integer")))


def _require_below_largest(op: str, number: Any, name: str = "request") -> None:
    if isinstance(number, int | np.integer) and number > _LARGEST:
        raise ValueError(f"{op}: {name} is {number}. Pass a number below 2**31.")


def checked_wait(op: str, wait: bool) -> bool:
    if not isinstance(wait, bool):
        raise TypeError(f"{op}: wait is {wait!r}. Pass True or False: it cannot be traced.")
    return wait


def _int32(op: str, name: str, value: Any, ndim: int | None, wanted: str) -> Any:
    """What is on the host stays there."""
    array = _array(f"{op}: {name}", value)
    if ndim not in (None, array.ndim) or not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"{op}: {name} has dtype {array.dtype} and shape {array.shape}. Pass {wanted}."
        )
    return array


def _array(name: str, value: Any) -> Any:
    """Integers are narrowed one by one, before a list's common type can drop their high bits."""
    if isinstance(value, jax.Array):
        require_summed(name, jax.typeof(value))
        if value.dtype == np.int32 and not value.weak_type:
            return value
        with default_modes():
            return _narrowed(value)
    if type(value) is int:
        return np.array(_held(value), np.int32)
    if not isinstance(value, list | tuple | range):
        return _narrowed(np.asarray(value))
    if all(kind is int or issubclass(kind, np.integer) for kind in set(map(type, value))):
        return np.array([_held(int(x)) for x in value], np.int32)
    entries = [_array(name, x) for x in value]
    if len({x.shape for x in entries}) > 1:
        raise ValueError(f"{name} has lists of different lengths. Pad them with -1.")
    with default_modes():
        return (jnp if any(isinstance(x, jax.Array) for x in entries) else np).stack(entries)


def _held(number: int) -> int:
    return number if abs(number) <= _LARGEST else _INVALID


def _narrowed(array: Any) -> Any:
    if array.dtype == np.int32 and isinstance(array, np.ndarray):
        return array
    if not jnp.issubdtype(array.dtype, jnp.integer):
        return array
    narrow = array.astype(np.int32)
    fits = (narrow.astype(array.dtype) == array) & ((narrow < 0) == (array < 0))
    return (jnp if isinstance(array, jax.Array) else np).where(fits, narrow, np.int32(_INVALID))


def scratch(*, listed: int, pieces: int) -> dict[str, tuple[int, ...]]:
    """The shapes of the results that a kernel which reads lists of pages needs."""
    return {"status": (), "work": Kv.work_shape(pieces), "set": (Kv.set_size(listed),)}
