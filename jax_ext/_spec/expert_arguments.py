"""The stages that have experts, checked.

In a checked `Experts`, `num_experts` is set, and a shared expert's weights have become two stages.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_ext._spec.all_reduce_arguments import flag, like
from jax_ext._spec.stages import ACTIVATIONS, ColumnParallel, Experts, Gated, Ragged, Weight
from jax_ext._spec.values import as_array, as_int32, static_float
from jax_ext._spec.weight_arguments import checked_norm, checked_weight, is_int, k_shape, n_shape

_ACTIVATIONS = (*ACTIVATIONS, "clamped_swiglu")


def checked_experts(name: str, stage: Experts, dtype: Any) -> Experts:
    _require_activation(name, stage)
    gate = None if stage.gate is None else _weight(f"{name}: gate", stage.gate, dtype)
    up, down = _weight(f"{name}: up", stage.up, dtype), _weight(f"{name}: down", stage.down, dtype)
    (held, hidden), (neurons,) = n_shape(down), k_shape(down)
    wanted = held, neurons * (1 + stage.interleaved)
    for role, weight in (("gate", gate), ("up", up)):
        if weight is not None and n_shape(weight) != wanted:
            raise ValueError(
                f"{name}: {role} has {n_shape(weight)[0]} experts of {n_shape(weight)[1]} columns, "
                f"but down needs {wanted[0]} experts of {wanted[1]} columns"
            )
    if not held:
        raise ValueError(f"{name} has no experts")
    count = _num_experts(name, stage, held)
    first = None if stage.first_expert is None else _first_expert(name, stage.first_expert)
    return dataclasses.replace(
        stage,
        gate=gate,
        up=up,
        down=down,
        **_routing(name, stage, count, dtype),
        limit=static_float(f"{name}: limit", stage.limit),
        first_expert=first,
        num_experts=count,
        ranks_per_expert=_ranks_per_expert(name, stage, down),
        shared=None if stage.shared is None else _shared(name, stage, up, hidden, dtype),
        norm=None
        if stage.norm is None
        else checked_norm(f"{name}: the norm", stage.norm, hidden, dtype),
    )


def checked_ragged(name: str, stage: Ragged, dtype: Any) -> Ragged:
    weight = _weight(f"{name}: w", stage.weight, dtype)
    sizes = like("sizes", as_int32("sizes", stage.sizes), n_shape(weight)[:1], jnp.int32)
    return Ragged(weight, sizes, jnp.dtype(dtype if stage.dtype is None else stage.dtype))


def _weight(name: str, given: Any, dtype: Any) -> Weight:
    return checked_weight(name, given, dtype, has_experts=True)


def _require_activation(name: str, stage: Experts) -> None:
    if stage.activation not in _ACTIVATIONS:
        raise ValueError(f"{name} has activation={stage.activation!r}: pass one of {_ACTIVATIONS}")
    if flag("interleaved", stage.interleaved) and stage.gate is not None:
        raise ValueError(f"{name} is interleaved, so up holds the gate too: pass None for gate")
    if stage.activation == "clamped_swiglu" and stage.gate is None and not stage.interleaved:
        raise ValueError(f'{name} has no gate, which "clamped_swiglu" needs')
    if not static_float(f"{name}: limit", stage.limit) > 0:
        raise ValueError(f"{name} has limit={stage.limit}: it must be positive")


def _routing(name: str, stage: Experts, count: int, dtype: Any) -> dict[str, Any]:
    given = [
        role for role in ("ids", "gates", "logits", "top_k") if getattr(stage, role) is not None
    ]
    if given not in (["ids", "gates"], ["logits", "top_k"]):
        raise TypeError(f"{name} has {given}: pass either ids and gates, or logits and top_k")
    if stage.top_k is not None:
        if not is_int(stage.top_k) or not 1 <= stage.top_k <= count:
            raise ValueError(f"{name} has top_k={stage.top_k!r}: pass an int from 1 to {count}")
        logits = as_array(f"{name}: logits", stage.logits)
        logits = like(f"{name}: logits", logits, (*logits.shape[:-1], count), dtype, jnp.float32)
        return {"logits": logits, "top_k": int(stage.top_k)}
    ids = as_int32(f"{name}: ids", stage.ids)
    if not ids.ndim or not ids.shape[-1]:
        raise ValueError(
            f"{name}: ids has shape {ids.shape}: it must be [..., k], with k of at least 1"
        )
    return {"ids": ids, "gates": like(f"{name}: gates", stage.gates, ids.shape, dtype, jnp.float32)}


def _first_expert(name: str, value: Any) -> Array:
    first = as_int32(f"{name}: first_expert", value)
    if first.shape:
        raise ValueError(f"{name}: first_expert has shape {first.shape}: pass a scalar")
    return first


def _num_experts(name: str, stage: Experts, held: int) -> int:
    count, first = stage.num_experts, stage.first_expert
    if first is None and count in (None, held):
        return held
    if first is None or count is None:
        raise ValueError(
            f"{name} holds {held} experts. If those are not all of them, pass both first_expert "
            "and num_experts, which counts the experts of all ranks. Otherwise pass neither."
        )
    if not is_int(count) or not held <= count < 2**31:
        raise ValueError(
            f"{name} has num_experts={count!r}: pass a Python int of at least {held}, the experts "
            "that a rank holds"
        )
    if is_int(first) and not 0 <= first <= count - held:
        raise ValueError(f"{name} holds {held} experts from {first} on, but there are only {count}")
    return int(count)


def _ranks_per_expert(name: str, stage: Experts, down: Weight) -> int | None:
    count = stage.ranks_per_expert
    if count is None and stage.first_expert is not None and down.bias is not None:
        raise ValueError(
            f"{name} has a first_expert and a bias on down, which must count once. Pass "
            "ranks_per_expert, which is 1 if each expert is whole on one rank."
        )
    if count is not None and (not is_int(count) or count < 1):
        raise ValueError(f"{name} has ranks_per_expert={count!r}: pass a positive Python int")
    return count and int(count)


def _shared(name: str, stage: Experts, routed: Weight, hidden: int, dtype: Any) -> Any:
    name = f"{name}: shared"
    if not isinstance(stage.shared, tuple | list):
        sums = as_array(name, stage.shared)
        return like(name, sums, (*sums.shape[:-1], hidden), dtype)
    if len(stage.shared) != 3:
        raise ValueError(f"{name} has {len(stage.shared)} entries: pass (gate, up, down)")
    gate = None if stage.shared[0] is None else checked_weight(name, stage.shared[0], dtype)
    up, down = (checked_weight(name, weight, dtype) for weight in stage.shared[1:])
    shapes = [(*k_shape(w), *n_shape(w)) for w in (gate or up, up, down)]
    if shapes != [(*k_shape(routed), *k_shape(down))] * 2 + [(*k_shape(down), hidden)]:
        raise ValueError(
            f"{name} has matrices of {shapes}: they must be [{k_shape(routed)[0]}, F] twice, and "
            f"[F, {hidden}]"
        )
    if down.bias is not None or stage.activation not in ACTIVATIONS:
        raise ValueError(
            f'{name} cannot have a bias on down, nor "clamped_swiglu". Compute this rank\'s '
            "partial sums of that expert, and pass them in place of its weights."
        )
    return Gated(gate, up, activation=stage.activation), ColumnParallel(
        down, dtype=jnp.dtype(dtype)
    )
