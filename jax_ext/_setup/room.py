"""How much memory set-up needs, and whether the machine has it.

Linux grants host memory that it does not have, and kills a process when that is touched.
"""

import bisect
import collections
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from jax_ext._runtime import (
    GRANULARITY,
    JaxDevice,
    OutOfMemory,
    machine_of,
    ordinal_of,
    region_bytes,
)
from jax_ext._setup.processes import ProcessTeam, is_local

_ROOT = Path("/")
# By the controller's name in /proc/self/cgroup, which version 2 leaves empty: the mount, the files
# of the limit and the usage, and the prefix of the statistics that count descendants.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class Need(NamedTuple):
    owner: JaxDevice
    nbytes: int
    host: bool = False


class _Pool(NamedTuple):
    key: str  # The same in every process of a host that draws on it.
    name: str
    free: int


def least_nbytes(*, lamport: int = 0, bulk: int = 0) -> int:
    """The smallest buffer of a group that gives one launch these many bytes in each region."""

    def fits(nbytes: int) -> bool:
        has_lamport, has_bulk = region_bytes(nbytes)
        return lamport <= has_lamport and bulk <= has_bulk

    sizes = range(GRANULARITY, 2**63, GRANULARITY)
    return (1 + bisect.bisect_left(sizes, True, key=fits)) * GRANULARITY


def require_memory(team: ProcessTeam, what: str, needs: Iterable[Need]) -> None:
    """Raises `OutOfMemory` in every process unless all the needs can be met together."""
    pools: dict[str, _Pool] = {}
    ours: collections.Counter[str] = collections.Counter()
    host_pools = list(_host_pools())
    for owner, nbytes, host in needs:
        if is_local(owner):
            for pool in (not host and _gpu_pools(owner)) or host_pools:
                pools[pool.key] = pool
                ours[pool.key] += nbytes
    everyone = team.gather({pool.key: ours[pool.key] for pool in host_pools})
    for process in team.neighbours:
        if process != team.me:
            ours.update(everyone[process])
    short = [pool for pool in pools.values() if ours[pool.key] > pool.free]
    worst = max(short, key=lambda pool: ours[pool.key] - pool.free, default=None)
    if refusal := team.first(_refusal(what, ours[worst.key], worst) if worst else None):
        raise OutOfMemory(refusal)


def require_host_memory(what: str, nbytes: int) -> None:
    """For what one process allocates by itself."""
    if nbytes > (pool := min(_host_pools(), key=lambda pool: pool.free)).free:
        raise OutOfMemory(_refusal(what, nbytes, pool))


def ran_out(need: Need, error: OutOfMemory) -> OutOfMemory:
    """For a refusal that `require_memory` could not foresee, as when processes share a GPU."""
    pools = (not need.host and _gpu_pools(need.owner)) or _host_pools()
    pool = min(pools, key=lambda pool: pool.free)
    return OutOfMemory(
        f"{error}: it was asked for {_size(need.nbytes)} of {pool.name}, "
        f"where {_size(pool.free)} are free"
    )


def _refusal(what: str, needed: int, pool: _Pool) -> str:
    remedy = "" if pool.key.startswith("host") else ", or lower XLA_PYTHON_CLIENT_MEM_FRACTION"
    return (
        f"{what} needs {_size(needed)} of {pool.name}, but only {_size(pool.free)} are free. "
        f"Ask for less{remedy}."
    )


def _size(nbytes: int) -> str:
    return f"{nbytes} bytes ({Decimal(nbytes) / 2**30:.2f} GiB)"


def _gpu_pools(device: JaxDevice) -> list[_Pool]:
    if not (machine := machine_of(device)):
        return []
    return [_Pool(f"gpu {device}", f"memory on {device}", machine.free_bytes(ordinal_of(device)))]


def _host_pools() -> Iterator[_Pool]:
    """The host's memory, and the limit of each cgroup that this process is under."""
    yield _Pool("host", "host memory", _figures(_ROOT / "proc/meminfo")["MemAvailable:"] << 10)
    groups = _ROOT / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit_file, usage_file, prefix = _CGROUPS[controller]
        own = Path(path.lstrip("/"))
        for folder in (_ROOT / mount / each for each in (own, *own.parents)):
            try:
                limit, used = (int((folder / f).read_text()) for f in (limit_file, usage_file))
                figures = _figures(folder / "memory.stat")
            except (OSError, ValueError):  # It is outside the container, or its limit is "max".
                continue
            cached = sum(figures.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
            name = f"host memory under the limit in {folder / limit_file}"
            yield _Pool(f"host {folder.stat().st_ino}", name, max(0, limit - used + cached))


def _figures(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, file.read_text().splitlines())}
