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
    is_vector,
    last_copy,
    vector_in,
)
from jax_ext._rewrite.analysis.soundness import is_uniform
from jax_ext._rewrite.ir.graph import Node, Value


@dataclass(frozen=True)
class Epilogue:
    """`end` is `post(steps(sum) + early + bias) + late + residual`, in the program's order.

    Nothing else uses what lies between the sum and `end`.
    """

    end: Value
    steps: tuple[tuple[Node, Value], ...] = ()  # Each with its input that comes from the sum.
    early: tuple[Value, ...] = ()  # Addends for which the kernel has no operand.
    bias: Value | None = None
    post: Norm | None = None
    late: tuple[Value, ...] = ()  # Addends after `post`, such as its own bias.
    residual: Value | None = None
    dtypes: frozenset[Any] = frozenset()  # That the program rounds to after the bias and `post`.

    @property
    def addends(self) -> list[Value]:
        return [value for value in (*self.early, self.bias, *self.late, self.residual) if value]

    def then_add(self, addend: Value, *, is_bias: bool) -> "Epilogue":
        """With one more addend. Those that it would overtake in the kernel become `early`."""
        if is_bias:
            return replace(self, early=tuple(self.addends), bias=addend, residual=None)
        if self.residual and self.post:
            return replace(self, late=(*self.late, self.residual), residual=addend)
        if self.residual:
            return replace(self, early=tuple(self.addends), bias=None, residual=addend)
        return replace(self, residual=addend)


def epilogues(total: Value, axes: Any) -> Iterator[Epilogue]:
    """The ways to go on from a sum, longest first."""
    epilogue = _with_addends(linear_steps(total, axes), axes)
    if all(map(is_vector, epilogue.early)) and not epilogue.residual:
        post = find_norm(epilogue.end, axes, with_bias=False)
        if post and not post.others and post.result.shape == epilogue.end.shape:
            dtypes = epilogue.dtypes | {post.result.dtype}
            normed = replace(epilogue, end=post.result, post=post, dtypes=dtypes)
            if (longer := _with_addends(normed, axes)).residual:
                yield longer
    yield epilogue


def linear_steps(total: Value, axes: Any) -> Epilogue:
    """Only the steps that each rank can take on its partial sum."""
    epilogue = Epilogue(total)
    while user := (value := last_copy(epilogue.end, axes)).only_user:
        if user.name in ("mul", "div") and user.output.shape == value.shape:
            factor = user.inputs[user.inputs[0] is value]
            allowed = is_uniform(factor, axes)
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
        if not is_uniform(addend, axes):
            break
        vector = None if epilogue.post else vector_in(addend)
        # A lone row is a vector too, but only a bias is broadcast.
        if vector and vector.size == value.shape[-1] and vector.shape != value.shape:
            dtypes = frozenset({_narrowest(user.output, axes)})
            epilogue = replace(epilogue.then_add(vector, is_bias=True), dtypes=dtypes)
        else:
            epilogue = epilogue.then_add(addend, is_bias=False)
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


def _narrowest(value: Value, axes: Any) -> Any:
    """The dtype that the program rounds the value to before it does more with it."""
    while value.dtype == jnp.float32 and (user := value.only_user) and is_same(user, axes):
        value = user.output
    return value.dtype
