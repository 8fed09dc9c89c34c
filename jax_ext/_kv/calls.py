"""Sending and receiving inside a program."""

from collections.abc import Callable
from typing import Any

import jax

from jax_ext._kv.directory import SOURCE, TARGET
from jax_ext._kv.endpoint import Endpoint
from jax_ext._kv.global_arrays import on_cache
from jax_ext._kv.indices import checked_wait, entries_of
from jax_ext._kv.link import KVLink
from jax_ext._kv.transfers import RECEIVE, SEND
from jax_ext._primitive.global_arrays import on_global_arrays
from jax_ext._spec.modes import default_modes


def _on_side(side: int) -> Callable[..., Any]:
    def adapter(op: Callable[..., Any], **arguments: Any) -> Any:
        return on_cache(op, _side_of(op.__name__, arguments["link"], side).layout, **arguments)

    return adapter


@default_modes()
@on_global_arrays(_on_side(SOURCE))
def send_kv(
    cache: Any, pages: Any, link: KVLink, *, request: Any, to: Any = None, metadata: Any = None
) -> tuple[Any, jax.Array]:
    """Copies requests' pages into the link. Call it in the source's program.

    It never waits for the receiver, and the pages are free for other use once it has run.

    Args:
      cache: this rank's share of the source cache, or under plain `jit` all of it.
      pages: `[m]` integers. Entry i holds the request's tokens from `i * page size` on, and -1
        skips it. For several requests it is `[n, m]`.
      request: an id from 0 to 2**31 - 1 that is not in the link now. Or `[n]` ids, which are sent
        as by n calls in order, and where -1 is an idle entry that gives `NOT_READY`.
      to: the target's replica for each request, if it has several.
      metadata: int32 `[metadata_size]` for each request, which `link.pending()` gives the target
        once the pages are whole. By default it is zeros.

    Each replica passes its own `pages`, `request`, `to` and `metadata`. On global arrays with
    several replicas, these and the status have a leading axis for them.

    If a workspace that the program uses has failed, nothing is sent and the status is `BROKEN`.

    Returns:
      The cache unchanged, and a `Status` for each request. Go on with the returned cache, so that
      later writes follow the send without a copy of the pool.

    Example:
      cache, status = jx.send_kv(cache, block_table[slot], link, request=request)
    """
    side = _side_of("send_kv", link, SOURCE)
    return side.call(SEND, cache, entries_of("send_kv", pages, request, to, 1, metadata))[:2]


@default_modes()
@on_global_arrays(_on_side(TARGET))
def recv_kv(
    cache: Any, pages: Any, link: KVLink, *, request: Any, wait: bool = True
) -> tuple[Any, jax.Array]:
    """Takes requests out of the link and into the cache. Call it in the target's program.

    It is in place if the cache is donated.

    Args:
      cache: this rank's share of the target cache, or under plain `jit` all of it.
      pages: `[m]` integers. Entry i takes what was sent of the tokens from `i * page size` on, and
        keeps the rest. A -1 skips it. For several requests it is `[n, m]`.
      request: the id that it was sent under, or `[n]` ids, as for `send_kv`.
      wait: whether to wait for the requests, up to the link's timeout in all, or give `NOT_READY`.
        A waiting receive holds its devices.

    Returns:
      The cache, and a `Status` for each request.

    Example:
      cache, status = jx.recv_kv(cache, block_table[slot], link, request=request, wait=False)
    """
    side = _side_of("recv_kv", link, TARGET)
    entries = entries_of("recv_kv", pages, request, None)
    return side.call(RECEIVE, cache, entries, wait=checked_wait("recv_kv", wait))[:2]


def _side_of(op: str, link: KVLink, side: int) -> Endpoint:
    if not isinstance(link, KVLink):
        raise TypeError(f"{op}: link is {link!r}. Pass a jax_ext.KVLink.")
    return link._side(op, side)
