"""Finds how Auto axes shard each value, and gathers the sharded norm weights and biases."""

from collections.abc import Iterator

from jax_ext._rewrite.analysis.dataflow import reached
from jax_ext._rewrite.analysis.parameters import sharded_vectors
from jax_ext._rewrite.analysis.patterns import is_vector
from jax_ext._rewrite.analysis.propagate import propagate
from jax_ext._rewrite.edits.all_gather import gathered
from jax_ext._rewrite.ir.graph import Graph, Value, replace
from jax_ext._rewrite.ir.op import ShardMap
from jax_ext._rewrite.ir.sharding import constraint_of
from jax_ext._rewrite.target import Target


def infer_shardings(target: Target, program: Graph) -> None:
    vectors = sharded_vectors(target, program)
    found = propagate(target, program, vectors)
    loose = [v for v, dims in found.items() if is_vector(v) and target.sharded_dims(dims)]
    sharded = reached(program, _sharded_at_source(target, program)) if loose else set()
    # Propagation slices a replicated norm weight for its users. Gathering it again is a waste.
    found |= {value: target.replicated(found[value]) for value in loose if value not in sharded}
    for value, dims in found.items():
        if value.sharding is None:
            value.sharding = dims
    for vector in vectors:
        if found and not target.sharded_dims(found.get(vector, ())):
            user = min(vector.users, key=lambda node: node.origin.order)
            if replicated := gathered(target, program, user, vector):
                replace(vector, replicated)


def _sharded_at_source(target: Target, program: Graph) -> Iterator[Value]:
    """The arguments that are sharded, and the values that the program places itself."""
    yield from filter(target.is_sharded, program.inputs)
    for _, node in program.walk():
        if isinstance(node.op, ShardMap) or constraint_of(node) or node.name == "reshard":
            yield from node.outputs
