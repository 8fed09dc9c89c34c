"""The epilogues that an `AllReduce` could take in, and the operands that it would then have."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_ext._rewrite.analysis import soundness
from jax_ext._rewrite.analysis.epilogues import Epilogue, epilogues
from jax_ext._rewrite.analysis.norms import Norm, find_norm
from jax_ext._rewrite.analysis.patterns import (
    PLACEMENTS,
    is_same,
    unwidened,
)
from jax_ext._rewrite.edits.linear_steps import sharding_after, stepped_dtype, stepped_partials
from jax_ext._rewrite.ir.graph import (
    Graph,
    Node,
    Origin,
    Sharding,
    Value,
)
from jax_ext._rewrite.ir.op import PerRank
from jax_ext._rewrite.ir.sharding import (
    constraint_of,
    from_spec,
    retyped,
    sharding_of,
    unsharded,
)
from jax_ext._rewrite.ops.all_reduce import AllReduce, Operands, all_reduce_of
from jax_ext._rewrite.target import Target
from jax_ext._setup.workspace import Workspace


def options(target: Target, graph: Graph, node: Node) -> Iterator[tuple[Epilogue, AllReduce]]:
    """For a plain all-reduce: each epilogue, longest first, with the op that would do it."""
    for epilogue in epilogues(node.output, target.axes):
        dims = sharding_after(target, node, epilogue)
        if dims and not dims[-1]:
            op = dataclasses.replace(
                all_reduce_of(node),
                sharding=dims,
                post_norm=epilogue.post.config if epilogue.post else None,
                scatter_dim=_scatter_dim(target, node.origin, epilogue.end, dims),
                rounded_to=epilogue.dtypes,
                has_early_addends=bool(epilogue.early),
            )
            if op.scatter_dim is not None:  # No rank has the whole sum, so it ends once sharded.
                epilogue = dataclasses.replace(epilogue, end=_last_placed(target, epilogue.end))
            yield epilogue, op


def _last_placed(target: Target, value: Value) -> Value:
    while (user := value.only_user) and user.name in PLACEMENTS and is_same(user, target.axes):
        if user.output.dtype != value.dtype:
            break
        value = user.output
    return value


def _scatter_dim(target: Target, origin: Origin, total: Value, dims: Sharding) -> int | None:
    """The dimension along which the model shards the rows of this sum."""
    end = _last_placed(target, total)
    own, sharding = sharding_of(end), constraint_of(end.node)
    if end.sharding is None and sharding:
        own = from_spec(sharding.spec, sharding.mesh, len(end.shape))
    dim = target.scatter_dim(own) if end.scatter_dim is None else end.scatter_dim
    if dim is None or target.objection(origin, 0, (end.shape, target.scattered(dims, dim))):
        return None
    return dim


def norm_after(
    target: Target, node: Node, op: AllReduce, total: Value, partial: Any, residual: bool
) -> Norm | None:
    """The norm of `total` that the all-reduce could take in, if its op were `op`."""
    norm = find_norm(total, target.axes)
    if not norm or (op.post_norm and op.post_norm.variance != norm.config.variance):
        return None
    dtype = soundness.sent_dtype(partial, op.rounded_to, residual, total.dtype, norm.result.dtype)
    nbytes = target.local_size(node.origin, total.shape, op.sharding) * dtype.itemsize
    return norm if nbytes <= target.max_bytes else None


def partial_dtype(node: Node, epilogue: Epilogue) -> Any:
    """The dtype of the `x` that `epilogue_operands` gives."""
    return soundness.FLOAT32 if epilogue.early else stepped_dtype(node, epilogue)


def epilogue_operands(
    target: Target, graph: Graph, node: Node, epilogue: Epilogue, op: AllReduce
) -> Operands[Value]:
    end, origin, residual = epilogue.end, node.origin, epilogue.residual
    partials = stepped_partials(target, graph, node, epilogue)
    if epilogue.early:
        terms = [unwidened(value, target.axes) for value in epilogue.early]
        soundness.require(terms, target.axes)
        inputs = [(partials, sharding_of(partials)), *(_term(v, op.sharding) for v in terms)]
        stacked = target.stacked_type(origin, end, op.sharding, soundness.FLOAT32)
        added = target.per_rank(graph, origin, AddOnLastRank(), inputs, [stacked])
        added.replicated, partials = range(1, len(inputs)), added.output
    if residual:
        terms = [unwidened(value, target.axes) for value in (*epilogue.late, residual)]
        residual = _residual(target, graph, origin, terms, end, op)
    post_weight = epilogue.post.weight if epilogue.post else None
    return Operands(partials, epilogue.bias, post_weight, residual)


def _residual(
    target: Target, graph: Graph, origin: Origin, terms: list[Value], end: Value, op: AllReduce
) -> Value:
    """One operand of the sum's shape, from terms that broadcast to it."""
    if len(terms) == 1 and terms[0].shape == end.shape:
        return terms[0]
    soundness.require(terms, target.axes)
    dims = target.scattered(op.sharding, op.scatter_dim)
    dtype = terms[0].dtype if len(terms) == 1 else soundness.FLOAT32
    outputs = [(retyped(end.aval, dims, dtype=dtype, weak_type=False), dims)]
    add_up = AddUp(target.local_shape(origin, end.shape, dims), dtype)
    total = target.per_rank(graph, origin, add_up, [_term(v, dims) for v in terms], outputs)
    total.replicated = () if target.sharded_dims(dims) else range(len(terms))
    total.output.differs = frozenset().union(*(term.differs or () for term in terms))
    return total.output


def _term(value: Value, dims: Sharding) -> tuple[Value, Sharding]:
    """An addend, and the sharding with which it broadcasts to a sum that is sharded by `dims`."""
    if len(value.shape) != len(dims):
        return value, unsharded(len(value.shape))
    return value, tuple(d if size > 1 else () for size, d in zip(value.shape, dims, strict=True))


@dataclass(frozen=True)
class AddOnLastRank(PerRank):
    """Adds terms to the last rank's partial sum, which is the last that the kernel adds."""

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        total = partial = shards[0][0].astype(jnp.float32)
        for term in shards[1:]:
            term = term.ravel() if term.ndim != total.ndim and term.ndim else term
            total = total + jnp.broadcast_to(term.astype(jnp.float32), total.shape)
        return [jnp.where(lax.axis_index(ws._axes) == ws.size - 1, total, partial)[None]]


@dataclass(frozen=True)
class AddUp(PerRank):
    shape: tuple[int, ...]
    dtype: Any

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        first, *others = (jnp.broadcast_to(x.astype(self.dtype), self.shape) for x in shards)
        return [sum(others, first)]
