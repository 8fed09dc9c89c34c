"""Lets a scan's body index a stack of layers itself, where the scan would copy out each layer."""

import dataclasses

import jax
import numpy as np

from jax_ext._rewrite.ir.graph import Node, Origin, Value, add
from jax_ext._rewrite.ir.op import Scan
from jax_ext._rewrite.ops.chain import Count


def scan_of(node: Node) -> Scan:
    assert isinstance(node.op, Scan)
    return node.op


def count(origin: Origin, step: int, *index: Value) -> Value:
    value = add(Count(step), origin, index, [jax.core.ShapedArray((), np.int32)]).output
    value.sharding, value.differs = (), frozenset()
    return value


def as_constant(scan: Node, outer: Value) -> Value:
    """The body's input that is `outer` in every iteration."""
    (body,), op = scan.bodies, scan_of(scan)
    if outer not in scan.inputs[: op.consts]:
        scan.op = dataclasses.replace(op, consts=op.consts + 1)
        scan.insert_input(0, outer)
        body.inputs.insert(0, Value(outer.aval, sharding=outer.sharding, differs=outer.differs))
    return body.inputs[scan.inputs.index(outer)]


def add_carry(scan: Node, first: Value) -> tuple[Value, Value]:
    """A new last carry, inside the body and after the scan. The body hands it on unchanged."""
    (body,), op = scan.bodies, scan_of(scan)
    inner, after = (
        Value(first.aval, node, sharding=first.sharding, differs=first.differs)
        for node in (None, scan)
    )
    scan.op = dataclasses.replace(op, carries=op.carries + 1)
    scan.insert_input(op.consts + op.carries, first)
    body.inputs.insert(op.consts + op.carries, inner)
    body.result.insert_input(op.carries, inner)
    scan.outputs.insert(op.carries, after)
    return inner, after


def carry_place(scan: Node, inner: Value) -> int:
    """Where the body's results and the scan's have the carry that comes in as `inner`."""
    return scan.bodies[0].inputs.index(inner) - scan_of(scan).consts


def layer_index(scan: Node) -> Value:
    """The body's input that says which layer of the scan's stacks this iteration has."""
    (body,), op = scan.bodies, scan_of(scan)
    for inner, result in zip(op.carries_in(body.inputs), body.result.inputs, strict=False):
        if result.node and isinstance(result.node.op, Count):
            return inner
    inner, _ = add_carry(scan, count(scan.origin, op.length - 1 if op.reverse else 0))
    following = count(body.result.origin, -1 if op.reverse else 1, inner)
    body.result.set_input(carry_place(scan, inner), following)
    return inner
