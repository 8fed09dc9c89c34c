"""Moves the start of a scanned layer to the end of the iteration before, to make one chain of both.

`rotate_scans` has left the last matmul's partial sums in a carry, and their all-reduce at the start
of the body. That all-reduce, its norm and the q, k and v matmuls now run at the end of the body, on
the next layer's weights, and once before the loop. The scan then carries their results. In the last
iteration they run on a layer that does not matter, and only the residual is used.
"""

import dataclasses
from dataclasses import dataclass

from jax import Array

from jax_ext import reference
from jax_ext._rewrite.analysis.dense import Declined
from jax_ext._rewrite.analysis.expert_sums import can_sum, experts_behind
from jax_ext._rewrite.analysis.row_matmuls import find_row_parallel, path_to, sends_16_bits
from jax_ext._rewrite.analysis.views import same_elements
from jax_ext._rewrite.analysis.weights import Memory
from jax_ext._rewrite.edits.chain import StageBuilder
from jax_ext._rewrite.edits.stacks import add_carry, as_constant, carry_place, layer_index, scan_of
from jax_ext._rewrite.ir.graph import Graph, Node, Origin, Value, add, release, replace, upstream
from jax_ext._rewrite.ir.op import PerRank, Scan
from jax_ext._rewrite.ir.sharding import conformed
from jax_ext._rewrite.ops.all_reduce import AllReduce, all_reduce_of
from jax_ext._rewrite.ops.chain import Chain, Layer
from jax_ext._rewrite.target import Target
from jax_ext._setup.workspace import Workspace
from jax_ext._spec.stages import RowParallel

_MAX_NODES = 64  # That are copied.


def unrotate_scans(target: Target, program: Graph) -> None:
    for graph, scan in program.walk():
        if not isinstance(scan.op, Scan) or scan.op.length < 2 or target.transformed:
            continue
        for node in scan.bodies[0].nodes():
            if isinstance(node.op, AllReduce) and _can_move(target, Memory(program), scan, node):
                _move(target, graph, scan, node)
                break


def _is_carry(scan: Node, value: Value) -> bool:
    return value in scan_of(scan).carries_in(scan.bodies[0].inputs)


def _carried(scan: Node, node: Node) -> dict[str, Value]:
    """The operands of the sum, which come from the iteration before."""
    given = all_reduce_of(node).named(node.inputs)
    return given._replace(weight=None, norm_bias=None).present()


def _after_loop(scan: Node, node: Node) -> list[Node]:
    outputs = [scan.outputs[carry_place(scan, v)] for v in _carried(scan, node).values()]
    return list(dict.fromkeys(user for value in outputs for user in value.users))


def _head(node: Node) -> list[Node]:
    """The all-reduce, and the first chain that takes its normalised rows."""
    pending, found = [node.outputs[1]], []
    for value in pending:
        for user in value.users:
            if isinstance(user.op, Chain) and same_elements(user.inputs[0]) is node.outputs[1]:
                found.append(user)
            elif len(user.inputs) == len(user.outputs) == 1 and not user.op.is_kernel:
                pending.append(user.output)
    return [node, *found[:1]]


def _can_move(target: Target, memory: Memory, scan: Node, node: Node) -> bool:
    (body,), op, carried = scan.bodies, all_reduce_of(node), _carried(scan, node)
    if not op.norm or not all(_is_carry(scan, v) and v.only_user for v in carried.values()):
        return False
    outputs = {name: scan.outputs[carry_place(scan, value)] for name, value in carried.items()}
    for user in _after_loop(scan, node):
        if not isinstance(user.op, AllReduce) or _carried(scan, user) != outputs:
            return False
        if user.op.post_norm != op.post_norm or user.output.dtype != node.output.dtype:
            return False
    copied = upstream(_head(node))
    if len(copied) > _MAX_NODES or any(each.kept or each.bodies for each in copied):
        return False
    partials = body.result.inputs[carry_place(scan, carried["x"])]
    if experts := experts_behind(partials):
        return can_sum(experts, node)
    if not (path := path_to(partials)):
        return False
    try:
        dense = find_row_parallel(target, memory, op, path)
        builder = StageBuilder(target, memory, body, dense)
        builder.accept(RowParallel(builder.weight(dense)))
    except Declined:
        return False
    return sends_16_bits(op, path, node.outputs[1], dense.x.dtype)


