"""Builds the `LocalExperts` of a mixture."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ext._matmul.choice import why_not_faster_than_all_experts
from jax_ext._rewrite.analysis.dense import Declined, Rows
from jax_ext._rewrite.analysis.mixtures import Mixture
from jax_ext._rewrite.analysis.soundness import FLOAT32
from jax_ext._rewrite.analysis.weights import Memory
from jax_ext._rewrite.edits.experts import ExpertsBuilder, by_rows, constant, stored_experts
from jax_ext._rewrite.ir.graph import Graph, Node, Sharding, Value
from jax_ext._rewrite.ir.notes import Became
from jax_ext._rewrite.ir.sharding import axes_in, retyped, sharding_of, varying
from jax_ext._rewrite.ops.chain import Input
from jax_ext._rewrite.ops.experts import Gates, LocalExperts, LookUpIds, Times, scaled
from jax_ext._rewrite.target import Target
from jax_ext._spec.stages import Experts

WHAT = "a mixture of experts"
_INT32 = jnp.dtype("int32")


class MixtureBuilder(ExpertsBuilder):
    def __init__(self, target: Target, memory: Memory, graph: Graph, mixture: Mixture) -> None:
        self._mixture, self._given = mixture, (given := mixture.operands)
        node, is_manual = mixture.mlp.down.matmul.node, target.is_manual(mixture.steps[0].origin)
        self._expert_axes, neurons, columns = stored_experts(memory, given.down, mixture.dtype)[1]
        for each in filter(None, (given.gate, given.up)):
            if stored_experts(memory, each, mixture.dtype)[1] != (self._expert_axes, (), neurons):
                raise Declined("XLA has to move its weights between ranks")
        split = [*self._expert_axes, *neurons]
        if columns or sorted(split, key=str) != sorted(() if is_manual else target.axes, key=str):
            raise Declined("its experts or their neurons are not split over the workspace's axes")

        # Rows stay sharded over other axes, if all the arrays that have rows can be.
        arrays = [mixture.result, given.x, given.ids, *(g for g in given.gates if g.size > 1)]
        known = (axes_in(target.replicated(sharding_of(value)[:-1])) for value in arrays)
        self._row_axes = tuple(next(filter(None, known), ()))
        count = math.prod(target.mesh_at(node.origin).shape.get(a, 1) for a in self._row_axes)
        firsts = (next((n for n in value.shape if n != 1), 1) for value in arrays)
        if any(size % count for size in (given.rows, *firsts)):
            self._row_axes = ()
        rows = Rows(node, given.x, self.by_rows(given.x), (len(given.x.shape) - 1,))
        super().__init__(target, memory, graph, rows, mixture.dtype)

    def by_rows(self, value: Value) -> Sharding:
        return by_rows(value, self._row_axes)

    def put_mixture(self, aval: Any, dims: Sharding) -> Node:
        """The node that gives partial sums of this type and sharding."""
        given, mlp = self._given, self._mixture.mlp
        down, first, total = given.down, None, given.down.weights.shape[given.down.dims[0]]
        (held,) = self.local([total], (self._expert_axes,))
        if held < total:
            firsts = constant(np.arange(0, total, held, dtype=np.int32))
            first = self.operand(firsts, (self._expert_axes,), (), _INT32)
        ranks_per_expert = self._target.size * held // total
        if self._target.is_manual(self.origin):
            # Each rank adds the bias that the program gives it.
            times = set(down.bias.times) if down.bias else set()
            ranks_per_expert = next(
                (n for n in range(1, ranks_per_expert + 1) if times == {1 / n}), 1
            )
            if down.bias and ranks_per_expert > 1:
                down = dataclasses.replace(down, bias=down.bias._replace(times=()))
        stage = Experts(
            *(each and self.matrices(each, given.axes) for each in (given.gate, given.up, down)),
            ids=self._ids(),
            gates=scaled(self._gates(), Times((given.factor,))),
            activation=mlp.activation,
            limit=mlp.limit or Experts.limit,
            interleaved=given.is_interleaved,
            first_expert=first,
            num_experts=total,
            ranks_per_expert=ranks_per_expert,
        )
        self.accept(stage)
        if self._mixture.is_dense and (reason := why_not_faster_than_all_experts(self.rows, stage)):
            raise Declined(reason)
        node = self.put(stage, [(0, aval, dims)], wrap=LocalExperts)
        node.notes = [Became(self.origin, WHAT, "an Experts stage")]
        return node

    def _per_pair(self) -> tuple[int, int]:
        return self.rows, self._given.ids.size // self._given.rows

    def _ids(self) -> Input:
        given = self._given
        ref = self.operand(given.ids, self.by_rows(given.ids), self._per_pair(), _INT32)
        table = given.table[:1] if (given.table == given.table[0]).all() else given.table
        if given.is_bounded and (table == given.lowest + np.arange(table.shape[1])).all():
            return ref
        look_up = LookUpIds(given.lowest, tuple(map(tuple, table.tolist())), given.axes)
        return dataclasses.replace(ref, prepare=(look_up,))

    def _gates(self) -> Input:
        ids, factors = self._given.ids, self._given.gates
        if [factor.size for factor in factors] == [ids.size]:
            (gates,) = factors
            return self.operand(gates, self.by_rows(gates), self._per_pair(), gates.dtype)
        inputs, dims = [(v, self.by_rows(v)) for v in (ids, *factors)], self.by_rows(ids)

        def pending() -> Value:
            axes = frozenset().union(*(varying(value.aval) for value, _ in inputs))
            kind = ids.aval.manual_axis_type.update(varying=axes)
            aval = retyped(ids.aval, dims, dtype=FLOAT32, weak_type=False, manual_axis_type=kind)
            op = Gates(self.rows)
            product = self._target.per_rank(self._graph, self.origin, op, inputs, [(aval, dims)])
            known = [value.differs for value, _ in inputs if value.constant is None]
            product.output.differs = None if None in known else frozenset().union(*known)  # type: ignore[arg-type]
            return product.output

        return Input(self._add("gates", pending, dims), self._per_pair(), FLOAT32)
