"""Has the experts' kernel choose the experts, in place of XLA's top-k and softmax."""

import contextlib
import dataclasses

import numpy as np

from jax_ext._matmul.choice import takes_logits
from jax_ext._rewrite.analysis.dense import Declined
from jax_ext._rewrite.analysis.routers import find_router
from jax_ext._rewrite.analysis.soundness import FLOAT32
from jax_ext._rewrite.analysis.weights import Memory
from jax_ext._rewrite.edits.experts import ExpertsBuilder, by_rows, constant
from jax_ext._rewrite.ir.graph import Graph, Node, replace
from jax_ext._rewrite.ir.notes import Joined
from jax_ext._rewrite.ir.sharding import axes_in
from jax_ext._rewrite.ops.experts import LocalExperts, LookUpIds, stage_of
from jax_ext._rewrite.target import Target
from jax_ext._spec.stages import Experts
from jax_ext._spec.weight_arguments import view_shape


def fuse_routers(target: Target, program: Graph) -> None:
    memory = Memory(program)
    for graph, node in program.walk():
        if isinstance(node.op, LocalExperts) and stage_of(node).ids:
            with contextlib.suppress(Declined):
                _fuse(target, memory, graph, node)


def _fuse(target: Target, memory: Memory, graph: Graph, node: Node) -> None:
    own = stage_of(node)
    assert node.placement
    places = own.ids.position, own.gates.position
    if own.gates.prepare or not (router := find_router(*(node.inputs[i] for i in places))):
        return
    top, logits = router
    if top.output.shape[-1] != own.ids.shape[-1]:
        return
    without = dataclasses.replace(own, ids=None, gates=None)
    builder, stage = ExpertsBuilder.again(target, memory, graph, node, without)
    count, dims = logits.shape[-1], by_rows(logits, tuple(axes_in(builder.row_sharding)))
    arrays = [
        (logits.shape, dims),
        *((node.inputs[i].shape, node.placement.inputs[i]) for i in places),
    ]
    if logits.dtype not in (builder.dtype, FLOAT32) or dims[-1]:
        return
    if not all(builder.has_rows_of(*each) for each in arrays):
        return
    if own.ids.prepare or count != stage.num_experts:
        is_split = own.first_expert and node.inputs[own.first_expert.position].size > 1
        if is_split:
            return
        stage = _with_global_ids(builder, stage, own.ids.prepare, count)
    ref = builder.operand(logits, dims, (builder.rows, count), logits.dtype)
    stage = dataclasses.replace(stage, logits=ref, top_k=own.ids.shape[-1])
    if not takes_logits(builder.rows, stage):
        return
    builder.accept(stage)
    new = builder.put(stage, [(0, node.output.aval, node.placement.outputs[0])], wrap=LocalExperts)
    new.notes = [*node.notes, Joined(top.origin, "a router's top-k", "its mixture of experts")]
    replace(node.output, new.output)


def _with_global_ids(
    builder: ExpertsBuilder, stage: Experts, prepare: tuple[LookUpIds, ...], count: int
) -> Experts:
    """For a stage that took each rank's own ids, if each rank holds a run of `count` experts."""
    held = view_shape(stage.down)[0]
    look_up = prepare[0] if prepare else LookUpIds(0, (tuple(range(held)),), ())
    table = np.array(look_up.table)
    firsts = (table == 0).argmax(1)[:, None]
    local = np.arange(count) - firsts
    runs = np.where((local >= 0) & (local < held), local, -1)
    if look_up.lowest or not np.array_equal(table, runs) or firsts.max() + held > count:
        raise Declined("its ranks do not each hold a run of the experts")
    first = builder.operand(constant(np.int32(0)), (), (), np.int32)
    own_first = dataclasses.replace(look_up, table=tuple(map(tuple, firsts.tolist())))
    return dataclasses.replace(
        stage,
        first_expert=dataclasses.replace(first, prepare=(own_first,)) if count > held else None,
        num_experts=count,
    )
