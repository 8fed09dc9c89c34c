"""With a workspace of one rank, takes each matmul that a residual follows for a row-parallel one.

Nothing is exchanged there, but the passes for all-reduces then find its norm, and the chain.
"""

from jax_ext._rewrite.analysis.dense import Declined, find_dense
from jax_ext._rewrite.analysis.epilogues import epilogues
from jax_ext._rewrite.analysis.norms import find_norm
from jax_ext._rewrite.analysis.patterns import position_in
from jax_ext._rewrite.analysis.weights import Memory
from jax_ext._rewrite.edits.all_reduce import put_all_reduce
from jax_ext._rewrite.edits.chain import StageBuilder
from jax_ext._rewrite.ir.graph import Graph
from jax_ext._rewrite.ir.sharding import axes_in, sharding_of
from jax_ext._rewrite.ops.all_reduce import AllReduce, Operands
from jax_ext._rewrite.ops.partials import LocalMatmul
from jax_ext._rewrite.target import Target
from jax_ext._spec.stages import RowParallel


def sum_on_one_rank(target: Target, program: Graph) -> None:
    if target.axes or target.transformed:
        return
    memory = Memory(program)
    for graph, node in program.walk():
        if node.name != "dot_general":
            continue
        total, dims, epilogue = (
            node.output,
            sharding_of(node.output),
            next(epilogues(node.output, ())),
        )
        is_last = position_in(graph.result, epilogue.end, ()) is not None
        if not epilogue.residual or not (is_last or find_norm(epilogue.end, ())):
            continue
        try:
            dense = find_dense(target, memory, node)
            builder = StageBuilder(target, memory, graph, dense)
            builder.accept(RowParallel(builder.weight(dense)))
        except Declined:
            continue
        if axes_in([*dims, *dense.x_sharding, *dense.weight_sharding]):
            continue
        numbers = tuple(tuple(map(tuple, pair)) for pair in node.params["dimension_numbers"])
        op = LocalMatmul(numbers, node.params["precision"], node.params["preferred_element_type"])
        stacked = target.stacked_type(node.origin, total, dims, total.dtype)
        inputs = [(value, sharding_of(value)) for value in node.inputs]
        partials = target.per_rank(graph, node.origin, op, inputs, [stacked]).output
        all_reduce = AllReduce("a matmul", dims)
        put_all_reduce(target, graph, node.origin, all_reduce, Operands(partials), [total])
