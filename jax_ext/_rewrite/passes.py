"""The rewrite, pass by pass."""

from collections.abc import Sequence
from typing import Any

from jax.sharding import NamedSharding

from jax_ext._rewrite.batch import batch_gathers
from jax_ext._rewrite.boundaries import change_mesh, lift, rotate
from jax_ext._rewrite.fuse import fuse, is_plain, scatter
from jax_ext._rewrite.gathers import find_gathers, gathered
from jax_ext._rewrite.graph import Graph, Node, Value, replace
from jax_ext._rewrite.joins import join
from jax_ext._rewrite.parameters import split_vectors
from jax_ext._rewrite.patterns import is_row_sum
from jax_ext._rewrite.placement import is_ordinary, layout, layout_of
from jax_ext._rewrite.products import fuse_products
from jax_ext._rewrite.propagate import UNMATCHED, propagate
from jax_ext._rewrite.report import leave
from jax_ext._rewrite.streams import keep_streams_whole
from jax_ext._rewrite.sums import find_scatter, find_sum
from jax_ext._rewrite.target import Target
from jax_ext._rewrite.top import find_top

_OURS = ("exchange", "gather_shards", "best", "best_id", "multiply", "own_sum")
_COLLECTIVES = ("pmax", "pmin", "all_to_all", "ragged_all_to_all", "ppermute")


def rewrite(target: Target, program: Graph, shardings: Sequence[Any]) -> bool:
    """Edits the program, whose inputs have these shardings. Returns whether it changed."""
    if not target.axes or program.result.origin.eqn is None:
        return False

    # 1. How each value is split.
    for value, sharding in zip(program.inputs, shardings, strict=True):
        if isinstance(sharding, NamedSharding) and is_ordinary(value):
            value.layout = layout_of(sharding.spec, sharding.mesh, len(value.shape))
    vectors = split_vectors(target, program)
    split_results = keep_streams_whole(target, program)
    for vector in propagate(target, program, shardings, vectors):
        user = min(vector.users, key=lambda node: node.origin.order)
        if whole := gathered(target, program, user, vector):
            replace(vector, whole)

    # 2. Sums, each with its norm.
    for graph, node in program.walk():
        if node.name == "scan":
            rotate(target, graph, node)
        elif node.name == "shard_map":
            lift(target, graph, node)
        elif not is_row_sum(node) and (exchange := find_sum(target, graph, node)):
            fuse(target, graph, join(target, graph, exchange))
        elif node.name == "reshard":
            change_mesh(target, graph, node)

    # 3. The other exchanges, which may have been part of a norm.
    for graph, node in program.walk():
        if node.name in ("argmax", "top_k"):
            find_top(target, graph, node)
        elif is_row_sum(node):
            if exchange := find_sum(target, graph, node):
                fuse(target, graph, exchange, may_wait=False)
        elif is_plain(node):
            fuse(target, graph, node, may_wait=False)
            scatter(target, graph, node)
        elif node.name == "reduce_scatter":
            find_scatter(target, graph, node)
        else:
            _note(target, node)

    # 4. Gathers, among them those that the calls above need.
    done: dict[Value, Value] = {}
    for graph, node in [*program.walk(), (program, program.result)]:
        if not node.is_dead:
            find_gathers(target, graph, node, done)
    batch_gathers(target, program)
    split_results()

    # 5. Products, into the exchanges that follow them.
    fuse_products(target, program)
    return any(node.name in _OURS for _, node in program.walk())


def _note(target: Target, node: Node) -> None:
    params = node.params
    if node.name.startswith("jax_ext_"):
        node.notes.append((node.origin, f"a call of {node.name.removeprefix('jax_ext_')} stays"))
    elif node.name in _COLLECTIVES:
        named = params.get("axes", params.get("axis_name"))
        if set(named if isinstance(named, tuple) else [named]) & set(target.axes):
            leave(node, node.name, "jax_ext has no op for it")
    elif node.name in UNMATCHED:
        keys = ("axis", "dimension", "reduction_dimension")
        along = params.get("axes") or [params[key] for key in keys if key in params]
        if set(along) & set(target.split_dims(layout(node.inputs[0]))):
            leave(node, f"{node.name} over a split axis", "jax_ext has no op for it")
