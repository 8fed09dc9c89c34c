"""One call of an op: its operands by name, and all that is static."""

import numbers
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jax_ext._compat import weakref_cache_key_types
from jax_ext._setup.group import Group

Setting = int | float | str | tuple[int, ...]
Named = dict[str, Any]
"""Operands or results by name. Each is an array, a list of arrays, or None for absent."""


@dataclass(frozen=True)
class CallParams:
    """A call's one primitive parameter."""

    group: Group | None
    tree: Any
    items: tuple[tuple[str, Any], ...]
    note: Hashable = None

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.items)

    def native_settings(self) -> dict[str, Setting]:
        """The settings that are present, in the types that native code reads."""
        return {name: _native(value) for name, value in self.items if value is not None}

    def named(self, leaves: Sequence[Any]) -> Named:
        return dict(self.tree.unflatten(leaves))

    def __repr__(self) -> str:
        return f"{self.group} {self.settings}"


# Or JAX's cache of result types would keep every group's memory.
weakref_cache_key_types.add(CallParams)


def flatten(named: Named) -> list[tuple[str, Any]]:
    """In the order of the primitive's and the custom call's operands, or results: by name."""
    return [(name, leaf) for name in sorted(named) for leaf in jax.tree.leaves(named[name])]


def _native(value: Any) -> Setting:
    if isinstance(value, tuple):
        return tuple(map(operator.index, value))
    if isinstance(value, str):
        return value
    return int(value) if isinstance(value, numbers.Integral | np.bool_) else float(value)
