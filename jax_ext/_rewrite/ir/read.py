"""From a jaxpr to a graph: inlines calls, folds scalar constants and drops dead code."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jax_ext import _compat_jaxpr as compat
from jax_ext._rewrite.ir.graph import Graph, Node, Origin, Value, add, release
from jax_ext._rewrite.ir.op import Op, Primitive, Result, Scan, ShardMap, While
from jax_ext._rewrite.ir.sharding import constrained, from_spec, is_ordinary

_FOLDED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ["convert_element_type", "broadcast_in_dim", "reshape", "squeeze"], np.positive
    ),
    **dict.fromkeys(["pvary", "reshard", "sharding_constraint"], np.positive),
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "pow", "gt", "lt")},
    "div": np.divide,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "select_n": lambda which, *cases: cases[int(which)],
}
_CONTROL_FLOW: dict[str, type[Op]] = {"scan": Scan, "while": While, "shard_map": ShardMap}


class Reader:
    def __init__(self, *, transformed: bool) -> None:
        self._transformed = transformed
        self._orders: Iterator[int] = itertools.count()
        self._casts: dict[tuple[Value, Any], list[Value]] = {}

    def program(self, closed: Any) -> tuple[Graph, list[Any], list[Any]]:
        """Reads a call of one jit on tracers, which become the graph's inputs.

        Returns the graph, the tracers, and the sharding that the jit declares for each.
        """
        jaxpr, consts = compat.opened(closed)
        given = dict(zip(jaxpr.constvars, consts, strict=True))
        tracers = {v: x for v, x in given.items() if isinstance(x, jax.core.Tracer)}
        env = {v: Value(v.aval) if v in tracers else _constant(v, x) for v, x in given.items()}
        graph = self._graph([env[v] for v in tracers], jaxpr, env, True, None)
        declared: dict[int, Any] = {}
        for eqn in jaxpr.eqns:
            atoms = [*eqn.invars, *eqn.outvars]
            pairs = zip(atoms, itertools.chain(*compat.declared_shardings(eqn)), strict=True)
            declared |= {id(atom): sharding for atom, sharding in pairs}
        donated = {id(atom) for eqn in jaxpr.eqns for atom in compat.donated(eqn)}
        graph.result.op = Result(
            tuple(declared.get(id(v)) for v in jaxpr.outvars),
            tuple(i for i, v in enumerate(tracers) if id(v) in donated),
        )
        if graph.result.origin.eqn:  # The last equation may be under a mesh of its own.
            graph.result.origin = replace(graph.result.origin, eqn=jaxpr.eqns[-1])
        return graph, list(tracers.values()), [declared.get(id(v)) for v in tracers]

    def traced(self, origin: Origin, function: Callable[..., Any], *inputs: Value) -> Value:
        """New nodes at `origin` for the equations of `function(*inputs)`, which gives one array."""
        with compat.context_of(origin.eqn, origin.names[:0]):
            closed = jax.make_jaxpr(function)(*(value.aval for value in inputs))
        self._orders = itertools.repeat(origin.order)
        (result,) = self._inline(*_bound(closed, inputs), [], True, origin, True)
        return result

    def _graph(
        self, inputs: list[Value], jaxpr: Any, env: Any, check_vma: bool, owner: Origin | None
    ) -> Graph:
        nodes: list[Node] = []
        caller = replace(owner, names=owner.names[:0]) if owner and _is_ours(jaxpr) else None
        outputs = self._inline(jaxpr, env, nodes, check_vma, caller, bool(caller), not owner)
        origin = nodes[-1].origin if nodes else Origin(None, None, None, next(self._orders))
        graph = Graph(inputs, add(Result(), origin, outputs, ()), check_vma)
        graph.result.kept, graph.effects = True, [node for node in nodes if node.kept]
        for earlier, later in itertools.pairwise(graph.effects):
            later.after = earlier
        for node in reversed(nodes):  # JAX leaves dead code in a while loop.
            release(node)
        return graph

    def _inline(
        self,
        jaxpr: Any,
        env: dict[Any, Value],
        nodes: list[Node],
        check_vma: bool,
        caller: Origin | None,
        in_library: bool,
        outermost: bool = False,
    ) -> list[Value]:
        def read(atom: Any) -> Value:
            return _constant(atom, atom.val) if isinstance(atom, core.Literal) else env[atom]

        for eqn in jaxpr.eqns:
            name, inputs = eqn.primitive.name, list(map(read, eqn.invars))
            origin = Origin(
                eqn, eqn, eqn.source_info.name_stack, next(self._orders), _shown_type(eqn)
            )
            if caller:
                shown = caller.shown if in_library else eqn
                origin = replace(origin, shown=shown, names=caller.names + origin.names)
            if (called := compat.inlined(eqn, transformed=self._transformed)) is not None:
                before, after = compat.declared_shardings(eqn)
                inputs = inputs if outermost else _constrained(origin, inputs, before)
                inner, inner_env = _bound(called, inputs)
                library = (compat.is_library_code(inner) or _is_ours(inner)) and not outermost
                outputs = self._inline(inner, inner_env, nodes, check_vma, origin, library)
                last = replace(origin, order=next(self._orders))
                outputs = outputs if outermost else _constrained(last, outputs, after)
            elif name in ("name", "stop_gradient") and not self._transformed:
                outputs = inputs
            elif _narrows(eqn) and not self._transformed:
                # Each of Flax's layers casts a norm's result for itself, and one call gives all.
                if (cast := (inputs[0], eqn.outvars[0].aval)) not in self._casts:
                    nodes.append(self._node(origin, inputs, check_vma))
                    self._casts[cast] = nodes[-1].outputs
                outputs = self._casts[cast]
            else:
                nodes.append(self._node(origin, inputs, check_vma))
                outputs = nodes[-1].outputs
            env.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _node(self, origin: Origin, inputs: list[Value], check_vma: bool) -> Node:
        eqn = origin.eqn
        node = add(_op(eqn), origin, inputs, [v.aval for v in eqn.outvars])
        for body in compat.bodies(eqn):
            arguments = [Value(v.aval) for v in compat.opened(body)[0].invars]
            checked = node.op.check_vma if isinstance(node.op, ShardMap) else check_vma
            node.bodies.append(self._graph(arguments, *_bound(body, arguments), checked, origin))
        # Whether a call of ours with unused results runs is for JAX to say, as without the rewrite.
        ours = node.name.startswith("jax_ext_") or any(body.effects for body in node.bodies)
        node.kept = ours or compat.has_effects(eqn)
        if node.name in _FOLDED and all(value.number is not None for value in inputs):
            node.output.number = _fold(node)
        return node


def _is_ours(jaxpr: Any) -> bool:
    """What wraps an op on global arrays is traced by itself, and has no line of the user's."""
    return "/jax_ext/_primitive/" in (jaxpr.debug_info.func_src_info or "")


