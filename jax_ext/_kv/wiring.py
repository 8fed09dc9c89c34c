"""Sets up a link: its shared memory, and a group for each side that is in this process."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax_ext._kv.closing import plan_closing
from jax_ext._kv.description import pool_size
from jax_ext._kv.directory import SOURCE, TARGET, Directory, Presence
from jax_ext._kv.layout import KVLayout
from jax_ext._kv.plan import Plan
from jax_ext._kv.terms import Terms
from jax_ext._runtime import JaxDevice, Kv, Segment
from jax_ext._setup import memory
from jax_ext._setup.group import Group
from jax_ext._setup.members import close_together
from jax_ext._setup.processes import OtherJob, Process, ProcessTeam, is_local, meet, process_of
from jax_ext._setup.room import Need, least_nbytes, require_memory
from jax_ext._setup.topology import warn_unless_promised

# A side's ranks wait for their first, which may itself wait a whole timeout for a request.
_GRACE_SECONDS = 0.5

Devices = Mapping[int, Sequence[JaxDevice]]  # By side.


class Wiring(NamedTuple):
    directory: Directory | None  # None in a process that has no part in the link.
    groups: dict[int, Group]  # By side.
    releaser: int
    """The side that runs this process's `release`. All of a side's processes choose alike."""


def wire(terms: Terms, plan: Plan, layouts: dict[int, KVLayout], other: OtherJob | None) -> Wiring:
    """`layouts` lacks the side that `other` has. It may raise `Unreachable`."""
    devices: dict[int, Sequence[JaxDevice]] = {s: layout._devices for s, layout in layouts.items()}
    if other:
        devices[1 - min(layouts)] = other.devices
    held = [side for side in (SOURCE, TARGET) if any(map(is_local, devices[side]))]
    if not held:
        return Wiring(None, {}, SOURCE)
    team = other.team if other else _meet(terms, devices)
    groups: dict[int, Group] = {}
    try:
        with team.all_or_none():
            directory = _build(terms, plan, {s: layouts[s] for s in held}, devices, team, groups)
    except BaseException:
        close_together(*(group.members for group in groups.values()))
        raise
    team.on_death(functools.partial(_report_death, directory, devices))
    plan_closing(directory, {side: group.members for side, group in groups.items()}, team)
    sources, targets = (set(map(process_of, devices[side])) for side in (SOURCE, TARGET))
    return Wiring(directory, groups, SOURCE if sources & targets else held[0])


def _meet(terms: Terms, devices: Devices) -> ProcessTeam:
    team = meet([*devices[SOURCE], *devices[TARGET]], terms.timeout, "a KVLink")
    with team.all_or_none():
        shared = {name: value for name, value in terms._asdict().items() if name != "timeout"}
        team.agree(**{"the link's devices": [[d.id for d in devices[s]] for s in (0, 1)]}, **shared)
    return team


def _build(
    terms: Terms,
    plan: Plan,
    layouts: dict[int, KVLayout],
    devices: Devices,
    team: ProcessTeam,
    groups: dict[int, Group],
) -> Directory:
    _require_memory(terms, plan, devices, team)
    attachments = _share_memory(terms, plan, devices, team)
    for side, layout in layouts.items():
        groups[side] = Group(
            layout._mesh,
            layout._axes,
            nbytes=_group_bytes(terms, plan, side),
            timeout=terms.timeout + _GRACE_SECONDS,
            attachments=lambda device: attachments,
            terms=terms._replace(timeout=0),
        )
    team.gather()  # Either both sides have a link, or neither.
    own = next(filter(is_local, [*devices[TARGET], *devices[SOURCE]]))
    led = [side for side in layouts if is_local(devices[side][0])]
    return Directory(attachments[0], attachments[1], own, led)


def _require_memory(terms: Terms, plan: Plan, devices: Devices, team: ProcessTeam) -> None:
    needs = [Need(devices[TARGET][0], Kv.directory_bytes(terms.capacity, terms.host_capacity))]
    for holder in devices[terms.holder]:
        needs.append(Need(holder, terms.capacity * plan.slot_bytes))
        needs.append(Need(holder, terms.host_capacity * plan.slot_bytes, host=True))
    needs += [Need(d, _group_bytes(terms, plan, side)) for side in devices for d in devices[side]]
    what = f"a KVLink with capacity={terms.capacity} and host_capacity={terms.host_capacity}"
    require_memory(team, what, needs)


def _share_memory(terms: Terms, plan: Plan, devices: Devices, team: ProcessTeam) -> list[Segment]:
    """The directory, the board, each holder's device tier, and its host tier if there is one."""
    users = list(dict.fromkeys([*devices[SOURCE], *devices[TARGET]]))

    def allocate(owners: Sequence[JaxDevice], nbytes: int, host: bool = False) -> list[Segment]:
        segments = memory.allocate(owners, users, nbytes, host=host, team=team)
        memory.probe(team, dict.fromkeys(owners, users), dict(zip(owners, segments, strict=True)))
        return segments

    holders = devices[terms.holder]
    segments = allocate(
        devices[TARGET][:1], Kv.directory_bytes(terms.capacity, terms.host_capacity)
    )
    one_host = set(map(process_of, users)) <= set(team.neighbours)
    segments += allocate(devices[TARGET][:1], Kv.BOARD_BYTES, host=one_host)
    segments += allocate(holders, terms.capacity * plan.slot_bytes)
    if terms.host_capacity:
        segments += allocate(holders, terms.host_capacity * plan.slot_bytes, host=True)
    warn_unless_promised(team, users)
    return segments


def _report_death(directory: Directory, devices: Devices, dead: Process) -> None:
    for side, ranks in devices.items():
        if dead in map(process_of, ranks):
            directory.mark(side, Presence.LOST)


def _group_bytes(terms: Terms, plan: Plan, side: int) -> int:
    """Enough for the first rank to hand the pieces of any call to the others."""
    pieces = terms.largest_request
    if side == TARGET:
        pieces = min(pieces * plan.parts[SOURCE], pool_size(terms.target) * plan.parts[TARGET])
    return least_nbytes(bulk=Kv.work_bytes(pieces))
