"""Keeps a program's sends from delivering pages once one of its workspaces has failed.

A call can fail before a send that was lowered earlier, as in a loop. So the pairs of a link and a
workspace are no part of the program: they are kept with the link, where its kernels find them
(ffi/core/kv/gates.h).
"""

from typing import Any

from jax_ext._runtime import Kv
from jax_ext._setup.group import Group


class Gate:
    """A program keeps it alive, so that loading a stored program makes it again."""

    def __init__(self, source: Group, workspace: Group) -> None:
        assert source.gates is not None
        self._groups = source, workspace
        if not source.members.closed:
            still_open = {each for each in (*source.gates, workspace) if not each.members.closed}
            Kv.set_gates(source.key, [each.key for each in still_open])
            source.gates.add(workspace)

    def __reduce__(self) -> tuple[object, ...]:
        return Gate, self._groups


def add_gates(module_context: Any, group: Group) -> None:
    """For each call of a group, before the module keeps the group alive."""
    earlier = dict.fromkeys(each for each in module_context.keepalives if isinstance(each, Group))
    if group in earlier:
        return
    for other in earlier:
        for source, workspace in (group, other), (other, group):
            if source.gates is not None and not workspace.numbered:
                module_context.add_keepalive(Gate(source, workspace))
