"""Puts an `AllGather` before a node that needs a sharded value replicated."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jax_ext._rewrite.analysis.matmuls import replicated_copy
from jax_ext._rewrite.analysis.patterns import FLOATS
from jax_ext._rewrite.ir.graph import Graph, Node, Origin, Sharding, Value
from jax_ext._rewrite.ir.notes import Became, leave
from jax_ext._rewrite.ir.op import Result
from jax_ext._rewrite.ir.sharding import conformed, sharding_of
from jax_ext._rewrite.ops.all_gather import AllGather
from jax_ext._rewrite.target import Target

SMALL_BYTES = 1 << 20  # Of a rank's shard. XLA can hide a larger gather behind other work.


def gathered(target: Target, graph: Graph, user: Node, value: Value) -> Value | None:
    """The value replicated, or None if that is left to XLA."""
    origin, aval = user.origin, target.replicated_type(value)
    if copy := replicated_copy(target, value):
        return conformed(origin, copy, aval)
    dims = sharding_of(value)
    dim, *others = target.sharded_dims(dims)
    is_returned = any(
        isinstance(n.op, Result) for n in (user, *(u for v in user.outputs for u in v.users))
    )
    # Nothing is left for XLA to hide a gather of the returned logits behind.
    reason = gather_objection(
        target, origin, value, dims, any_size=is_returned and dim == len(dims) - 1
    )
    if others or dims[dim][-len(target.axes) :] != target.axes:
        reason = f"its last axes along one dimension are not {target.axes}"
    if reason:
        leave(user, gather_of(value), reason)
        return None
    return put_all_gather(target, graph, origin, [(value, dims, dim, aval)]).output


def gather_of(value: Value) -> str:
    return f"a gather of {value.dtype}{list(value.shape)}"


def gather_objection(
    target: Target, origin: Origin, value: Value, dims: Sharding, *, any_size: bool = False
) -> str | None:
    if not value.size or not (jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool):
        return "it has no numbers"
    if (
        target.transformed
        and value.dtype not in FLOATS
        and jnp.issubdtype(value.dtype, jnp.inexact)
    ):
        return f"all_gather has no derivative in {value.dtype}"
    nbytes = shard_bytes(target, origin, value, dims)
    large = f"a rank's {nbytes} bytes are not a small array" if nbytes > SMALL_BYTES else None
    return target.objection(origin, nbytes, (value.shape, dims)) or (None if any_size else large)


def shard_bytes(target: Target, origin: Origin, value: Value, dims: Sharding) -> int:
    return int(target.local_size(origin, value.shape, dims) * value.dtype.itemsize)


def put_all_gather(
    target: Target, graph: Graph, origin: Origin, arrays: Sequence[tuple[Value, Sharding, int, Any]]
) -> Node:
    """One call for `arrays`: each a value, its sharding, its sharded dimension and a new type."""
    inputs = [(value, dims) for value, dims, _, _ in arrays]
    outputs = [(aval, target.replicated(dims)) for _, dims, _, aval in arrays]
    along = tuple(dim for _, _, dim, _ in arrays)
    node = target.per_rank(graph, origin, AllGather(along), inputs, outputs)
    node.notes = [Became(origin, gather_of(node.output))]
    return node
