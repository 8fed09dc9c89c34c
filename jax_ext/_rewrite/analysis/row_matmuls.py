"""The matmul whose results an all-reduce adds up, and what lies between the two."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp

from jax_ext._rewrite.analysis import soundness
from jax_ext._rewrite.analysis.dense import Declined, Dense, find_dense
from jax_ext._rewrite.analysis.patterns import squeezed
from jax_ext._rewrite.analysis.views import View, keeps_order, permutation_of
from jax_ext._rewrite.analysis.weights import Memory, channels_in
from jax_ext._rewrite.ir.graph import Node, Value
from jax_ext._rewrite.ir.sharding import axes_in
from jax_ext._rewrite.ops.all_reduce import AllReduce
from jax_ext._rewrite.ops.partials import PsumOperand, Scale
from jax_ext._rewrite.target import Target


class Path(NamedTuple):
    matmul: Node
    steps: list[Node]  # From the matmul on. Each is the only user of the one before it.


def path_to(partials: Value) -> Path | None:
    steps: list[Node] = []
    value = partials
    while (node := value.node) and value.only_user:
        if node.name in ("LocalMatmul", "dot_general"):
            return Path(node, steps[::-1])
        is_scale = node.name == "mul" or node.op == Scale(False, node.output.dtype)
        if not (is_scale or keeps_order(node) or permutation_of(node) is not None):
            break
        if isinstance(node.op, PsumOperand) and node.op.spare_axes:
            break
        steps.append(node)
        value = node.inputs[0]
        if node.name == "mul" and channels_in(value, node.output.shape):
            value = node.inputs[1]
    return None


def is_summed(matmul: Node) -> bool:
    """Whether the matmul's result becomes the ranks' partial sums."""
    value = matmul.output
    while (user := value.only_user) and not isinstance(user.op, PsumOperand):
        if not (user.name in ("mul", "transpose") or keeps_order(user)):
            return False
        value = user.output
    return bool(user and (path := path_to(user.output)) and path.matmul is matmul)


def find_row_parallel(target: Target, memory: Memory, op: AllReduce, path: Path) -> Dense:
    """The matmul with its scale, if our kernel can send its results as the partial sums."""
    dense = find_dense(target, memory, path.matmul)
    dtype, value = dense.x.dtype, path.matmul.output
    ranks = len(value.shape) - len(dense.row_dims) - len(dense.free)  # An axis of them, or none.
    if path.matmul.output.dtype != dtype:
        raise Declined("its partial sums are float32")
    if axes_in(dense.weight_sharding[i] for i in dense.free) or op.scatter_dim is not None:
        raise Declined("its result is sharded")
    if not ranks and axes_in([*dense.x_sharding, *dense.weight_sharding]):
        raise Declined("XLA shards it over other axes")

    def kind(axis: int) -> int:
        return 0 if axis < ranks else 2 if axis - ranks in dense.n_dims else 1

    view: View | None = View.of(value.shape)
    for step in path.steps:
        assert view
        if step.name in ("mul", "Scale"):
            skipped = int(step.name == "Scale")  # Its factor has no axis of ranks.
            found = channels_in(step.inputs[step.inputs[0] is value], value.shape[skipped:])
            columns = [f for f in view.factors() if kind(f.axis) == 2]
            spanned = found and view.factors(dim + skipped for dim in found.dims)
            if (
                dense.scale
                or not found
                or spanned not in ([], sorted(columns, key=lambda f: f.order))
                or (found.dims and squeezed(found.value.shape) != squeezed(dense.n_shape))
            ):
                raise Declined("it has a scale that is not one for each output channel")
            if skipped and dtype == jnp.float16:
                raise Declined("its scaled partial sums might overflow float16")
            dense = dataclasses.replace(dense, scale=found)
        elif not (view := view.after(step, step.output)):
            raise Declined("its result is rearranged before the sum")
        value = step.output
        if value.dtype not in (dtype, soundness.FLOAT32):
            raise Declined(f"its partial sums are cast to {value.dtype}")
    assert view
    factors = view.factors()
    in_order = factors == sorted(factors, key=lambda f: (kind(f.axis), f.order))
    if not in_order or {kind(f.axis) for f in view.dims[-1]} != {2}:
        raise Declined("its result is rearranged before the sum")
    if sum(kind(f.axis) == 2 for f in factors) != len(view.dims[-1]):
        raise Declined("its norm is over a part of its columns")
    return dense


def sends_16_bits(op: AllReduce, path: Path, normed: Value | None, dtype: object) -> bool:
    """Whether the program rounds wherever the kernel's all-reduce does.

    A scale is applied to the float32 sums before they are rounded, where the program rounds them
    first. So the kernel has the program's roundings, or fewer.
    """
    widened = [s for s in path.steps if isinstance(s.op, PsumOperand) and s.output.dtype != dtype]
    if widened or (op.post_norm and not op.norm):
        return False
    if not normed:
        return op.operands == ("x",) and op.sum_dtype == dtype
    has_residual = "residual" in op.operands
    sent = soundness.sent_dtype(dtype, op.rounded_to, has_residual, op.sum_dtype, normed.dtype)
    return bool(sent == dtype)
