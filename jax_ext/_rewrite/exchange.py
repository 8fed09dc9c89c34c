"""The node that sums the ranks' parts, with as much of what follows as one call can do."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_ext._all_reduce import (
    all_reduce,
    all_reduce_norm,
    matmul_all_reduce,
    matmul_all_reduce_norm,
    reduce_scatter,
)
from jax_ext._rewrite.graph import Graph, Layout, Node, Origin, Value, replace
from jax_ext._rewrite.norms import Form
from jax_ext._rewrite.placement import layout, unsplit
from jax_ext._rewrite.target import Target
from jax_ext._setup.workspace import Workspace
from jax_ext._spec.unreduced import own_share

_WORDS = {"bias": "bias", "post": "post-norm", "residual": "residual"}


class Plan(NamedTuple):
    """An exchange's static part."""

    what: str  # Is summed, in words.
    dims: Layout  # Of the sum.
    post: Form | None = None
    norm: Form | None = None
    dtypes: frozenset[Any] = frozenset()  # As a `Tail` has them.
    shared: int | None = None  # The dimension along which the ranks share the residual's rows.


def operands_of(node: Node) -> dict[str, Value]:
    """By the names of `all_reduce_norm`'s arguments. `x` is the parts, stacked."""
    return dict(zip(node.params["names"], node.inputs, strict=True))


def kernel_dtype(x: Any, plan: Plan, has_residual: bool, total: Any, normed: Any) -> Any:
    """The dtype to send. Parts are never narrowed, and no result is coarser than the program's."""
    if total == x:
        enough = normed == x
    else:
        enough = total == jnp.float32 and normed == x and has_residual and plan.dtypes <= {x}
    return x if enough else jnp.dtype(jnp.float32)


def put_exchange(
    target: Target,
    graph: Graph,
    origin: Origin,
    plan: Plan,
    operands: dict[str, Value],
    results: list[Value],
) -> Node:
    """Has a new exchange give `results`: the new residual, and its norm if the plan has one."""
    x, total, kept = operands["x"], results[0], target.shared_out(plan.dims, plan.shared)

    def dims(name: str, value: Value) -> Layout:
        if name == "x":
            return layout(x)
        return kept if name == "residual" else unsplit(len(value.shape))

    dtype = x.dtype
    if plan.norm or plan.post:
        dtype = kernel_dtype(dtype, plan, "residual" in operands, total.dtype, results[-1].dtype)
    node = target.per_rank(
        graph,
        origin,
        exchange,
        [(value, dims(name, value)) for name, value in operands.items()],
        [(target.whole_type(total, plan.shared), kept)]
        + [(target.whole_type(normed), plan.dims) for normed in results[1:]],
        names=tuple(operands),
        plan=plan,
        dtypes=(dtype, total.dtype),
    )
    node.whole = [i for i, own in enumerate(node.shards) if i and not target.split_dims(own)]
    node.notes = [(origin, f"{plan.what} became {_in_words(plan, operands)}")]
    for new in node.outputs:
        if new.shape != total.shape:
            new.layout = None
    # The norm first, or its steps would be left as users of the new residual.
    for old, new in reversed(list(zip(results, node.outputs, strict=True))):
        if old.users:
            replace(old, target.typed_like(origin, new, old))
    return node


def _in_words(plan: Plan, operands: dict[str, Value]) -> str:
    if not plan.norm and plan.post:
        return f"all_reduce_norm, with its {plan.post}"
    if not plan.norm:
        return "all_reduce" if plan.shared is None else "reduce_scatter"
    present = [*operands, *["post"] * bool(plan.post)]
    parts = [word for name, word in _WORDS.items() if name in present]
    words = f"all_reduce_norm, with its {', '.join(parts)}{' and ' * bool(parts)}{plan.norm}"
    return words if plan.shared is None else f"{words}, and scatter_residual"


def exchange(
    ws: Workspace, *arrays: Array, names: tuple[str, ...], plan: Plan, dtypes: tuple[Any, Any]
) -> list[Array]:
    given = dict(zip(names, arrays, strict=True))
    given["x"] = given["x"][0].astype(dtypes[0])
    return exchanged(ws, given, plan, dtypes[1])


def exchanged(ws: Workspace, given: dict[str, Array], plan: Plan, dtype: Any) -> list[Array]:
    """A rank's part is `x`, or its product with `w` if there is one. `dtype` is the sum's."""
    x, residual = given.pop("x"), given.pop("residual", None)
    factors = (x, given.pop("w")) if "w" in given else (x,)
    vectors = {
        name: vector.ravel().astype(x.dtype if vector.dtype == x.dtype else jnp.float32)
        for name, vector in given.items()
    }

    def gain(name: str, form: Form, offset: float) -> Array:
        """The weight to pass beside `weight_offset=offset`."""
        if name not in vectors:
            return jnp.full(factors[-1].shape[-1], 1 - offset, x.dtype)
        weight = vectors.pop(name)
        return (
            weight if form.offset == offset else weight.astype(jnp.float32) + form.offset - offset
        )

    if not (form := plan.norm or plan.post):
        if plan.shared is not None:
            total = reduce_scatter(x, ws, axis=plan.shared)
        else:
            total = matmul_all_reduce(x, factors[-1], ws) if factors[1:] else all_reduce(x, ws)
        return [_added(total, vectors.get("bias"), residual)]
    kind = "layer" if form.variance.centred else "rms"
    op: Any = matmul_all_reduce_norm if factors[1:] else all_reduce_norm
    call = functools.partial(op, ws=ws, norm=kind, eps=form.variance.eps, weight_offset=form.offset)
    post_weight = gain("post_weight", plan.post, form.offset) if plan.post else None
    if not plan.norm:
        total = call(*factors, post_weight, **vectors).normed
        own = total if plan.shared is None else own_share(total, ws._axes, plan.shared)
        return [_added(own, residual)]
    if residual is not None and not residual.dtype == dtype == x.dtype:
        residual = residual.astype(jnp.float32)
    weight = gain("weight", form, form.offset)
    call = functools.partial(call, weight=weight, post_weight=post_weight, **vectors)
    if (dim := plan.shared) is None:
        normed, total = call(*factors, residual=residual)
        return [total, normed]
    x, residual = jax.tree.map(lambda rows: jnp.moveaxis(rows, dim, 0), (x, residual))
    normed, total = call(x, residual=residual, scatter_residual=True)
    return [jnp.moveaxis(rows, 0, dim) for rows in (total, normed)]


def _added(total: Array, *terms: Array | None) -> Array:
    for term in terms:
        if term is not None:
            total = total.astype(jnp.float32) + jnp.broadcast_to(term, total.shape).astype(
                jnp.float32
            )
    return total
