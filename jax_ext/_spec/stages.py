"""The stages of `matmul_chain`, as users write them. All are pytrees."""

import dataclasses
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import jax

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")
_STATIC = {"static": True}
Index = tuple[int | tuple[int | None, int | None], ...]
"""For each leading axis, an entry, or the start and stop of a slice."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weight:
    """A weight matrix that is read in place, in whatever layout and type it is stored.

    A bare `[K, N]` array of x's dtype needs no `Weight`.

    Args:
      array: in x's dtype, or in int8, float8_e4m3fn or float32, which are cast to x's dtype at use.
      contract: the axis or axes that are K, counted after `layer` and `index` have been applied.
        The other axes are the output's, in their order.
      layer: a traced or static index into the axis `layer_axis`, for a stack of layers. As in
        `lax.dynamic_index_in_dim`, a negative index counts from the end, and it is then clamped.
      index: static integers and slices that pick a part of the layer, such as `np.s_[:, 0]` for
        the gate in a `[D, 2, F]` array.
      scale: a scalar, or an array of the output axes' shape, that multiplies the float32 sums.
        With `layer`, it may have a leading axis of layers.
      bias: like `scale`, and added after it. In a `RowParallel` stage it is added once, after the
        all-reduce.

    Example:
      jx.Weight(stacked_int8, contract=1, layer=i, scale=stacked_scales)  # [L, N, K] and [L, N]
    """

    array: Any
    _: KW_ONLY
    contract: int | tuple[int, ...] = field(default=0, metadata=_STATIC)
    layer: Any = None
    layer_axis: int = field(default=0, metadata=_STATIC)
    index: Any = field(default=(), metadata=_STATIC)
    scale: Any = None
    bias: Any = None

    def __post_init__(self) -> None:
        """Static fields must be hashable, which lists are not, nor slices before Python 3.12."""
        entries = self.index if isinstance(self.index, tuple) else (self.index,)
        object.__setattr__(self, "index", tuple(map(_hashable, entries)))
        if isinstance(self.contract, list):
            object.__setattr__(self, "contract", tuple(self.contract))


def _hashable(entry: Any) -> Any:
    if not isinstance(entry, slice):
        return entry
    if entry.step not in (None, 1):
        raise ValueError(f"Weight: index has {entry}, and a slice must have a step of 1")
    return entry.start, entry.stop


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Norm:
    """The norm after an all-reduce. Its options are those of `all_reduce_norm`.

    Args:
      weight: `[hidden]`, or None for a norm that multiplies by 1, whatever `weight_offset` is.
      layer: an index as in `Weight`, into the first axis of those arrays that have two axes.
    """

    weight: Any
    _: KW_ONLY
    eps: float = field(default=1e-6, metadata=_STATIC)
    norm: str = field(default="rms", metadata=_STATIC)
    weight_offset: float = field(default=0.0, metadata=_STATIC)
    norm_bias: Any = None
    post_weight: Any = None
    layer: Any = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowParallel:
    """A matmul whose K is split over the ranks, then the all-reduce, the residual add and a norm.

    The stage's result is the normalised rows, or without a norm the new residual.
    """

    weight: Any
    _: KW_ONLY
    norm: Norm | None = None

    @property
    def weights(self) -> tuple[Any, ...]:
        return (self.weight,)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gated:
    """`activation(x @ gate) * (x @ up)`, or if `gate` is None, `activation(x @ up)`.

    Args:
      activation: "silu", "gelu" (the exact one), "gelu_tanh" (`jax.nn.gelu`'s default) or "relu".
    """

    gate: Any
    up: Any
    _: KW_ONLY
    activation: str = field(default="silu", metadata=_STATIC)

    @property
    def weights(self) -> tuple[Any, ...]:
        return (self.up,) if self.gate is None else (self.gate, self.up)


@dataclass(frozen=True, init=False)
class ColumnParallel:
    """Matmuls of one input, such as q, k and v, each with a result of its own.

    Args:
      dtype: float32, for results that are not rounded to x's dtype, such as logits.

    Only a chain's last stage may have several weights, or a `dtype`.
    """

    weights: tuple[Any, ...]
    dtype: Any

    def __init__(self, *weights: Any, dtype: Any = None) -> None:
        object.__setattr__(self, "weights", weights)
        object.__setattr__(self, "dtype", dtype)


jax.tree_util.register_pytree_node(
    ColumnParallel,
    lambda stage: (stage.weights, stage.dtype),
    lambda dtype, weights: ColumnParallel(*weights, dtype=dtype),
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Experts:
    """A mixture of experts, then the all-reduce, the residual add and a norm.

    Each row goes through the MLP of each expert that it chose, and the results are weighted and
    added. A rank holds a slice of every expert's neurons, or some of the experts, or both. The
    stage's result is the normalised rows, or without a norm the new residual.

    Args:
      gate: `[experts, D, F]`, or None for `activation(x @ up)`. In a `Weight`, the experts are the
        first axis that `layer` and `index` leave, and `contract` counts the axes after it.
      up: like `gate`.
      down: `[experts, F, D]`. Its bias counts once, however many ranks share an expert.
      ids: integers `[..., k]`, the experts of each row. -1 adds nothing, and nor does an expert
        that this rank does not hold. Any other id that is out of range makes its row NaN.
      gates: `[..., k]`, the weight of each choice, in x's dtype or float32.
      logits: the router's `[..., num_experts]`, in x's dtype or float32, in the place of those two.
      top_k: with `logits`, how many experts a row chooses. The ids are those of `lax.top_k`, and
        the gates are the softmax of the chosen logits, in float32.
      activation: those of `Gated`, or gpt-oss's "clamped_swiglu".
      limit: where "clamped_swiglu" clamps.
      interleaved: `up` is `[experts, D, 2 * F]` with the gate in its even columns. `gate` is None.
      first_expert: the id of this rank's first expert, traced or static. It needs `num_experts`.
      num_experts: how many experts there are on all ranks together.
      ranks_per_expert: how many ranks hold a slice of each expert, by default all. Each adds that
        share of down's bias, so a stage with such a bias and a `first_expert` needs it.
      shared: a shared expert, as this rank's slice of its neurons, `(gate, up, down)`, or as this
        rank's partial sums `[..., D]`. Either is added up over the ranks.
    """

    gate: Any
    up: Any
    down: Any
    _: KW_ONLY
    ids: Any = None
    gates: Any = None
    logits: Any = None
    top_k: int | None = field(default=None, metadata=_STATIC)
    activation: str = field(default="silu", metadata=_STATIC)
    limit: float = field(default=7.0, metadata=_STATIC)
    interleaved: bool = field(default=False, metadata=_STATIC)
    first_expert: Any = None
    num_experts: int | None = field(default=None, metadata=_STATIC)
    ranks_per_expert: int | None = field(default=None, metadata=_STATIC)
    shared: Any = None
    norm: Norm | None = None

    @property
    def weights(self) -> tuple[Any, ...]:
        return (self.up, self.down) if self.gate is None else (self.gate, self.up, self.down)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ragged:
    """`lax.ragged_dot(x, weight, sizes)`, as a chain's last stage. Only `jx.jit` makes one."""

    weight: Any
    sizes: Any
    dtype: Any = field(default=None, metadata=_STATIC)

    @property
    def weights(self) -> tuple[Any, ...]:
        return (self.weight,)


Summing = RowParallel | Experts
"""The stages that end with an all-reduce."""
Stage = RowParallel | Gated | ColumnParallel | Experts | Ragged


def with_weights(stage: Stage, weights: list[Any]) -> Stage:
    """The same stage, with others in the place of `stage.weights`."""
    if isinstance(stage, ColumnParallel):
        return ColumnParallel(*weights, dtype=stage.dtype)
    if isinstance(stage, RowParallel | Ragged):
        return dataclasses.replace(stage, weight=weights[0])
    gate = None if stage.gate is None else weights[0]
    if isinstance(stage, Experts):
        return dataclasses.replace(stage, gate=gate, up=weights[-2], down=weights[-1])
    return dataclasses.replace(stage, gate=gate, up=weights[-1])


for _class in (Weight, Norm, RowParallel, Gated, ColumnParallel, Experts):
    _class.__module__ = "jax_ext"
