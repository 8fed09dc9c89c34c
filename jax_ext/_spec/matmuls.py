"""A chain's checked stages in plain JAX, for any way of adding up over the ranks."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ext._spec.all_reduce_arguments import Epilogue
from jax_ext._spec.chain_arguments import Chain, biased, chain, contracted, k_shape, n_shape
from jax_ext._spec.epilogue import add_bias_and_residual, wide
from jax_ext._spec.results import Normed
from jax_ext._spec.stages import ColumnParallel, Gated, RowParallel, Stage, Weight

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


class StageResult(NamedTuple):
    """A stage's outputs, each `[rows, N]`, and the residual after it."""

    outputs: tuple[Array, ...]
    residual: Array | None


class Collectives(NamedTuple):
    all_reduce: Callable[[Array], Array]
    all_reduce_norm: Callable[[Array, Epilogue], Normed]


def run_stages(
    x: Array, stages: Sequence[Stage], residual: Array | None, collectives: Collectives
) -> list[StageResult]:
    results = []
    for stage in stages:
        if isinstance(stage, RowParallel):
            x, residual = _row_parallel(x, stage, residual, collectives)
            outputs: tuple[Array, ...] = (x,)
        elif isinstance(stage, Gated):
            first, *up = (_affine(x, weight, jnp.float32) for weight in stage.weights)
            outputs = (math.prod(up, start=_ACTIVATIONS[stage.activation](first)).astype(x.dtype),)
        else:
            outputs = tuple(_affine(x, weight, stage.dtype) for weight in stage.weights)
        results.append(StageResult(outputs, residual))
        x = outputs[0]
    return results


def shaped(call: Chain, result: StageResult) -> tuple[Any, Array | None]:
    """What `matmul_chain` returns, from its last stage's result."""
    last = call.stages[-1]
    outputs = tuple(
        y.reshape(*call.leading, *(y.shape[1:] if isinstance(last, RowParallel) else n_shape(w)))
        for y, w in zip(result.outputs, last.weights, strict=False)
    )
    h = result.residual
    residual = None if h is None else h.reshape(*call.leading, h.shape[1])
    return outputs if isinstance(last, ColumnParallel) else outputs[0], residual


def unsummed(x: Any, w: Any, bias: Any) -> tuple[Array, Array | None]:
    """A rank's partial sum of a row-parallel matmul, and the bias to add after the all-reduce."""
    checked = chain(x, [RowParallel(biased(w, bias))], None)
    weight = checked.stages[0].weights[0]
    part = _affine(checked.x, weight, checked.x.dtype, with_bias=False)
    return part.reshape(*checked.leading, part.shape[1]), _at_layer(weight.bias, weight.layer)


def _epilogue(stage: RowParallel, residual: Array | None) -> Epilogue:
    norm = stage.norm
    assert norm is not None
    weight, norm_bias, post_weight = (
        _at_layer(each, norm.layer) for each in (norm.weight, norm.norm_bias, norm.post_weight)
    )
    if weight is None:
        weight = jnp.full(math.prod(n_shape(stage.weight)), 1 - norm.weight_offset, jnp.float32)
    bias = _at_layer(stage.weight.bias, stage.weight.layer)
    return Epilogue(
        weight, residual, bias, norm_bias, norm.eps, norm.norm, norm.weight_offset, post_weight
    )


def _row_parallel(
    x: Array, stage: RowParallel, residual: Array | None, collectives: Collectives
) -> tuple[Array, Array]:
    part = _affine(x, stage.weight, x.dtype, with_bias=False)
    if stage.norm is not None:
        return collectives.all_reduce_norm(part, _epilogue(stage, residual))
    bias = _at_layer(stage.weight.bias, stage.weight.layer)
    h = add_bias_and_residual(collectives.all_reduce(part), bias, residual)
    return h.astype(x.dtype), h


def _affine(x: Array, weight: Weight, dtype: Any, *, with_bias: bool = True) -> Array:
    matrix = weight.array
    if weight.layer is not None:
        matrix = _pick(matrix, weight.layer, weight.layer_axis)
    matrix = matrix[tuple(slice(*e) if isinstance(e, tuple) else e for e in weight.index)]
    scale = _at_layer(weight.scale, weight.layer)
    bias = _at_layer(weight.bias, weight.layer) if with_bias else None
    axes = contracted(weight)
    y = jnp.tensordot(
        x.reshape(len(x), *k_shape(weight)),
        matrix.astype(x.dtype),
        (tuple(range(1, 1 + len(axes))), axes),
        preferred_element_type=dtype if scale is None and bias is None else jnp.float32,
    ).reshape(len(x), math.prod(n_shape(weight)))
    y = y if scale is None else y * wide(scale)
    return (y if bias is None else y + wide(bias)).astype(dtype)


def _at_layer(vector: Any, layer: Array | None) -> Any:
    return vector if vector is None or vector.ndim == 1 else _pick(vector, layer, 0)


def _pick(stack: Array, layer: Any, axis: int) -> Array:
    picked: Array = lax.dynamic_index_in_dim(stack, layer, axis, keepdims=False)
    return picked
