"""Makes one op of each mixture of experts, from its sort by expert to its weighted sum."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_ext import _compat_jaxpr as compat
from jax_ext._rewrite.analysis.dataflow import named_axes
from jax_ext._rewrite.analysis.dense import Declined
from jax_ext._rewrite.analysis.expert_matmuls import (
    follows_routed_matmul,
    has_stacked_weights,
    is_routed_matmul,
)
from jax_ext._rewrite.analysis.expert_terms import SUMS
from jax_ext._rewrite.analysis.mixtures import Mixture, find_mixture, summed_axes
from jax_ext._rewrite.analysis.patterns import is_float
from jax_ext._rewrite.analysis.soundness import FLOAT32, is_uniform
from jax_ext._rewrite.analysis.views import keeps_order
from jax_ext._rewrite.analysis.weights import Memory
from jax_ext._rewrite.edits.all_reduce import put_all_reduce, sum_objection
from jax_ext._rewrite.edits.mixture import WHAT, MixtureBuilder
from jax_ext._rewrite.ir.graph import Graph, Node, Value, replace
from jax_ext._rewrite.ir.notes import leave
from jax_ext._rewrite.ir.op import ShardMap
from jax_ext._rewrite.ir.read import Reader
from jax_ext._rewrite.ir.sharding import conformed, sharding_of, varying
from jax_ext._rewrite.ops.all_reduce import AllReduce, Operands
from jax_ext._rewrite.target import Target

_ROUTING = f"the routing of {WHAT}"


def find_mixtures_early(target: Target, program: Graph) -> None:
    """Those in a shard_map, whose `psum_scatter` may yet become a psum. They need no shardings."""
    _find_all(target, program, manual=True)


def find_mixtures(target: Target, program: Graph) -> None:
    _find_all(target, program, manual=False)


def _find_all(target: Target, program: Graph, *, manual: bool) -> None:
    if target.transformed:
        return
    memory = Memory(program)
    nodes = list(program.walk())
    has_top_k = any(node.name == "top_k" for _, node in nodes)
    for graph, node in reversed(nodes):
        if not is_routed_matmul(node) and not (has_top_k and has_stacked_weights(memory, node)):
            continue
        if node.is_dead or target.is_manual(node.origin) != manual:
            continue
        mixture = find_mixture(memory, graph, node, mesh := target.mesh_at(node.origin))
        if isinstance(mixture, Mixture) and (scatter := mixture.scatter_onto_rows):
            _add_afterwards(target, graph, scatter)
            mixture = find_mixture(memory, graph, node, mesh)
        if isinstance(mixture, str):
            if follows_routed_matmul(node):
                leave(node, _ROUTING, mixture)
            continue
        try:
            _require_rounding(memory, graph, mixture)
            (_in_shard_map if manual else _on_global_arrays)(target, memory, graph, mixture)
        except Declined as reason:
            leave(mixture.steps[-1], _ROUTING, str(reason))


def _add_afterwards(target: Target, graph: Graph, scatter: Node) -> None:
    """Turns `h.at[rows].add(y)` into `h + zeros.at[rows].add(y)`."""

    def added(h: Array, *operands: Array) -> Any:
        (total,) = compat.bind(scatter.origin.eqn, [jnp.zeros_like(h), *operands])
        return h + total

    with compat.inside_shard_map(target.mesh_at(scatter.origin), graph.check_vma):
        new = Reader(transformed=False).traced(scatter.origin, added, *scatter.inputs)
    replace(scatter.output, new)


def _linear_users(value: Value, dtype: Any) -> Iterator[Node]:
    """The steps that a value goes through as a term of a sum, each the only user of the last."""
    while (user := value.only_user) and len(user.outputs) == 1 and is_float(user.output):
        is_scale = user.name == "mul" and any(each.number is not None for each in user.inputs)
        is_scale |= user.name == "div" and bool(user.inputs[1].number)
        is_local = is_scale or user.name == "add" or keeps_order(user)
        if user.name not in SUMS and (not is_local or user.output.size != value.size):
            return
        if user.output.dtype not in (dtype, FLOAT32):
            return
        yield user
        value = user.output


def _require_rounding(memory: Memory, graph: Graph, mixture: Mixture) -> None:
    """The kernel rounds each expert's result and each rank's sum to the rows' dtype."""
    dtype, down = mixture.dtype, mixture.mlp.down
    values = [mixture.result, *(user.output for user in _linear_users(mixture.result, dtype))]
    owner = memory.owner_of(graph)
    if owner and isinstance(owner.op, ShardMap) and values[-1].only_user is graph.result:
        outer = owner.outputs[graph.result.inputs.index(values[-1])]
        values += [user.output for user in _linear_users(outer, dtype)]
    if all(value.dtype != dtype for value in values):
        raise Declined(f"its sum stays float32, and our kernel rounds that to {dtype}")
    if dtype == jnp.float16 and (mixture.mlp.early or down.matmul.node.output.dtype != dtype):
        raise Declined("its experts' results might not fit float16 until they are weighted")


