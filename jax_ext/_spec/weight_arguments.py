"""The weights and the norm of a chain's stage, checked.

A checked weight is a `Weight` whose `contract` is a tuple, whose `index` has an entry for each
axis, and whose `layer` is an int32 array. A scale or a bias is then `[1]`, `[N]`, or with a leading
axis of layers. An axis of experts has become the first of N's axes, which `contract` counts too.
"""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_ext._spec import all_reduce_arguments
from jax_ext._spec.stages import Index, Norm, Weight
from jax_ext._spec.unreduced import whole
from jax_ext._spec.values import as_array, as_int32

_CAST_AT_USE = (jnp.int8, jnp.float8_e4m3fn, jnp.float32)


class BareWeight(Weight):
    """An array that the user did not wrap, and which is held to the rules for those."""


def view_shape(weight: Weight) -> tuple[int, ...]:
    """The shape that `layer` and `index` leave of a checked weight."""
    return tuple(entry[1] - entry[0] for entry in weight.index if isinstance(entry, tuple))


def k_shape(weight: Weight) -> tuple[int, ...]:
    return tuple(view_shape(weight)[axis] for axis in contracted(weight))


def n_shape(weight: Weight) -> tuple[int, ...]:
    return tuple(n for axis, n in enumerate(view_shape(weight)) if axis not in contracted(weight))


def contracted(weight: Weight) -> tuple[int, ...]:
    return weight.contract if isinstance(weight.contract, tuple) else (weight.contract,)


def checked_weight(name: str, given: Any, dtype: Any, *, has_experts: bool = False) -> Weight:
    weight = given if isinstance(given, Weight) else Weight(given)
    bare = type(given) is not Weight
    array = whole(name, as_array(name, weight.array))
    if array.dtype != dtype and (bare or array.dtype not in _CAST_AT_USE):
        raise TypeError(
            f"{name} has dtype {array.dtype}: cast it to {dtype}, which x has. In a jx.Weight it "
            "may also be int8, float8_e4m3fn or float32."
        )
    if bare and not has_experts and array.ndim != 2:
        raise ValueError(
            f"{name} has shape {array.shape}: x and w must be [..., K] and [K, N], unless a "
            "jx.Weight describes w"
        )
    shape, layer, layer_axis, layers = list(array.shape), None, 0, None
    if weight.layer is not None:
        layer_axis = _axis(f"{name}'s layer_axis", weight.layer_axis, len(shape))
        layers = shape.pop(layer_axis)
        layer = _layer(f"{name}'s layer", weight.layer, layers)
    index = _index(name, weight.index, shape)
    ndim = sum(isinstance(entry, tuple) for entry in index) - has_experts
    if has_experts and ndim != 2:
        raise ValueError(
            f"{name} has shape {array.shape}: it must be [experts, K, N], or a jx.Weight whose "
            "layer and index leave the experts and two more axes"
        )
    contract = tuple(_axis(f"{name}'s contract", axis, ndim) for axis in contracted(weight))
    if not 0 < len(set(contract)) == len(contract) < ndim:
        raise ValueError(
            f"{name} has contract={weight.contract}: name one or more of its {ndim} axes, each "
            "once, and leave one for the output"
        )
    contract = tuple(axis + has_experts for axis in contract)
    view = Weight(array, contract=contract, layer=layer, layer_axis=layer_axis, index=index)
    scale, bias = (
        _channels(f"{name}'s {role}", getattr(weight, role), n_shape(view), layers, dtype)
        for role in ("scale", "bias")
    )
    return dataclasses.replace(view, scale=scale, bias=bias)


def is_int(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _axis(name: str, axis: Any, ndim: int) -> int:
    if not is_int(axis):
        raise TypeError(f"{name} has {axis!r}: pass a Python int")
    if not -ndim <= axis < ndim:
        raise ValueError(f"{name} has {axis}, but there are only {ndim} axes")
    return int(axis) % ndim


def _layer(name: str, value: Any, layers: int) -> Array:
    if is_int(value):
        if not -layers <= value < layers:
            raise ValueError(f"{name} is {value}, but the stack has {layers} layers")
        return jnp.asarray(value % layers, jnp.int32)
    # The same array comes back, so that weights which share an index share one operand.
    is_int32 = isinstance(value, Array) and value.dtype == jnp.int32
    index: Array = whole(name, value) if is_int32 else as_int32(name, value)
    if index.shape or not layers:
        raise ValueError(f"{name} has shape {index.shape}: pass a scalar, for a stack with layers")
    return index


def _index(name: str, entries: Sequence[Any], shape: Sequence[int]) -> Index:
    if len(entries) > len(shape):
        raise ValueError(f"{name}'s index has {len(entries)} entries, for {len(shape)} axes")
    index: list[int | tuple[int, int]] = []
    for entry, size in zip([*entries, *[(None, None)] * len(shape)], shape, strict=False):
        if isinstance(entry, tuple):
            start, stop, _ = slice(*entry).indices(size)
            index.append((start, max(start, stop)))
        elif not is_int(entry):
            raise TypeError(f"{name}'s index has {entry!r}: pass Python ints and slices")
        elif not -size <= entry < size:
            raise ValueError(f"{name}'s index has {entry}, for an axis of {size}")
        else:
            index.append(int(entry) % size)
    return tuple(index)


def _channels(
    name: str, value: Any, shape: tuple[int, ...], layers: int | None, dtype: Any
) -> Array | None:
    if value is None:
        return None
    array = whole(
        name, as_array(name, value, jnp.float32 if isinstance(value, int | float) else None)
    )
    if array.dtype not in (dtype, jnp.float32):
        raise TypeError(f"{name} has dtype {array.dtype}: cast it to {dtype} or float32")
    if array.shape in ((), shape):
        return array.reshape(array.size)
    if array.shape == (layers, *shape):
        return array.reshape(layers, math.prod(shape))
    stacked = "" if layers is None else f", or {(layers, *shape)}"
    raise ValueError(f"{name} has shape {array.shape}: it must be a scalar, or {shape}{stacked}")


def checked_norm(name: str, norm: Norm, hidden: int, dtype: Any) -> Norm:
    if not isinstance(norm, Norm):
        raise TypeError(f"{name} is {type(norm)}: pass a jx.Norm")
    eps, offset = all_reduce_arguments.norm_settings(norm.eps, norm.norm, norm.weight_offset)
    given = {role: getattr(norm, role) for role in ("weight", "norm_bias", "post_weight")}
    stacks = [jnp.shape(x)[0] for x in given.values() if x is not None and jnp.ndim(x) == 2]
    stacked = bool(stacks) and norm.layer is not None

    def vector(role: str, value: Any) -> Array:
        layers = stacks[:1] if stacked and jnp.ndim(value) == 2 else []
        return all_reduce_arguments.like(
            f"{name}'s {role}", value, (*layers, hidden), dtype, jnp.float32
        )

    arrays = {role: None if x is None else vector(role, x) for role, x in given.items()}
    layer = _layer(f"{name}'s layer", norm.layer, stacks[0]) if stacked else None
    return Norm(**arrays, eps=eps, norm=norm.norm, weight_offset=offset, layer=layer)
