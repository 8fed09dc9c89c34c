"""The native op that turns integers into -1 if a workspace has failed."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jax_ext._primitive.op import Op
from jax_ext._primitive.sum import barrier
from jax_ext._setup.workspace import Workspace

_mark_failed = Op(
    "mark_failed", lambda operands, workspace: {}, follows={"marked": ()}, rows=["values"]
)


def marked(ws: Workspace, values: Sequence[Array], *, after_barrier: bool = False) -> list[Array]:
    """With `after_barrier`, a rank that has skipped a call on the way to `values` fails first."""
    assert ws._group
    if after_barrier:
        # XLA cannot see into this op, so its number is there only when all of the values are.
        number, *values = marked(ws, [jnp.zeros((), jnp.float32), *values])
        return marked(ws, [barrier(number, ws._group), *values])[1:]
    return list(_mark_failed(None, {"values": list(values)}, workspace=ws._group.key)["marked"])
