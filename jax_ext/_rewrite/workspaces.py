"""The workspaces that `jx.jit` makes for itself, which all its functions share."""

import threading
import warnings
from typing import Any

from jax.sharding import Mesh

from jax_ext import _compat_jaxpr as compat
from jax_ext._rewrite.call import Unavailable
from jax_ext._runtime import MAX_RANKS
from jax_ext._setup.mesh import Axes, size_of, slices
from jax_ext._setup.workspace import Workspace

_lock = threading.RLock()
_made: dict[frozenset[Any], Workspace | str] = {}  # By their groups of devices, or why not.


def workspaces() -> list[Workspace]:
    """The open workspaces that `jx.jit` has made, oldest first.

    Example:
      for ws in jx.workspaces():
          ws.reset()
    """
    return [ws for ws in list(_made.values()) if isinstance(ws, Workspace) and not ws._closed]


def shared_workspace(mesh: Mesh, axes: Axes) -> Workspace:
    """The one for these groups of devices, whatever its own axes are called."""
    with _lock:
        groups = frozenset(slices(mesh, axes))
        found = _made.get(groups)
        if found is None or (isinstance(found, Workspace) and found._closed):
            _made.pop(groups, None)
            found = _made[groups] = _make(mesh, axes)
    if isinstance(found, str):
        raise Unavailable(found)
    return found


def _make(mesh: Mesh, axes: Axes) -> Workspace | str:
    cannot = f"our kernels cannot run over {axes}"
    if size_of(mesh, axes) > MAX_RANKS:
        return f"{cannot}: a group has at most {MAX_RANKS} ranks"
    if not mesh.local_devices:
        return f"{cannot}: this process has none of the mesh's devices"
    with compat.outside_traces(), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            ws = Workspace(mesh, axes)
        except (RuntimeError, ValueError) as error:  # Every process gets the same one.
            return f"{cannot}: {error}"
    if ws.transport == "xla":
        return f"{cannot}: {str(said[-1].message).partition(', because ')[2]}"
    return ws


def renamed(ws: Workspace, mesh: Mesh, axes: Axes) -> Workspace:
    """The same buffers and the same failures, for a mesh that has other names for the groups."""
    if axes == ws._axes:
        return ws
    group = ws._group and _view(ws._group, mesh=mesh, axes=axes)
    view: Workspace = _view(ws, _mesh=mesh, _axes=axes, _batch_axes=(), _group=group)
    return view


def _view(original: Any, **changes: Any) -> Any:
    view = object.__new__(type(original))
    vars(view).update(vars(original), _original=original, **changes)  # Which stays alive.
    return view
