"""Sets up a link: its shared memory, and a group for each side that is in this process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jax_ext._kv.closing import plan_closing
from jax_ext._kv.config import LinkConfig
from jax_ext._kv.directory import SOURCE, TARGET, Directory, Presence
from jax_ext._kv.layout import KVLayout
from jax_ext._kv.plan import Plan
from jax_ext._kv.transfers import most_pieces, sizes_of
from jax_ext._runtime import HostQueue, JaxDevice, Kv, Segment, native
from jax_ext._setup import memory
from jax_ext._setup.group import Group
from jax_ext._setup.members import close_together
from jax_ext._setup.processes import Process, ProcessTeam, is_local, process_of, rendezvous
from jax_ext._setup.room import Need, least_nbytes, require_memory
from jax_ext._setup.topology import warn_unless_promised

# A side's ranks wait for their first, which may itself wait a whole timeout for a request.
_GRACE_SECONDS = 0.5
_LEAST_BYTES = 4096  # Of a segment: `memory.probe` writes 16 for each user.

TAIL_BYTES = 16
"""In a link between hosts, each buffer has so many after its slots, for testing the path."""

Devices = Mapping[int, Sequence[JaxDevice]]
"""By side, one replica after another. A link between hosts has this job's side alone."""


class Buffer(NamedTuple):
    """One owner's share of one queue, in one tier."""

    segment: Segment
    device: JaxDevice


class Wiring(NamedTuple):
    directory: Directory | None  # None in a process that has no part in the link.
    groups: dict[int, Group]  # By side.
    team: ProcessTeam | None = None
    releasers: Sequence[int] = (SOURCE,)
    """The sides whose processes call `release` together with this one. The first runs it."""
    buffers: Sequence[Buffer] = ()  # By tier, queue and owner.


@dataclass
class Memory:
    """The handles of a link between jobs, which outlive the process that made them.

    `wire` maps them in place of allocating. If there are none, it adds those that it makes.
    """

    handles: list[memory.Handle] = field(default_factory=list)


def wire(
    config: LinkConfig,
    plan: Plan,
    layouts: dict[int, KVLayout],
    devices: Devices,
    team: ProcessTeam | None = None,
    kept: Memory | None = None,
) -> Wiring:
    """`layouts` lacks a side that another job has. It may raise `Unreachable`."""
    held = [side for side in sorted(devices) if any(map(is_local, devices[side]))]
    if not held:
        return Wiring(None, {})
    team = team or _rendezvous(config, devices)
    groups: dict[int, Group] = {}
    try:
        with team.all_or_none():
            shared = _share(config, plan, devices, team, kept)
            layouts = {side: layouts[side] for side in held}
            directory = _join(config, plan, layouts, devices, [b.segment for b in shared], groups)
            team.gather()  # Either both sides have a link, or neither.
    except BaseException:
        close_together(*(group.members for group in groups.values()))
        shared = []  # The traceback would keep them mapped.
        raise
    report_deaths(team, directory, devices)
    plan_closing(directory, {side: group.members for side, group in groups.items()}, team)
    sources, targets = (set(map(process_of, devices.get(side, ()))) for side in (SOURCE, TARGET))
    releasers = (SOURCE, TARGET) if sources & targets else held
    return Wiring(directory, groups, team, releasers, shared[1 + config.queues :])


def users_of(devices: Devices) -> list[JaxDevice]:
    return list(dict.fromkeys(device for side in sorted(devices) for device in devices[side]))


def report_deaths(team: ProcessTeam, directory: Directory, devices: Devices) -> None:
    def report(dead: Process) -> None:
        for side, ranks in devices.items():
            if dead in map(process_of, ranks):
                directory.mark(side, Presence.LOST)

    team.on_death(report)


def _rendezvous(config: LinkConfig, devices: Devices) -> ProcessTeam:
    team = rendezvous([*devices[SOURCE], *devices[TARGET]], config.timeout, "a KVLink")
    with team.all_or_none():
        shared = {name: value for name, value in config._asdict().items() if name != "timeout"}
        team.agree(**{"the link's devices": [[d.id for d in devices[s]] for s in (0, 1)]}, **shared)
    return team


