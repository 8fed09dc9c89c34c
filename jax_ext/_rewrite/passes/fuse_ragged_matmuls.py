"""Gives our GEMM each small `ragged_dot` that is no part of a mixture that was recognised."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_ext._rewrite.analysis.dense import Declined, Rows, ragged_dims
from jax_ext._rewrite.analysis.expert_operands import Matrices
from jax_ext._rewrite.analysis.patterns import unwidened
from jax_ext._rewrite.analysis.weights import Memory
from jax_ext._rewrite.edits.all_reduce import put_all_reduce, sum_objection
from jax_ext._rewrite.edits.experts import ExpertsBuilder, stored_experts
from jax_ext._rewrite.ir.graph import Graph, Node, Sharding, replace
from jax_ext._rewrite.ir.notes import Became, Left, LeftLocal, leave
from jax_ext._rewrite.ir.op import PerRank
from jax_ext._rewrite.ir.sharding import conformed, retyped, varying
from jax_ext._rewrite.ops.all_reduce import AllReduce, Operands
from jax_ext._rewrite.ops.chain import Chain
from jax_ext._rewrite.target import Target
from jax_ext._setup.workspace import Workspace
from jax_ext._spec.stages import Ragged
from jax_ext._spec.unreduced import own_shard

_WHAT = "a ragged matmul"


def fuse_ragged_matmuls(target: Target, program: Graph) -> None:
    if target.transformed:
        return
    memory = Memory(program)
    for graph, node in program.walk():
        # In a shard_map any workspace will do, and a later one may have the whole mixture's psum.
        waits = target.is_manual(node.origin) and not target.is_last
        if node.name == "ragged_dot_general" and not waits:
            try:
                _fuse(target, memory, graph, node)
            except Declined as reason:
                is_local = not any(map(target.is_sharded, node.inputs))
                leave(node, _WHAT, str(reason), LeftLocal if is_local else Left)


def _fuse(target: Target, memory: Memory, graph: Graph, node: Node) -> None:
    if not (dims := ragged_dims(node)):
        raise Declined("it is not of rows `[M, K]` and weights `[experts, K, N]`")
    (x, weights, sizes), result, origin = node.inputs, node.output, node.origin
    x = unwidened(x, ())
    matrices = Matrices(node, weights, frozenset(), dims, range(result.shape[1]))
    experts, k, n = stored_experts(memory, matrices, x.dtype)[1]
    summed, whole = (*experts, *k), ((), n)
    if summed and (n or sorted(summed, key=str) != sorted(target.axes, key=str)):
        raise Declined("XLA has to move its operands or its result between ranks")
    is_typed = graph.check_vma or not target.is_manual(origin)
    if is_typed and not set(target.axes) <= {*summed, *n, *varying(result.aval)}:
        raise Declined("its weights are not sharded over the workspace's axes")
    if summed and (reason := sum_objection(target, origin, result.dtype, [(result, whole)])):
        raise Declined(reason)
    builder = ExpertsBuilder(target, memory, graph, Rows(node, x, ((), k), (1,)))
    groups = builder.operand(sizes, ((),), builder.local(sizes.shape, (experts,)), jnp.int32)
    stage = Ragged(builder.matrices(matrices), groups, result.dtype)
    builder.accept(stage)
    own: tuple[Any, Sharding] = retyped(result.aval, whole), whole
    own = target.stacked_type(origin, result, whole, result.dtype) if summed else own
    new = builder.put(stage, [(0, *own)], wrap=lambda op: OwnGroups(op, experts) if experts else op)
    new.notes = [
        *(note for note in node.notes if note.what != _WHAT),
        Became(origin, _WHAT, "a stage"),
    ]
    if summed:
        all_reduce = AllReduce(f"the sum of {_WHAT}", whole)
        put_all_reduce(target, graph, origin, all_reduce, Operands(new.output), [result])
    else:
        replace(result, conformed(origin, new.output, result.aval))


@dataclass(frozen=True)
class OwnGroups(PerRank):
    """A ragged matmul whose groups are split over `axes`. It gives zeros for other ranks' rows."""

    is_kernel = True

    chain: Chain
    axes: tuple[str, ...]

    def describe(self) -> str:
        return self.chain.describe()

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        x, sizes, *others = shards
        ends = jnp.cumsum(sizes.astype(jnp.int32)).clip(max=len(x))
        own = own_shard(jnp.diff(ends, prepend=0), self.axes)
        start = own_shard(ends, self.axes)[0] - own[0]
        (y,) = self.chain.lower(ws, jnp.roll(x, -start, 0), own, *others)
        return [jnp.roll(y, start, -2)]
