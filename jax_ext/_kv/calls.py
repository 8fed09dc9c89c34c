"""Sending and receiving inside a program."""

from collections.abc import Callable
from typing import Any

import jax

from jax_ext._kv.directory import SOURCE, TARGET
from jax_ext._kv.endpoint import Endpoint
from jax_ext._kv.global_arrays import on_cache
from jax_ext._kv.indices import checked_wait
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
def send_kv(cache: Any, pages: Any, link: KVLink, *, request: Any) -> tuple[Any, jax.Array]:
    """Copies a request's pages into the link. Call it in the source's program.

    It never waits for the receiver, and the pages are free for other use once it has run.

    Args:
      cache: this rank's share of the source cache, or under plain `jit` all of it.
      pages: `[n]` integers. Entry i holds the request's tokens from `i * page size` on, and -1
        skips it.
      request: an id from 0 to 2**31 - 1 that is not in the link now.

    Returns:
      The cache unchanged, and a `Status`. Go on with the returned cache, so that later writes
      follow the send without a copy of the pool.

    Example:
      cache, status = jx.send_kv(cache, block_table[slot], link, request=request)
    """
    return _side_of("send_kv", link, SOURCE).call(SEND, cache, pages, request, False)


@default_modes()
@on_global_arrays(_on_side(TARGET))
def recv_kv(
    cache: Any, pages: Any, link: KVLink, *, request: Any, wait: bool = True
) -> tuple[Any, jax.Array]:
    """Takes a request out of the link and into the cache. Call it in the target's program.

    It is in place if the cache is donated.

    Args:
      cache: this rank's share of the target cache, or under plain `jit` all of it.
      pages: `[n]` integers. Entry i takes what was sent of the tokens from `i * page size` on, and
        keeps the rest. A -1 skips it.
      request: the id that it was sent under.
      wait: whether to wait for the request, up to the link's timeout, or give `NOT_READY`. A
        waiting receive holds its devices.

    Returns:
      The cache and a `Status`.

    Example:
      cache, status = jx.recv_kv(cache, block_table[slot], link, request=request, wait=False)
    """
    side = _side_of("recv_kv", link, TARGET)
    return side.call(RECEIVE, cache, pages, request, checked_wait("recv_kv", wait))


def _side_of(op: str, link: KVLink, side: int) -> Endpoint:
    if not isinstance(link, KVLink):
        raise TypeError(f"{op}: link is {link!r}. Pass a jax_ext.KVLink.")
    return link._side(op, side)
