"""What an op checks of its workspace while it is traced."""

from jax import Array

from jax_ext._primitive.axes import require_bound
from jax_ext._primitive.region import Region, region_of
from jax_ext._setup.group import Group
from jax_ext._setup.mesh import Axes
from jax_ext._setup.room import least_nbytes
from jax_ext._setup.workspace import Workspace


def require_open(op: str, ws: Workspace) -> None:
    if not isinstance(ws, Workspace):
        raise TypeError(f"{op}: ws is {ws!r}. Pass a jax_ext.Workspace.")
    if ws._closed:
        raise ValueError(f"{op}: ws is closed. Make a new Workspace.")


def region_for(op: str, ws: Workspace, x: Array) -> Region:
    """Where `op` is to run on `x`, if some axes are not manual here."""
    require_open(op, ws)
    return region_of(op, ws._mesh, ws._axes, x, ws._batch_axes)


def resolve(op: str, ws: Workspace, *, by_host: bool = False) -> tuple[Group | None, Axes]:
    """Checks that `op` may use `ws` here. The group is None where the reference must run.

    Only an op that can work `by_host` is given a group whose kernels stop at a host's edge.
    """
    require_open(op, ws)
    require_bound(op, ws._axes, ws.size)
    return ws._group if by_host or ws.transport == "peer" else None, ws._axes


def require_room(op: str, group: Group, *, lamport: int = 0, bulk: int = 0) -> None:
    """Raises unless one launch has these many bytes in each region of the workspace."""
    needed = least_nbytes(lamport=lamport, bulk=bulk)
    if needed > group.nbytes:
        raise ValueError(
            f"{op}: the smallest piece of this call does not fit a workspace with "
            f"nbytes={group.nbytes}. Make one with nbytes={needed} or more."
        )
