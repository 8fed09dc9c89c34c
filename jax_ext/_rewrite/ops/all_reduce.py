"""The op that adds the ranks' partial sums, with as much of its epilogue as one call can do."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jax_ext._all_reduce import all_reduce, all_reduce_norm, reduce_scatter
from jax_ext._rewrite.analysis.norms import NormConfig
from jax_ext._rewrite.ir.graph import Node, Sharding
from jax_ext._rewrite.ir.op import PerRank
from jax_ext._setup.workspace import Workspace
from jax_ext._spec.unreduced import own_shard

T = TypeVar("T")


class Operands(NamedTuple, Generic[T]):
    """An `AllReduce`'s inputs, under the names of `all_reduce_norm`'s arguments."""

    x: T  # The ranks' partial sums, stacked along a new first axis.
    bias: T | None = None
    post_weight: T | None = None
    residual: T | None = None
    weight: T | None = None
    norm_bias: T | None = None

    def present(self) -> dict[str, T]:
        return {name: x for name, x in self._asdict().items() if x is not None}


@dataclass(frozen=True)
class AllReduce(PerRank):
    """Gives `h = post_norm(sum(x) + bias) + residual`, and with a `norm` also `norm(h)`.

    Each operand but `x` is optional. A bias or a weight is a vector, perhaps with more axes of
    size 1. A norm with no weight has a weight of ones.
    """

    is_kernel = True

    source: str  # What is summed, such as "a matmul".
    sharding: Sharding  # Of the sum, over the mesh's other axes.
    post_norm: NormConfig | None = None
    norm: NormConfig | None = None
    scatter_dim: int | None = None  # Along which `residual` and `h` stay sharded.
    rounded_to: frozenset[Any] = frozenset()  # The dtypes that the program rounds to before `h`.
    has_early_addends: bool = False  # Whether `x` has addends that come before the bias.
    # `put_all_reduce` sets the rest.
    operands: tuple[str, ...] = ("x",)
    sent_dtype: Any = None
    sum_dtype: Any = None  # Of `h`.

    def named(self, inputs: Sequence[T]) -> Operands[T]:
        return Operands(**dict(zip(self.operands, inputs, strict=True)))

    def describe(self) -> str:
        if not self.norm and self.post_norm:
            return "all_reduce_norm, with its post-norm"
        if not self.norm:
            return "all_reduce" if self.scatter_dim is None else "reduce_scatter"
        steps = ["earlier addends"] * self.has_early_addends
        steps += ["bias"] * ("bias" in self.operands) + ["post-norm"] * bool(self.post_norm)
        steps += ["residual"] * ("residual" in self.operands)
        words = f"all_reduce_norm, with its {', '.join(steps)}{' and ' * bool(steps)}{self.norm}"
        return words if self.scatter_dim is None else f"{words}, and scatter_residual"

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        given = self.named(shards)
        x, residual, dim = given.x[0].astype(self.sent_dtype), given.residual, self.scatter_dim
        if not self.norm and not self.post_norm:
            total = all_reduce(x, ws) if dim is None else reduce_scatter(x, ws, axis=dim)
            return [_added(total, _vector(given.bias, x), residual)]
        arguments = self.norm_arguments(given._replace(x=x))
        call: Any = functools.partial(all_reduce_norm, ws=ws, **arguments)
        if not self.norm:
            total = call(x).normed
            return [_added(total if dim is None else own_shard(total, ws._axes, dim), residual)]
        if residual is not None and not residual.dtype == self.sum_dtype == x.dtype:
            residual = residual.astype(jnp.float32)
        if dim is None:
            normed, total = call(x, residual=residual)
            return [total, normed]
        x, residual = jax.tree.map(lambda rows: jnp.moveaxis(rows, dim, 0), (x, residual))
        normed, total = call(x, residual=residual, scatter_residual=True)
        return [jnp.moveaxis(rows, 0, dim) for rows in (total, normed)]

    def norm_arguments(self, given: Operands[Array]) -> dict[str, Any]:
        """Those of `all_reduce_norm` that every row shares. A lone post-norm is its norm."""
        x, config = given.x, self.norm or self.post_norm
        assert config

        def weight(array: Array | None, own: NormConfig) -> Array:
            if (array := _vector(array, x)) is None:
                return jnp.full(x.shape[-1], 1 - config.offset, x.dtype)
            shift = own.offset - config.offset
            return array.astype(jnp.float32) + shift if shift else array

        post_weight = self.post_norm and weight(given.post_weight, self.post_norm)
        return {
            "norm": "layer" if config.variance.centred else "rms",
            "eps": config.variance.eps,
            "weight_offset": config.offset,
            "bias": _vector(given.bias, x),
            "weight": weight(given.weight, config) if self.norm else post_weight,
            "post_weight": post_weight if self.norm else None,
            "norm_bias": _vector(given.norm_bias, x),
        }


def all_reduce_of(node: Node) -> AllReduce:
    assert isinstance(node.op, AllReduce)
    return node.op


def is_plain(node: Node) -> bool:
    """Whether the node is an all-reduce with no epilogue."""
    return isinstance(node.op, AllReduce) and len(node.inputs) == 1 and not node.op.norm


def _vector(array: Array | None, x: Array) -> Array | None:
    if array is None:
        return None
    return array.ravel().astype(x.dtype if array.dtype == x.dtype else jnp.float32)


def _added(total: Array, *terms: Array | None) -> Array:
    for term in terms:
        if term is not None:
            term = jnp.broadcast_to(term, total.shape)
            total = total.astype(jnp.float32) + term.astype(jnp.float32)
    return total