def _share(
    config: LinkConfig, plan: Plan, devices: Devices, team: ProcessTeam, kept: Memory | None
) -> list[Buffer]:
    users = users_of(devices)
    needs = _needs(config, plan, devices, set(map(process_of, users)) <= set(team.neighbours))
    flat = [need for alike in needs for need in alike]
    if kept and kept.handles:
        pairs = zip(kept.handles, flat, strict=True)
        shared = [Buffer(memory.adopt(h, users, host=need.host), need.owner) for h, need in pairs]
    else:
        flags = [Need(d, _group_bytes(config, plan, s)) for s in devices for d in devices[s]]
        what = f"a KVLink with capacity={config.capacity} and host_capacity={config.host_capacity}"
        require_memory(team, what, [*flat, *flags])
        shared = [buffer for alike in needs for buffer in _allocate(alike, users, team, kept)]
    warn_unless_promised(team, users)
    return shared


def _join(
    config: LinkConfig,
    plan: Plan,
    layouts: dict[int, KVLayout],
    devices: Devices,
    attachments: list[Segment],
    groups: dict[int, Group],
) -> Directory:
    for side, layout in layouts.items():
        groups[side] = Group(
            layout._mesh,
            layout._axes,
            nbytes=_group_bytes(config, plan, side),
            timeout=config.timeout + _GRACE_SECONDS,
            attachments=lambda device: [Kv.gates_of(native(device)), *attachments],
            numbered=True,
            config=(config._replace(timeout=0), len(devices)),
        )
    own = next(filter(is_local, [*devices.get(TARGET, ()), *users_of(devices)]))
    led: dict[int, list[int]] = {}
    for side in layouts:
        for replica, first in enumerate(devices[side][:: config.side(side)["ranks"]]):
            if is_local(first):
                led.setdefault(side, []).append(replica)
    sources, status_page = config.source["replicas"] if SOURCE in devices else 1, attachments[0]
    sizes = (config.capacity, config.host_capacity), config.metadata_size, sources
    queues = [
        HostQueue(native(own), attachments[1 + queue], status_page, queue, *sizes, config.timeout)
        for queue in range(config.queues)
    ]
    return Directory(queues, status_page, own, sources, led, is_outbox=TARGET not in devices)


def _needs(config: LinkConfig, plan: Plan, devices: Devices, one_host: bool) -> list[list[Need]]:
    """The attachments in the kernels' order (ffi/core/kv/arguments.cc), in lists of equal ones."""

    def replica(side: int, queue: int) -> Sequence[JaxDevice]:
        side = side if side in devices else 1 - side
        ranks = config.side(side)["ranks"]
        return devices[side][queue % config.side(side)["replicas"] * ranks :][:ranks]

    queues, uses_nixl = range(config.queues), len(devices) == 1
    slots = config.capacity + config.host_capacity
    status_page = max(
        Kv.status_page_bytes(config.queues, slots, config.metadata_size), _LEAST_BYTES
    )
    nbytes = max(Kv.directory_bytes(config.capacity, config.host_capacity), _LEAST_BYTES)
    needs = [[Need(replica(TARGET, 0)[0], status_page, one_host)]]
    needs += [[Need(replica(TARGET, queue)[0], nbytes, uses_nixl)] for queue in queues]
    for host, capacity in (False, config.capacity), (True, config.host_capacity):
        for ranks in [replica(config.owner_side, queue) for queue in queues if capacity]:
            # A job that lacks the owner ranks spreads its copies of their buffers over its own.
            owners = [ranks[i * len(ranks) // config.owners] for i in range(config.owners)]
            alike = [
                Need(owner, capacity * plan.slot_bytes + TAIL_BYTES * uses_nixl, host)
                for owner in owners
            ]
            needs += [alike] if len(ranks) >= config.owners else [[need] for need in alike]
    return needs


def _allocate(
    alike: list[Need], users: list[JaxDevice], team: ProcessTeam, kept: Memory | None
) -> list[Buffer]:
    owners, nbytes, host = [need.owner for need in alike], alike[0].nbytes, alike[0].host
    handles = kept.handles if kept else None
    segments = memory.allocate(owners, users, nbytes, host=host, team=team, handles=handles)
    memory.probe(team, dict.fromkeys(owners, users), dict(zip(owners, segments, strict=True)))
    return list(map(Buffer, segments, owners))


def _group_bytes(config: LinkConfig, plan: Plan, side: int) -> int:
    """Enough for the first rank to hand the pieces of any call to the others."""
    return least_nbytes(bulk=Kv.inbox_bytes(most_pieces(**sizes_of(side, config, plan))))
