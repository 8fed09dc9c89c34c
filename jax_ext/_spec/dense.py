"""One matmul by a checked weight, and the activation after it, in plain JAX."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ext._spec.epilogue import wide
from jax_ext._spec.stages import Weight
from jax_ext._spec.weight_arguments import contracted, k_shape, n_shape

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


def activate(activation: str, first: Array, *up: Array) -> Array:
    return math.prod(up, start=_ACTIVATIONS[activation](first))


def viewed(weight: Weight) -> Array:
    """What `layer` and `index` leave of the array."""
    array: Array = weight.array
    if weight.layer is not None:
        array = _pick(array, weight.layer, weight.layer_axis)
    return array[tuple(slice(*e) if isinstance(e, tuple) else e for e in weight.index)]


def affine(x: Array, weight: Weight, dtype: Any, *, with_bias: bool = True) -> Array:
    scale = at_layer(weight.scale, weight.layer)
    bias = at_layer(weight.bias, weight.layer) if with_bias else None
    axes = contracted(weight)
    y = jnp.tensordot(
        x.reshape(len(x), *k_shape(weight)),
        viewed(weight).astype(x.dtype),
        (tuple(range(1, 1 + len(axes))), axes),
        preferred_element_type=dtype if scale is None and bias is None else jnp.float32,
    ).reshape(len(x), math.prod(n_shape(weight)))
    y = y if scale is None else y * wide(scale)
    return (y if bias is None else y + wide(bias)).astype(dtype)


def at_layer(vector: Any, layer: Array | None) -> Any:
    return vector if vector is None or vector.ndim == 1 else _pick(vector, layer, 0)


def _pick(stack: Array, layer: Any, axis: int) -> Array:
    picked: Array = lax.dynamic_index_in_dim(stack, layer, axis, keepdims=False)
    return picked
