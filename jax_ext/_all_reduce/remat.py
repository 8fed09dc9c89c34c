"""Spares the backward pass of `jax.checkpoint` a second all-reduce.

A norm's derivative needs the new residual, and reads it before the caller can give it a name for
a policy to save. So under a policy, it is saved wherever the call would be run again for it alone.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive, Var
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe


def saveable(normed: Array, residual: Array) -> Sequence[Array]:
    """The same two arrays."""
    results: Sequence[Array] = _identity.bind(normed, residual)
    return results


def _split(policy: Any, unknown: Sequence[bool], staged: Sequence[bool], eqn: Any) -> Any:
    """Gives the backward pass a third operand: the residual as the forward pass had it."""
    count = len(eqn.invars)
    needed = [x for x, is_staged in zip(eqn.invars, staged, strict=True) if not is_staged]
    if any(unknown):
        return None, eqn, [True] * count, [True] * count, needed
    forward = backward = eqn
    if count == 2 and policy is not jax.checkpoint_policies.nothing_saveable:
        saved, unused = Var(eqn.invars[1].aval), Var(eqn.invars[1].aval)
        forward = eqn.replace(invars=[*eqn.invars, eqn.invars[1]], outvars=[*eqn.outvars, saved])
        backward = eqn.replace(invars=[*eqn.invars, saved], outvars=[*eqn.outvars, unused])
        needed.append(saved)
    return forward, backward, [False] * count, [True] * count, needed


def _prune(used: Sequence[bool], *context: Any) -> Any:
    """Takes the residual from the third operand, unless the call is run anyway for the first."""
    eqn = context[-1]
    kept = [i for i, is_used in enumerate(used) if is_used]
    sources = [2 if i == 1 and len(used) == 3 and not used[0] else i for i in kept]
    invars, outvars = [eqn.invars[i] for i in sources], [eqn.outvars[i] for i in kept]
    pruned = eqn.replace(invars=invars, outvars=outvars) if kept else None
    return [i in sources for i in range(len(used))], pruned


_identity = Primitive("saveable_residual")
_identity.multiple_results = True
_identity.def_impl(lambda *arrays: arrays)
_identity.def_abstract_eval(lambda *avals: avals)
ad.primitive_jvps[_identity] = lambda arrays, tangents: (_identity.bind(*arrays), tangents)
batching.primitive_batchers[_identity] = lambda arrays, dims: (_identity.bind(*arrays), dims)
mlir.register_lowering(_identity, lambda ctx, *arrays: arrays)
pe.partial_eval_jaxpr_custom_rules[_identity] = _split
pe.dce_rules[_identity] = _prune
