"""What a call of a `jx.jit` is rewritten for, and the words for a rewrite that has failed."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from jax_ext import _compat_jaxpr as compat
from jax_ext._compat import trace_state_clean

if TYPE_CHECKING:
    from jax_ext._setup.workspace import Workspace


class Unavailable(Exception):
    """Why our kernels cannot run over some axes."""


class Call(NamedTuple):
    """What the rewrite depends on, beside all that jit's own cache goes by."""

    shardings: tuple[Any, ...]  # Of each leaf of the arguments, or None.
    mesh: Any  # The context's.
    transformed: bool  # Under grad or vmap, which will see the rewritten program.

    @classmethod
    def of(cls, args: Any, kwargs: Any) -> "Call":
        leaves = jax.tree.leaves((args, kwargs))
        return cls(tuple(map(_sharding, leaves)), compat.context_mesh(), not trace_state_clean())


class Settings(NamedTuple):
    ws: "Workspace | None"
    max_bytes: int
    options: dict[str, Any]  # Of `jax.jit`.


def _sharding(x: Any) -> Any:
    if isinstance(x, jax.core.Tracer):
        x = x.to_concrete_value()
    if isinstance(x, jax.Array):
        return x.sharding if x.committed else None
    return x.sharding if isinstance(x, jax.ShapeDtypeStruct) else None


def name_of(fun: Any) -> str:
    return str(getattr(getattr(fun, "func", fun), "__name__", type(fun).__name__))


def failed(name: str, error: Exception) -> str:
    return f"jx.jit leaves all of {name} to XLA: it failed on {this_jax(error)}"


def this_jax(error: Exception) -> str:
    return f"jax {jax.__version__}, with {type(error).__name__}: {error}"
