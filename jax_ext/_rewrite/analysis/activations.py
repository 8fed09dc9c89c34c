"""Recognises an activation, and its product with a second matmul, however they are spelled.

The elementwise steps that follow the matmuls are run on a few numbers, and compared with the
kernel's functions. Only analytic steps and `max(x, 0)` are followed, so a function cannot agree at
those numbers and then do something else between them.
"""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_ext._rewrite.analysis.patterns import is_float
from jax_ext._rewrite.analysis.views import keeps_order
from jax_ext._rewrite.ir.graph import Node, Value

_erfc = np.vectorize(math.erfc)


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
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
    "max": np.maximum,
}
STEPS = frozenset({*_FUNCTIONS, "integer_pow"})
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
GATES = np.concatenate([-_MAGNITUDES, _MAGNITUDES])[:, None]
UPS = np.array([-900, -1.5, 0.25, 1, 7, 3e3])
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
    for order in itertools.permutations(range(len(values))):
        known = {values[i]: x for i, x in zip(order, (GATES, UPS), strict=False)}
        for node in nodes:
            inputs = [known.get(v, v.number) for v in node.inputs]
            known[node.output] = run_step(node.name, node.params, inputs)
        activated = known[result] / (UPS if len(values) == 2 else 1.0)
        if name := activation_of(activated, {node.name for node in nodes}, dtype):
            return Activated(name, order, result)
    return None


def activation_of(activated: Any, steps: Collection[str], dtype: Any) -> str | None:
    """The kernel's function that has these results for `GATES`, and such steps."""
    for name, (needed, function) in _ACTIVATIONS.items():
        if not needed.isdisjoint(steps) and _agrees(activated, function, dtype):
            return name
    return None


def is_clamped_swiglu(result: Any, dtype: Any) -> bool:
    """Whether these are that function's numbers, if `GATES` and `UPS` are already clamped."""
    return _agrees(result / (UPS + 1), lambda x: x * _sigmoid(1.702 * x), dtype)


def _agrees(activated: Any, function: Callable[[Any], Any], dtype: Any) -> bool:
    # A 16-bit program has rounded its constants, which moves it by less than its own rounding.
    tolerance = 2.0 ** (-8 if dtype == jnp.bfloat16 else -11) * abs(GATES)
    with np.errstate(all="ignore"):
        return bool((abs(activated - function(GATES)) <= tolerance).all())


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
    is_copy = keeps_order(node) and node.name != "PsumOperand"
    return (node.name in STEPS or is_copy) and node.output.size == value.size


def run_step(name: str, params: Mapping[str, Any], inputs: Sequence[Any]) -> Any:
    """One of `STEPS`, or else a copy."""
    with np.errstate(all="ignore"):
        if name == "integer_pow":
            return inputs[0] ** params["y"]
        return _FUNCTIONS[name](*inputs) if name in _FUNCTIONS else inputs[0]
