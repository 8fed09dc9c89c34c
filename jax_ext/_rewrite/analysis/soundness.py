"""The rules that make the rewrite agree with `jax.jit`. docs/internals/rewrite.md argues them.

1. Only an all-reduce's partial sums may differ between its ranks. Every other operand, and every
   factor that moves before the sum, must be proved the same on all of them.
2. Arithmetic that moves before the sum, or is regrouped, is done in float32.
3. A kernel rounds to a 16-bit type only where the program rounds to that type. For a
   mixture of experts it is enough that the program rounds the total.
4. Every call waits for all ranks. Where the program had no collective, a call may go only in code
   that all of them are proved to run equally often.

The analyses ask these functions what they may match, and `require` checks every new all-reduce.
"""

from collections.abc import Collection, Iterable
from typing import Any

import jax.numpy as jnp

from jax_ext._rewrite.ir.graph import Graph, Value

FLOAT32 = jnp.dtype(jnp.float32)


class Unsound(Exception):
    """A pass broke one of the rules. It is then left out, as any pass that fails is."""


def is_uniform(value: Value, axes: Collection[Any]) -> bool:
    """Rule 1: whether the value is proved the same on all ranks along `axes`."""
    if value.constant is not None or not axes:
        return True
    return value.differs is not None and value.differs.isdisjoint(axes)


def is_in_step(graph: Graph, axes: Collection[Any]) -> bool:
    """Rule 4: whether all ranks along `axes` run the graph together."""
    return not axes or (graph.diverges is not None and graph.diverges.isdisjoint(axes))


def require(operands: Iterable[Value], axes: Collection[Any]) -> None:
    if not all(is_uniform(value, axes) for value in operands):
        raise Unsound(f"an operand is not proved to be the same on all ranks along {axes}")


def scaled_dtype(partial: Any, program: Any, *, has_one_term: bool) -> Any:
    """Rule 2: the dtype in which to scale partial sums, where the program scales in `program`.

    A lookup has one term that is not zero. Scaling that term is the program's own arithmetic.
    """
    return partial if has_one_term and partial == program else FLOAT32


def fits(dtype: Any, into: Any) -> bool:
    """Whether a cast between two of our float types loses nothing."""
    return into in (dtype, FLOAT32)


def sent_dtype(
    partial: Any, rounded_to: Collection[Any], has_residual: bool, total: Any, normed: Any
) -> Any:
    """Rule 3: the dtype of a fused norm's kernel, which rounds to it after every step.

    `rounded_to` has the program's dtypes after the bias and the post-norm, `total` after the
    residual, and `normed` after the norm. Only a residual lets the kernel keep `total` in float32.
    """
    keeps_total = total == partial or (total == FLOAT32 and has_residual)
    return partial if keeps_total and {normed, *rounded_to} == {partial} else FLOAT32
