"""Finds the sharded arguments that are used only as norm weights and biases are."""

from jax_ext._rewrite.analysis.patterns import ELEMENTWISE, RESHAPES, SLICES, is_float, is_vector
from jax_ext._rewrite.ir.graph import Graph, Value, crossings
from jax_ext._rewrite.target import Target


def sharded_vectors(target: Target, program: Graph) -> list[Value]:
    """Under Auto axes such an argument would shard all that it touches.

    So propagation is not told that it is sharded. If it comes out sharded all the same, as the bias
    of a column-parallel matmul does, it stays so. Otherwise it is gathered first.
    """
    auto = set(target.axes) <= set(target.mesh.auto_axes)
    split = [v for v in program.inputs if auto and is_float(v) and target.is_sharded(v)]
    return [v for v in split if v.users and _ends_as_vectors(v, set(program.inputs))]


def _ends_as_vectors(argument: Value, arguments: set[Value]) -> bool:
    pending, seen, is_used = [argument], {argument}, False
    while pending:
        value = pending.pop()
        for user in value.users:
            if user.bodies:
                onward = [to for source, to in crossings(user) if source is value]
                if not onward:
                    return False
            elif user.name in RESHAPES | SLICES | ELEMENTWISE:
                others = [v for v in user.inputs if v is not value and v.size > 1]
                if others or user.output.size > value.size:
                    grows = user.output.size > value.size
                    if not is_vector(value) or not (grows or set(others) - arguments):
                        return False
                    is_used = True
                    continue
                onward = user.outputs
            else:
                return False
            pending += [v for v in onward if v not in seen]
            seen.update(onward)
    return is_used
