"""All that the two sides of a link agree on, as plain data that survives JSON."""

import numbers
from typing import NamedTuple

from jax_ext._kv.description import Description
from jax_ext._kv.directory import SOURCE, TARGET
from jax_ext._runtime import Kv
from jax_ext._setup.group import checked_timeout


class Terms(NamedTuple):
    source: Description
    target: Description
    capacity: int
    host_capacity: int
    mode: str
    timeout: float

    @property
    def holder(self) -> int:
        """The side whose devices have the buffer."""
        return TARGET if self.mode == "put" else SOURCE

    @property
    def holders(self) -> int:
        """The ranks that have a share of one lane's buffer."""
        return self.side(self.holder)["ranks"]

    @property
    def lanes(self) -> int:
        return self.target["replicas"]

    def side(self, side: int) -> Description:
        return self.source if side == SOURCE else self.target

    def checked(self) -> "Terms":
        if self.mode not in ("put", "get"):
            raise ValueError(f'mode is {self.mode!r}. Pass "put" or "get".')
        if self.lanes * self.holders > Kv.MAX_HOLDERS:
            raise ValueError(
                f"the link would have {self.holders} buffers for each of {self.lanes} replicas, "
                f"and the limit is {Kv.MAX_HOLDERS} in all. Make a link for each group of replicas."
            )
        return self._replace(
            capacity=_pages("capacity", self.capacity, 1),
            host_capacity=_pages("host_capacity", self.host_capacity, 0),
            timeout=checked_timeout(self.timeout),
        )


def _pages(name: str, count: int, least: int) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"{name} is {count!r}. Pass a whole number of source pages.")
    if not least <= count <= Kv.MAX_CAPACITY:
        raise ValueError(f"{name} is {count}. Pass {least} to {Kv.MAX_CAPACITY} source pages.")
    return int(count)
