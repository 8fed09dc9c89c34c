"""The matmuls that may be experts', and the arrays that may be their ids."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_ext._rewrite.analysis.dense import ragged_dims
from jax_ext._rewrite.analysis.indices import Unknown
from jax_ext._rewrite.analysis.patterns import is_float
from jax_ext._rewrite.analysis.routing import Routing
from jax_ext._rewrite.analysis.views import keeps_order
from jax_ext._rewrite.analysis.weights import Memory
from jax_ext._rewrite.ir.graph import Node, Value

_MAX_VALUES = 192  # Of a search through the graph.
_NEAR = 32  # Steps from an expert's down projection, among which its up projection is.
_MAX_PAIRS = 1 << 14  # Far more than the kernel takes. It bounds the time of the analysis.


class Guess(NamedTuple):
    routing: Routing
    is_held: np.ndarray  # In each case, whether the rank holds the pair's expert.
    routed: set[Value]  # The values that may be steps of the mixture.
    is_dense: bool = False  # Every row goes through every expert, and most gates are zero.


def gathered_weights(node: Node) -> Node | None:
    """The `w[ids]` of which a `dot_general` multiplies each row by a matrix of its own."""
    for value in node.inputs if node.name == "dot_general" else ():
        while (made := value.node) and (keeps_order(made) or made.name == "transpose"):
            value = made.inputs[0]
        shape = made.inputs[0].shape if made and made.name == "gather" else ()
        if made and len(shape) == 3 and tuple(made.params["slice_sizes"]) == (1, *shape[1:]):
            return made
    return None


def has_stacked_weights(memory: Memory, node: Node) -> bool:
    """Whether it is a `dot_general` with an operand that may be all the experts' matrices."""
    operands = node.inputs if node.name == "dot_general" else ()
    return any(len(value.shape) == 3 and memory.stored(value) for value in operands)


def is_routed_matmul(node: Node) -> bool:
    return bool(ragged_dims(node) or gathered_weights(node))


def follows_routed_matmul(node: Node) -> bool:
    """Whether it looks like an expert's down projection."""
    before = (value.node for value in _upstream(node.inputs[:2]) if value.node)
    return is_routed_matmul(node) and any(map(is_routed_matmul, itertools.islice(before, _NEAR)))


def guesses(memory: Memory, steps: list[Node], axes: Mapping[Any, int]) -> Iterator[Guess]:
    """For each array that may be the ids of the matmul `steps[0]`, the earliest first."""
    down, last = steps[0], steps[-1].origin.order
    if not is_routed_matmul(down):
        yield from _dense_guesses(memory, steps, axes)
        return
    if gather := gathered_weights(down):
        sort, keys, experts = None, gather.inputs[1], gather.inputs[0].shape[0]
    elif sorts := _made_by("sort", down.inputs[:1]):
        sort, keys, experts = sorts[0], sorts[0].inputs[0], down.inputs[2].size
    else:
        return
    pairs = keys.size if sort else math.prod(keys.shape[:-1])
    arrays = [v for v in _upstream([keys], integers=True) if v.size == pairs <= _MAX_PAIRS]
    for ids in reversed(arrays):
        if jnp.issubdtype(ids.dtype, jnp.integer) and ids.constant is None and ids.number is None:
            with contextlib.suppress(Unknown):
                routing = Routing(memory, ids, experts * math.prod(axes.values()), axes, sort)
                is_held = (routing.experts(down.inputs[2]) if sort else routing.rank) >= 0
                yield Guess(routing, is_held, _downstream([ids], last))


def _dense_guesses(memory: Memory, steps: list[Node], axes: Mapping[Any, int]) -> Iterator[Guess]:
    inputs = [value for node in steps for value in node.inputs]
    before = _made_by("dot_general", steps[0].inputs)
    matmuls = [dot.output for dot in before if has_stacked_weights(memory, dot)]
    # The gates may be an einsum of their own.
    dots = (dot for dot in _made_by("dot_general", inputs) if dot.output not in matmuls)
    inputs += [value for dot in dots for value in dot.inputs]
    for ids in _upstream(inputs) if matmuls else ():
        top = (chosen := memory.outside(ids)).node
        if top and top.name == "top_k" and chosen is top.outputs[1] and ids.size <= _MAX_PAIRS:
            routing = Routing(memory, ids, max(top.inputs[0].shape), axes, None)
            routed = _downstream([ids, *matmuls], steps[-1].origin.order)
            yield Guess(routing, routing.rank >= 0, routed, is_dense=True)
            yield Guess(routing, routing.rank >= 0, routed)  # It may gather the chosen results.


def _made_by(name: str, values: list[Value]) -> list[Node]:
    return [value.node for value in _upstream(values) if value.node and value.node.name == name]


def _upstream(values: list[Value], *, integers: bool = False) -> Iterator[Value]:
    """The nearest values first. It takes a matmul's rows, and a gather's indices."""
    found = list(dict.fromkeys(values))
    for each in itertools.islice(found, _MAX_VALUES):
        yield each
        if (
            (node := each.node)
            and not node.bodies
            and node.name not in ("sort", "top_k", "dot_general")
        ):
            inputs = node.inputs[:1] if ragged_dims(node) else node.inputs
            inputs = inputs[1:] if node.name == "gather" and not integers else inputs
            found += [v for v in inputs if v not in found and not (integers and is_float(v))]


def _downstream(values: list[Value], last: int) -> set[Value]:
    found, pending = set(values), list(values)
    for value in pending:
        for user in value.users:
            if user.origin.order <= last:
                pending += [output for output in user.outputs if output not in found]
                found.update(user.outputs)
    return found
