"""The plain all-reduce. Its primitive is in `_primitive.sum`."""

import functools
from typing import Any

import jax

from jax_ext import reference
from jax_ext._all_reduce.global_arrays import by_leaves
from jax_ext._primitive.global_arrays import on_global_arrays
from jax_ext._primitive.sum import add_up
from jax_ext._primitive.workspace import resolve
from jax_ext._setup.workspace import Workspace
from jax_ext._spec.modes import default_modes
from jax_ext._spec.unreduced import summed
from jax_ext._spec.values import floats


@default_modes()
@on_global_arrays(by_leaves)
def all_reduce(x: Any, ws: Workspace) -> Any:
    """Sums `x` over the workspace's group, like `lax.psum`.

    The sum is taken in float32, in rank order, and rounded once, so it has the same bits on every
    rank and at every size. It is differentiable.

    Args:
      x: an array of any shape in float32, bfloat16 or float16, or a pytree of them. Under plain
        `jit` it must be typed as unreduced over the workspace's axes.

    Example:
      y = jx.all_reduce(x @ w_shard, ws)
    """
    group, axes = resolve("all_reduce", ws, by_host=True)
    if group is None:
        return reference.all_reduce(x, axes)
    in_group = functools.partial(add_up, group=group)
    return jax.tree.map(lambda leaf: summed(in_group, floats("x", leaf), axes), x)
