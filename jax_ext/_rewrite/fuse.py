"""Takes a sum's tail and its norm into its exchange."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding

from jax_ext._rewrite.exchange import Plan, kernel_dtype, operands_of, put_exchange
from jax_ext._rewrite.graph import Graph, Layout, Node, Origin, Value
from jax_ext._rewrite.norms import Norm, find_norm
from jax_ext._rewrite.patterns import PLACEMENTS, is_same, last_copy, unwidened
from jax_ext._rewrite.placement import layout, layout_of, retyped, unsplit
from jax_ext._rewrite.steps import layout_after, stepped_parts
from jax_ext._rewrite.tails import Tail, tails
from jax_ext._rewrite.target import Target
from jax_ext._setup.workspace import Workspace


def is_plain(node: Node) -> bool:
    """Whether it is an exchange that only sums."""
    return node.name == "exchange" and len(node.inputs) == 1 and not node.params["plan"].norm


def options(target: Target, graph: Graph, node: Node) -> Iterator[tuple[Tail, Plan]]:
    """The tails that a plain exchange could take in, each with the plan that it would then have."""
    may_scale = graph.check_vma or not target.is_manual(node.origin)
    for tail in tails(node.output, target.axes, may_scale=may_scale):
        dims = layout_after(target, node, tail)
        if dims and not dims[-1]:
            post = tail.post.form if tail.post else None
            plan = node.params["plan"]._replace(dims=dims, post=post, dtypes=tail.dtypes)
            shared = _shared(target, node.origin, tail.end, dims)
            if shared is not None:  # The sum is never whole, so it ends where it has been split.
                tail = dataclasses.replace(tail, end=_last_placed(target, tail.end))
            yield tail, plan._replace(shared=shared)


def _last_placed(target: Target, value: Value) -> Value:
    while (user := value.only_user) and user.name in PLACEMENTS and is_same(user, target.axes):
        if user.output.dtype != value.dtype:
            break
        value = user.output
    return value


def _shared(target: Target, origin: Origin, total: Value, dims: Layout) -> int | None:
    """The dimension along which the model splits the rows of this sum."""
    end = _last_placed(target, total)
    own, sharding = layout(end), end.node.params.get("sharding") if end.node else None
    if end.layout is None and isinstance(sharding, NamedSharding):
        own = layout_of(sharding.spec, sharding.mesh, len(end.shape))
    dim = target.split_rows(own) if end.shared is None else end.shared
    if dim is None or target.objection(origin, 0, (end.shape, target.shared_out(dims, dim))):
        return None
    return dim


def scatter(target: Target, graph: Graph, node: Node) -> None:
    """Has a plain exchange that met no norm give a rank only its rows, if it needs no others."""
    if node.is_dead or node.params["plan"].shared is not None:
        return
    for tail, plan in options(target, graph, node):
        if plan.shared is not None and not plan.post:
            operands = tail_operands(target, graph, node, tail, plan)
            put_exchange(target, graph, node.origin, plan, operands, [tail.end])
            return


def norm_after(target: Target, node: Node, plan: Plan, total: Value, residual: bool) -> Norm | None:
    """The norm of `total` that the exchange could take in, if it had this plan."""
    norm = find_norm(total, target.axes)
    if not norm or (plan.post and plan.post.variance != norm.form.variance):
        return None
    dtype = kernel_dtype(node.inputs[0].dtype, plan, residual, total.dtype, norm.result.dtype)
    nbytes = target.local_size(node.origin, total.shape, plan.dims) * dtype.itemsize
    return norm if nbytes <= target.max_bytes else None


def fuse(target: Target, graph: Graph, node: Node, *, may_wait: bool = True) -> None:
    """With `may_wait` it leaves a post-norm that a scan might yet carry to the next norm."""
    if not is_plain(node):
        plan, operands = node.params["plan"], operands_of(node)
        if norm := norm_after(target, node, plan, node.output, "residual" in operands):
            _with_norm(target, graph, node.origin, plan, operands, node.output, norm)
        return
    for tail, plan in options(target, graph, node):
        if norm := norm_after(target, node, plan, tail.end, bool(tail.residuals)):
            operands = tail_operands(target, graph, node, tail, plan)
            _with_norm(target, graph, node.origin, plan, operands, tail.end, norm)
            return
        if may_wait and tail.post and last_copy(tail.end, target.axes).only_user is graph.result:
            return


def _with_norm(
    target: Target,
    graph: Graph,
    origin: Origin,
    plan: Plan,
    operands: dict[str, Value],
    total: Value,
    norm: Norm,
) -> None:
    # vLLM's norm adds in float32, and keeps the sum only in the narrow type that it came in.
    narrow = {value.dtype for name, value in operands.items() if name in ("x", "residual")}
    if len(norm.others) == 1 and (cast := norm.others[0]).name == "convert_element_type":
        is_kept = cast.inputs[0] is total and narrow == {cast.output.dtype} == {norm.result.dtype}
        total = cast.output if is_kept and total.dtype == jnp.float32 else total
    vectors = {"weight": norm.weight, "norm_bias": norm.bias}
    operands = operands | {name: value for name, value in vectors.items() if value}
    put_exchange(
        target, graph, origin, plan._replace(norm=norm.form), operands, [total, norm.result]
    )


def tail_operands(
    target: Target, graph: Graph, node: Node, tail: Tail, plan: Plan
) -> dict[str, Value]:
    operands = {"x": stepped_parts(target, graph, node, tail)}
    if tail.biases:
        shape = tail.end.shape[-1:]
        operands["bias"] = _total(target, graph, node, tail.biases, tail.end, shape, unsplit(1))
    if tail.post and tail.post.weight:
        operands["post_weight"] = tail.post.weight
    if tail.residuals:
        terms = [unwidened(value, target.axes) for value in tail.residuals]
        dims = target.shared_out(plan.dims, plan.shared)
        operands["residual"] = _total(target, graph, node, terms, tail.end, tail.end.shape, dims)
    return operands


def _total(
    target: Target,
    graph: Graph,
    node: Node,
    terms: Sequence[Value],
    like: Value,
    shape: tuple[int, ...],
    dims: Layout,
) -> Value:
    """One operand of `shape` from terms that broadcast to it."""
    if len(terms) == 1 and terms[0].shape[-len(shape) :] == shape:
        return terms[0]
    dtypes = {term.dtype for term in terms}
    dtype = dtypes.pop() if dtypes == {like.dtype} else jnp.dtype(jnp.float32)

    def own(term: Value) -> Layout:
        if len(term.shape) != len(shape):
            return unsplit(len(term.shape))
        return tuple(d if size > 1 else () for size, d in zip(term.shape, dims, strict=True))

    aval = retyped(like.aval, dims, shape, dtype=dtype, weak_type=False)
    inputs = [(term, own(term)) for term in terms]
    local = tuple(
        target.local_size(node.origin, [n], (d,)) for n, d in zip(shape, dims, strict=True)
    )
    total = target.per_rank(
        graph, node.origin, add_up, inputs, [(aval, dims)], shape=local, dtype=dtype
    )
    total.whole = () if target.split_dims(dims) else range(len(terms))
    return total.output


def add_up(ws: Workspace, *terms: Array, shape: tuple[int, ...], dtype: Any) -> list[Array]:
    first, *others = (x.astype(dtype).reshape(-1 if len(shape) == 1 else x.shape) for x in terms)
    return [jnp.broadcast_to(sum(others, first), shape)]
