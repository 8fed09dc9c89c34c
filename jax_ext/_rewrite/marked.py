"""The native op that turns integers into -1 if a workspace has failed."""

from collections.abc import Sequence

from jax import Array

from jax_ext._primitive.op import Op
from jax_ext._setup.workspace import Workspace

_mark_failed = Op(
    "mark_failed", lambda operands, workspace: {}, follows={"marked": ()}, rows=["values"]
)


def marked(ws: Workspace, values: Sequence[Array]) -> list[Array]:
    assert ws._group
    return list(_mark_failed(None, {"values": list(values)}, workspace=ws._group.key)["marked"])
