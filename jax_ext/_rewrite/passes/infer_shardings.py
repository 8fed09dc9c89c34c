"""Finds how Auto axes shard each value, and gathers the sharded norm weights and biases."""

from jax_ext._rewrite.analysis.parameters import sharded_vectors
from jax_ext._rewrite.analysis.propagate import propagate
from jax_ext._rewrite.edits.all_gather import gathered
from jax_ext._rewrite.ir.graph import Graph, replace
from jax_ext._rewrite.target import Target


def infer_shardings(target: Target, program: Graph) -> None:
    vectors = sharded_vectors(target, program)
    found = propagate(target, program, vectors)
    for value, dims in found.items():
        if value.sharding is None:
            value.sharding = dims
    for vector in vectors:
        if found and not target.sharded_dims(found.get(vector, ())):
            user = min(vector.users, key=lambda node: node.origin.order)
            if replicated := gathered(target, program, user, vector):
                replace(vector, replicated)
