"""The ranks behind a workspace, or behind one side of a KV link, from set-up to close."""

import functools
import hashlib
import itertools
import math
import numbers
import os
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from jax.sharding import Mesh

from jax_ext import _runtime
from jax_ext._compat import forget_argument_trees, forget_eager_programs, trace_state_clean
from jax_ext._runtime import Failure, JaxDevice, Segment, first_failure, native
from jax_ext._setup import memory
from jax_ext._setup.failures import explain
from jax_ext._setup.members import Members, close_together, free_pinned_memory
from jax_ext._setup.mesh import Axes, size_of, slices
from jax_ext._setup.placement import misplacement
from jax_ext._setup.processes import Process, ProcessTeam, is_local, process_of, rendezvous
from jax_ext._spec.errors import CollectiveError

Attachments = Callable[[JaxDevice], Sequence[Segment]]
PeersByDevice = dict[JaxDevice, tuple[JaxDevice, ...]]
"""For each device, those that its kernels exchange with, itself included, in rank order."""

_serials: defaultdict[bytes, Iterator[int]] = defaultdict(itertools.count)  # By config.
_groups: "weakref.WeakValueDictionary[int, Group]" = weakref.WeakValueDictionary()


class Group:
    """One group of ranks for each slice of `mesh` along `axes`.

    Every process with a device in the mesh makes it. In any other it has no members.

    Args:
      nbytes: the least size of each rank's buffer.
      timeout: the deadline of every wait, in seconds.
      attachments: gives, for a local device, further segments that its kernels see and keep alive.
      by_host: kernels exchange only among the ranks of one host, which `hosts` then lists.
      raises: once it has failed or closed, a program that uses it raises as it starts.
      numbered: a program must have all the slices, in their order.
      one_shot_bytes: the largest message that an all-reduce sends in one shot, if the user chose.
      config: whatever else its programs count on.
      vet: may refuse the ranks, in every process alike, before anything is allocated.
    """

    def __init__(
        self,
        mesh: Mesh,
        axes: Axes,
        *,
        nbytes: int,
        timeout: float,
        attachments: Attachments = lambda device: (),
        by_host: bool = False,
        raises: bool = False,
        numbered: bool = False,
        one_shot_bytes: int | None = None,
        config: object = None,
        vet: Callable[[ProcessTeam, PeersByDevice], None] = lambda team, peers_of: None,
    ) -> None:
        _refuse_concurrent_graphs(mesh)
        forget_argument_trees()  # For those that were traced, and never lowered.
        free_pinned_memory()
        self.mesh, self.axes, self.nbytes, self.timeout = mesh, axes, nbytes, timeout
        self.slices, self.numbered = slices(mesh, axes), numbered
        self.size, self.one_shot_bytes = size_of(mesh, axes), one_shot_bytes
        self.raises = raises
        self._local = {_runtime.ordinal_of(d): d for d in mesh.devices.flat if is_local(d)}
        _install_marker_hooks(mesh.devices.flat[0].client.process_index())
        team = rendezvous(mesh.devices.flat, timeout, "a group")
        self.spans_processes = not team.alone
        self.members = Members(team)
        try:
            with team.all_or_none():
                ids = [[device.id for device in devices] for devices in self.slices]
                team.agree(
                    **{"the ranks' devices": ids, "nbytes": nbytes}, one_shot_bytes=one_shot_bytes
                )
                self.key = self.members.key = _agreed_key(team, [ids, nbytes, by_host, config])
                self.hosts = _hosts(team, self.slices) if by_host else None
                self._peers_of = {
                    devices[rank]: tuple(devices[other] for other in ranks)
                    for devices in self.slices
                    for ranks in self.hosts or [list(range(self.size))]
                    for rank in ranks
                }
                vet(team, self._peers_of)
                self._join(team, attachments)
        except BaseException as error:
            close_together(self.members, error=repr(error))
            raise
        team.on_death(functools.partial(_report_death, self.members, self._peers_of))
        self._explain = functools.partial(_explain, self.slices, self._peers_of, timeout)
        self.members.explain = self._explain if raises else None
        _groups[self.key] = self
        weakref.finalize(self, self.members.abandon).atexit = False

    def _join(self, team: ProcessTeam, attachments: Attachments) -> None:
        buffers = memory.share(team, self._peers_of, self.nbytes)
        local = list(filter(is_local, self._peers_of))
        for device in local:
            native(device).load_kernels()
        facts = [(native(device).sm_count, buffers[device].nbytes) for device in local]
        facts = list(itertools.chain(*team.gather(facts).values()))
        if len(sizes := {nbytes for _, nbytes in facts}) > 1:
            raise ValueError(
                f"the devices round nbytes={self.nbytes} up to different sizes. "
                f"Pass nbytes={max(sizes)}."
            )
        self.nbytes = max(sizes, default=self.nbytes)
        for device in local:
            peers = self._peers_of[device]
            self.members.ranks[device] = peers.index(device)
            member = _runtime.backend(_runtime.platform_of(device)).join(
                native(device),
                self.key,
                peers.index(device),
                [_runtime.ordinal_of(peer) if is_local(peer) else -1 for peer in peers],
                [buffers[peer] for peer in peers],
                attachments(device),
                self.timeout,
                min(sm_count for sm_count, _ in facts),
            )
            self.members.by_device = self.members.by_device | {device: member}
        for devices in self.slices:
            if len(own := list(filter(is_local, devices))) == 1 and own[0].platform == "cpu":
                self.members.lone += own
        # It is a barrier, so no rank can send to a buffer that its owner has yet to prepare.
        memory.probe(team, self._peers_of, buffers)

    def __repr__(self) -> str:
        return f"Group(key={self.key}, axes={self.axes}, size={self.size})"

    def __reduce__(self) -> tuple[object, ...]:
        """For `serialize_executable`, which stores all that a program keeps alive."""
        return _group_of_stored_program, (self.key,)

    def belongs_to(self, owner: object) -> None:
        """Once the workspace or link is dropped, only its user's programs keep the group."""
        weakref.finalize(owner, _owner_is_gone, self.members).atexit = False

    def check(self) -> None:
        """`jx.jit` calls it before every step, so a healthy group costs one native call."""
        failed = first_failure(self.key)
        if failed or self.members.closed:
            self.members.require_open()
            # The failure is read again, in case a reset has run since.
            if not self.members.is_resetting() and (failed := first_failure(self.key)):
                raise self._report(*failed)

    def raise_unreported(self) -> None:
        """After `close`, raises a failure that neither `check` nor a program has raised."""
        if error := self.members.take_unreported():
            raise error

    def _report(self, ordinal: int, failure: Failure) -> CollectiveError:
        # A run that was queued ahead of a reset does not speak for the next failure.
        self.members.reported = not self.members.is_resetting()
        return self._explain(self._local[ordinal], failure)

    def close(self) -> None:
        close_together(self.members)