def _in_shard_map(target: Target, memory: Memory, graph: Graph, mixture: Mixture) -> None:
    early, result = mixture.collective, mixture.result
    mesh = target.mesh_at(mixture.steps[-1].origin)
    later = (user for user in _linear_users(result, mixture.dtype) if summed_axes(user, mesh))
    collective = early or next(later, None)
    if not collective or summed_axes(collective, mesh) != set(target.axes):
        raise Declined(f"its results are not summed over the workspace's axes, {target.axes}")
    if collective.params.get("axis_index_groups") is not None or len(collective.inputs) != 1:
        raise Declined("its psum is over groups of its own, or of several arrays")
    aval = result.aval
    if early:
        after = mixture.steps[mixture.steps.index(early) :]
        others = {v for node in after[1:] for v in node.inputs} - {node.output for node in after}
        if not all(is_uniform(value, target.axes) for value in others):
            raise Declined("what follows its psum may differ between ranks")
        kind = aval.manual_axis_type.update(varying=varying(aval) | varying(early.inputs[0].aval))
        shape = (*result.shape[:-1], early.inputs[0].shape[-1])
        aval = aval.update(shape=shape, manual_axis_type=kind)
    if graph.check_vma and not set(target.axes) <= varying(aval):
        raise Declined("its weights are not sharded over the workspace's axes")
    builder = MixtureBuilder(target, memory, graph, mixture)
    node = builder.put_mixture(aval, sharding_of(result))
    replace(result, _summed(target, graph, early, node.output, result) if early else node.output)


def _summed(target: Target, graph: Graph, collective: Node, partials: Value, like: Value) -> Value:
    """The collective, which summed each pair's results, now on each row's."""
    assert like.node
    origin, axes = collective.origin.moved_to(like.node.origin), named_axes(collective)

    def total(x: Array) -> Any:
        if collective.name == "reduce_scatter":
            return lax.psum_scatter(x, axes, scatter_dimension=x.ndim - 1, tiled=True)
        return lax.psum(x, axes)

    with compat.inside_shard_map(target.mesh_at(origin), graph.check_vma):
        value = Reader(transformed=False).traced(origin, total, partials)
    return conformed(origin, value, like.aval)


def _on_global_arrays(target: Target, memory: Memory, graph: Graph, mixture: Mixture) -> None:
    if mixture.collective:
        raise Declined("it has a psum over other axes than the workspace's")
    builder, total = MixtureBuilder(target, memory, graph, mixture), mixture.result
    origin, dims = builder.origin, builder.by_rows(total)
    if reason := sum_objection(target, origin, mixture.dtype, [(total, dims)]):
        raise Declined(reason)
    node = builder.put_mixture(*target.stacked_type(origin, total, dims, mixture.dtype))
    all_reduce = AllReduce(f"the sum of {WHAT}", dims)
    put_all_reduce(target, graph, origin, all_reduce, Operands(node.output), [total])
