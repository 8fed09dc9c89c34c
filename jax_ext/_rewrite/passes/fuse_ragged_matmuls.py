"""Gives our GEMM each small `ragged_dot` that is no part of a mixture that was recognised."""

import jax.numpy as jnp

from jax_ext._rewrite.analysis.dense import Declined, Rows, ragged_dims
from jax_ext._rewrite.analysis.expert_operands import Matrices
from jax_ext._rewrite.analysis.patterns import unwidened
from jax_ext._rewrite.analysis.weights import Memory
from jax_ext._rewrite.edits.all_reduce import put_all_reduce, sum_objection
from jax_ext._rewrite.edits.experts import ExpertsBuilder, stored_experts
from jax_ext._rewrite.ir.graph import Graph, Node, replace
from jax_ext._rewrite.ir.notes import Became, Left, LeftLocal, leave
from jax_ext._rewrite.ir.sharding import conformed, retyped, varying
from jax_ext._rewrite.ops.all_reduce import AllReduce, Operands
from jax_ext._rewrite.target import Target
from jax_ext._spec.stages import Ragged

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
    if experts or (k and (n or sorted(k, key=str) != sorted(target.axes, key=str))):
        raise Declined("XLA has to move its operands or its result between ranks")
    # The kernel's results are typed as differing between ranks.
    is_typed = graph.check_vma or not target.is_manual(origin)
    if is_typed and not set(target.axes) <= {*k, *n, *varying(result.aval)}:
        raise Declined("its weights are not sharded over the workspace's axes")
    builder = ExpertsBuilder(target, memory, graph, Rows(node, x, ((), k), (1,)))
    groups = builder.operand(sizes, ((),), sizes.shape, jnp.int32)
    stage = Ragged(builder.matrices(matrices), groups, result.dtype)
    builder.accept(stage)
    whole = (), n
    if k and (reason := sum_objection(target, origin, result.dtype, [(result, whole)])):
        raise Declined(reason)
    own = (
        target.stacked_type(origin, result, whole, result.dtype)
        if k
        else (retyped(result.aval, whole), whole)
    )
    new = builder.put(stage, [(0, *own)])
    new.notes = [Became(origin, _WHAT, "a stage")]
    if k:
        all_reduce = AllReduce(f"the sum of {_WHAT}", whole)
        put_all_reduce(target, graph, origin, all_reduce, Operands(new.output), [result])
    else:
        replace(result, conformed(origin, new.output, result.aval))
