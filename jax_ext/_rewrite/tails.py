"""Finds what lies between a sum and a norm: linear steps, a bias, a post-norm and a residual."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp

from jax_ext._rewrite.graph import Node, Value
from jax_ext._rewrite.norms import Norm, find_norm
from jax_ext._rewrite.patterns import (
    is_float,
    is_reshape,
    is_row_sum,
    is_same,
    last_copy,
    vector_in,
)


@dataclass(frozen=True)
class Tail:
    """`end` is `post(steps(sum) + biases) + residuals`, and nothing else uses what is between."""

    end: Value
    steps: tuple[tuple[Node, Value], ...] = ()  # Each with its input that comes from the sum.
    biases: tuple[Value, ...] = ()
    post: Norm | None = None
    residuals: tuple[Value, ...] = ()
    dtypes: frozenset[Any] = frozenset()  # Of what the biases and the post-norm give.


def tails(total: Value, axes: Any, *, may_scale: bool = True) -> Iterator[Tail]:
    """The ways to go on from a sum, longest first.

    Without `may_scale` a factor must be a constant: any other might differ between ranks.
    """
    tail = _with_addends(linear_tail(total, axes, may_scale=may_scale), axes)
    if not tail.residuals:
        post = find_norm(tail.end, axes, with_bias=False)
        if post and not post.others and post.result.shape == tail.end.shape:
            dtypes = tail.dtypes | {post.result.dtype}
            longer = _with_addends(replace(tail, end=post.result, post=post, dtypes=dtypes), axes)
            if longer.residuals:
                yield longer
    yield tail


def linear_tail(total: Value, axes: Any, *, may_scale: bool) -> Tail:
    """Only the steps that each rank can take on its own part."""
    tail = Tail(total)
    while user := (value := last_copy(tail.end, axes)).only_user:
        if user.name in ("mul", "div") and user.output.shape == value.shape:
            factor = user.inputs[user.inputs[0] is value]
            allowed = may_scale or factor.number is not None
            if not allowed or (user.name == "div" and factor is user.inputs[0]):
                break
        elif is_row_sum(user) or not (user.name in ("reduce_sum", "transpose") or is_reshape(user)):
            break
        if not all(map(is_float, [*user.inputs, user.output])):
            break
        tail = Tail(user.output, (*tail.steps, (user, value)))
    return tail


def _with_addends(tail: Tail, axes: Any) -> Tail:
    while user := (value := last_copy(tail.end, axes)).only_user:
        if user.name not in ("add", "add_any") or user.output.shape != value.shape:
            break
        addend = user.inputs[user.inputs[0] is value]
        if not (is_float(addend) and is_float(user.output) and value.shape):
            break
        vector = None if tail.post else vector_in(addend)
        # A lone row is a vector too, but only a bias is broadcast.
        if vector and vector.size == value.shape[-1] and vector.shape != value.shape:
            tail = replace(tail, biases=(*tail.biases, vector), dtypes=tail.dtypes | {value.dtype})
        else:
            tail = replace(tail, residuals=(*tail.residuals, addend))
        tail = replace(tail, end=user.output)
    # A sum in float32 that is only ever used in a narrower type can be taken in that type.
    while (user := tail.end.only_user) and is_same(user, axes) and tail.end.dtype == jnp.float32:
        if last_copy(tail.end, axes).dtype == jnp.float32:
            break
        tail = replace(tail, end=user.output)
    return tail
