"""The way from a mixture of experts to the all-reduce that adds its partial sums."""

from jax_ext._rewrite.analysis import soundness
from jax_ext._rewrite.analysis.views import keeps_order, permutation_of
from jax_ext._rewrite.analysis.weights import Memory
from jax_ext._rewrite.ir.graph import Node, Value
from jax_ext._rewrite.ops.all_reduce import AllReduce, all_reduce_of
from jax_ext._rewrite.ops.experts import LocalExperts


def experts_behind(partials: Value) -> Node | None:
    """The `LocalExperts` whose result this is, but for its type, if nothing else uses that."""
    while (node := partials.node) and partials.only_user:
        if isinstance(node.op, LocalExperts):
            return node
        order = permutation_of(node)
        is_unpermuted = order is not None and list(order) == sorted(order)
        if not (keeps_order(node) or is_unpermuted or node.name == "Reshard"):
            break
        partials = node.inputs[0]
    return None


def sums_experts(memory: Memory, node: Node) -> bool:
    """Whether it is the all-reduce of a mixture, perhaps of that of a scan's last iteration."""
    if not isinstance(node.op, AllReduce):
        return False
    return bool(experts_behind(memory.carried(node.inputs[0]) or node.inputs[0]))


def can_sum(experts: Node, node: Node) -> bool:
    """Whether the experts' stage can do all that the `AllReduce` does."""
    assert isinstance(experts.op, LocalExperts)
    op, x = all_reduce_of(node), experts.op.chain.x
    if "bias" in op.operands or op.scatter_dim is not None or node.output.shape[-1] != x.shape[1]:
        return False
    if not op.norm:
        return not op.post_norm
    has_residual, normed = "residual" in op.operands, node.outputs[1].dtype
    sent = soundness.sent_dtype(x.dtype, op.rounded_to, has_residual, op.sum_dtype, normed)
    return bool(sent == x.dtype)
