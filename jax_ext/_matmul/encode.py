"""Checked stages as the operands and settings of ffi/core/chain/signature.h."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jax_ext._matmul.choice import shots_of
from jax_ext._matmul.geometry import geometry_of
from jax_ext._primitive.call import Named
from jax_ext._runtime import Chain
from jax_ext._setup.group import Group
from jax_ext._spec.chain_arguments import columns_of
from jax_ext._spec.stages import (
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
from jax_ext._spec.weight_arguments import n_shape

_NAMES = ("sum_bias", "norm_weight", "norm_bias", "post_weight", "norm_layer")
_NAMES_FOR_EXPERTS = ("choices", "logits", "gates", "shared", "grouping")
_ZEROS = (
    "experts",
    "ranks_per_expert",
    "top_k",
    "normalises",
    "layer_norm",
    "eps_bits",
    "weight_offset_bits",
    "limit_bits",
)
_STAGE_DEFAULTS = {"activation": Chain.ACTIVATIONS[None], "matrices": 1, "shots": 1}
_STAGE_DEFAULTS |= dict.fromkeys(_NAMES + _NAMES_FOR_EXPERTS, -1) | dict.fromkeys(_ZEROS, 0)


@dataclass(frozen=True)
class _Ref:
    """The place of an array in one of the call's lists of operands."""

    name: str
    place: int


class Encoding:
    """Attributes:
    stages: the stages with references in place of arrays, from which `decode` rebuilds them.
    """

    def __init__(self, group: Group, rows: int, stages: Sequence[Stage]) -> None:
        self.operands: dict[str, list[Any]] = {
            name: [] for name in ("shards", "vectors", "layers", "ids", "per_row", "groups")
        }
        self._group, self._rows = group, rows
        self._columns: defaultdict[str, list[int]] = defaultdict(list)
        self.stages = tuple(map(self._stage, stages))
        self.settings: dict[str, Any] = {name: tuple(x) for name, x in self._columns.items()}
        self.settings["fp32_result"] = getattr(stages[-1], "dtype", None) == np.float32

    def _add(self, **entries: int) -> None:
        for name, entry in entries.items():
            self._columns[name].append(entry)

    def _ref(self, name: str, array: Any) -> _Ref | None:
        if array is None:
            return None
        arrays = self.operands[name]
        place = next((i for i, each in enumerate(arrays) if each is array), len(arrays))
        arrays[place : place + 1] = [array]
        return _Ref(name, place)

    def _stage(self, stage: Stage) -> Stage:
        has_experts, sums = isinstance(stage, Experts | Ragged), isinstance(stage, RowParallel)
        weights = [self._weight(weight, sums, has_experts) for weight in stage.weights]
        encoded = with_weights(stage, weights)
        if isinstance(encoded, Summing) and encoded.norm is not None:
            encoded = replace(encoded, norm=self._norm(encoded.norm))
        if isinstance(encoded, Experts):
            return self._experts(encoded)
        if isinstance(encoded, RowParallel):
            self._sum(encoded, sum_bias=_place(encoded.weight.bias))
        elif isinstance(encoded, Ragged):
            encoded = replace(encoded, sizes=self._ref("groups", encoded.sizes))
            experts = n_shape(encoded.weight)[0]
            self._add_stage(Chain.COLUMN, experts=experts, grouping=_place(encoded.sizes))
        else:
            is_gated = isinstance(stage, Gated) and stage.gate is not None
            activation = Chain.ACTIVATIONS[getattr(stage, "activation", None)]
            kind = Chain.GATED if is_gated else Chain.COLUMN
            self._add_stage(kind, activation=activation, matrices=len(weights))
        return encoded

    def _add_stage(self, kind: int, **entries: int) -> None:
        self._add(kind=kind, **(_STAGE_DEFAULTS | entries))

    def _sum(self, stage: Summing, **entries: int) -> None:
        norm = stage.norm or Norm(None)
        self._add_stage(
            Chain.ROW,
            shots=shots_of(self._group, self._rows, columns_of(stage)),
            normalises=stage.norm is not None,
            norm_weight=_place(norm.weight),
            norm_bias=_place(norm.norm_bias),
            post_weight=_place(norm.post_weight),
            norm_layer=_place(norm.layer),
            layer_norm=norm.norm == "layer",
            eps_bits=_bits(norm.eps),
            weight_offset_bits=_bits(norm.weight_offset),
            **entries,
        )

    def _experts(self, stage: Experts) -> Experts:
        assert stage.num_experts is not None
        refs = replace(
            stage,
            ids=self._ref("ids", stage.ids),
            gates=self._ref("per_row", stage.gates),
            logits=self._ref("per_row", stage.logits),
            shared=self._ref("per_row", stage.shared),
            first_expert=self._ref("groups", stage.first_expert),
        )
        ungated = Chain.INTERLEAVED if stage.interleaved else Chain.COLUMN
        self._add_stage(
            ungated if stage.gate is None else Chain.GATED,
            activation=Chain.ACTIVATIONS[stage.activation],
            matrices=len(stage.weights) - 1,
            experts=stage.num_experts,
            ranks_per_expert=stage.ranks_per_expert or 0,
            choices=_place(refs.ids),
            logits=_place(refs.logits),
            top_k=stage.top_k or stage.ids.shape[1],
            grouping=_place(refs.first_expert),
            limit_bits=_bits(stage.limit),
        )
        gates, shared = _place(refs.gates), _place(refs.shared)
        self._sum(refs, experts=stage.num_experts, gates=gates, shared=shared)
        return refs

    def _weight(self, weight: Weight, sums: bool, has_experts: bool) -> Weight:
        geometry = geometry_of(weight, has_experts)
        assert not isinstance(geometry, str)
        refs = replace(
            weight,
            array=self._ref("shards", weight.array),
            scale=self._ref("shards", weight.scale),
            bias=self._ref("vectors" if sums else "shards", weight.bias),
            layer=self._ref("layers", weight.layer),
        )
        self._add(
            array=_place(refs.array),
            scale=_place(refs.scale),
            bias=_place(None if sums else refs.bias),
            layer=_place(refs.layer),
            offset=geometry.offset,
        )
        for size, stride in geometry.axes:
            self._add(sizes=size, strides=stride)
        return refs

    def _norm(self, norm: Norm) -> Norm:
        roles = ("weight", "norm_bias", "post_weight")
        vectors: Any = {role: self._ref("vectors", getattr(norm, role)) for role in roles}
        return replace(norm, **vectors, layer=self._ref("layers", norm.layer))


