"""The one allocator of memory that several devices read and write, in any processes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from jax_ext._runtime import (
    PLATFORMS,
    JaxDevice,
    OutOfMemory,
    Segment,
    Sharing,
    native,
    platform_of,
)
from jax_ext._setup.processes import (
    Descriptor,
    ForeignDevice,
    Message,
    Process,
    ProcessTeam,
    is_local,
    process_of,
)
from jax_ext._setup.room import Need, ran_out, require_memory
from jax_ext._setup.topology import Unreachable, UsersByOwner, gather_gpus, hidden

__all__ = ["Handle", "Unreachable", "adopt", "allocate", "probe", "share"]

_PROBE_BYTES = 16

T = TypeVar("T")
Handle = tuple[int, Descriptor | str]
"""A segment's size, and its descriptor or its fabric handle."""


def allocate(
    owners: Sequence[JaxDevice],
    users: Sequence[JaxDevice],
    nbytes: int,
    *,
    host: bool = False,
    team: ProcessTeam,
    handles: list[Handle] | None = None,
) -> list[Segment]:
    """One zeroed segment of at least `nbytes` for each owner, which every user can reach.

    It is on the owner's device, or with `host` in pinned host memory, and lives as long as a
    reference to it does, in any process. The host gets at it through `native(device).read`,
    `.write` and `.fill`, where the device is its owner or a user. Every process of `team` calls
    this, and has a user. With users in several processes, `handles` gains one for each segment.
    """
    users_of = dict.fromkeys(owners, users)
    kept: dict[JaxDevice, Descriptor | str] = {}
    segments = share(team, users_of, nbytes, host=host, kept=None if handles is None else kept)
    if handles is not None:
        handles += [(segments[owner].nbytes, kept[owner]) for owner in owners]
    return [segments[owner] for owner in owners]


def adopt(handle: Handle, users: Sequence[JaxDevice], *, host: bool) -> Segment:
    """Maps a segment that `allocate` made for other processes, whose owner may have died."""
    (nbytes, shared), local = handle, list(filter(is_local, users))
    raw = shared.number if isinstance(shared, Descriptor) else bytes.fromhex(shared)
    try:
        segment = native(local[0]).map(nbytes, raw, host)
        for user in local:
            native(user).gain_access(segment)
    except RuntimeError as error:
        raise Unreachable(f"{local[0]} cannot map the other job's memory ({error})") from None
    return segment


def share(
    team: ProcessTeam,
    users_of: UsersByOwner,
    nbytes: int,
    *,
    host: bool = False,
    kept: dict[JaxDevice, Descriptor | str] | None = None,
) -> dict[JaxDevice, Segment]:
    """`allocate`, by owner, for the segments that this process owns or uses.

    All processes take the first kind of handle that has worked for every one of them, or all raise
    `Unreachable` or `OutOfMemory`. None returns before every segment is zeroed and mapped.
    """
    needs = [Need(owner, nbytes, host) for owner in users_of]
    require_memory(team, f"a buffer of {nbytes} bytes on each rank", needs)
    kinds = [Sharing.NONE]
    if any(process_of(user) != process_of(owner) for owner in users_of for user in users_of[owner]):
        kinds = [Sharing.DESCRIPTOR] if host else [Sharing.DESCRIPTOR, Sharing.FABRIC]
    reasons = []
    for kind in kinds:
        attempt = _Attempt(team, users_of, nbytes, host, kind)
        if not (reason := attempt.run(kept)):
            return attempt.segments
        reasons.append(reason)
    raise Unreachable(", and ".join(dict.fromkeys(reasons)))


