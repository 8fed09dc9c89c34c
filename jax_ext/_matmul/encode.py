"""Checked stages as the operands and settings of ffi/core/chain/signature.h."""

import math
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
from jax_ext._spec.chain_arguments import n_shape
from jax_ext._spec.stages import Gated, Norm, RowParallel, Stage, Weight, with_weights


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
        self.operands: dict[str, list[Any]] = {"shards": [], "vectors": [], "layers": []}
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
        sums = isinstance(stage, RowParallel)
        weights = [self._weight(weight, sums) for weight in stage.weights]
        encoded = with_weights(stage, weights)
        kind, shots, norm = Chain.COLUMN, 1, Norm(None)
        if isinstance(encoded, RowParallel):
            hidden = math.prod(n_shape(encoded.weight))
            kind, shots = Chain.ROW, shots_of(self._group, self._rows, hidden)
            if encoded.norm is not None:
                encoded = replace(encoded, norm=(norm := self._norm(encoded.norm)))
        elif isinstance(stage, Gated) and stage.gate is not None:
            kind = Chain.GATED
        self._add(
            kind=kind,
            activation=Chain.ACTIVATIONS[getattr(stage, "activation", None)],
            matrices=len(weights),
            shots=shots,
            normalises=getattr(stage, "norm", None) is not None,
            sum_bias=_place(weights[0].bias if sums else None),
            norm_weight=_place(norm.weight),
            norm_bias=_place(norm.norm_bias),
            post_weight=_place(norm.post_weight),
            norm_layer=_place(norm.layer),
            layer_norm=norm.norm == "layer",
            eps_bits=_bits(norm.eps),
            weight_offset_bits=_bits(norm.weight_offset),
        )
        return encoded

    def _weight(self, weight: Weight, sums: bool) -> Weight:
        geometry = geometry_of(weight)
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
    widths = (inner * outer for inner, outer in zip(sizes[2::5], sizes[3::5], strict=True))
    types: Named = {"columns": [], "sums": []}
    for i, kind in enumerate(settings["kind"]):
        shapes = [(x.shape[0], next(widths)) for _ in range(settings["matrices"][i])]
        if kind == Chain.ROW:
            dtypes = [x.dtype]
            dtypes += [np.float32] * (residual is not None and residual.dtype != x.dtype)
            dtypes += [x.dtype] * settings["normalises"][i]
            types["sums"] += [jax.ShapeDtypeStruct(shapes[0], dtype) for dtype in dtypes]
        else:
            fp32 = settings["fp32_result"] and i == len(settings["kind"]) - 1
            for shape in shapes[:1] if kind == Chain.GATED else shapes:
                types["columns"].append(
                    jax.ShapeDtypeStruct(shape, np.float32 if fp32 else x.dtype)
                )
    return types


def _place(ref: _Ref | None) -> int:
    return -1 if ref is None else ref.place


def _bits(value: float) -> int:
    return int(np.float32(value).view(np.uint32))
