"""Keeps a rank that has skipped a call from taking a later call's sum for a good one.

A call's fingerprint names its site, so the rank's next call from that site could pair with the one
that its peers are waiting in. If that call is in the next run, a count of runs tells them apart. If
it can be in the same run, a barrier ends the run, and a rank that is a call ahead fails there.
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import jaxprs_in_params

from jax_ext._compat import jaxpr_of_module
from jax_ext._primitive.call import CallParams
from jax_ext._primitive.prologue import add_count
from jax_ext._setup.group import Group

_LOOPS = {"scan", "while"}
_BRANCHES = {"cond", "while"}  # A scan's length is static.


class Call(NamedTuple):
    eqn: int  # Its `id`. A function's equations are shared by all of its uses.
    around: Sequence[str]  # The primitives in whose bodies it is, from the outermost.


class Guards(NamedTuple):
    """What a program has for one group. It is kept among the things that its module keeps alive."""

    key: int
    attributes: dict[str, int]  # For each call: they name a program that counts its runs.
    needs_barrier: bool


def guard_runs(ctx: Any, group: Group, platform: str, call: int) -> Guards:
    """For each call of a group. Only the program's first is asked to add the barrier."""
    module_context, attributes = ctx.module_context, {}
    for kept in module_context.keepalives:
        if isinstance(kept, Guards) and kept.key == group.key:
            return kept._replace(needs_barrier=False)
    calls = list(calls_in([jaxpr_of_module(module_context.module)], group)) if group.raises else []
    optional = {eqn for eqn, around in calls if _BRANCHES.intersection(around)}
    # Within one process, XLA:CPU lets no rank begin a run before its peers have ended the last.
    if optional and (platform != "cpu" or group.spans_processes):
        name = str(module_context.module.operation.attributes["sym_name"])
        attributes["program"] = zlib.crc32(name.encode()) + call
        add_count(ctx, group, platform, **attributes)
    mixes = any(may_skip_an_iteration(around) for _, around in calls)
    # JAX lowers a function once, and across processes the lowering is what numbers a site.
    repeats = group.spans_processes and sum(eqn in optional for eqn, _ in calls) > len(optional)
    guards = Guards(group.key, attributes, group.size > 1 and (mixes or repeats))
    module_context.add_keepalive(guards)
    return guards


def may_skip_an_iteration(around: Sequence[str]) -> bool:
    return any(
        a in _LOOPS and _BRANCHES.intersection(around[i + 1 :]) for i, a in enumerate(around)
    )


def calls_in(jaxprs: Iterable[Any], group: Group, *around: str) -> Iterator[Call]:
    for eqn in (eqn for jaxpr in jaxprs for eqn in jaxpr.eqns):
        if isinstance(static := eqn.params.get("static"), CallParams) and static.group is group:
            yield Call(id(eqn), around)
        yield from calls_in(jaxprs_in_params(eqn.params), group, *around, eqn.primitive.name)
