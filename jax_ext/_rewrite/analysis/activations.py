"""Recognises an activation, and its product with a second matmul, however they are spelled.

The elementwise steps that follow the matmuls are run on a few numbers, and compared with the
kernel's functions. Only analytic steps and `max(x, 0)` are followed, so a function cannot agree at
those numbers and then do something else between them.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_ext._rewrite.analysis.patterns import is_float
from jax_ext._rewrite.analysis.views import keeps_order
from jax_ext._rewrite.ir.graph import Node, Value

_erfc = np.vectorize(math.erfc)


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


_STEPS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "square": np.square,
    "pow": np.power,
    "exp": np.exp,
    "logistic": _sigmoid,
    "tanh": np.tanh,
    "erf": lambda x: 1 - _erfc(x),
    "erfc": _erfc,
}
# Each with the steps of which its spelling must have one. The two GELUs differ by less than
# rounding, so only that tells them apart.
_ACTIVATIONS: dict[str, tuple[set[str], Callable[[Any], Any]]] = {
    "relu": ({"max"}, lambda x: np.maximum(x, 0)),
    "gelu": ({"erf", "erfc"}, lambda x: x * _erfc(-x / math.sqrt(2)) / 2),
    "silu": ({"logistic", "exp", "tanh"}, lambda x: x * _sigmoid(x)),
    "gelu_tanh": (
        {"logistic", "exp", "tanh"},
        lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    ),
}
_MAGNITUDES = np.array([0.01, 0.1, 0.3, 0.6, 0.9, 1.3, 1.7, 2.2, 2.9, 3.7, 5, 8, 30, 500, 2e4])
_GATES = np.concatenate([-_MAGNITUDES, _MAGNITUDES])[:, None]
_UPS = np.array([-900, -1.5, 0.25, 1, 7, 3e3])
_MAX_NODES = 40


class Activated(NamedTuple):
    activation: str
    order: tuple[int, ...]  # The places of the gate and of up among the values, or of the one.
    result: Value


def find_activation(values: Sequence[Value], dtype: Any) -> Activated | None:
    """For one value, its activation. For two, one's activation times the other.

    The result has `dtype`, and nothing else uses the values or the steps between.
    """
    if not (region := _region(values)) or region[1].dtype != dtype:
        return None
    nodes, result = region
    names = {node.name for node in nodes}
    # A 16-bit program has rounded its constants, which moves it by less than its own rounding.
    tolerance = 2.0 ** (-8 if dtype == jnp.bfloat16 else -11) * abs(_GATES)
    for order in itertools.permutations(range(len(values))):
        factor = _UPS if len(values) == 2 else 1.0
        known = {values[i]: x for i, x in zip(order, (_GATES, _UPS), strict=False)}
        with np.errstate(all="ignore"):
            for node in nodes:
                known[node.output] = _run(node, [known.get(v, v.number) for v in node.inputs])
            for name, (steps, function) in _ACTIVATIONS.items():
                is_close = abs(known[result] / factor - function(_GATES)) <= tolerance
                if steps & names and is_close.all():
                    return Activated(name, order, result)
    return None


def _region(values: Sequence[Value]) -> tuple[list[Node], Value] | None:
    """The steps that need only these values and numbers, in order, if they have one result."""
    inside, nodes = list(values), list[Node]()
    for value in inside:
        for user in value.users:
            is_ready = all(v in inside or v.number is not None for v in user.inputs)
            if is_ready and user not in nodes and len(nodes) < _MAX_NODES and _is_step(user, value):
                nodes.append(user)
                inside.append(user.output)
    leaving = [value for value in inside if not set(value.users) <= set(nodes)]
    return (nodes, leaving[0]) if len(leaving) == 1 and nodes else None


def _is_step(node: Node, value: Value) -> bool:
    if len(node.outputs) != 1 or node.kept or not is_float(node.output):
        return False
    if node.name == "max":
        return 0 in (v.number for v in node.inputs) and node.output.size == value.size
    is_known = node.name in _STEPS or node.name == "integer_pow"
    is_copy = keeps_order(node) and node.name != "PsumOperand"
    return (is_known or is_copy) and node.output.size == value.size


def _run(node: Node, inputs: list[Any]) -> Any:
    if node.name == "integer_pow":
        return inputs[0] ** node.params["y"]
    step = np.maximum if node.name == "max" else _STEPS.get(node.name)
    return step(*inputs) if step else inputs[0]
