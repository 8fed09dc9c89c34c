"""`jx.jit`: checks its arguments, and takes over the options of a function that is jitted."""

import functools
import numbers
import types
from collections.abc import Callable
from typing import Any, overload

from jax_ext import _compat_jaxpr as compat
from jax_ext._primitive.workspace import require_open
from jax_ext._rewrite.call import Settings, name_of
from jax_ext._rewrite.jitted import MAX_BYTES, Bound, Function, Jitted
from jax_ext._setup.workspace import Workspace


@overload
def jit(
    fun: Function, ws: Workspace | None = None, *, max_bytes: int = ..., **jit_options: Any
) -> "Jitted": ...


@overload
def jit(
    *, ws: Workspace | None = None, max_bytes: int = ..., **jit_options: Any
) -> Callable[[Function], "Jitted"]: ...


def jit(
    fun: Function | None = None,
    ws: Workspace | None = None,
    *,
    max_bytes: int = MAX_BYTES,
    **jit_options: Any,
) -> "Jitted | Callable[[Function], Jitted]":
    """`jax.jit(fun, **jit_options)`, with its all-reduces, gathers and samplers done by our ops.

    Results are the same but for rounding. It must be the outermost jit, because it goes by the
    shardings of the arguments. Without `fun` it returns a decorator. A `fun` that is already under
    `jax.jit` keeps its options.

    Args:
      ws: rewrites only the collectives over this workspace's groups. Without it, a workspace is
        made for each set of mesh axes that the program sums or gathers over.
      max_bytes: a rank's largest message, 32 MiB by default. Larger ones are left to XLA.

    Example:
      step = jx.jit(decode, donate_argnames="cache")
      tokens, cache = step(weights, cache, tokens)
      print(step.explain(weights, cache, tokens))
    """
    if ws is not None:
        require_open("jit", ws)
    if isinstance(max_bytes, bool) or not isinstance(max_bytes, numbers.Real):
        raise TypeError(f"jit: max_bytes is {max_bytes!r}. Pass a number of bytes.")
    if not max_bytes >= 0:
        raise ValueError(f"jit: max_bytes is {max_bytes}. Pass 0 or more.")
    if fun is None:
        return lambda fun: jit(fun, ws, max_bytes=max_bytes, **jit_options)
    inner, args, kwargs = _unbound(fun)
    if type(inner).__module__.startswith(("flax.nnx.transforms", "equinox._jit")):
        raise TypeError(
            f"jit: {name_of(inner)} is under nnx.jit or eqx.filter_jit, whose state and static "
            "arguments another jit would lose. Call jax_ext.install() before it is decorated, or "
            "run the program with `python -m jax_ext run`."
        )
    if not (found := _options_of(inner)):
        return Jitted(fun, Settings(ws, max_bytes, jit_options))
    if inner is fun or not jit_options:
        if isinstance(inner, Jitted):
            ws = ws or inner._settings.ws
        settings = Settings(ws, max_bytes, _merged(found[1], jit_options))
        return (
            Jitted(found[0], settings) if inner is fun else Bound(found[0], settings, args, kwargs)
        )
    if any(
        name.startswith("donate") for name in _merged(found[1], jit_options).keys() - jit_options
    ):
        raise TypeError(
            f"jit: {name_of(inner)} donates arguments, which new options on its bound method or "
            "partial would lose. Pass no options, or pass donate_argnums too."
        )
    return Jitted(fun, Settings(ws, max_bytes, jit_options))


def _unbound(fun: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    if isinstance(fun, types.MethodType):
        return fun.__func__, (fun.__self__,), {}
    if isinstance(fun, functools.partial):
        inner, args, kwargs = _unbound(fun.func)
        return inner, (*args, *fun.args), kwargs | fun.keywords
    return fun, (), {}


def _options_of(fun: Any) -> tuple[Function, dict[str, Any]] | None:
    if type(fun) is Jitted:
        return fun._fun, fun._settings.options
    return compat.options_of(fun)


def _merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Numbers and names say the same thing, so a new one of either replaces both."""
    kinds = {name.partition("_arg")[0] for name in new}
    return {name: x for name, x in old.items() if name.partition("_arg")[0] not in kinds} | new
