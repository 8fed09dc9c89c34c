"""Patterns on rows of logits, which lie along an array's last axis."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._rewrite.analysis.patterns import ELEMENTWISE, PLACEMENTS, is_reshape, squeezed
from jax_ext._rewrite.ir.graph import Node, Value
from jax_ext._rewrite.ir.sharding import is_ordinary

COPIES = PLACEMENTS | {"Unsharded"}
COMPARISONS = frozenset({"lt", "le", "gt", "ge"})
POINTWISE = (ELEMENTWISE | COMPARISONS | {"eq", "ne", "and", "or", "not", "xor", "is_finite"}) | {
    *("log", "log1p", "exp2", "abs", "logistic", "sign", "reduce_precision")
}
REDUCTIONS = frozenset({"reduce_max", "reduce_min", "reduce_sum", "reduce_and", "reduce_or"})


def is_narrow(value: Value) -> bool:
    """Whether it is a scalar, or has one element a row."""
    return value.shape[-1:] in ((), (1,))


def is_copy(node: Node) -> bool:
    """Whether it changes only where its input lies."""
    if node.name not in COPIES or not is_ordinary(node.inputs[0]):
        return False
    return (node.inputs[0].shape, node.inputs[0].dtype) == (node.output.shape, node.output.dtype)


def is_row_constant(value: Value) -> bool:
    if is_narrow(value) or value.number is not None:
        return True
    if (node := value.node) and node.name == "broadcast_in_dim":
        keeps_last = len(value.shape) - 1 in node.params["broadcast_dimensions"]
        return not keeps_last or is_row_constant(node.inputs[0])
    is_cast = node and (is_copy(node) or node.name in ("convert_element_type", "pvary"))
    return bool(node and is_cast and is_row_constant(node.inputs[0]))


def along_rows(node: Node) -> bool:
    """Whether the node reduces, sorts or scans its first input along the last axis alone."""
    params, last = node.params, len(node.inputs[0].shape) - 1
    axes = params.get("axes", params.get("dimensions"))
    if axes is None:
        axes = [params.get("axis", params.get("dimension", last))]
    return last >= 0 and list(axes) in ([last], [-1])


def moves_rows(node: Node) -> bool:
    """Whether the node only selects, repeats or regroups whole rows of its first input."""
    if not node.inputs or not node.outputs or is_narrow(node.inputs[0]):
        return False
    last = len(node.output.shape) - 1
    if node.inputs[0].shape[-1:] != node.output.shape[-1:]:
        return False
    if node.name == "broadcast_in_dim":
        return bool(node.params["broadcast_dimensions"][-1] == last)
    if node.name == "transpose":
        return bool(node.params["permutation"][-1] == last)
    return node.name in ("slice", "dynamic_slice") or is_reshape(node)


def downstream(node: Node) -> Iterator[Node]:
    """The nodes that depend on this one, but not by way of a matmul, which no sampler has."""
    seen, pending = {node}, [node]
    while pending:
        for value in pending.pop().outputs:
            new = [user for user in dict.fromkeys(value.users) if user not in seen]
            new = [user for user in new if "dot" not in user.name and "Matmul" not in user.name]
            seen.update(new)
            pending += new
            yield from new


def is_sampled(node: Node) -> bool:
    """Whether an argmax depends on the node. `jax.random.categorical` ends in one."""
    return any(user.name in ("argmax", "ArgMax") for user in downstream(node))


def index_source(value: Value, size: int) -> tuple[Value, dict[int, int]]:
    """What an array of indices was before JAX's indexing reshaped, cast and wrapped it.

    Also gives, for each of the source's dimensions above 1, the dimension of `value` that it is.
    The wrap adds `size` to negative indices, so the two are equal where the source has none.
    """
    dims = {d: d for d in _long(value.shape)}
    while node := value.node:
        if node.name == "broadcast_in_dim":
            to = node.params["broadcast_dimensions"]
            moved = {d: to[d] for d in _long(node.inputs[0].shape)}
        elif is_reshape(node) and squeezed(node.inputs[0].shape) == squeezed(value.shape):
            moved = dict(zip(_long(node.inputs[0].shape), _long(value.shape), strict=True))
        elif _wraps(node, size) or _keeps_indices(node):
            moved = {d: d for d in dims}
        else:
            break
        dims = {d: dims[to] for d, to in moved.items()}
        value = node.inputs[node.name == "select_n"]
    return value, dims


def _long(shape: tuple[int, ...]) -> list[int]:
    return [d for d, size in enumerate(shape) if size != 1]


def _keeps_indices(node: Node) -> bool:
    if node.name == "convert_element_type":
        dtypes = node.inputs[0].dtype, node.output.dtype
        return all(jnp.issubdtype(d, jnp.integer) and d.itemsize >= 4 for d in dtypes)
    return is_copy(node) or node.name == "pvary"


def _wraps(node: Node, size: int) -> bool:
    if node.name != "select_n" or len(node.inputs) != 3:
        return False
    negative, index, wrapped = node.inputs

    def applies(value: Value, name: str, number: int) -> bool:
        made = value.node
        if not made or made.name != name:
            return False
        return made.inputs[0] is index and made.inputs[1].number == number

    return applies(negative, "lt", 0) and applies(wrapped, "add", size)


def counted_dim(value: Value, size: int) -> int | None:
    """The dimension along which the value is 0, 1, 2 and so on up to `size` - 1, if it is."""
    source, dims = index_source(value, size)
    if not jnp.issubdtype(source.dtype, jnp.integer) or source.dtype.itemsize < 4:
        return None
    if source.node and source.node.name == "iota":
        dim = source.node.params["dimension"]
        return dims.get(dim) if source.shape[dim] == size else None
    if source.constant is None or len(dims) != 1 or source.size != size:
        return None
    with jax.transfer_guard("allow"):
        counts = np.array_equal(np.asarray(source.constant).ravel(), np.arange(size))
    return next(iter(dims.values())) if counts else None


def column_indices(node: Node) -> Value | None:
    """The columns that a gather or a scatter names, if each row has its own and keeps to itself.

    The result has the rows of the operand and then the columns, give or take dimensions of 1.
    """
    if node.name not in ("gather", "scatter"):
        return None
    operand, indices = node.inputs[:2]
    numbers: Any = node.params["dimension_numbers"]
    window, _, indexed, batch, index_batch = numbers
    elements = node.output if node.name == "gather" else node.inputs[2]
    last, rows = len(operand.shape) - 1, _long(operand.shape[:-1])
    if last not in indexed or any(elements.shape[d] != 1 for d in window):
        return None
    parts = [indices]
    if len(indexed) > 1:
        joined = indices.node
        if not joined or joined.name != "concatenate" or not along_rows(joined):
            return None
        parts = joined.inputs
    if len(parts) != len(indexed):
        return None

    # Each row dimension of the operand must follow the same dimension of the indices.
    follows = dict(zip(batch, index_batch, strict=True))
    for dim, part in zip(indexed, parts, strict=True):
        if dim in rows:
            follows[dim] = counted_dim(part, operand.shape[dim])
        elif dim != last and part.number != 0 and not _counts_one(part):
            return None
    if [follows.get(dim) for dim in rows] != _long(indices.shape[:-1])[: len(rows)]:
        return None
    return parts[list(indexed).index(last)]


def _counts_one(value: Value) -> bool:
    source, _ = index_source(value, 1)
    return bool(source.node and source.node.name == "iota" and source.size == 1)


def picked_column(node: Node) -> Value | None:
    """The indices of a gather that takes one element of each row."""
    if node.name != "gather" or is_narrow(node.inputs[0]):
        return None
    columns, rows = column_indices(node), node.inputs[0].size // node.inputs[0].shape[-1]
    return columns if columns and columns.size == node.output.size == rows else None
