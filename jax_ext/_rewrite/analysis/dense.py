"""A matmul of an input and stored weights, with its scale and bias, as our kernel could run it."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax

from jax_ext._rewrite.analysis.patterns import unwidened
from jax_ext._rewrite.analysis.routers import only_routes
from jax_ext._rewrite.analysis.views import View, in_source_order, keeps_order, permutation_of
from jax_ext._rewrite.analysis.weights import Channels, Memory, Stored, channels_in
from jax_ext._rewrite.ir.graph import Node, Sharding, Value
from jax_ext._rewrite.ir.sharding import axes_in, is_ordinary, sharding_of, varying
from jax_ext._rewrite.ops.partials import LocalMatmul
from jax_ext._rewrite.target import Target

_FLOAT32 = jnp.dtype(jnp.float32)
_EXACT = frozenset(map(jnp.dtype, ["int8", "float8_e4m3fn"]))  # In either 16-bit type.


class Declined(Exception):
    """Why a matmul is left to XLA."""


@dataclass(frozen=True)
class Rows:
    """The input of a stage that takes the place of `node`."""

    node: Node
    x: Value
    x_sharding: Sharding
    x_contracted: tuple[int, ...]  # In the order in which the weight's lie in memory.

    @property
    def row_dims(self) -> list[int]:
        return [i for i in range(len(self.x.shape)) if i not in self.x_contracted]


@dataclass(frozen=True)
class Dense(Rows):
    """`result` is `x @ weight * scale + bias`. Its `n_dims` are the weight's free dimensions."""

    weight: Stored
    weight_sharding: Sharding  # Of the matmul's operand.
    contracted: tuple[int, ...]
    weight_first: bool
    result: Value
    scale: Channels | None = None  # These two span the weight's free dimensions, or none.
    bias: Channels | None = None

    @property
    def free(self) -> list[int]:
        return [i for i in range(len(self.weight_sharding)) if i not in self.contracted]

    @property
    def n_shape(self) -> tuple[int, ...]:
        return tuple(math.prod(f.length for f in self.weight.view.dims[i]) for i in self.free)

    @property
    def n_dims(self) -> range:
        """Among the dimensions of the matmul's own result."""
        first = 0 if self.weight_first else len(self.row_dims)
        return range(first, first + len(self.free))


def find_dense(target: Target, memory: Memory, node: Node) -> Dense:
    """For a `dot_general` or a `LocalMatmul`."""
    params = vars(node.op) if isinstance(node.op, LocalMatmul) else node.params
    contracted, (batch, _) = params["dimension_numbers"]
    if len(batch):
        raise Declined("it has a batch dimension, as attention's matmuls do")
    if not len(contracted[0]):
        raise Declined("it is an outer product")
    require_plain(node, params["precision"])
    side = int(node.inputs[1].size >= node.inputs[0].size)
    if not (weight := memory.stored(node.inputs[side])):
        side = 1 - side
        weight = memory.stored(node.inputs[side])
    x = unwidened(node.inputs[1 - side], ())
    require_16_bits(node, x.dtype)
    if not weight or len(contracted[side]) == len(node.inputs[side].shape):
        raise Declined("neither operand is a matrix that the program has as an argument")
    require_exact(weight, x.dtype)

    def place(pair: tuple[int, int]) -> list[Any]:
        return [factor.order for factor in weight.view.dims[pair[1]]]

    pairs = sorted(zip(contracted[1 - side], contracted[side], strict=True), key=place)
    sides = node.placement.inputs if node.placement else tuple(map(sharding_of, node.inputs))
    x_dims, dims = (tuple(pair[i] for pair in pairs) for i in (0, 1))
    dense = Dense(
        node, x, sides[1 - side], x_dims, weight, sides[side], dims, not side, node.output
    )
    if not in_source_order(weight.view.factors(dense.free)):
        raise Declined("it permutes the output axes of its weights")
    if weight.scale:
        long = tuple(i for i, n in zip(dense.free, dense.n_shape, strict=True) if n != 1)
        if weight.scale.dims not in ((), long):
            raise Declined("its weights' scale is not one for each output channel")
    return dataclasses.replace(dense, scale=weight.scale)


def ragged_dims(node: Node) -> tuple[int, int, int] | None:
    """The weights' dimensions of experts, K and N, if the node is like `lax.ragged_dot`."""
    if node.name != "ragged_dot_general" or [len(v.shape) for v in node.inputs] != [2, 3, 1]:
        return None
    numbers = node.params["ragged_dot_dimension_numbers"]
    (x_dims, dims), (batch, _) = numbers.dot_dimension_numbers
    is_plain = (*x_dims, *numbers.lhs_ragged_dimensions, *batch) == (1, 0)
    if not is_plain or node.params.get("group_offset") is not None:
        return None
    experts, k = numbers.rhs_group_dimensions[0], dims[0]
    return experts, k, 3 - experts - k


def require_plain(node: Node, precision: Any) -> None:
    if not all(is_ordinary(value) and value.size for value in (*node.inputs, node.output)):
        raise Declined("it has an array that is empty, or typed as reduced or unreduced")
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        raise Declined("it names an algorithm")


