"""Puts an `AllReduce` in place of the values that it gives."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax_ext._rewrite.analysis import soundness
from jax_ext._rewrite.analysis.patterns import (
    FLOATS,
)
from jax_ext._rewrite.ir.graph import (
    Graph,
    Node,
    Origin,
    Sharding,
    Value,
    replace,
)
from jax_ext._rewrite.ir.notes import Became
from jax_ext._rewrite.ir.sharding import (
    conformed,
    is_ordinary,
    sharding_of,
    unsharded,
)
from jax_ext._rewrite.ops.all_reduce import AllReduce, Operands
from jax_ext._rewrite.target import Target


def sum_objection(
    target: Target, origin: Origin, dtype: Any, arrays: Sequence[tuple[Value, Sharding]]
) -> str | None:
    """Why our sums cannot run on these arrays, the last of which has the message's shape."""
    if dtype not in FLOATS:
        return f"it is in {dtype}, and our sums take only 16- and 32-bit floats"
    if not all(is_ordinary(value) for value, _ in arrays):
        return "it has an array that is typed as reduced or unreduced"
    shapes = [(value.shape, dims) for value, dims in arrays]
    return target.objection(
        origin, target.local_size(origin, *shapes[-1]) * dtype.itemsize, *shapes
    )


def put_all_reduce(
    target: Target,
    graph: Graph,
    origin: Origin,
    op: AllReduce,
    operands: Operands[Value],
    results: list[Value],
) -> Node:
    """Has a new node give `results`: the new residual, and its norm if the op has one."""
    soundness.require(list(operands.present().values())[1:], target.axes)
    total, kept = results[0], target.scattered(op.sharding, op.scatter_dim)
    own = {"x": sharding_of(operands.x), "residual": kept}
    inputs = [(v, own.get(name, unsharded(len(v.shape)))) for name, v in operands.present().items()]
    outputs = [(target.replicated_type(total, op.scatter_dim), kept)]
    outputs += [(target.replicated_type(normed), op.sharding) for normed in results[1:]]
    dtype = operands.x.dtype
    if op.norm or op.post_norm:
        dtypes = total.dtype, results[-1].dtype
        dtype = soundness.sent_dtype(dtype, op.rounded_to, bool(operands.residual), *dtypes)
    op = dataclasses.replace(
        op, operands=tuple(operands.present()), sent_dtype=dtype, sum_dtype=total.dtype
    )
    node = target.per_rank(graph, origin, op, inputs, outputs)
    node.replicated = [
        i for i, (_, dims) in enumerate(inputs) if i and not target.sharded_dims(dims)
    ]
    node.notes = [Became(origin, op.source)]
    for new in node.outputs:
        if new.shape != total.shape:
            new.sharding = None
    # The norm first, or its steps would be left as users of the new residual.
    for old, new in reversed(list(zip(results, node.outputs, strict=True))):
        if old.users:
            replace(old, conformed(origin, new, old.aval))
    return node
