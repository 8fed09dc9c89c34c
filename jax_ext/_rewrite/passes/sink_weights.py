"""Moves a scan's slice of stacked weights, or a cast of weights, into the shard_map that uses it.

A matmul in there can then read the weights where they are stored.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from jax_ext import _compat_jaxpr as compat
from jax_ext._primitive.region import dimensions, spec_of
from jax_ext._rewrite.analysis.expert_matmuls import gathered_weights
from jax_ext._rewrite.analysis.soundness import FLOAT32
from jax_ext._rewrite.analysis.views import Factor, View, keeps_order
from jax_ext._rewrite.analysis.weights import Memory, shards_of
from jax_ext._rewrite.edits.stacks import as_constant, layer_index
from jax_ext._rewrite.ir.graph import Graph, Node, Value, replace
from jax_ext._rewrite.ir.op import ShardMap
from jax_ext._rewrite.ir.read import Reader
from jax_ext._rewrite.ir.sharding import (
    axes_in,
    conform,
    from_spec,
    retyped,
    typed_sharding,
    unsharded,
    varying,
)
from jax_ext._rewrite.target import Target


def sink_weights(target: Target, program: Graph) -> None:
    _sink_all(target, program, lambda user: user.name == "dot_general")


def sink_experts(target: Target, program: Graph) -> None:
    """The same for the weights of experts, which are matched before any collective is."""
    nodes = [node for _, node in program.walk()]
    gathers, has_top_k = set(map(gathered_weights, nodes)), any(n.name == "top_k" for n in nodes)

    def multiplies(user: Node) -> bool:
        is_dense = (
            has_top_k and user.name == "dot_general" and 3 in (len(v.shape) for v in user.inputs)
        )
        return is_dense or user.name == "ragged_dot_general" or user in gathers

    _sink_all(target, program, multiplies)


def _sink_all(target: Target, program: Graph, multiplies: Callable[[Node], bool]) -> None:
    if target.transformed:
        return
    memory = Memory(program)
    for _, node in program.walk():
        if isinstance(node.op, ShardMap):
            for i, inner in enumerate(node.bodies[0].inputs.copy()):
                if len(inner.shape) > 1 and any(map(multiplies, _users(inner))):
                    _sink(memory, node, i)


def _users(value: Value) -> list[Node]:
    """Those of the value and of its views, and those of the value times a scale."""
    users = list(value.users)
    for user in users:
        is_view = keeps_order(user) or user.name in ("transpose", "slice", "split", "unstack")
        if is_view or (user.name == "mul" and user.output.size == value.size and len(users) < 16):
            users += [each for output in user.outputs for each in output.users]
    return users


def _sink(memory: Memory, node: Node, i: int) -> None:
    (body,), op, found = node.bodies, node.op, memory.stored(node.inputs[i])
    assert isinstance(op, ShardMap)
    old = body.inputs[i]
    if not found or found.scale or any(typed_sharding(old)):
        return
    if found.view.keeps_order and len(found.dtypes) == 1:
        return
    if not found.dtypes <= {found.source.dtype, old.dtype, FLOAT32}:
        return
    if isinstance(found.layer, Node) and found.layer is not found.scans[-1]:
        return
    # Weights that XLA has to move between ranks are better moved a layer at a time.
    shards = shards_of(found, tuple(dimensions(op.in_specs[i], len(old.shape))), op.mesh)
    ndim = len(found.source.shape)
    if not shards or found.sharding != from_spec(spec_of(shards.dims), op.mesh, ndim):
        return
    outer, specs = found.source, list(op.in_specs)
    for scan in found.scans:
        outer = as_constant(scan, outer)
    shape = list(outer.shape)
    for factor, parts in shards.parts.items():
        shape[factor.axis] //= parts

    def inner_type(shape: Any, dtype: Any, axes: Any) -> Any:
        kind = old.aval.manual_axis_type.update(varying=varying(old.aval) & set(axes))
        return retyped(old.aval, unsharded(len(shape)), shape, dtype=dtype, manual_axis_type=kind)

    axes = {*axes_in(shards.dims), *varying(outer.aval)}
    body.inputs[i] = Value(inner_type(shape, outer.dtype, axes), differs=old.differs)
    inputs, specs[i] = [body.inputs[i]], spec_of(shards.dims)
    if found.layer:
        layer = layer_index(found.layer) if isinstance(found.layer, Node) else found.layer
        if layer not in node.inputs:
            node.insert_input(len(specs), layer)
            body.inputs.append(Value(inner_type((), layer.dtype, ()), differs=frozenset()))
            specs.append(P())
        inputs.append(body.inputs[node.inputs.index(layer)])
    node.set_input(i, outer)
    node.op = dataclasses.replace(op, in_specs=tuple(specs))

    def weights(array: Array, *layer: Array) -> Array:
        return conform(_viewed(array, found.view, shards.parts, *layer), old.aval)

    origin = min((user.origin for user in old.users), key=lambda origin: origin.order)
    with compat.inside_shard_map(op.mesh, op.check_vma):
        replace(old, Reader(transformed=False).traced(origin, weights, *inputs))


def _viewed(shard: Array, view: View, parts: dict[Factor, int], *layer: Array) -> Array:
    """A rank's part of the view, in the order of its elements."""
    factors = list(parts)
    array = jnp.reshape(shard, [factor.size // parts[factor] for factor in factors])
    if view.layer:
        axis = factors.index(view.layer)
        array = lax.dynamic_slice_in_dim(array, layer[0], 1, axis, allow_negative_indices=False)
    starts = [factor.start for factor in factors]
    stops = [1 if f is view.layer else f.start + f.length // parts[f] for f in factors]
    order = [*view.factors(), *(factor for factor in factors if factor not in view.factors())]
    return lax.transpose(lax.slice(array, starts, stops), [*map(factors.index, order)])
