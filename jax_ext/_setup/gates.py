"""Keeps a link's sends from delivering pages while a workspace on their devices has failed.

Nothing says which program wrote a page, so a send watches every workspace of its device. The kernel
does the watching (ffi/core/kv/gates.h), since a step may fail after the send has been dispatched.
"""

import weakref

from jax_ext._runtime import Kv
from jax_ext._setup.group import Group
from jax_ext._spec.errors import CollectiveError

_workspaces: "weakref.WeakValueDictionary[int, Group]" = weakref.WeakValueDictionary()


def add_gates(workspace: Group) -> None:
    _workspaces[workspace.key] = workspace
    for member in workspace.members.by_device.values():
        Kv.add_gate(member)


def check_gates(source: Group) -> None:
    """Raises if a workspace holds back the sends of a link's source."""
    for reference in _workspaces.valuerefs():
        workspace = reference()
        if workspace is None or workspace.members.closed:
            continue
        if workspace.members.failures().keys() & source.members.by_device:
            try:
                workspace.check()
            except CollectiveError as error:
                raise CollectiveError(
                    f"the link refuses sends while a workspace on their devices has failed: {error}"
                ) from None
