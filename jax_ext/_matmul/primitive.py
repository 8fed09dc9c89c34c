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
from jax_ext._matmul.choice import takes_logits, why_not_fused
from jax_ext._matmul.encode import Encoding, decode, result_types
from jax_ext._primitive.axes import varying_axes
from jax_ext._primitive.batching import register_batching
from jax_ext._primitive.call import CallParams, Named
from jax_ext._primitive.op import Op
from jax_ext._primitive.sum import add_up
from jax_ext._setup.group import Group
from jax_ext._spec.experts import with_ids
from jax_ext._spec.matmuls import Collectives, StageResult, run_stages, with_shared_sums
from jax_ext._spec.modes import default_modes
from jax_ext._spec.stages import ColumnParallel, Experts, Stage, Summing

_op = Op(
    "matmul_chain",
    result_types,
    sharded={"x", "shards", "ids", "per_row", "groups"},
    scattered={"columns", "scratch"},
)


def run_chain(
    group: Group, x: Array, stages: Sequence[Stage], residual: Array | None
) -> list[StageResult]:
    """Every checked stage's result. Each run of stages that the kernel takes is one call.

    A shared expert's weights make a call of their own, before the stage that adds its sums.
    """
    results: list[StageResult] = []
    rows, dtype, shared_experts = len(x), x.dtype, 0

    def call_of(stage: Stage) -> tuple[bool, int]:
        nonlocal shared_experts
        shared_experts += isinstance(getattr(stage, "shared", None), tuple)
        return not why_not_fused(group, rows, dtype, stage), shared_experts

    for (fused, _), (first, *rest) in itertools.groupby(stages, call_of):
        if isinstance(first, Experts):
            first = with_shared_sums(first, functools.partial(run_chain, group, x, residual=None))
        results += (_fused if fused else _unfused)(group, x, (first, *rest), residual)
        (x, *_), residual = results[-1]
    return results


def _unfused(
    group: Group, x: Array, stages: Sequence[Stage], residual: Array | None
) -> list[StageResult]:
    collectives = Collectives(
        group.size,
        lambda part: add_up(part, group),
        lambda part, epilogue: sum_and_normalise(part, group, group.axes, epilogue, False),
    )
    return run_stages(x, stages, residual, collectives)


def _fused(
    group: Group, x: Array, stages: Sequence[Stage], residual: Array | None
) -> list[StageResult]:
    stages = [
        with_ids(stage) if isinstance(stage, Experts) and not takes_logits(len(x), stage) else stage
        for stage in stages
    ]
    encoding = Encoding(group, len(x), stages)
    adds = any(isinstance(stage, Summing) for stage in stages)
    operands = encoding.operands | {"x": x, "residual": residual if adds else None}
    out = _op(group, operands, note=encoding.stages, **encoding.settings)
    columns, sums, results = iter(out["columns"]), iter(out["sums"]), []
    for stage in stages:
        if isinstance(stage, Summing):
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
        if isinstance(stage, Summing):
            sums += [h.astype(x.dtype), *[h] * (h.dtype != x.dtype), *outputs * bool(stage.norm)]
        else:
            columns += outputs
    ranks = varying_axes(lax.axis_index(static.group.axes))
    others = frozenset().union(*map(varying_axes, jax.tree.leaves(operands))) - ranks
    scratch = [jnp.zeros_like(y) for y in result_types(operands, **static.settings)["scratch"]]
    typed = [(y, others | ranks) for y in columns + scratch] + [(y, others) for y in sums]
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
    if jax.tree.leaves([mapped[name] for name in ("shards", "vectors", "layers", "groups")]) or any(
        sizes.ndim for sizes in operands["groups"]
    ):
        return _each_unfused(static, flat, dims)
    size, rows = len(flat[dims.index(0)]), operands["x"].shape[-2]

    one_turn = [
        jax.ShapeDtypeStruct(x.shape[dim is not None :], x.dtype)
        for x, dim in zip(flat, dims, strict=True)
    ]
    each = jax.tree.leaves(result_types(static.named(one_turn), **static.settings))

    def as_rows(x: Array) -> Array:
        return jnp.broadcast_to(x, (size, rows, x.shape[-1])).reshape(size * rows, x.shape[-1])

    for name in ("x", "residual", "ids", "per_row"):
        operands[name] = jax.tree.map(as_rows, operands[name])
    results = zip(_flat_results(static, operands, run_chain), each, strict=True)
    return [y.reshape(size, *one.shape) for y, one in results]


def _each_unfused(static: CallParams, flat: Sequence[Array], dims: Sequence[Any]) -> Any:
    if not any(static.settings["experts"]):
        return jax.vmap(functools.partial(_flat_unfused, static), tuple(dims))(*flat)
    # JAX can map a ragged_dot only over all of its operands at once.
    return lax.map(
        lambda i: _flat_unfused(
            static, *(x if dim is None else x[i] for x, dim in zip(flat, dims, strict=True))
        ),
        jnp.arange(len(flat[dims.index(0)])),
    )


ad.primitive_jvps[_op.primitive] = _jvp
register_batching(_op.primitive, _batch)