def _op(eqn: Any) -> Op:
    if (name := eqn.primitive.name) in _CONTROL_FLOW:
        return _CONTROL_FLOW[name](**compat.structure(eqn))
    return Primitive(name, eqn.params)


def _shown_type(eqn: Any) -> Any:
    """That of the result, or of the array from which the equation chooses or takes a statistic."""
    reduces = eqn.primitive.name.startswith(
        ("reduce_m", "reduce_prod", "arg", "top_k", "approx_top_k")
    )
    atoms = eqn.invars if reduces else eqn.outvars
    return atoms[0].aval if atoms else None


def _narrows(eqn: Any) -> bool:
    if eqn.primitive.name != "convert_element_type":
        return False
    return bool(eqn.outvars[0].aval.dtype.itemsize < eqn.invars[0].aval.dtype.itemsize)


def _bound(closed: Any, inputs: Sequence[Value]) -> tuple[Any, dict[Any, Value]]:
    jaxpr, consts = compat.opened(closed)
    env = {v: _constant(v, x) for v, x in zip(jaxpr.constvars, consts, strict=True)}
    return jaxpr, env | dict(zip(jaxpr.invars, inputs, strict=True))


def _constrained(origin: Origin, values: list[Value], shardings: Sequence[Any]) -> list[Value]:
    """A nested jit's shardings become constraints. On Explicit axes the types decide."""
    return [
        constrained(origin, value, s) if s and not s.mesh.explicit_axes else value
        for value, s in zip(values, shardings, strict=True)
    ]


def _is_real(dtype: Any) -> bool:
    kinds = (jnp.floating, jnp.integer, jnp.bool_)
    return dtype is not None and any(jnp.issubdtype(dtype, kind) for kind in kinds)


def _constant(atom: Any, x: Any) -> Value:
    value = Value(atom.aval, constant=x)
    sharding = (
        x.sharding if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) else None
    )
    if isinstance(sharding, jax.NamedSharding) and not sharding.is_fully_replicated:
        value.sharding = from_spec(sharding.spec, sharding.mesh, len(value.shape))
    if value.size == 1 and _is_real(value.dtype) and is_ordinary(value):
        with jax.transfer_guard("allow"):
            value.number = float(np.asarray(x, value.dtype).item())
    return value


def _fold(node: Node) -> float | None:
    dtype = node.output.dtype
    if not _is_real(dtype):
        return None
    with np.errstate(all="ignore"):
        exact = _FOLDED[node.name](*(np.float64(value.number) for value in node.inputs))
        return float(np.asarray(exact).astype(dtype).item())
