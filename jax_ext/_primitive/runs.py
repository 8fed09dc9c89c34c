"""Keeps the calls of different runs apart.

A call's fingerprint names its site, so a rank that skips the call could pair its next run's with
its peers' present one, and stay one run ahead for ever. A program in which data decides how often a
call runs therefore starts with a marker that counts its runs.
"""

import zlib
from typing import Any, NamedTuple

from jax.extend.core import jaxprs_in_params

from jax_ext._compat import jaxpr_of_module
from jax_ext._primitive.prologue import add_count
from jax_ext._setup.group import Group


class _Counted(NamedTuple):
    """Kept among the things that a module which is being lowered keeps alive."""

    key: int
    attributes: dict[str, int]


def count_runs(ctx: Any, group: Group, platform: str, call: int) -> dict[str, int]:
    """For each call of a group. Returns the attributes that name a counted program."""
    # Within one process, XLA:CPU lets no rank begin a run before its peers have ended the last.
    if not group.raises or (platform == "cpu" and not group.spans_processes):
        return {}
    module_context, attributes = ctx.module_context, {}
    for kept in module_context.keepalives:
        if isinstance(kept, _Counted) and kept.key == group.key:
            return kept.attributes
    if _may_skip_a_call(jaxpr_of_module(module_context.module)):
        name = str(module_context.module.operation.attributes["sym_name"])
        attributes["program"] = zlib.crc32(name.encode()) + call
        add_count(ctx, group, platform, **attributes)
    module_context.add_keepalive(_Counted(group.key, attributes))
    return attributes


def _may_skip_a_call(jaxpr: Any, *, is_optional: bool = False) -> bool:
    """A scan's length is static, so only a cond or a while loop can."""
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if is_optional and name.startswith("jax_ext_"):
            return True
        for body in jaxprs_in_params(eqn.params):
            if _may_skip_a_call(body, is_optional=is_optional or name in ("cond", "while")):
                return True
    return False
