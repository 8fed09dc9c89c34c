"""Respells the broadcasts and multiplications that libraries write with transposes."""

from collections.abc import Sequence

from jax import Array, lax

from jax_ext._rewrite.analysis import soundness
from jax_ext._rewrite.analysis.patterns import is_float
from jax_ext._rewrite.ir.graph import Graph, Node, Value, replace
from jax_ext._rewrite.ir.read import Reader
from jax_ext._rewrite.ir.sharding import conformed, is_ordinary
from jax_ext._rewrite.target import Target


def canonicalise(target: Target, program: Graph) -> None:
    for _, node in program.walk():
        if node.name == "dot_general":
            new = _as_multiplication(target, node, range(len(node.output.shape)), node.output)
        elif node.name == "transpose" and (source := node.inputs[0].node):
            new = _untransposed(target, source, node)
        else:
            continue
        if new and is_ordinary(node.output):
            replace(node.output, conformed(node.origin, new, node.output.aval))


def _untransposed(target: Target, source: Node, node: Node) -> Value | None:
    order, result = node.params["permutation"], node.output
    if source.name == "dot_general":
        return _as_multiplication(target, source, order, result)
    if source.name == "transpose":
        both = [source.params["permutation"][i] for i in order]
        return source.inputs[0] if both == sorted(both) else None
    if source.name != "broadcast_in_dim" or len(source.inputs) != 1:
        return None
    dims = [order.index(dim) for dim in source.params["broadcast_dimensions"]]
    if dims != sorted(dims):
        return None

    def broadcast(x: Array) -> Array:
        typed = result.aval.sharding if result.aval.sharding.mesh.explicit_axes else None
        return lax.broadcast_in_dim(x, result.shape, dims, out_sharding=typed)

    return Reader(transformed=target.transformed).traced(node.origin, broadcast, source.inputs[0])


def _as_multiplication(
    target: Target, dot: Node, order: Sequence[int], result: Value
) -> Value | None:
    """For `einsum("...d,d->...d", x, weight)`, which is `dot` with its result transposed so."""
    contracted, batch = dot.params["dimension_numbers"]
    if len(contracted[0]) or len(batch[0]) != 1 or not all(map(is_float, [*dot.inputs, result])):
        return None
    side = int(len(dot.inputs[1].shape) == 1)
    weight, x = dot.inputs[side], dot.inputs[1 - side]
    last = len(x.shape) - 1
    if len(weight.shape) != 1 or batch[1 - side][0] != last or [*order] != [*range(1, last + 1), 0]:
        return None
    if not all(soundness.fits(value.dtype, result.dtype) for value in dot.inputs):
        return None

    def multiply(x: Array, weight: Array) -> Array:
        return x.astype(result.dtype) * lax.expand_dims(weight.astype(result.dtype), range(last))

    return Reader(transformed=target.transformed).traced(dot.origin, multiply, x, weight)