class _Attempt:
    """Sharing by one kind of handle."""

    def __init__(
        self, team: ProcessTeam, users_of: UsersByOwner, nbytes: int, host: bool, kind: Sharing
    ) -> None:
        self.team, self.users_of, self.nbytes, self.host, self.kind = (
            team,
            users_of,
            nbytes,
            host,
            kind,
        )
        self.segments: dict[JaxDevice, Segment] = {}
        self.handles: dict[JaxDevice, Descriptor | str] = {}
        self.gpus = gather_gpus(team, users_of)

    def run(self, kept: dict[JaxDevice, Descriptor | str] | None) -> str | None:
        """Returns the reason, if it failed anywhere. Then nothing is left."""
        reason = self._everywhere(self._check) or self._everywhere(self._create)
        if not reason:
            offers = self.team.trade(self._offer)
            reason = self._everywhere(functools.partial(self._map, offers))
        if kept is not None and not reason:
            kept |= self.handles
        self.handles.clear()
        if reason:
            self.segments.clear()
        return reason

    def _everywhere(self, step: Callable[[], None]) -> str | None:
        reason = None
        try:
            step()
        except Unreachable as error:
            reason = str(error)
        return self.team.first(reason)

    def _try(self, user: JaxDevice, owner: JaxDevice, call: Callable[..., T], *given: Any) -> T:
        """Drivers claim kinds that they then refuse, and with many error codes."""
        try:
            return call(*given)
        except OutOfMemory as error:
            raise ran_out(Need(user, self.nbytes, self.host), error) from None
        except RuntimeError as error:
            if self.kind == Sharing.NONE:
                raise
            reason = f"{user} cannot share by {self.kind.name.lower()} handle ({error})"
            near = process_of(owner) in self.team.neighbours
            if near and not self.host and (cause := hidden(user, owner, self.gpus[owner])):
                reason += f": {cause}"
            raise Unreachable(reason) from None

    def _check(self) -> None:
        for owner, users in self.users_of.items():
            for user in filter(is_local, users):
                if platform_of(user) not in PLATFORMS:
                    raise Unreachable(f"there are no kernels for {user}")
                if (
                    self.kind == Sharing.DESCRIPTOR
                    and process_of(owner) not in self.team.neighbours
                ):
                    raise Unreachable(f"{user} and {owner} are on different hosts")
                if not isinstance(owner, ForeignDevice) and (
                    platform_of(user) != platform_of(owner)
                    or (is_local(owner) and not native(user).can_reach(native(owner)))
                ):
                    raise Unreachable(f"{user} has no peer access to {owner}")

    def _create(self) -> None:
        for owner in filter(is_local, self.users_of):
            device = native(owner)
            create = device.allocate_host if self.host else device.allocate
            segment = self.segments[owner] = self._try(owner, owner, create, self.nbytes, self.kind)
            if self.kind != Sharing.NONE:
                handle = self._try(owner, owner, segment.export)
                self.handles[owner] = (
                    Descriptor(handle) if isinstance(handle, int) else handle.hex()
                )

    def _between(self, owning: Process, using: Process) -> list[JaxDevice]:
        """The owners in one process whose segments another uses."""
        return [
            owner
            for owner, users in self.users_of.items()
            if process_of(owner) == owning and using in map(process_of, users)
        ]

    def _offer(self, process: Process) -> Message:
        owners = self._between(self.team.me, process)
        handles = [self.handles[owner] for owner in owners]
        body = {
            "sizes": [self.segments[owner].nbytes for owner in owners],
            "fabric": [handle for handle in handles if isinstance(handle, str)],
        }
        return Message(body, [handle for handle in handles if isinstance(handle, Descriptor)])

    def _map(self, offers: Mapping[Process, Message]) -> None:
        for process, (body, descriptors) in offers.items():
            handles: list[Any] = [d.number for d in descriptors]
            handles += map(bytes.fromhex, body["fabric"])
            owners = self._between(process, self.team.me)
            self.handles |= zip(owners, [*descriptors, *body["fabric"]], strict=True)
            for owner, nbytes, handle in zip(owners, body["sizes"], handles, strict=True):
                user = next(filter(is_local, self.users_of[owner]))
                self.segments[owner] = self._try(
                    user, owner, native(user).map, nbytes, handle, self.host
                )
        for owner, segment in self.segments.items():
            for user in filter(is_local, self.users_of[owner]):
                self._try(user, owner, native(user).gain_access, segment)
            if is_local(owner):
                native(owner).fill(segment, 0, segment.nbytes, 0)


def probe(team: ProcessTeam, users_of: UsersByOwner, segments: Mapping[JaxDevice, Segment]) -> None:
    """Has each user write to each segment, and its owner look: drivers report links that lose data.

    The last 16 bytes a user of each segment are zero afterwards. It is a barrier.
    """
    spots = [
        (owner, user, (segment, segment.nbytes - _PROBE_BYTES * (i + 1), _PROBE_BYTES))
        for owner, segment in segments.items()
        for i, user in enumerate(users_of[owner])
    ]
    for _, user, spot in spots:
        if is_local(user):
            native(user).fill(*spot, 0xA5)
    team.gather()
    lost = []
    for owner, user, spot in spots:
        if is_local(owner):
            if native(owner).read(*spot).count(0xA5) != _PROBE_BYTES:
                lost.append(f"a write from {user} never reached {owner}")
            native(owner).fill(*spot, 0)
    if first := team.first(lost[0] if lost else None):
        raise RuntimeError(
            f"{first}, although the driver reports peer access. Check the machine's IOMMU and "
            "PCIe ACS settings."
        )
