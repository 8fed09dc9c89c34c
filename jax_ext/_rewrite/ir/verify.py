"""The invariants of a graph, which the tests check after every pass."""

from jax_ext._rewrite.ir.graph import Graph, Node, Value, crossings
from jax_ext._rewrite.ir.op import PerRank, Scan, ShardMap


class MalformedGraph(Exception):
    pass


def verify(graph: Graph) -> None:
    defined = set(graph.inputs)
    for node in [*graph.nodes(), graph.result]:
        for value in node.inputs:
            is_defined = value in defined or value.constant is not None
            _require(is_defined, node, "uses a value of another graph, or its own result")
            is_counted = value.users.count(node) == node.inputs.count(value)
            _require(is_counted, node, "is not among the users of its input")
        for value in node.outputs:
            _require(value.node is node, node, "has a result that names another node")
            _require(_fits(value), node, "has a sharding of another rank than its result")
        _verify_op(node)
        for body in node.bodies:
            verify(body)
        defined.update(node.outputs)


def _verify_op(node: Node) -> None:
    op, placement = node.op, node.placement
    _require(isinstance(op, PerRank) == bool(placement), node, "needs a placement if per rank")
    if placement:
        counts = len(placement.inputs), len(placement.outputs)
        _require(counts == (len(node.inputs), len(node.outputs)), node, "has a wrong placement")
    if isinstance(op, Scan | ShardMap):
        counts = len(node.bodies[0].inputs), len(node.bodies[0].result.inputs)
        _require(counts == (len(node.inputs), len(node.outputs)), node, "does not fit its body")
    for source, to in crossings(node):
        is_stacked = isinstance(op, Scan) and len(source.shape) != len(to.shape)
        is_alike = source.dtype == to.dtype and (is_stacked or source.shape == to.shape)
        _require(is_alike, node, "passes a value of another type to or from its body")


def _fits(value: Value) -> bool:
    return value.sharding is None or len(value.sharding) == len(value.shape)


def _require(holds: bool, node: Node, complaint: str) -> None:
    if not holds:
        raise MalformedGraph(f"{node.name} {complaint}")
