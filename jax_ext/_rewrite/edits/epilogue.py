"""The epilogues that an `AllReduce` could take in, and the operands that it would then have."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_ext._rewrite.analysis.epilogues import Epilogue, epilogues
from jax_ext._rewrite.analysis.norms import Norm, find_norm
from jax_ext._rewrite.analysis.patterns import (
    PLACEMENTS,
    is_same,
    unwidened,
)
from jax_ext._rewrite.edits.all_reduce import sent_dtype
from jax_ext._rewrite.edits.linear_steps import sharding_after, stepped_partials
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
    may_scale = graph.check_vma or not target.is_manual(node.origin)
    for epilogue in epilogues(node.output, target.axes, may_scale=may_scale):
        dims = sharding_after(target, node, epilogue)
        if dims and not dims[-1]:
            op = dataclasses.replace(
                all_reduce_of(node),
                sharding=dims,
                post_norm=epilogue.post.config if epilogue.post else None,
                scatter_dim=_scatter_dim(target, node.origin, epilogue.end, dims),
                rounded_to=epilogue.dtypes,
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
    target: Target, node: Node, op: AllReduce, total: Value, residual: bool
) -> Norm | None:
    """The norm of `total` that the all-reduce could take in, if its op were `op`."""
    norm = find_norm(total, target.axes)
    if not norm or (op.post_norm and op.post_norm.variance != norm.config.variance):
        return None
    dtype = sent_dtype(node.inputs[0].dtype, op, residual, total.dtype, norm.result.dtype)
    nbytes = target.local_size(node.origin, total.shape, op.sharding) * dtype.itemsize
    return norm if nbytes <= target.max_bytes else None


def epilogue_operands(
    target: Target, graph: Graph, node: Node, epilogue: Epilogue, op: AllReduce
) -> Operands[Value]:
    end, bias, residual = epilogue.end, None, None
    partials = stepped_partials(target, graph, node, epilogue)
    if epilogue.biases:
        bias = _total(target, graph, node, epilogue.biases, end, end.shape[-1:], unsharded(1))
    if epilogue.residuals:
        terms = [unwidened(value, target.axes) for value in epilogue.residuals]
        dims = target.scattered(op.sharding, op.scatter_dim)
        residual = _total(target, graph, node, terms, end, end.shape, dims)
    return Operands(partials, bias, epilogue.post.weight if epilogue.post else None, residual)


def _total(
    target: Target,
    graph: Graph,
    node: Node,
    terms: Sequence[Value],
    like: Value,
    shape: tuple[int, ...],
    dims: Sharding,
) -> Value:
    """One operand of `shape` from terms that broadcast to it."""
    if len(terms) == 1 and terms[0].shape[-len(shape) :] == shape:
        return terms[0]
    dtypes = {term.dtype for term in terms}
    dtype = dtypes.pop() if dtypes == {like.dtype} else jnp.dtype(jnp.float32)

    def own(term: Value) -> Sharding:
        if len(term.shape) != len(shape):
            return unsharded(len(term.shape))
        return tuple(d if size > 1 else () for size, d in zip(term.shape, dims, strict=True))

    aval = retyped(like.aval, dims, shape, dtype=dtype, weak_type=False)
    inputs = [(term, own(term)) for term in terms]
    op = AddUp(target.local_shape(node.origin, shape, dims), dtype)
    total = target.per_rank(graph, node.origin, op, inputs, [(aval, dims)])
    total.replicated = () if target.sharded_dims(dims) else range(len(terms))
    return total.output


@dataclass(frozen=True)
class AddUp(PerRank):
    shape: tuple[int, ...]
    dtype: Any

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        is_bias = len(self.shape) == 1
        first, *others = (x.astype(self.dtype).reshape(-1 if is_bias else x.shape) for x in shards)
        return [jnp.broadcast_to(sum(others, first), self.shape)]
