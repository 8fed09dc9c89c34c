"""Makes a reduce-scatter of each sum of which a rank needs only its own rows."""

from dataclasses import dataclass

from jax import Array

from jax_ext._all_reduce import reduce_scatter
from jax_ext._rewrite.edits.all_reduce import put_all_reduce, sum_objection
from jax_ext._rewrite.edits.epilogue import epilogue_operands, options
from jax_ext._rewrite.ir.graph import Graph, Node, replace
from jax_ext._rewrite.ir.notes import Became, leave
from jax_ext._rewrite.ir.op import PerRank
from jax_ext._rewrite.ir.sharding import sharding_of
from jax_ext._rewrite.ops.all_reduce import all_reduce_of, is_plain
from jax_ext._rewrite.target import Target
from jax_ext._setup.workspace import Workspace


def scatter_sums(target: Target, program: Graph) -> None:
    for graph, node in program.walk():
        if node.name == "reduce_scatter":
            _psum_scatter(target, graph, node)
        elif is_plain(node) and all_reduce_of(node).scatter_dim is None:
            _all_reduce(target, graph, node)


def _all_reduce(target: Target, graph: Graph, node: Node) -> None:
    for epilogue, op in options(target, graph, node):
        if op.scatter_dim is not None and not op.post_norm:
            operands = epilogue_operands(target, graph, node, epilogue, op)
            put_all_reduce(target, graph, node.origin, op, operands, [epilogue.end])
            return


def _psum_scatter(target: Target, graph: Graph, node: Node) -> None:
    (x,), named, params = node.inputs, node.params["axis_name"], node.params
    named = named if isinstance(named, tuple) else (named,)
    if not set(named) & set(target.axes):
        return None
    if named not in (target.axes, target.all_axes) or params["axis_index_groups"]:
        return leave(node, "a psum_scatter", f"it is not over all of {target.axes}, in order")
    if any(sharding_of(x)):
        return leave(node, "a psum_scatter", "it is sharded over other axes too")
    inputs, outputs = [(x, sharding_of(x))], [(node.output.aval, sharding_of(node.output))]
    if reason := sum_objection(target, node.origin, x.dtype, inputs):
        return leave(node, "a psum_scatter", reason)
    op = ReduceScatter(params["scatter_dimension"])
    ours = target.per_rank(graph, node.origin, op, inputs, outputs)
    ours.notes = [Became(node.origin, "a psum_scatter")]
    return replace(node.output, ours.output)


@dataclass(frozen=True)
class ReduceScatter(PerRank):
    is_kernel = True

    axis: int

    def describe(self) -> str:
        return "reduce_scatter"

    def lower(self, ws: Workspace, *shards: Array) -> list[Array]:
        return [reduce_scatter(shards[0], ws, axis=self.axis)]
