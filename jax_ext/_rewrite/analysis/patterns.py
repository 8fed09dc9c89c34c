"""Small patterns that several passes look for."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jax_ext._rewrite.ir.graph import Node, Value
from jax_ext._rewrite.ir.sharding import is_ordinary

FLOATS = frozenset(map(jnp.dtype, ["float32", "bfloat16", "float16"]))
PLACEMENTS = frozenset({"sharding_constraint", "reshard", "copy", "Conform", "Constrain"})
RESHAPES = frozenset({"reshape", "squeeze", "broadcast_in_dim"})
SLICES = frozenset({"slice", "dynamic_slice", "split", "unstack", "transpose"})
ELEMENTWISE = frozenset(
    {"add", "add_any", "sub", "mul", "div", "neg", "max", "min", "select_n", "clamp", "tanh"}
    | {"square", "integer_pow", "pow", "sqrt", "rsqrt", "exp", "convert_element_type", "pvary"}
)


def is_float(value: Value) -> bool:
    return value.dtype in FLOATS and is_ordinary(value)


def squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def is_vector(value: Value) -> bool:
    return value.shape[-1:] == (value.size,) and value.size > 1


def is_same(node: Node, axes: Any) -> bool:
    """Whether the node gives its input back, but for placement and rounding among `FLOATS`.

    A value that comes to vary over the workspace's `axes` is about to differ between ranks.
    """
    if node.name == "pvary":
        return not set(node.params["axes"]) & set(axes)
    if node.name not in PLACEMENTS and node.name != "convert_element_type":
        return False
    old, new = node.inputs[0], node.output
    if not (is_float(old) and is_float(new)) or old.shape != new.shape:
        return False
    gained = new.aval.manual_axis_type.varying - old.aval.manual_axis_type.varying
    meshes = {mesh for value in (old, new) if not (mesh := value.aval.sharding.mesh).empty}
    return len(meshes) <= 1 and not gained & set(axes)


def is_reshape(node: Node) -> bool:
    """Whether the node keeps every element, and their order."""
    if node.name not in RESHAPES or len(node.inputs) != 1:
        return False
    if node.name == "reshape" and node.params["dimensions"] is not None:
        return False
    dims = list(node.params.get("broadcast_dimensions", ()))
    return node.inputs[0].size == node.output.size and dims == sorted(dims)


def is_row_sum(node: Node) -> bool:
    """Whether it sums along the last axis, as a norm does."""
    return node.name == "reduce_sum" and len(node.inputs[0].shape) - 1 in node.params["axes"]


def reduced_dims(node: Node) -> list[int]:
    """The dimensions of its first input along which a reduction, a sort or a top-k works."""
    params, keys = node.params, ("axis", "dimension", "reduction_dimension")
    along = params.get("axes", [params[key] for key in keys if key in params] or [-1])
    return [dim % len(node.inputs[0].shape) for dim in along]


def position_in(user: Node, value: Value, axes: Any) -> int | None:
    """Which input of `user` the value becomes, if that is its only use."""
    value = last_copy(value, axes)
    return user.inputs.index(value) if value.only_user is user else None


def aligned_shape(node: Node) -> tuple[int, ...] | None:
    """A broadcast's input shape, with a 1 for each dimension that is new."""
    dims = list(node.params["broadcast_dimensions"])
    sizes = dict(zip(dims, node.inputs[0].shape, strict=True))
    shape = tuple(sizes.get(i, 1) for i in range(len(node.output.shape)))
    return shape if dims == sorted(dims) else None


def widens(node: Node) -> bool:
    return node.output.dtype in (node.inputs[0].dtype, jnp.float32)


def unwidened(value: Value, axes: Any) -> Value:
    """The value before any casts to float32."""
    while (node := value.node) and node.name == "convert_element_type":
        if not (is_same(node, axes) and widens(node)):
            break
        value = node.inputs[0]
    return value


def last_copy(value: Value, axes: Any) -> Value:
    """Follows a value for as long as its one use `is_same`."""
    while (user := value.only_user) and is_same(user, axes):
        value = user.output
    return value


def vector_in(value: Value) -> Value | None:
    """The vector that is every row of `value`, from before any broadcast or cast to float32."""
    found = None
    while is_float(value):
        found, node = value if is_vector(value) else found, value.node
        if node is None:
            break
        if node.name == "broadcast_in_dim":
            shape = aligned_shape(node)
            if not shape or shape[-1] != value.shape[-1]:
                break
        elif not (is_reshape(node) or (is_same(node, ()) and widens(node))):
            break
        if node.inputs[0].shape[-1:] != value.shape[-1:]:
            break
        value = node.inputs[0]
    return found


def with_offset(factor: Value) -> tuple[Value, float]:
    """Takes Gemma's `1 + weight` apart."""
    if (node := factor.node) and node.name == "add":
        for number, other in (node.inputs, node.inputs[::-1]):
            if number.number == 1 and (weight := vector_in(other)):
                return weight, 1.0
    return factor, 0.0
