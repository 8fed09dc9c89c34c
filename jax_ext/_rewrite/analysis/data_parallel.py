"""Recognises a program that only shards its batch, with no propagation."""

from jax.sharding import NamedSharding

from jax_ext._rewrite.analysis.dataflow import flows, reached
from jax_ext._rewrite.analysis.patterns import reduced_dims
from jax_ext._rewrite.analysis.propagate import REDUCING
from jax_ext._rewrite.ir.graph import Graph, Node, Value
from jax_ext._rewrite.ir.op import Result, Scan, ShardMap
from jax_ext._rewrite.ir.sharding import constraint_of, from_spec, sharding_of
from jax_ext._rewrite.ops.lookup import indexed_dims


def is_data_parallel(program: Graph) -> bool:
    """Whether only leading dimensions are sharded, and no op combines the rows along them.

    Such a program has no collectives. A wrong "yes" would only leave one to XLA.
    """
    assert isinstance(program.result.op, Result)
    batched = {value for value in program.inputs if any(sharding_of(value))}
    if any(any(sharding_of(value)[1:]) for value in batched):
        return False
    batched = reached(program, batched)
    for value, declared in zip(program.result.inputs, program.result.op.shardings, strict=True):
        if declared and value in batched and not _shards_only_rows(value, declared):
            return False
    return all(_keeps_rows(node, batched) for _, node in program.walk())


def _shards_only_rows(value: Value, sharding: NamedSharding) -> bool:
    first, *others = from_spec(sharding.spec, sharding.mesh, len(value.shape)) or [()]
    return bool(first) and not any(others)


def _keeps_rows(node: Node, batched: set[Value]) -> bool:
    if isinstance(node.op, ShardMap) or node.name == "reshard" or node.name.startswith("jax_ext_"):
        return False
    if any(value.constant is not None and any(sharding_of(value)) for value in node.inputs):
        return False
    if sharding := constraint_of(node):
        return node.output in batched and _shards_only_rows(node.output, sharding)
    pairs = [(source, to) for source, to in flows(node) if source in batched]
    if not all(source.shape[:1] == to.shape[:1] != () for source, to in pairs):
        return False
    if not pairs or node.bodies:
        return not (
            isinstance(node.op, Scan) and any(len(a.shape) != len(b.shape) for a, b in pairs)
        )
    if node.name == "dot_general":
        (contracted, batch), b = node.params["dimension_numbers"], node.inputs[1]
        return all(0 in dims for dims in batch) or (b not in batched and 0 not in contracted[0])
    if node.name in ("gather", "dynamic_slice"):
        is_own = 0 in getattr(node.params.get("dimension_numbers"), "operand_batching_dims", ())
        return node.inputs[0] not in batched or is_own or 0 not in indexed_dims(node)
    if node.name == "transpose":
        return bool(node.params["permutation"][0] == 0)
    return node.name not in REDUCING or 0 not in reduced_dims(node)
