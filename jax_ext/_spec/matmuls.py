"""A chain's checked stages in plain JAX, for any way of adding up over the ranks."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_ext._spec.all_reduce_arguments import Epilogue
from jax_ext._spec.chain_arguments import Chain, biased, chain, columns_of
from jax_ext._spec.dense import activate, affine, at_layer
from jax_ext._spec.epilogue import add_bias_and_residual
from jax_ext._spec.experts import mixture, ragged_affine
from jax_ext._spec.results import Normed
from jax_ext._spec.stages import (
    ColumnParallel,
    Experts,
    Gated,
    Ragged,
    RowParallel,
    Stage,
    Summing,
)
from jax_ext._spec.weight_arguments import n_shape


class StageResult(NamedTuple):
    """A stage's outputs, each `[rows, N]`, and the residual after it."""

    outputs: tuple[Array, ...]
    residual: Array | None


class Collectives(NamedTuple):
    ranks: int
    all_reduce: Callable[[Array], Array]
    all_reduce_norm: Callable[[Array, Epilogue], Normed]


def run_stages(
    x: Array, stages: Sequence[Stage], residual: Array | None, collectives: Collectives
) -> list[StageResult]:
    results = []
    for stage in stages:
        if isinstance(stage, Summing):
            x, residual = _summed(x, stage, residual, collectives)
            outputs: tuple[Array, ...] = (x,)
        elif isinstance(stage, Gated):
            sums = [affine(x, weight, jnp.float32) for weight in stage.weights]
            outputs = (activate(stage.activation, *sums).astype(x.dtype),)
        elif isinstance(stage, Ragged):
            outputs = (ragged_affine(x, stage.weight, stage.sizes).astype(stage.dtype),)
        else:
            outputs = tuple(affine(x, weight, stage.dtype) for weight in stage.weights)
        results.append(StageResult(outputs, residual))
        x = outputs[0]
    return results


def shaped(call: Chain, result: StageResult) -> tuple[Any, Array | None]:
    """What `matmul_chain` returns, from its last stage's result."""
    last = call.stages[-1]
    has_heads = isinstance(last, Gated | ColumnParallel)
    outputs = tuple(
        y.reshape(*call.leading, *(n_shape(w) if has_heads else y.shape[1:]))
        for y, w in zip(result.outputs, last.weights, strict=False)
    )
    h = result.residual
    residual = None if h is None else h.reshape(*call.leading, h.shape[1])
    return outputs if isinstance(last, ColumnParallel) else outputs[0], residual


def unsummed(x: Any, w: Any, bias: Any) -> tuple[Array, Array | None]:
    """A rank's partial sum of a row-parallel matmul, and the bias to add after the all-reduce."""
    checked = chain(x, [RowParallel(biased(w, bias))], None)
    weight = checked.stages[0].weights[0]
    part = affine(checked.x, weight, checked.x.dtype, with_bias=False)
    return part.reshape(*checked.leading, part.shape[1]), at_layer(weight.bias, weight.layer)


def _epilogue(stage: Summing, residual: Array | None, bias: Array | None) -> Epilogue:
    norm = stage.norm
    assert norm is not None
    weight, norm_bias, post_weight = (
        at_layer(each, norm.layer) for each in (norm.weight, norm.norm_bias, norm.post_weight)
    )
    if weight is None:
        weight = jnp.full(columns_of(stage), 1 - norm.weight_offset, jnp.float32)
    return Epilogue(
        weight, residual, bias, norm_bias, norm.eps, norm.norm, norm.weight_offset, post_weight
    )


def _summed(
    x: Array, stage: Summing, residual: Array | None, collectives: Collectives
) -> tuple[Array, Array]:
    if isinstance(stage, RowParallel):
        part = affine(x, stage.weight, x.dtype, with_bias=False)
        bias = at_layer(stage.weight.bias, stage.weight.layer)
    else:
        summed = with_shared_sums(stage, lambda mlp: run_stages(x, mlp, None, collectives))
        part, bias = mixture(x, summed, collectives.ranks), None
    if stage.norm is not None:
        return collectives.all_reduce_norm(part, _epilogue(stage, residual, bias))
    h = add_bias_and_residual(collectives.all_reduce(part), bias, residual)
    return h.astype(x.dtype), h


def with_shared_sums(
    stage: Experts, run: Callable[[Sequence[Stage]], Sequence[StageResult]]
) -> Experts:
    """The stage, with partial sums in the place of a shared expert's stages."""
    if not isinstance(stage.shared, tuple):
        return stage
    return dataclasses.replace(stage, shared=run(stage.shared)[-1].outputs[0])