def require_16_bits(node: Node, dtype: Any) -> None:
    """For a matmul whose rows have this dtype."""
    if dtype not in (jnp.bfloat16, jnp.float16) or node.output.dtype not in (dtype, _FLOAT32):
        raise Declined(f"it is in {node.output.dtype}, and our kernel takes bfloat16 and float16")


def require_exact(weight: Stored, dtype: Any) -> None:
    """The kernel multiplies the weights as `dtype`, so the program must have done so too."""
    stored = weight.source.dtype
    is_exact = (
        stored in _EXACT or stored == dtype or (stored == _FLOAT32 and dtype in weight.dtypes)
    )
    if stored == _FLOAT32 and dtype == jnp.float16 and weight.scale:
        raise Declined("its weights might not fit float16 until they are scaled")
    if not is_exact or not weight.dtypes <= {stored, dtype, _FLOAT32}:
        raise Declined(f"its weights are {stored}, and our kernel would use them as {dtype}")


def require_column_parallel(target: Target, dense: Dense, check_vma: bool) -> None:
    rows = [dense.x_sharding[i] for i in dense.row_dims]
    along_k = [dense.x_sharding[i] for i in dense.x_contracted]
    along_k += [dense.weight_sharding[i] for i in dense.contracted]
    if axes_in(along_k) or set(axes_in(rows)) & {*target.axes, *axes_in(dense.weight_sharding)}:
        raise Declined("XLA has to move its operands or its result between ranks")
    # The kernel's results are typed as differing between ranks.
    spread = set(axes_in(dense.weight_sharding)) | varying(dense.node.output.aval)
    if set(target.axes) <= spread or (not check_vma and target.is_manual(dense.node.origin)):
        return
    # Two GPUs of different sizes may round a sum differently. Experts can bear that in a router.
    if set(target.axes) & spread or not only_routes(dense.result):
        raise Declined("its weights are not sharded over the workspace's axes")


def _with_rows_first(dense: Dense) -> Dense:
    """Takes in the transpose that follows a weight on the left, as under `vmap`."""
    user, columns = dense.result.only_user, len(dense.free)
    order = (*range(columns, len(dense.result.shape)), *range(columns))
    if dense.weight_first and user and permutation_of(user) == order:
        return dataclasses.replace(dense, weight_first=False, result=user.output)
    return dense


def with_scale_and_bias(dense: Dense) -> Dense:
    """Takes in what multiplies and is added to the result, for each output channel."""
    dense = _with_rows_first(dense)
    value, dtypes = dense.result, (dense.x.dtype, _FLOAT32)
    while (user := value.only_user) and len(user.outputs) == 1:
        if user.output.shape != value.shape or user.output.dtype not in dtypes:
            break
        if user.name in ("mul", "add"):
            role = "scale" if user.name == "mul" else "bias"
            found = _channels_for(dense, user.inputs[user.inputs[0] is value], value.shape)
            if not found or dense.bias or getattr(dense, role):
                break
            dense = dataclasses.replace(dense, **{role: found})  # type: ignore[arg-type]
        elif user.name not in ("convert_element_type", "pvary"):
            break
        value = user.output
        # A cast to float32 that nothing here follows is left to XLA, which fuses it with its user.
        if user.name != "convert_element_type" or value.dtype != _FLOAT32:
            dense = dataclasses.replace(dense, result=value)
    return dense


def _channels_for(dense: Dense, operand: Value, shape: tuple[int, ...]) -> Channels | None:
    found = channels_in(operand, shape)
    long = tuple(i for i, n in zip(dense.n_dims, dense.n_shape, strict=True) if n != 1)
    return found if found and found.dims in ((), long) else None


def parts_of(dense: Dense) -> list[Dense]:
    """One for each slice of the result, if that is only ever sliced along the weight's columns.

    That is how gate and up come from one array.
    """
    value = dense.result
    while (user := value.only_user) and keeps_order(user) and user.output.shape == value.shape:
        if user.output.dtype != value.dtype:
            break
        value = user.output
    users, parts = dict.fromkeys(value.users), []
    if not {u.name for u in users} <= {"slice", "split", "unstack"}:
        return []
    for user in users:
        for result in (result for result in user.outputs if result.users):
            part = View.of(value.shape).after(user, result)
            view: View | None = dense.weight.view
            spans = {dim: range(value.shape[dim]) for dim in dense.n_dims if value.shape[dim] != 1}
            for factor in [*part.factors(), *part.fixed] if part else []:
                if not factor.is_whole and factor.axis not in dense.n_dims:
                    return []
                if not factor.is_whole:
                    dim = dense.free[dense.n_dims.index(factor.axis)]
                    view = view and view.sliced(dim, factor.start, factor.length)
                    spans[factor.axis] = range(factor.start, factor.start + factor.length)
            if not part or not view:
                return []
            weight = dataclasses.replace(dense.weight, view=view)
            scale, bias = (_sliced(each, *spans.values()) for each in (dense.scale, dense.bias))
            parts.append(
                dataclasses.replace(dense, weight=weight, result=result, scale=scale, bias=bias)
            )
    return parts


def _sliced(channels: Channels | None, *part: range) -> Channels | None:
    return dataclasses.replace(channels, part=part) if channels and channels.dims else channels
