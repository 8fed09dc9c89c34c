"""The memory that collective ops go through."""

import contextlib
import functools
import numbers
import warnings
from collections.abc import Hashable, Sequence
from typing import Literal, Self

import jax
from jax.sharding import Mesh

from jax_ext._runtime import GRANULARITY, JaxDevice
from jax_ext._setup.gates import add_gates
from jax_ext._setup.group import Group, checked_timeout, require_outside_trace
from jax_ext._setup.mesh import Axes, as_axes, mesh_and_axes, size_of
from jax_ext._setup.topology import Unreachable, require_fit
from jax_ext._spec.errors import CollectiveError

_DEFAULT_NBYTES = 64 << 20


@jax.tree_util.register_static
class Workspace:
    """Peer-mapped buffers for the groups of devices along some axes of a mesh.

    Make it once, outside jit. It serves every op, dtype and shape. Under `jax.distributed`, every
    process with a device in the mesh makes, resets and closes its workspaces in one order.

    Args:
      mesh: a `Mesh`, or for `pmap` a sequence of devices.
      axis_name: a name or a tuple of names. Each slice along it is a group of 1 to 16 ranks.
      batch_axes: the Auto axes that split the first dimension of an op's arrays, where they are not
        manual. Without them XLA gathers the rows. Explicit axes need no naming.
      nbytes: a rank's buffer, rounded up to 2 MiB, and 64 MiB by default. A larger message goes
        through it in pieces.
      timeout: the seconds that a rank waits for another before the call fails.
      transport: "peer" for the kernels of jax_ext, "xla" for `jax_ext.reference`, or "auto" for
        "peer" where every pair of ranks shares memory with native atomics, as over NVLink.
        Elsewhere "auto" warns, and chooses "hierarchical" (our kernels inside each host, XLA
        between them) or else "xla".
      one_shot_bytes: the largest message that an all-reduce among three or more ranks sends in one
        shot. It changes no result. The default suits NVLink, and `python -m jax_ext bench` measures
        the best for a machine.

    Example:
      with jx.Workspace(mesh, "tp") as ws:
          total = jax.shard_map(
              lambda x: jx.all_reduce(x, ws), mesh=mesh, in_specs=P("tp"), out_specs=P()
          )(x)
    """

    __module__ = "jax_ext"

    def __init__(
        self,
        mesh: Mesh | Sequence[JaxDevice],
        axis_name: Hashable,
        *,
        batch_axes: Hashable = None,
        nbytes: int | None = None,
        timeout: float = 300.0,
        transport: Literal["auto", "peer", "xla"] = "auto",
        one_shot_bytes: int | None = None,
    ) -> None:
        require_outside_trace("Workspace()")
        mesh, self._axes = mesh_and_axes(mesh, axis_name)
        self._mesh, self._size = mesh, size_of(mesh, self._axes)
        self._batch_axes = _other_axes(batch_axes, mesh, self._axes)
        self._nbytes = _rounded(_DEFAULT_NBYTES if nbytes is None else nbytes)
        timeout, one_shot_bytes = checked_timeout(timeout), _checked_threshold(one_shot_bytes)
        if transport not in ("auto", "peer", "xla"):
            raise ValueError(f'transport is {transport!r}. Pass "auto", "peer" or "xla".')

        self._closed = False
        self._group: Group | None = None
        if transport == "xla":
            return
        vet = functools.partial(require_fit, promised=transport == "auto")
        make = functools.partial(
            Group,
            mesh,
            self._axes,
            nbytes=self._nbytes,
            timeout=timeout,
            raises=True,
            one_shot_bytes=one_shot_bytes,
            vet=vet,
        )
        try:
            self._group = make()
        except Unreachable as reason:
            if transport == "peer":
                raise RuntimeError(f'transport="peer" cannot be used: {reason}') from None
            with contextlib.suppress(Unreachable):
                self._group = make(by_host=True) if mesh.is_multi_process else None
            message = f'jax_ext uses transport="{self.transport}", because {reason}'
            warnings.warn(message, stacklevel=2)
        if self._group:
            self._group.belongs_to(self)
            add_gates(self._group)

    @property
    def nbytes(self) -> int:
        """The size of each rank's buffer."""
        return self._group.nbytes if self._group else self._nbytes

    @property
    def size(self) -> int:
        """The number of ranks in a group."""
        return self._size

    @property
    def transport(self) -> str:
        """The transport in use: "peer", "hierarchical" or "xla"."""
        if not self._group:
            return "xla"
        return "hierarchical" if self._group.hosts else "peer"

    def check(self) -> None:
        """Raises `CollectiveError` with the first cause if a call has failed. It never waits."""
        if self._group:
            self._group.check()
        else:
            self._require_open()

    def reset(self) -> None:
        """Waits for queued calls and forgets any failure. Compiled programs stay valid."""
        require_outside_trace("Workspace.reset()")
        self._require_open()
        if self._group:
            self._group.members.reset()

    def close(self) -> None:
        """Waits for queued calls and frees the buffers. Programs that use them raise from now on.

        Raises:
          CollectiveError: a call has failed, and nothing has raised that yet. The workspace is
            closed all the same.
        """
        require_outside_trace("Workspace.close()")
        self._closed = True
        if self._group:
            self._group.close()
            self._group.raise_unreported()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._group and isinstance(error, KeyboardInterrupt):
            self._group.members.interrupt()
        try:
            self.close()
        except CollectiveError as failure:
            if error is None:
                raise
            error.add_note(f"Closing the workspace found a failure: {failure}")

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a Workspace owns device memory, and cannot be pickled")

    # Model libraries copy the modules that hold a workspace.
    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return (
            f"Workspace(axis_name={self._axes}, size={self.size}, nbytes={self.nbytes}, "
            f"transport={self.transport!r}{', closed' if self._closed else ''})"
        )

    def _require_open(self) -> None:
        if self._closed or (self._group and self._group.members.closed):
            raise CollectiveError("the workspace is closed")


def _other_axes(batch_axes: Hashable, mesh: Mesh, own: Axes) -> Axes:
    axes = () if batch_axes is None else as_axes(batch_axes)
    others = tuple(axis for axis in mesh.axis_names if axis not in own)
    if any(axis not in others or axes.count(axis) > 1 for axis in axes):
        raise ValueError(
            f"batch_axes is {batch_axes!r}. Name any of the mesh's other axes {others}, each once."
        )
    return axes


def _checked_threshold(nbytes: int | None) -> int | None:
    if nbytes is None:
        return None
    if isinstance(nbytes, bool) or not isinstance(nbytes, numbers.Integral):
        raise TypeError(f"one_shot_bytes is {nbytes!r}. Pass an integer, or None.")
    if nbytes < 0:
        raise ValueError(f"one_shot_bytes is {nbytes}. Pass 0 or more.")
    return int(nbytes)


def _rounded(nbytes: int) -> int:
    if isinstance(nbytes, bool) or not isinstance(nbytes, numbers.Integral):
        raise TypeError(f"nbytes is {nbytes!r}. Pass an integer.")
    if nbytes <= 0:
        raise ValueError(f"nbytes is {nbytes}. Pass a positive number of bytes.")
    return -(-int(nbytes) // GRANULARITY) * GRANULARITY
