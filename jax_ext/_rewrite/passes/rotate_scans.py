"""Moves a scan's last all-reduce to the start of the next iteration, where its norm is.

The scan then carries the all-reduce's operands, and one more all-reduce follows the loop. The first
iteration's operands are zeros but for the residual, or those of the sum that gave the first carry.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding

from jax_ext._rewrite.analysis import soundness
from jax_ext._rewrite.analysis.patterns import (
    position_in,
    unwidened,
)
from jax_ext._rewrite.edits.all_reduce import put_all_reduce
from jax_ext._rewrite.edits.epilogue import epilogue_operands, norm_after, options, partial_dtype
from jax_ext._rewrite.edits.stacks import scan_of
from jax_ext._rewrite.ir.graph import (
    Graph,
    Node,
    Origin,
    Sharding,
    Value,
    add,
)
from jax_ext._rewrite.ir.notes import Joined
from jax_ext._rewrite.ir.op import Global, Scan
from jax_ext._rewrite.ir.sharding import (
    conform,
    retyped,
    unsharded,
    varying,
)
from jax_ext._rewrite.ops.all_reduce import AllReduce, Operands, is_plain
from jax_ext._rewrite.target import Target


def rotate_scans(target: Target, program: Graph) -> None:
    for graph, node in program.walk():
        if isinstance(node.op, Scan):
            for inner in filter(is_plain, node.bodies[0].nodes()):
                if not inner.is_dead:
                    _rotate(target, graph, node, inner)


def _rotate(target: Target, graph: Graph, node: Node, inner: Node) -> None:
    (body,), scan = node.bodies, scan_of(node)
    for epilogue, op in options(target, body, inner):
        i = position_in(body.result, epilogue.end, target.axes)
        if i is None or i >= scan.carries:
            continue
        # The post-norm of the first iteration's zeros must be zero.
        if op.post_norm and op.post_norm.variance.eps < 1e-30:
            continue
        carry = body.inputs[scan.consts + i]
        if not soundness.is_uniform(carry, target.axes):
            continue
        if norm_after(target, inner, op, carry, partial_dtype(inner, epilogue), True):
            last = epilogue_operands(target, body, inner, epilogue, op)
            _carry(target, graph, node, i, inner.origin, op, last.present())
            return


def _carry(
    target: Target,
    graph: Graph,
    node: Node,
    i: int,
    origin: Origin,
    op: AllReduce,
    last: dict[str, Value],
) -> None:
    (body,), first = node.bodies, scan_of(node).consts
    old_input, old_output = body.inputs[first + i], node.outputs[i]
    outside, starts = (
        origin.moved_to(node.origin),
        _first_operands(target, graph, node, i, op, last),
    )
    inputs, outputs = {}, {}
    for name in ["x", *sorted({*last, "residual"} - {"x"})]:
        aval, dims = _carried_type(target, origin, name, last.get(name), old_input, op, body)
        inputs[name], outputs[name] = Value(aval, sharding=dims), Value(aval, node, sharding=dims)
        inputs[name].differs = outputs[name].differs = None if name == "x" else old_input.differs
        replicated = name != "x" and not target.sharded_dims(dims)
        start = _placed(target, outside, starts.get(name), aval, dims, replicated)
        end = _placed(target, origin, last.get(name), aval, dims, replicated)
        if name == "residual":
            body.inputs[first + i], node.outputs[i] = inputs[name], outputs[name]
            residual = start, end
            continue
        at = scan_of(node).carries
        node.op = dataclasses.replace(scan_of(node), carries=at + 1)
        node.insert_input(first + at, start)
        body.inputs.insert(first + at, inputs[name])
        body.result.insert_input(at, end)
        node.outputs.insert(at, outputs[name])
    if old_output.users:
        put_all_reduce(target, graph, outside, op, Operands(**outputs), [old_output])
    node.set_input(first + i, residual[0])
    body.result.set_input(i, residual[1])
    earliest = dataclasses.replace(origin, order=node.origin.order)
    put_all_reduce(target, body, earliest, op, Operands(**inputs), [old_input])


def _first_operands(
    target: Target, graph: Graph, node: Node, i: int, op: AllReduce, last: dict[str, Value]
) -> dict[str, Value]:
    at = scan_of(node).consts + i
    for earlier in filter(is_plain, graph.nodes() if not op.post_norm else ()):
        for epilogue, own in options(target, graph, earlier):
            alike = own.sharding == op.sharding and not own.post_norm
            # The carries and the kernel have the loop's dtypes, which must lose nothing here.
            carried = {name: value.dtype for name, value in last.items()}
            carried["residual"] = _residual_dtype(last.get("residual"), node.inputs[at])
            given = {"bias": epilogue.bias, "residual": epilogue.residual}
            dtypes = {name: unwidened(v, target.axes).dtype for name, v in given.items() if v}
            dtypes["x"] = partial_dtype(earlier, epilogue)
            exact = all(n in carried and soundness.fits(d, carried[n]) for n, d in dtypes.items())
            exact &= all(soundness.fits(dtype, carried["x"]) for dtype in own.rounded_to)
            if alike and exact and position_in(node, epilogue.end, target.axes) == at:
                node.notes.append(Joined(earlier.origin, own.source, "the scan's first fused call"))
                return epilogue_operands(target, graph, earlier, epilogue, op).present()
    return {"residual": node.inputs[at]}


def _residual_dtype(residual: Value | None, carry: Value) -> Any:
    return carry.dtype if not residual or residual.dtype == carry.dtype else soundness.FLOAT32


def _carried_type(
    target: Target,
    origin: Origin,
    name: str,
    value: Value | None,
    carry: Value,
    op: AllReduce,
    body: Graph,
) -> tuple[Any, Sharding]:
    if name == "residual":
        dtype = _residual_dtype(value, carry)
        dims = target.scattered(op.sharding, op.scatter_dim)
        return retyped(carry.aval, dims, dtype=dtype, weak_type=False), dims
    assert value is not None
    if name != "x":
        dims = unsharded(1)
        return retyped(carry.aval, dims, [value.size], dtype=value.dtype, weak_type=False), dims
    aval, dims = target.stacked_type(origin, carry, op.sharding, value.dtype)
    if target.is_manual(origin) and body.check_vma:
        axes = varying(aval) | set(target.all_axes)
        aval = aval.update(manual_axis_type=aval.manual_axis_type.update(varying=axes))
    return aval, dims


def _placed(
    target: Target, origin: Origin, value: Value | None, aval: Any, dims: Sharding, replicated: bool
) -> Value:
    """The value, or zeros, with the type and the sharding of a carry."""
    mesh = target.mesh_at(origin)
    is_auto = mesh.auto_axes and not mesh.explicit_axes
    op = Carry(aval, target.sharding(origin, dims) if is_auto else None)
    node = add(op, origin, [value] if value else [], [aval])
    node.replicated, node.output.sharding = [0] if replicated and value else [], dims
    return node.output


@dataclass(frozen=True)
class Carry(Global):
    aval: Any
    sharding: NamedSharding | None

    def lower(self, *args: Array) -> list[Array]:
        x = conform(args[0] if args else jnp.zeros(self.aval.shape, self.aval.dtype), self.aval)
        return [lax.with_sharding_constraint(x, self.sharding) if self.sharding else x]
