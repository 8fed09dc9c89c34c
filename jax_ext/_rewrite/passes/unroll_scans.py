"""Unrolls a short scan of chains a few times.

On a GPU each iteration is a graph launch, and copies the residual and the layer's index. That is a
tenth of a small layer's time. A scan that still slices or stacks arrays is left as it is, because
unrolling would copy those once more.
"""

import dataclasses

from jax_ext._rewrite.ir.graph import Graph
from jax_ext._rewrite.ir.op import Scan
from jax_ext._rewrite.ops.chain import Chain
from jax_ext._rewrite.target import Target

_MAX_UNROLL = 4
_MAX_NODES = 128  # Of the unrolled body, which bounds the added time to compile.


def unroll_scans(target: Target, program: Graph) -> None:
    for _, node in program.walk():
        if not isinstance(op := node.op, Scan) or op.unroll != 1:
            continue
        (body,) = node.bodies
        nodes = [each for _, each in body.walk()]
        stacks = [*op.stacks_in(body.inputs), *node.outputs[op.carries :]]
        if any(v.users for v in stacks) or not any(isinstance(n.op, Chain) for n in nodes):
            continue
        times = range(1, min(_MAX_UNROLL, _MAX_NODES // len(nodes)) + 1)
        unroll = max((n for n in times if op.length % n == 0), default=1)
        node.op = dataclasses.replace(op, unroll=unroll)
