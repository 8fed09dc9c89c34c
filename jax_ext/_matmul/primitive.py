"""The chain's primitive and its rules. Runs of stages that the kernel cannot take go to XLA."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from jax_ext._all_reduce.norm import sum_and_normalise
from jax_ext._matmul.choice import why_not_fused
from jax_ext._matmul.encode import Encoding, decode, result_types
from jax_ext._primitive.axes import varying_axes
from jax_ext._primitive.batching import register_batching
from jax_ext._primitive.call import CallParams, Named
from jax_ext._primitive.op import Op
from jax_ext._primitive.sum import add_up
from jax_ext._setup.group import Group
from jax_ext._spec.matmuls import Collectives, StageResult, run_stages
from jax_ext._spec.modes import default_modes
from jax_ext._spec.stages import ColumnParallel, RowParallel, Stage

_op = Op("matmul_chain", result_types, sharded={"x", "shards"}, scattered={"columns"})


def run_chain(
    group: Group, x: Array, stages: Sequence[Stage], residual: Array | None
) -> list[StageResult]:
    """Every checked stage's result. Each run of stages that the kernel takes is one call."""
    results: list[StageResult] = []
    rows, dtype = len(x), x.dtype
    for fused, run in itertools.groupby(stages, lambda s: not why_not_fused(group, rows, dtype, s)):
        results += (_fused if fused else _unfused)(group, x, tuple(run), residual)
        (x, *_), residual = results[-1]
    return results


def _unfused(
    group: Group, x: Array, stages: Sequence[Stage], residual: Array | None
) -> list[StageResult]:
    collectives = Collectives(
        lambda part: add_up(part, group),
        lambda part, epilogue: sum_and_normalise(part, group, group.axes, epilogue, False),
    )
    return run_stages(x, stages, residual, collectives)


def _fused(
    group: Group, x: Array, stages: Sequence[Stage], residual: Array | None
) -> list[StageResult]:
    encoding = Encoding(group, len(x), stages)
    adds = any(isinstance(stage, RowParallel) for stage in stages)
    operands = encoding.operands | {"x": x, "residual": residual if adds else None}
    out = _op(group, operands, note=encoding.stages, **encoding.settings)
    columns, sums, results = iter(out["columns"]), iter(out["sums"]), []
    for stage in stages:
        if isinstance(stage, RowParallel):
            total = next(sums)
            residual = total if residual is None or residual.dtype == x.dtype else next(sums)
            outputs: tuple[Array, ...] = (total if stage.norm is None else next(sums),)
        else:
            count = len(stage.weights) if isinstance(stage, ColumnParallel) else 1
            outputs = tuple(itertools.islice(columns, count))
        results.append(StageResult(outputs, residual))
    return results


def _flat_results(static: CallParams, operands: Named, run: Any) -> list[Array]:
    """The primitive's results, with their types, as `run` computes them."""
    assert static.group is not None
    x, stages = operands["x"], decode(cast(Sequence[Stage], static.note), operands)
    columns, sums = [], []
    results = run(static.group, x, stages, operands["residual"])
    for stage, (outputs, h) in zip(stages, results, strict=True):
        if isinstance(stage, RowParallel):
            sums += [h.astype(x.dtype), *[h] * (h.dtype != x.dtype), *outputs * bool(stage.norm)]
        else:
            columns += outputs
    ranks = varying_axes(lax.axis_index(static.group.axes))
    others = frozenset().union(*map(varying_axes, jax.tree.leaves(operands))) - ranks
    typed = [(y, others | ranks) for y in columns] + [(y, others) for y in sums]
    return [lax.pcast(y, tuple(axes - varying_axes(y)), to="varying") for y, axes in typed]


def _flat_unfused(static: CallParams, *flat: Array) -> list[Array]:
    return _flat_results(static, static.named(flat), _unfused)


@default_modes()
def _jvp(flat: Sequence[Array], tangents: Sequence[Any], *, static: CallParams) -> Any:
    """What is differentiated is XLA's matmuls, with our all-reduces between them."""
    moving = {i: x for i, x in enumerate(flat) if type(tangents[i]) is not ad.Zero}

    def at(points: dict[int, Array]) -> list[Array]:
        return _flat_unfused(static, *(points.get(i, x) for i, x in enumerate(flat)))

    return jax.jvp(at, (moving,), ({i: tangents[i] for i in moving},))


def _batch(flat: Sequence[Array], dims: Sequence[Any], *, static: CallParams) -> Any:
    """The mapped axis becomes more rows, if all of them have the same weights."""
    operands, mapped = static.named(flat), static.named(dims)
    if jax.tree.leaves([mapped[name] for name in ("shards", "vectors", "layers")]):
        return jax.vmap(functools.partial(_flat_unfused, static), tuple(dims))(*flat)
    size, rows = len(flat[dims.index(0)]), operands["x"].shape[-2]
    for name in ("x", "residual"):
        if (x := operands[name]) is not None:
            width = x.shape[-1]
            operands[name] = jnp.broadcast_to(x, (size, rows, width)).reshape(size * rows, width)
    return [y.reshape(size, rows, y.shape[1]) for y in _flat_results(static, operands, run_chain)]


ad.primitive_jvps[_op.primitive] = _jvp
register_batching(_op.primitive, _batch)
