"""From a graph back to a traced program. Only here are the ops' lowering rules called."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding

from jax_ext import _compat_jaxpr as compat
from jax_ext._primitive.region import spec_of
from jax_ext._rewrite.ir.graph import Graph, Node, Placement, Value
from jax_ext._rewrite.ir.op import Global, PerRank, Scan, ShardMap
from jax_ext._rewrite.ir.sharding import conform, varying, without


class Lowering:
    """Traces graphs. `mark` is shown each array as it is made, and gives the one to go on with."""

    def __init__(self, mark: Callable[[Value, Any], Any] = lambda value, x: x) -> None:
        self._mark = mark
        self._jits: dict[Hashable, Callable[..., Sequence[Array]]] = {}
        self.failed: Node | None = None  # The innermost node whose rule raised.

    def graph(self, graph: Graph, *args: Any) -> tuple[Any, ...]:
        return self.nodes(graph.nodes(), graph.inputs, graph.result.inputs, *args)

    def nodes(
        self, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value], *args: Any
    ) -> tuple[Any, ...]:
        env = {value: self._mark(value, x) for value, x in zip(inputs, args, strict=True)}

        def read(value: Value) -> Any:
            return env[value] if value.constant is None else value.constant

        for node in nodes:
            try:
                with compat.context_of(node.origin.eqn, node.origin.names):
                    results = self._node(node, list(map(read, node.inputs)))
                    for value, x in zip(node.outputs, results, strict=True):
                        env[value] = self._mark(value, x)
            except Exception:
                self.failed = self.failed or node
                raise
        return tuple(map(read, outputs))

    def _node(self, node: Node, args: list[Any]) -> Sequence[Any]:
        op = node.op
        if isinstance(op, Global):
            return op.lower(*args)
        if isinstance(op, PerRank):
            assert node.placement
            # Layers that are alike share a jit, and so are traced and lowered once.
            key = op, node.placement, tuple(value.aval for value in node.outputs)
            if key not in self._jits:
                self._jits[key] = _per_rank(*key)
            return self._jits[key](*args)
        bodies = [functools.partial(self.graph, body) for body in node.bodies]
        if isinstance(op, Scan):
            return _scan(op, bodies[0], args)
        if isinstance(op, ShardMap):
            results: Sequence[Any] = jax.shard_map(bodies[0], **vars(op))(*args)
            return results
        return compat.bind(node.origin.eqn, args, bodies)


def _scan(op: Scan, body: Callable[..., tuple[Any, ...]], args: list[Any]) -> Sequence[Any]:
    def iteration(carry: tuple[Any, ...], xs: list[Any]) -> tuple[Any, Any]:
        results = body(*args[: op.consts], *carry, *xs)
        return results[: op.carries], results[op.carries :]

    carry, xs = tuple(op.carries_in(args)), list(op.stacks_in(args))
    carry, ys = lax.scan(iteration, carry, xs, op.length, op.reverse, op.unroll)
    return [*carry, *ys]


def _per_rank(op: PerRank, at: Placement, avals: Sequence[Any]) -> Callable[..., Sequence[Array]]:
    def run(*args: Array) -> list[Array]:
        local = functools.partial(op.lower, at.ws)
        results = local(*args) if at.mesh.are_all_axes_manual else _mapped(local, at, list(args))
        return [conform(_typed(x, aval, at), aval) for x, aval in zip(results, avals, strict=True)]

    run.__name__ = op.name
    return jax.jit(run)


def _typed(x: Array, aval: Any, at: Placement) -> Any:
    """A psum over axes of size 1 only changes the type, and a pass may have removed one."""
    spare = [axis for axis in varying(jax.typeof(x)) - varying(aval) if at.mesh.shape[axis] == 1]
    return lax.psum(x, tuple(sorted(spare, key=str))) if spare else x


def _mapped(local: Callable[..., Sequence[Array]], at: Placement, args: list[Array]) -> Any:
    mesh = at.mesh
    if mesh.explicit_axes:
        typed = [NamedSharding(mesh, spec_of(without(d, mesh.auto_axes))) for d in at.inputs]
        args = jax.reshard(args, typed)
    return jax.shard_map(
        lambda *shards: tuple(local(*shards)),
        mesh=at.devices,
        in_specs=tuple(map(spec_of, at.inputs)),
        out_specs=tuple(map(spec_of, at.outputs)),
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=at.check_vma or not mesh.manual_axes,
    )(*args)
