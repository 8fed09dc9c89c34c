"""A router that the experts' kernel can run itself, and one whose results only experts use."""

import math

from jax_ext._rewrite.analysis.patterns import is_float, reduced_dims, unwidened
from jax_ext._rewrite.analysis.soundness import FLOAT32
from jax_ext._rewrite.analysis.views import keeps_order
from jax_ext._rewrite.ir.graph import Node, Value
from jax_ext._rewrite.ir.op import ShardMap
from jax_ext._rewrite.ops.experts import LocalExperts

_MAX_VALUES = 128  # Between a router's matmul and its experts.


def find_router(ids: Value, gates: Value) -> tuple[Node, Value] | None:
    """The `top_k` and its logits, if that gives the ids, and the gates are the softmax of the k."""
    ids = _bare(ids)
    if not (top := ids.node) or top.name != "top_k" or ids is not top.outputs[1]:
        return None
    (scores,), chosen = top.inputs, top.output
    if not _is_along_rows(top) or not is_float(scores):
        return None
    if _softmax_of(gates) is chosen:
        return top, unwidened(scores, ())
    # A 16-bit softmax makes ties, which the top k of the logits would decide in another way.
    logits = _softmax_of(scores, exactly=True) if _normalised(gates) is chosen else None
    return (top, unwidened(logits, ())) if logits else None


def _bare(value: Value, *, exactly: bool = False) -> Value:
    """The value from before any reshapes and casts, or with `exactly` any that round."""
    while (node := value.node) and keeps_order(node):
        source = node.inputs[0]
        is_cast = is_float(source) and is_float(value) and (value.dtype == FLOAT32 or not exactly)
        if source.dtype != value.dtype and not is_cast:
            break
        value = source
    return value


def _is_along_rows(node: Node) -> bool:
    return reduced_dims(node) == [len(node.inputs[0].shape) - 1]


def _made_by(name: str, value: Value, exactly: bool) -> Node | None:
    node = (value := _bare(value, exactly=exactly)).node
    is_wanted = node and node.name == name and (value.dtype == FLOAT32 or not exactly)
    return node if is_wanted else None


def _is_one_per_row(value: Value, rows: Value) -> bool:
    return value.shape == (*rows.shape[:-1], 1)


def _normalised(value: Value, *, exactly: bool = False) -> Value | None:
    """`x`, if the value is `x / x.sum(-1, keepdims=True)`."""
    if not (divide := _made_by("div", value, exactly)):
        return None
    x, total = divide.inputs
    if not _is_one_per_row(total, x) or not (add := _made_by("reduce_sum", total, exactly)):
        return None
    terms = _bare(x, exactly=exactly)
    has_rows = x.shape[-1:] == add.inputs[0].shape[-1:] == terms.shape[-1:] and _is_along_rows(add)
    return terms if has_rows and _bare(add.inputs[0], exactly=exactly) is terms else None


def _softmax_of(value: Value, *, exactly: bool = False) -> Value | None:
    """With `exactly`, only a softmax in float32 whose rows are the value's."""
    terms = _normalised(value, exactly=exactly)
    if not terms or not (exp := _made_by("exp", terms, exactly)):
        return None
    if not (shift := _made_by("sub", exp.inputs[0], exactly)):
        return None
    x, largest = shift.inputs
    source = _bare(x, exactly=True)
    if not _is_one_per_row(largest, x) or _largest_of(largest) is not source:
        return None
    has_rows = source.shape[-1:] == x.shape[-1:] == terms.shape[-1:]
    return source if has_rows and (not exactly or x.shape[-1] == value.shape[-1]) else None


def _largest_of(value: Value) -> Value | None:
    """`x`, if the value is `x.max(-1)`."""
    if (start := _made_by("max", value, False)) and start.inputs[0].number == -math.inf:
        value = start.inputs[1]
    node = _made_by("reduce_max", value, False)
    return _bare(node.inputs[0], exactly=True) if node and _is_along_rows(node) else None


def only_routes(logits: Value) -> bool:
    """Whether all that follows from the value ends in the operands of mixtures of experts."""
    found, owners = [logits], dict[Node, Node]()
    for value in found:
        for user in value.users:
            places = [i for i, each in enumerate(user.inputs) if each is value]
            if isinstance(user.op, LocalExperts):
                continue
            if isinstance(user.op, ShardMap):
                owners[user.bodies[0].result] = user
                onward = [user.bodies[0].inputs[i] for i in places]
            elif user in owners:
                onward = [owners[user].outputs[i] for i in places]
            elif user.kept or user.bodies or user.op.is_kernel or len(found) > _MAX_VALUES:
                return False
            else:
                onward = user.outputs
            found += [each for each in onward if each not in found]
    return True
