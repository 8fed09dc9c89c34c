"""Finds what lies between a sum and a norm: linear steps, a bias, a post-norm and a residual."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp

from jax_ext._rewrite.analysis.norms import Norm, find_norm
from jax_ext._rewrite.analysis.patterns import (
    is_float,
    is_reshape,
    is_row_sum,
    is_same,
    last_copy,
    vector_in,
)
from jax_ext._rewrite.ir.graph import Node, Value


@dataclass(frozen=True)
class Epilogue:
    """`end` is `post(steps(sum) + biases) + residuals`, and nothing else uses what is between."""

    end: Value
    steps: tuple[tuple[Node, Value], ...] = ()  # Each with its input that comes from the sum.
    biases: tuple[Value, ...] = ()
    post: Norm | None = None
    residuals: tuple[Value, ...] = ()
    dtypes: frozenset[Any] = frozenset()  # Of what the biases and the post-norm give.


def epilogues(total: Value, axes: Any, *, may_scale: bool = True) -> Iterator[Epilogue]:
    """The ways to go on from a sum, longest first.

    Without `may_scale` a factor must be a constant: any other might differ between ranks.
    """
    epilogue = _with_addends(linear_steps(total, axes, may_scale=may_scale), axes)
    if not epilogue.residuals:
        post = find_norm(epilogue.end, axes, with_bias=False)
        if post and not post.others and post.result.shape == epilogue.end.shape:
            dtypes = epilogue.dtypes | {post.result.dtype}
            longer = _with_addends(
                replace(epilogue, end=post.result, post=post, dtypes=dtypes), axes
            )
            if longer.residuals:
                yield longer
    yield epilogue


def linear_steps(total: Value, axes: Any, *, may_scale: bool) -> Epilogue:
    """Only the steps that each rank can take on its partial sum."""
    epilogue = Epilogue(total)
    while user := (value := last_copy(epilogue.end, axes)).only_user:
        if user.name in ("mul", "div") and user.output.shape == value.shape:
            factor = user.inputs[user.inputs[0] is value]
            allowed = may_scale or factor.number is not None
            if not allowed or (user.name == "div" and factor is user.inputs[0]):
                break
        elif is_row_sum(user) or not (user.name in ("reduce_sum", "transpose") or is_reshape(user)):
            break
        if not all(map(is_float, [*user.inputs, user.output])):
            break
        epilogue = Epilogue(user.output, (*epilogue.steps, (user, value)))
    return epilogue


def _with_addends(epilogue: Epilogue, axes: Any) -> Epilogue:
    while user := (value := last_copy(epilogue.end, axes)).only_user:
        if user.name not in ("add", "add_any") or user.output.shape != value.shape:
            break
        addend = user.inputs[user.inputs[0] is value]
        if not (is_float(addend) and is_float(user.output) and value.shape):
            break
        vector = None if epilogue.post else vector_in(addend)
        # A lone row is a vector too, but only a bias is broadcast.
        if vector and vector.size == value.shape[-1] and vector.shape != value.shape:
            epilogue = replace(
                epilogue, biases=(*epilogue.biases, vector), dtypes=epilogue.dtypes | {value.dtype}
            )
        else:
            epilogue = replace(epilogue, residuals=(*epilogue.residuals, addend))
        epilogue = replace(epilogue, end=user.output)
    # A sum in float32 that is only ever used in a narrower type can be taken in that type.
    while (
        (user := epilogue.end.only_user)
        and is_same(user, axes)
        and epilogue.end.dtype == jnp.float32
    ):
        if last_copy(epilogue.end, axes).dtype == jnp.float32:
            break
        epilogue = replace(epilogue, end=user.output)
    return epilogue
