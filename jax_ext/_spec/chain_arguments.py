"""The arguments of `matmul_chain`, checked the same way for every transport."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_ext._spec import all_reduce_arguments
from jax_ext._spec.expert_arguments import checked_experts, checked_ragged
from jax_ext._spec.stages import (
    ACTIVATIONS,
    ColumnParallel,
    Experts,
    Gated,
    Norm,
    Ragged,
    RowParallel,
    Stage,
    Summing,
    Weight,
    with_weights,
)
from jax_ext._spec.unreduced import whole
from jax_ext._spec.values import floats
from jax_ext._spec.weight_arguments import (
    BareWeight,
    checked_norm,
    checked_weight,
    k_shape,
    n_shape,
    view_shape,
)


class Chain(NamedTuple):
    """A checked call. `x` and `residual` have two axes, and `leading` is what their first was."""

    x: Array
    stages: tuple[Stage, ...]
    residual: Array | None
    leading: tuple[int, ...]


def chain(x: Any, stages: Sequence[Stage], residual: Any) -> Chain:
    x = whole("x", floats("x", x))
    if not isinstance(stages, list | tuple) or not stages:
        raise TypeError(f"stages is {stages!r}: pass a list of one or more stages")
    checked = [
        _stage(f"stages[{i}]", stage, x.dtype, last=i == len(stages) - 1, alone=len(stages) == 1)
        for i, stage in enumerate(stages)
    ]
    leading = leading_shape(x, checked[0].weights[0])
    rows, width = math.prod(leading), math.prod(x.shape[len(leading) :])
    x, hidden = x.reshape(rows, width), None
    for i, stage in enumerate(checked):
        if isinstance(stage, Experts):
            checked[i] = _by_rows(f"stages[{i}]", stage, leading)
        for weight in stage.weights[: -1 if isinstance(stage, Experts) else None]:
            if math.prod(k_shape(weight)) != width:
                raise ValueError(
                    f"stages[{i}] contracts axes of shape {k_shape(weight)}, but its input has "
                    f"{width} columns"
                )
        width = columns_of(stage)
        if isinstance(stage, Summing):
            if hidden not in (None, width):
                raise ValueError(
                    f"stages[{i}] has {width} columns, but the residual that the row-parallel "
                    f"stage before it leaves has {hidden}"
                )
            hidden = width
    if residual is not None:
        if hidden is None:
            raise ValueError(
                "residual is given, but no stage is RowParallel or Experts: leave it out"
            )
        residual = all_reduce_arguments.like(
            "residual", residual, (*leading, hidden), x.dtype, jnp.float32
        ).reshape(rows, hidden)
    return Chain(x, tuple(checked), residual, leading)


def columns_of(stage: Stage) -> int:
    """Of a checked stage's first result."""
    if isinstance(stage, Experts | Ragged):
        return n_shape(stage.weights[-1])[1]
    return math.prod(n_shape(stage.weights[0]))


def _by_rows(name: str, stage: Experts, leading: tuple[int, ...]) -> Experts:
    """The stage, with one axis of rows in each array that has x's leading axes."""
    arrays: dict[str, Any] = {}
    for role in ("ids", "gates", "logits", "shared"):
        if isinstance(array := getattr(stage, role), Array):
            if array.shape[:-1] != leading:
                raise ValueError(
                    f"{name}'s {role} has shape {array.shape}: it must have x's leading axes, "
                    f"{leading}, and one more"
                )
            arrays[role] = array.reshape(math.prod(leading), array.shape[-1])
    return dataclasses.replace(stage, **arrays)


def biased(w: Any, bias: Any) -> Any:
    """`w` with the `bias` of `matmul_all_reduce_norm`."""
    if bias is None:
        return w
    if not isinstance(w, Weight):
        return BareWeight(w, bias=bias)
    if w.bias is not None:
        raise ValueError("bias is given, and so is w.bias: pass only one")
    return dataclasses.replace(w, bias=bias)


def weighted_norm(weight: Any, **options: Any) -> Norm:
    """The norm of `matmul_all_reduce_norm`, which needs its weight."""
    if weight is None:
        raise TypeError("weight is None: it must be an array with an entry for each column of w")
    return Norm(weight, **options)


def leading_shape(x: Array, weight: Weight) -> tuple[int, ...]:
    """x ends with the contracted axes, or with one axis for all of them."""
    wanted = k_shape(weight)
    for end in (wanted, (math.prod(wanted),)):
        if x.shape[-len(end) :] == end:
            return x.shape[: -len(end)]
    raise ValueError(
        f"x has shape {x.shape} and w has shape {view_shape(weight)}: they must be [..., K] and "
        f"[K, N], and here K is {wanted}"
    )


def _stage(name: str, stage: Stage, dtype: Any, *, last: bool, alone: bool) -> Stage:
    """A stage that is `alone` may be `matmul_all_reduce`'s, whose caller knows of no stages."""
    if not isinstance(stage, Stage):
        raise TypeError(
            f"{name} is {type(stage)}: pass a RowParallel, Gated, ColumnParallel or Experts"
        )
    if isinstance(stage, Experts):
        return checked_experts(name, stage, dtype)
    if isinstance(stage, Ragged):
        assert last
        return checked_ragged(name, stage, dtype)
    prefix = "" if alone else f"{name}: "
    weights = [checked_weight(f"{prefix}w", each, dtype) for each in stage.weights]
    stage = with_weights(stage, weights)
    if isinstance(stage, RowParallel):
        hidden = math.prod(n_shape(stage.weight))
        if (bias := stage.weight.bias) is not None:
            bias = jnp.broadcast_to(bias, (*bias.shape[:-1], hidden))
        norm = (
            None
            if stage.norm is None
            else checked_norm(f"{prefix}the norm", stage.norm, hidden, dtype)
        )
        return RowParallel(dataclasses.replace(stage.weight, bias=bias), norm=norm)
    if isinstance(stage, Gated):
        if stage.activation not in ACTIVATIONS:
            raise ValueError(
                f"{name} has activation={stage.activation!r}: pass one of {ACTIVATIONS}"
            )
        if len(shapes := {n_shape(weight) for weight in weights}) > 1:
            raise ValueError(f"{name} has a gate and an up of different outputs: {sorted(shapes)}")
        return stage
    assert isinstance(stage, ColumnParallel)
    result = jnp.dtype(dtype if stage.dtype is None else stage.dtype)
    if result not in (dtype, jnp.float32):
        raise TypeError(f"{name} has dtype={result}: pass float32, or leave it out")
    if not weights or (not last and (len(weights) > 1 or result != dtype)):
        raise ValueError(
            f"{name} has {len(weights)} weights and dtype={stage.dtype}. A stage needs a weight, "
            "and only the last may have several, or float32 results."
        )
    return ColumnParallel(*weights, dtype=result)
