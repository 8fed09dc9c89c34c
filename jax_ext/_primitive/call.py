"""One call of an op: its operands by name, and all that is static."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jax_ext._compat import weakref_cache_key_types
from jax_ext._setup.group import Group

Named = dict[str, Any]
"""Operands or results by name. Each is an array, a list of arrays, or None for absent."""


@dataclass(frozen=True)
class CallParams:
    """A call's one primitive parameter."""

    group: Group | None
    tree: Any
    items: tuple[tuple[str, Any], ...]

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.items)

    def spelled(self) -> dict[str, str]:
        """The settings that are present, as native code reads them."""
        return {name: _spell(value) for name, value in self.items if value is not None}

    def named(self, leaves: Sequence[Any]) -> Named:
        return dict(self.tree.unflatten(leaves))

    def __repr__(self) -> str:
        return f"{self.group} {self.settings}"


# Or JAX's cache of result types would keep every group's memory.
weakref_cache_key_types.add(CallParams)


def flatten(named: Named) -> list[tuple[str, Any]]:
    """In the order of the primitive's and the custom call's operands, or results: by name."""
    return [(name, leaf) for name in sorted(named) for leaf in jax.tree.leaves(named[name])]


def _spell(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_spell, value))
    return str(int(value) if isinstance(value, bool) else value)