def _explain(
    groups: Sequence[Sequence[JaxDevice]],
    peers_of: PeersByDevice,
    timeout: float,
    device: JaxDevice,
    failure: Failure,
    *,
    closed: bool = False,
) -> CollectiveError:
    devices = next(devices for devices in groups if device in devices)
    ranks = [f"rank {devices.index(d)} ({d})" for d in peers_of[device]]
    return explain(failure, ranks, timeout, closed=closed)


def _owner_is_gone(members: Members) -> None:
    if not members.closed and _runtime.has_sites(members.key):
        forget_eager_programs()


@functools.cache
def _install_marker_hooks(process: int) -> None:
    _runtime.set_marker_hooks(process, _explain_run, _check_placement)


def _explain_run(key: int, ordinal: int, failure: Failure | None) -> str:
    """Why a program may not start. XLA's threads call this and the next: see ffi/core/marker.h."""
    group = _groups.get(key)
    if group and failure:
        return str(group._report(ordinal, failure))
    if group and ordinal not in group._local:
        return _check_placement(key, [], {ordinal: -1}, False)
    return "the workspace is closed. Trace the program again with a new one."


def _check_placement(
    key: int, places: list[int], partitions: dict[int, int], complete: bool
) -> str:
    if (group := _groups.get(key)) is None:
        return ""  # Its calls find it closed.
    devices = {group._local.get(ordinal): partition for ordinal, partition in partitions.items()}
    return misplacement(group.slices, places, devices, numbered=group.numbered, complete=complete)


def _group_of_stored_program(key: int) -> Group:
    group = _groups.get(key)
    if group is None or group.members.closed:
        raise ValueError(
            "the program was compiled for a workspace or link that is not open here. "
            "Make it first, with the same arguments and after equally many others like it."
        )
    return group


def _agreed_key(team: ProcessTeam, config: object) -> int:
    """A key is part of a compiled program. So it is the same from run to run and in every process,
    whose programs XLA expects to be alike, and is never reused in one. A stored program finds no
    group that has another config than its own."""
    digest = hashlib.blake2b(str(config).encode()).digest()
    serials = list(team.gather(next(_serials[digest])).values())
    return int.from_bytes(hashlib.blake2b(digest + str(serials).encode(), digest_size=7).digest())


def _hosts(team: ProcessTeam, groups: Sequence[Sequence[JaxDevice]]) -> list[list[int]]:
    """The ranks on each host. One program serves all devices, so they must form a pattern."""
    host_of = team.gather(min(team.neighbours).number)
    patterns = []
    for devices in groups:
        ranks: dict[int, list[int]] = {}
        for rank, device in enumerate(devices):
            ranks.setdefault(host_of[process_of(device)], []).append(rank)
        patterns.append(list(ranks.values()))
    hosts = patterns[0]
    if any(p != hosts for p in patterns) or len(set(map(len, hosts))) > 1 or len(hosts[0]) == 1:
        raise memory.Unreachable("the hosts do not each have the same two or more ranks")
    return hosts


def _report_death(members: Members, peers_of: PeersByDevice, dead: Process) -> None:
    for device, member in members.by_device.items():
        processes = [process_of(peer) for peer in peers_of[device]]
        if dead in processes:
            member.stop(processes.index(dead))


def require_outside_trace(what: str) -> None:
    if not trace_state_clean():
        raise ValueError(
            f"{what} cannot run inside jit, shard_map or another transformation. "
            "Do it once outside, and close over the object or pass it in."
        )


def checked_timeout(timeout: float) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout is {timeout!r}. Pass a number of seconds.")
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout is {timeout!r}. Pass a positive, finite number of seconds.")
    return float(timeout)


def _refuse_concurrent_graphs(mesh: Mesh) -> None:
    flags = os.environ.get("XLA_FLAGS", "")
    flag = re.search(r"--xla_gpu_command_buffer_scheduling_mode=(CONCURRENT\w*)", flags, re.I)
    if flag and mesh.devices.flat[0].platform == "gpu":
        raise ValueError(
            f"XLA_FLAGS has {flag[0]}, which lets each rank run independent calls in its own "
            "order. Remove it."
        )