def _move(target: Target, graph: Graph, scan: Node, node: Node) -> None:
    (body,), head, carried = scan.bodies, _head(node), _carried(scan, node)
    copied, index, after_loop = upstream(head), layer_index(scan), _after_loop(scan, node)
    sources = dict.fromkeys(v for each in copied for v in each.inputs if v in body.inputs)
    first: dict[Value, Value] = {}
    following: dict[Value, Value] = {}
    outside = dataclasses.replace(node.origin.moved_to(scan.origin), order=scan.origin.order)
    for value in sources:
        outer = scan.inputs[body.inputs.index(value)]
        if _is_carry(scan, value):
            first[value], following[value] = outer, body.result.inputs[carry_place(scan, value)]
        elif body.inputs.index(value) < scan_of(scan).consts:
            first[value], following[value] = outer, value
        else:
            first[value] = _layer(outside, value, outer, scan.inputs[body.inputs.index(index)])
            stack = as_constant(scan, outer)
            next_index = body.result.inputs[carry_place(scan, index)]
            following[value] = _layer(node.origin, value, stack, next_index)
    _copy(copied, first, scan.origin.order)
    _copy(copied, following, body.result.origin.order)

    moved, kept = set(node.outputs), {}
    for each in copied:
        if each is node or not moved.isdisjoint(each.inputs):
            moved.update(each.outputs)
    for value in (v for each in copied for v in each.outputs if v in moved):
        if (users := [user for user in value.users if user not in copied]) or value is node.output:
            inner, kept[value] = add_carry(scan, first[value])
            body.result.set_input(carry_place(scan, inner), following[value])
            for user in users:
                user.set_input(user.inputs.index(value), inner)
    for user in after_loop:
        _finish(target, graph, user, kept[node.output])
    for each in reversed(copied):
        release(each)
    for value in carried.values():
        _drop_carry(scan, value)


def _layer(origin: Origin, like: Value, stack: Value, index: Value) -> Value:
    value = add(Layer(), origin, [stack, index], [like.aval]).output
    value.sharding, value.differs = like.sharding, like.differs
    return value


def _copy(nodes: list[Node], values: dict[Value, Value], order: int) -> None:
    """Adds to `values` the results of copies of the nodes."""
    for node in nodes:
        origin = dataclasses.replace(node.origin, order=order)
        inputs = [values.get(value, value) for value in node.inputs]
        copy = add(node.op, origin, inputs, [value.aval for value in node.outputs])
        copy.placement, copy.notes = node.placement, list(node.notes)
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            new.sharding, new.differs, new.number = old.sharding, old.differs, old.number
            values[old] = new


def _finish(target: Target, graph: Graph, node: Node, residual: Value) -> None:
    """The all-reduce after the loop has nothing left to add, and keeps only its norm."""
    op = all_reduce_of(node)
    assert node.placement
    if op.norm:
        operands = zip(op.operands, node.inputs, node.placement.inputs, strict=True)
        vectors = {name: (v, dims) for name, v, dims in operands if name in ("weight", "norm_bias")}
        alone = dataclasses.replace(op, post_norm=None, operands=("x", *vectors))
        inputs = [(residual, op.sharding), *vectors.values()]
        outputs = [(node.outputs[1].aval, op.sharding)]
        normed = target.per_rank(graph, node.origin, LocalNorm(alone), inputs, outputs).output
        replace(node.outputs[1], normed)
    replace(node.output, conformed(node.origin, residual, node.output.aval))


def _drop_carry(scan: Node, inner: Value) -> None:
    (body,), op, place = scan.bodies, scan_of(scan), carry_place(scan, inner)
    assert not inner.users and not scan.outputs[place].users
    scan.op = dataclasses.replace(op, carries=op.carries - 1)
    del body.inputs[op.consts + place], scan.outputs[place]
    for node, at in (scan, op.consts + place), (body.result, place):
        value = node.inputs.pop(at)
        value.users.remove(node)
        release(value.node)


@dataclass(frozen=True)
class LocalNorm(PerRank):
    """The norm of an all-reduce, on rows that are already summed."""

    all_reduce: AllReduce

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        given = self.all_reduce.named(shards)
        arguments = self.all_reduce.norm_arguments(given)
        return [reference.all_reduce_norm(given.x, axis_name=(), **arguments).normed]