def decode(stages: Sequence[Stage], operands: Named) -> Sequence[Stage]:
    decoded: Sequence[Stage] = jax.tree.map(lambda ref: operands[ref.name][ref.place], stages)
    return decoded


def result_types(operands: Named, **settings: Any) -> Named:
    x, residual, sizes = operands["x"], operands["residual"], settings["sizes"]
    n_axes = zip(sizes[2::5], sizes[3::5], strict=True)
    types: Named = {"columns": [], "scratch": [], "sums": []}

    def add(name: str, rows: int, width: int, dtype: Any = x.dtype) -> None:
        types[name].append(jax.ShapeDtypeStruct((rows, width), dtype))

    for i, kind in enumerate(settings["kind"]):
        axes = list(itertools.islice(n_axes, settings["matrices"][i]))
        widths = [inner * (1 if settings["experts"][i] else outer) for inner, outer in axes]
        if top_k := settings["top_k"][i]:
            choices = x.shape[0] * top_k
            add("scratch", choices, widths[0] // (2 if kind == Chain.INTERLEAVED else 1))
        elif kind == Chain.ROW:
            if settings["experts"][i]:
                add("scratch", types["scratch"][-1].shape[0], widths[0])
            dtypes = [x.dtype]
            dtypes += [np.float32] * (residual is not None and residual.dtype != x.dtype)
            for dtype in dtypes + [x.dtype] * settings["normalises"][i]:
                add("sums", x.shape[0], widths[0], dtype)
        else:
            fp32 = settings["fp32_result"] and i == len(settings["kind"]) - 1
            for width in widths[:1] if kind == Chain.GATED else widths:
                add("columns", x.shape[0], width, np.float32 if fp32 else x.dtype)
    return types


def _place(ref: _Ref | None) -> int:
    return -1 if ref is None else ref.place


def _bits(value: float) -> int:
    return int(np.float32(value).view(np.uint32))
