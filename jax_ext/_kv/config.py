"""All that the two sides of a link agree on, as plain data that survives JSON."""

import numbers
from typing import Any, NamedTuple

from jax_ext._kv.description import Description
from jax_ext._kv.directory import SOURCE, TARGET
from jax_ext._runtime import Kv
from jax_ext._setup.group import checked_timeout


class LinkConfig(NamedTuple):
    source: Description
    target: Description
    capacity: int
    host_capacity: int
    mode: str
    timeout: float
    metadata_size: int = 0

    @property
    def buffer(self) -> dict[str, Any]:
        """What a listener decides for both jobs."""
        names = "capacity", "host_capacity", "mode", "metadata_size"
        return {name: getattr(self, name) for name in names}

    @property
    def owner_side(self) -> int:
        """The side whose devices have the buffer."""
        return TARGET if self.mode == "put" else SOURCE

    @property
    def owners(self) -> int:
        """The ranks that have a share of one queue's buffer."""
        return self.side(self.owner_side)["ranks"]

    @property
    def queues(self) -> int:
        return self.target["replicas"]

    def side(self, side: int) -> Description:
        return self.source if side == SOURCE else self.target

    def checked(self) -> "LinkConfig":
        if self.mode not in ("put", "get"):
            raise ValueError(f'mode is {self.mode!r}. Pass "put" or "get".')
        if self.queues * self.owners > Kv.MAX_OWNERS:
            raise ValueError(
                f"the link would have {self.owners} buffers for each of {self.queues} replicas, "
                f"and the limit is {Kv.MAX_OWNERS} in all. Make a link for each group of replicas."
            )
        return self._replace(
            capacity=_count("capacity", self.capacity, 1),
            host_capacity=_count("host_capacity", self.host_capacity, 0),
            metadata_size=_count("metadata_size", self.metadata_size, 0, Kv.MAX_METADATA, "words"),
            timeout=checked_timeout(self.timeout),
        )


def checked_wait_seconds(timeout: float | None, default: float) -> float:
    """How long to wait for another job, which unlike a link's timeout may be 0."""
    if timeout is None:
        return default
    is_zero = isinstance(timeout, numbers.Real) and not isinstance(timeout, bool) and timeout == 0
    return 0.0 if is_zero else checked_timeout(timeout)


def _count(
    name: str, count: int, least: int, most: int = Kv.MAX_CAPACITY, unit: str = "source pages"
) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"{name} is {count!r}. Pass a whole number of {unit}.")
    if not least <= count <= most:
        raise ValueError(f"{name} is {count}. Pass {least} to {most} {unit}.")
    return int(count)
