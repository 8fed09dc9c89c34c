"""The primitives of the fused all-reduces, and their rules."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from jax_ext._all_gather import gather_rows
from jax_ext._all_reduce.remat import saveable
from jax_ext._all_reduce.scatter import sum_own_rows
from jax_ext._primitive.axes import varying_axes
from jax_ext._primitive.batching import register_batching
from jax_ext._primitive.call import CallParams, Named
from jax_ext._primitive.op import Op
from jax_ext._primitive.shots import require_row_fits, shots_for
from jax_ext._primitive.sum import add_up
from jax_ext._setup.group import Group
from jax_ext._spec.all_reduce_arguments import FORMATS, Epilogue
from jax_ext._spec.epilogue import accumulate, normalise
from jax_ext._spec.modes import default_modes

# Operands that all rows share, until vmap gives each row its own.
_PARAMETERS = ("weight", "bias", "norm_bias", "post_weight", "scale")


def _shape(operands: Named) -> tuple[int, ...]:
    """Of the rows that are summed."""
    x = operands["x"]
    return (*operands["rows" if "rows" in operands else "x"].shape[:-1], x.shape[-1])


def results(operands: Named, *, ranks: int = 1, **settings: Any) -> Named:
    """The residual's rows are sharded over `ranks`."""
    *rows, hidden = shape = _shape(operands)
    own = (shape[0] // ranks, *shape[1:])
    # With a float32 residual, "sum" is only where the kernel keeps a row between its passes.
    wide = operands["residual"] is not None and operands["residual"].dtype != operands["x"].dtype
    sums = {"sum": own, "wide_sum": own if wide else None}
    if "format" not in settings:
        return sums | {"normed": shape}
    kind = FORMATS[settings["format"]]
    return sums | {
        "normed": shape if settings["keep_normed"] else None,
        "values": jax.ShapeDtypeStruct(shape, kind.values),
        "scales": jax.ShapeDtypeStruct((*rows, hidden // settings["group_size"]), kind.scales),
    }


NORM = Op("all_reduce_norm", results, sharded={"x"})
QUANT = Op("all_reduce_norm_quant", results, sharded={"x"})
EXPERTS = Op("moe_all_reduce_norm", results, sharded={"x", "rows", "gates", "shared"})
SCATTERED = Op(
    "all_reduce_norm_scattered", results, sharded={"x", "residual"}, scattered={"sum", "wide_sum"}
)


def new_residual(results: Named) -> Array:
    residual: Array = results["sum"] if results["wide_sum"] is None else results["wide_sum"]
    return residual


def spelled_out(e: Epilogue) -> tuple[Named, dict[str, Any]]:
    """As a call's operands and settings."""
    arrays = {"weight": e.weight, "residual": e.residual, "bias": e.bias, "norm_bias": e.norm_bias}
    arrays["post_weight"] = e.post_weight
    return arrays, {"eps": e.eps, "norm": e.norm, "weight_offset": e.weight_offset}


def call(op: Op, group: Group, e: Epilogue, operands: Named, **settings: Any) -> Named:
    arrays, more = spelled_out(e)
    return bind(op, group, operands | arrays, settings | more)


def bind(op: Op, group: Group | None, operands: Named, settings: dict[str, Any]) -> Named:
    assert group is not None
    shape, itemsize = _shape(operands), operands["x"].dtype.itemsize
    if op is SCATTERED:  # A shard's rows travel twice, as partial sums and normalised.
        require_row_fits(op.name, group, 1, shape[-1] * itemsize, rows=2)
        return op(group, operands, **settings | {"ranks": group.size})
    shots = shots_for(group, math.prod(shape) * itemsize, shape[-1] * itemsize)
    require_row_fits(op.name, group, shots, shape[-1] * itemsize)
    return op(group, operands, **settings | {"shots": shots})


def _batch(op: Op, flat: Sequence[Array], dims: Sequence[Any], *, static: CallParams) -> Any:
    """The mapped axis becomes more rows."""
    size = len(flat[dims.index(0)])
    operands, mapped = static.named(flat), static.named(dims)
    experts = "rows" in operands

    def shared(name: str, x: Array) -> bool:
        return x.ndim == 1 if name in _PARAMETERS else experts and name == "x"

    for name, x in operands.items():
        if mapped[name] is None and x is not None and not shared(name, x):
            operands[name] = jnp.broadcast_to(x, (size, *x.shape))

    if experts and mapped["x"] is not None:
        (_, count, hidden), rows = operands["x"].shape, operands["rows"]
        first = count * lax.broadcasted_iota(jnp.int32, rows.shape, 0)
        # An index that was out of range must stay so.
        operands["rows"] = jnp.select([rows < 0, rows >= count], [rows, -2], rows + first)
        operands["x"] = operands["x"].reshape(size * count, hidden)
    leading = operands["rows" if experts else "x"].shape[:-1]
    if op is SCATTERED:
        leading = (size, leading[1] // static.settings["ranks"], *leading[2:])
    for name in _PARAMETERS:
        if (x := operands.get(name)) is not None and x.ndim == 2:
            x = jnp.expand_dims(x, range(1, len(leading)))
            operands[name] = jnp.broadcast_to(x, (*leading, x.shape[-1]))

    def swapped(x: Array) -> Array:
        """The axis that is sharded must come first."""
        return x.swapaxes(0, 1) if op is SCATTERED and x.ndim > 1 else x

    out = bind(op, static.group, jax.tree.map(swapped, operands), static.settings)
    return list(map(swapped, jax.tree.leaves(out)))


@default_modes()
def _jvp(op: Op, flat: Sequence[Array], flat_tangents: Sequence[Any], *, static: CallParams) -> Any:
    """The tangent of the sum is one more all-reduce. The rest is local, and the reference's."""
    primals, settings = static.named(flat), static.settings
    tangents = static.named([None if type(t) is ad.Zero else t for t in flat_tangents])
    out = bind(op, static.group, primals, settings)
    add = sum_own_rows if op is SCATTERED else add_up
    normed, h = saveable(out["normed"], new_residual(out))

    def tangent_of(function: Callable[[Named], Array], points: Named) -> Any:
        """Of `function(operands)`, where the operands in `points` are those that may move."""
        moving = {name: x for name, x in points.items() if tangents[name] is not None}
        along = {name: tangents[name] for name in moving}
        tangent = jax.jvp(lambda at: function(primals | points | at), (moving,), (along,))[1]
        return lax.pcast(tangent, tuple(varying_axes(h) - varying_axes(tangent)), to="varying")

    def epilogue(at: Named) -> Epilogue:
        return Epilogue(**{name: (settings | at)[name] for name in Epilogue._fields})

    if primals["post_weight"] is None:
        total = jnp.zeros_like(h, normed.dtype)  # The new residual is linear in it: any will do.
    else:
        _, total = saveable(normed, add(primals["x"], static.group))
    tangents["total"] = None
    if tangents["x"] is not None:
        moved = add(tangents["x"], static.group)
        more = tuple(varying_axes(total) - varying_axes(moved))
        tangents["total"] = lax.pcast(moved, more, to="varying")
    points = {name: primals[name] for name in ("bias", "post_weight", "residual")}
    tangents["h"] = tangent_of(
        lambda at: accumulate(at["total"], epilogue(at)), points | {"total": total}
    )
    points = {"h": h, "weight": primals["weight"], "norm_bias": primals["norm_bias"]}
    slope = tangent_of(lambda at: normalise(at["h"], epilogue(at), normed.dtype), points)
    if op is SCATTERED:
        slope = gather_rows(slope, static.group)
    if out["wide_sum"] is None:
        return [normed, h], [slope, tangents["h"]]
    return [normed, out["sum"], h], [slope, tangents["h"].astype(normed.dtype), tangents["h"]]


for _op in (NORM, SCATTERED):
    ad.primitive_jvps[_op.primitive] = functools.partial(_jvp, _op)
for _op in (NORM, QUANT, EXPERTS, SCATTERED):
    register_batching(_op.primitive, functools.partial(_batch, _op))
