"""What joins two devices, and whether CUDA promises that our kernels work over it.

The kernels order their accesses to a peer's memory at system scope. CUDA defines those between
two GPUs only if their link has native atomics, as NVLink does and PCIe as a rule does not.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax_ext._runtime import JaxDevice, machine_of, ordinal_of
from jax_ext._setup import nvml
from jax_ext._setup.nvml import Feature
from jax_ext._setup.processes import ProcessTeam, is_local, process_of

UsersByOwner = Mapping[JaxDevice, Sequence[JaxDevice]]
"""For each device that owns a segment, the devices that use it. The same in every process."""


class Unreachable(RuntimeError):
    """Two devices cannot share memory, or our kernels are not to run between them."""


class Gpu(NamedTuple):
    uuid: str
    capability: int


class Interconnect(NamedTuple):
    kind: str
    doubt: str | None = None
    """Why the kernels are not promised to work over it, and what to change."""


def gpu_of(device: JaxDevice) -> Gpu | None:
    """For a local device. None if it is no GPU."""
    if not (machine := machine_of(device)):
        return None
    return Gpu(machine.uuids()[ordinal_of(device)], machine.capability(ordinal_of(device)))


def hidden(user: JaxDevice, owner: JaxDevice, gpu: Gpu | None) -> str | None:
    """Says so if the process of `user`, which is local, cannot see the owner's GPU."""
    if not (gpu and (machine := machine_of(user))) or gpu.uuid in machine.uuids():
        return None
    return (
        f"the GPU of {owner}, {nvml.name_of(gpu.uuid)}, is hidden from the process of {user}, by "
        "its container or by CUDA_VISIBLE_DEVICES. Show all GPUs to every process, and choose its "
        "own with local_device_ids or JAX_CUDA_VISIBLE_DEVICES"
    )


def interconnect_between(user: JaxDevice, owner: JaxDevice, gpu: Gpu | None) -> Interconnect:
    """From a local device to one on this host, whose GPU is `gpu`."""
    machine, own = machine_of(user), gpu_of(user)
    if not (machine and own and gpu):
        return Interconnect("host memory")
    if own.uuid == gpu.uuid:
        return Interconnect("same GPU")
    ends = own.uuid, gpu.uuid
    access: bool | None
    atomics: bool | None
    if gpu.uuid in (visible := machine.uuids()):
        ordinals = ordinal_of(user), visible.index(gpu.uuid)
        access = machine.has_peer_access(*ordinals)
        atomics = access and machine.has_native_atomics(*ordinals)
    else:
        access, atomics = (nvml.link_has(f, *ends) for f in (Feature.WRITE, Feature.ATOMICS))
    if access is None or atomics is None:
        return Interconnect("unknown", hidden(user, owner, gpu))
    if not access:
        remedy = "Choose GPUs that `nvidia-smi topo -p2p w` shows as OK"
        return Interconnect("none", f"{user} has no peer access to {owner}. {remedy}")
    nvlink = nvml.link_has(Feature.NVLINK, *ends)
    kind = "NVLink or PCIe" if nvlink is None else "NVLink" if nvlink else "PCIe"
    if atomics:
        return Interconnect(kind)
    return Interconnect(
        kind,
        f"the link from {user} to {owner} ({kind}) has no native atomics, so CUDA does not promise "
        "what the kernels need. Choose GPUs that `nvidia-smi topo -p2p a` shows as OK",
    )


def gather_gpus(team: ProcessTeam, users_of: UsersByOwner) -> dict[JaxDevice, Gpu | None]:
    """The GPU of every owner."""
    owners = list(users_of)
    found = team.gather([(i, gpu_of(owner)) for i, owner in enumerate(owners) if is_local(owner)])
    return {owners[i]: Gpu(*gpu) if gpu else None for each in found.values() for i, gpu in each}


def _first_doubt(
    team: ProcessTeam, users_of: UsersByOwner, gpus: Mapping[JaxDevice, Gpu | None]
) -> str | None:
    """The same in every process. Hosts can share memory only over NVLink, so leave no doubt."""
    doubts = (
        interconnect_between(user, owner, gpus[owner]).doubt
        for owner, users in users_of.items()
        if process_of(owner) in team.neighbours
        for user in filter(is_local, users)
    )
    return team.first(next(filter(None, doubts), None))


def require_fit(team: ProcessTeam, users_of: UsersByOwner, *, promised: bool) -> None:
    """Raises `Unreachable` in every process unless a workspace's kernels may run on these ranks."""
    gpus = gather_gpus(team, users_of)
    for owner, users in users_of.items():
        # A grid follows from its GPU's architecture, and all ranks must launch the same one.
        found = sorted({gpu.capability / 10 for gpu in map(gpus.get, users) if gpu})
        if len(found) > 1:
            raise Unreachable(f"the group of {owner} mixes GPUs of compute capabilities {found}")
    if promised and (doubt := _first_doubt(team, users_of, gpus)):
        raise Unreachable(f'{doubt}. transport="peer" tries the kernels all the same')


def warn_unless_promised(team: ProcessTeam, devices: Sequence[JaxDevice]) -> None:
    """For a KV link, which has no other transport."""
    users_of = dict.fromkeys(devices, devices)
    if doubt := _first_doubt(team, users_of, gather_gpus(team, users_of)):
        message = f"this KVLink is not promised to work: {doubt}, or run `python -m jax_ext soak`"
        warnings.warn(message, stacklevel=2)
