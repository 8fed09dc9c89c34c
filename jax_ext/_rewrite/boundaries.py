"""Carries a sum to its norm: out of a user's shard_map, and into the next turn of a scan."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ext._primitive.region import dimensions, spec_of
from jax_ext._rewrite.exchange import Plan, put_exchange
from jax_ext._rewrite.fuse import fuse, is_plain, norm_after, options, tail_operands
from jax_ext._rewrite.graph import Graph, Layout, Node, Origin, Value, add
from jax_ext._rewrite.joins import join
from jax_ext._rewrite.patterns import last_copy
from jax_ext._rewrite.placement import (
    axes_in,
    conform,
    is_ordinary,
    layout,
    layout_of,
    retyped,
    unsplit,
    varying,
)
from jax_ext._rewrite.steps import layout_after, stepped_parts
from jax_ext._rewrite.tails import linear_tail
from jax_ext._rewrite.target import Target


def _position(target: Target, value: Value, user: Node) -> int | None:
    """Which input of `user` the value becomes, if that is its only use."""
    value = last_copy(value, target.axes)
    return user.inputs.index(value) if value.only_user is user else None


def lift(target: Target, graph: Graph, node: Node) -> None:
    """Has a shard_map that returns a sum return the parts, and sums them outside."""
    (body,), params = node.bodies, node.params
    if not set(target.all_axes) <= set(params["axis_names"]):
        return
    for inner in filter(is_plain, body.nodes()):
        tail = linear_tail(inner.output, target.axes, may_scale=body.check_vma)
        i, dims = _position(target, tail.end, body.result), layout_after(target, inner, tail)
        if i is None or dims is None or not (total := node.outputs[i]).users:
            continue
        spec = params["out_specs"][i]
        manual = dimensions(spec, len(dims))
        if set(axes_in(manual)) & set(target.all_axes) or spec.unreduced or spec.reduced:
            continue
        outer = layout_of(spec, params["mesh"], len(dims))
        dims = tuple(a + b for a, b in zip(outer, dims, strict=True))
        if target.objection(node.origin, 0, (total.shape, dims)):
            continue
        parts = stepped_parts(target, body, inner, tail)
        body.result.set_input(i, parts)
        specs = list(params["out_specs"])
        specs[i] = spec_of([target.all_axes, *manual])
        params["out_specs"] = tuple(specs)
        aval, stacked = target.stacked_type(node.origin, total, dims, parts.dtype)
        node.outputs[i] = Value(aval, node, layout=stacked)
        plan = Plan(inner.params["plan"].what, dims)
        origin = _moved(inner.origin, node.origin)
        outside = put_exchange(target, graph, origin, plan, {"x": node.outputs[i]}, [total])
        fuse(target, graph, join(target, graph, outside))


def change_mesh(target: Target, graph: Graph, node: Node) -> None:
    """The same for the reshard that ends `auto_axes`, as `.at[ids].get(out_sharding=)` has."""
    (value,), total = node.inputs, node.output
    if not (inner := value.node) or not is_plain(inner) or value.only_user is not node:
        return
    origin = _moved(inner.origin, node.origin)
    mesh, dims = total.aval.sharding.mesh, target.whole(layout(total))
    if not mesh.are_all_axes_explicit or mesh != target.mesh_at(origin) or not is_ordinary(total):
        return
    if target.objection(origin, 0, (total.shape, dims)):
        return
    aval, stacked = target.stacked_type(origin, total, dims, inner.inputs[0].dtype)
    parts = add(
        "part", origin, inner.inputs, [aval], lambda x: [jax.reshard(x, aval.sharding)]
    ).output
    parts.layout, plan = stacked, Plan(inner.params["plan"].what, dims)
    fuse(target, graph, put_exchange(target, graph, origin, plan, {"x": parts}, [total]))


def rotate(target: Target, graph: Graph, node: Node) -> None:
    """Has a scan carry its last sum's operands, where the next turn starts with their norm.

    The exchange then starts each turn, and follows the loop. The first turn's operands are zeros
    but for the residual, or else those of the sum that gave the scan its carry.
    """
    (body,), first = node.bodies, node.params["consts"]
    for inner in filter(is_plain, body.nodes()):
        for tail, plan in options(target, body, inner) if not inner.is_dead else ():
            i = _position(target, tail.end, body.result)
            if i is None or i >= node.params["carries"]:
                continue
            # The post-norm of the first turn's zeros must be zero.
            if plan.post and plan.post.variance.eps < 1e-30:
                continue
            if norm_after(target, inner, plan, body.inputs[first + i], True):
                operands = tail_operands(target, body, inner, tail, plan)
                _carry(target, graph, node, i, inner.origin, plan, operands)
                break


def _carry(
    target: Target,
    graph: Graph,
    node: Node,
    i: int,
    origin: Origin,
    plan: Plan,
    last: dict[str, Value],
) -> None:
    (body,), first = node.bodies, node.params["consts"]
    old_input, old_output = body.inputs[first + i], node.outputs[i]
    outside, starts = (
        _moved(origin, node.origin),
        _first_operands(target, graph, node, i, plan, last),
    )
    inputs, outputs = {}, {}
    for name in ["x", *sorted({*last, "residual"} - {"x"})]:
        aval, dims = _carried_type(target, origin, name, last.get(name), old_input, plan, body)
        inputs[name], outputs[name] = Value(aval, layout=dims), Value(aval, node, layout=dims)
        whole = name != "x" and not target.split_dims(dims)
        start = _placed(target, outside, starts.get(name), aval, dims, whole)
        end = _placed(target, origin, last.get(name), aval, dims, whole)
        if name == "residual":
            body.inputs[first + i], node.outputs[i], residual = (
                inputs[name],
                outputs[name],
                (start, end),
            )
            continue
        at = node.params["carries"]
        node.params["carries"] += 1
        node.insert_input(first + at, start)
        body.inputs.insert(first + at, inputs[name])
        body.result.insert_input(at, end)
        node.outputs.insert(at, outputs[name])
    after = (
        put_exchange(target, graph, outside, plan, outputs, [old_output])
        if old_output.users
        else None
    )
    node.set_input(first + i, residual[0])
    body.result.set_input(i, residual[1])
    earliest = Origin(origin.eqn, origin.shown, origin.names, node.origin.order)
    fuse(target, body, put_exchange(target, body, earliest, plan, inputs, [old_input]))
    if after:
        fuse(target, graph, after)


def _first_operands(
    target: Target, graph: Graph, node: Node, i: int, plan: Plan, last: dict[str, Value]
) -> dict[str, Value]:
    at = node.params["consts"] + i
    for earlier in filter(is_plain, graph.nodes() if not plan.post else ()):
        for tail, own in options(target, graph, earlier):
            alike = own.dims == plan.dims and not own.post and ("bias" in last or not tail.biases)
            dtypes = {v.dtype for v in (earlier.inputs[0], *tail.biases, *tail.residuals)}
            dtypes |= {step.output.dtype for step, _ in tail.steps} | {tail.end.dtype}
            exact = dtypes == {last["x"].dtype} == {node.inputs[at].dtype}
            if alike and exact and _position(target, tail.end, node) == at:
                node.notes.append(
                    (earlier.origin, f"{own.what} joined the scan's first fused call")
                )
                return tail_operands(target, graph, earlier, tail, plan)
    return {"residual": node.inputs[at]}


def _carried_type(
    target: Target,
    origin: Origin,
    name: str,
    value: Value | None,
    carry: Value,
    plan: Plan,
    body: Graph,
) -> tuple[Any, Layout]:
    if name == "residual":
        dtype = carry.dtype if not value or value.dtype == carry.dtype else jnp.float32
        dims = target.shared_out(plan.dims, plan.shared)
        return retyped(carry.aval, dims, dtype=dtype, weak_type=False), dims
    assert value is not None
    if name != "x":
        dims = unsplit(1)
        return retyped(carry.aval, dims, [value.size], dtype=value.dtype, weak_type=False), dims
    aval, dims = target.stacked_type(origin, carry, plan.dims, value.dtype)
    if target.is_manual(origin) and body.check_vma:
        axes = varying(aval) | set(target.all_axes)
        aval = aval.update(manual_axis_type=aval.manual_axis_type.update(varying=axes))
    return aval, dims


def _placed(
    target: Target, origin: Origin, value: Value | None, aval: Any, dims: Layout, whole: bool
) -> Value:
    """The value, or zeros, with the type and the layout of a carry."""

    def run(x: Array | None = None) -> list[Array]:
        x = conform(jnp.zeros(aval.shape, aval.dtype) if x is None else x, aval)
        return [target.constrain(origin, x, dims)]

    node = add("carry", origin, [value] if value else [], [aval], run)
    node.whole, node.output.layout = [0] if whole and value else [], dims
    return node.output


def _moved(site: Origin, to: Origin) -> Origin:
    """For a node that runs at `to`, and is reported at `site`."""
    return Origin(to.eqn, site.shown, to.names, to.order)
