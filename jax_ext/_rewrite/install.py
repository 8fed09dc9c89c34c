"""Makes `jax.jit` be `jx.jit`, for code that its user does not own."""

import functools
import sys
from typing import Any

import jax
from jax import jit as jax_jit

from jax_ext._rewrite import jitted
from jax_ext._rewrite.call import Settings

_replaced: list[Any] = []  # What `jax.jit` was, while ours stands in for it.
_NO_FUNCTION = object()


def install(*, explain: bool = False) -> None:
    """From now on `jax.jit` is `jx.jit`, in libraries too. Call it before they are imported.

    Args:
      explain: prints each rewritten program's report to standard error, once.
    """
    jitted.printed = set() if explain else jitted.printed
    if not _replaced:
        _replaced.append(jax.jit)
        jax.jit = _jit


def uninstall() -> None:
    """Gives `jax.jit` back. Functions that were decorated in between stay as they are."""
    jitted.printed = None
    if _replaced:
        jax.jit = _replaced.pop()


@functools.wraps(jax_jit)
def _jit(fun: Any = _NO_FUNCTION, /, **options: Any) -> Any:
    caller = sys._getframe(1).f_globals.get("__name__") or ""
    # The jits of jax_ext's own ops have nothing to rewrite. A library may keep this function.
    if not _replaced or caller.startswith("jax_ext._"):
        return jax_jit(**options) if fun is _NO_FUNCTION else jax_jit(fun, **options)
    if fun is _NO_FUNCTION:
        return functools.partial(_jit, **options)
    return jitted.Jitted(fun, Settings(None, jitted.MAX_BYTES, options))
