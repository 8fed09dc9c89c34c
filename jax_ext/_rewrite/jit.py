"""`jx.jit`: one jit of the rewritten function for each placement of its arguments."""

import functools
import numbers
import types
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding

from jax_ext import _compat_jaxpr as compat
from jax_ext._compat import trace_state_clean
from jax_ext._primitive.workspace import require_open
from jax_ext._rewrite.ir.graph import Graph
from jax_ext._rewrite.ir.op import Result, ShardMap
from jax_ext._rewrite.ir.read import Reader
from jax_ext._rewrite.ir.sharding import constraint_of, from_spec, is_ordinary
from jax_ext._rewrite.pipeline import rewrite
from jax_ext._rewrite.report import lines
from jax_ext._rewrite.target import Target
from jax_ext._setup.workspace import Workspace

_TRACING_OPTIONS = ("static_argnums", "static_argnames", "in_shardings", "out_shardings")


def jit(
    fun: Callable[..., Any], ws: Workspace, *, max_bytes: int = 33554432, **jit_options: Any
) -> "Jitted":
    """`jax.jit(fun, **jit_options)`, with the workspace's collectives done by our ops.

    Results are the same but for rounding. It must be the outermost jit, because it goes by the
    shardings of the arguments.

    Args:
      max_bytes: a rank's largest message, 32 MiB by default. Larger ones are left to XLA.

    Example:
      step = jx.jit(decode, ws, donate_argnames="cache")
      tokens, cache = step(weights, cache, tokens)
      print(step.explain(weights, cache, tokens))
    """
    require_open("jit", ws)
    if isinstance(max_bytes, bool) or not isinstance(max_bytes, numbers.Real):
        raise TypeError(f"jit: max_bytes is {max_bytes!r}. Pass a number of bytes.")
    if not max_bytes >= 0:
        raise ValueError(f"jit: max_bytes is {max_bytes}. Pass 0 or more.")
    _refuse_concurrent_graphs(jit_options.get("compiler_options") or {})
    return Jitted(fun, ws, max_bytes, jit_options)


def _refuse_concurrent_graphs(compiler_options: Mapping[str, Any]) -> None:
    name = "xla_gpu_command_buffer_scheduling_mode"
    mode = compiler_options.get(name, "")
    # XLA also takes a mode's number, which does not say whether it is a concurrent one.
    if not isinstance(mode, str) or mode.upper().startswith("CONCURRENT"):
        raise ValueError(
            f"jit: compiler_options has {name}={mode}, which may let each rank run independent "
            "calls in its own order. Remove it."
        )


class _Call(NamedTuple):
    """What the rewrite depends on, beside all that jit's own cache goes by."""

    shardings: tuple[Any, ...]  # Of each leaf of the arguments, or None.
    mesh: Any  # The context's.
    transformed: bool  # Under grad or vmap, which will see the rewritten program.


class Jitted:
    """What `jx.jit` returns. It is called, lowered and traced as a `jax.jit` is."""

    def __init__(
        self, fun: Callable[..., Any], ws: Workspace, max_bytes: int, options: dict[str, Any]
    ) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._ws, self._max_bytes, self._options = fun, ws, max_bytes, options
        self._plain = jax.jit(fun, **options)
        self._inner: Any = jax.jit(fun, **{k: options[k] for k in _TRACING_OPTIONS if k in options})
        self._name = getattr(fun, "__name__", type(fun).__name__)
        self.clear_cache()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._dispatch(*args, **kwargs)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        lowered: jax.stages.Lowered = self.trace(*args, **kwargs).lower()
        return lowered

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        traced: jax.stages.Traced = self._specialised(args, kwargs).trace(*args, **kwargs)
        return traced

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._plain.eval_shape(*args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """A line for each site: its file and line, and what it became or why it was left."""
        report: list[str] = []
        try:
            call = _describe(args, kwargs)
        except Exception as error:
            return self._give_up(error)
        self._make(call, report).trace(*args, **kwargs)
        return "\n".join(report)

    def clear_cache(self) -> None:
        self._jits: dict[Hashable, Any] = {}
        self._inner.clear_cache()
        try:
            self._dispatch = compat.fast_dispatch(self._fun, self._plain, self._choose)
        except Exception as error:
            warnings.warn(f"jx.jit dispatches in Python on {_this_jax(error)}", stacklevel=4)
            self._dispatch = lambda *args, **kwargs: self._choose(*args, **kwargs)(*args, **kwargs)

    def _choose(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            is_outermost = trace_state_clean() or not compat.is_staging()
        except Exception as error:
            self._give_up(error)
            return self._plain
        if is_outermost:
            return self._specialised(args, kwargs)
        warnings.warn(
            f"jx.jit of {self._name} is inside another jit or a loop, where it cannot see its "
            "arguments' shardings, so all is left to XLA. Make it the outermost jit.",
            stacklevel=4,
        )
        return self._plain

    def _specialised(self, args: Any, kwargs: Any) -> Any:
        try:
            call = _describe(args, kwargs)
        except Exception as error:
            self._give_up(error)
            return self._plain
        if call not in self._jits:
            self._jits[call] = self._make(call, [])
        return self._jits[call]

    def _give_up(self, error: Exception) -> str:
        """Warns, and returns what it said."""
        complaint = _failed(self._name, error)
        warnings.warn(complaint, stacklevel=1)
        return complaint

    def _make(self, call: _Call, report: list[str]) -> Any:
        @functools.wraps(self._fun, updated=())
        def rewritten(*args: Any, **kwargs: Any) -> Any:
            require_open("jit", self._ws)
            original = functools.partial(self._inner, *args, **kwargs)
            closed, shapes = jax.make_jaxpr(lambda: original(), return_shape=True)()
            leaves = map(id, jax.tree.leaves((args, kwargs)))
            shardings = dict(zip(leaves, call.shardings, strict=True))
            try:
                results, report[:], complaints = self._rewrite(call, closed, shardings)
            except Exception as error:
                results, report[:], complaints = None, [], [_failed(self._name, error)]
            if not report and not complaints:
                complaints = [_nothing_found(self._name, self._ws)]
            if complaints:
                report.extend(complaints)
                warnings.warn("\n".join(complaints), stacklevel=1)
            return (
                original()
                if results is None
                else jax.tree.unflatten(jax.tree.structure(shapes), results)
            )

        return jax.jit(rewritten, **self._options)

    def _rewrite(
        self, call: _Call, closed: Any, given: dict[int, Any]
    ) -> tuple[Any, list[str], list[str]]:
        """The results, or None if the program stays as it is; the report; and what to warn of."""
        first, tracers = _read(call, closed, given)
        assert isinstance(first.result.op, Result)
        named = [*first.arguments, *first.result.op.shardings]
        meshes = [] if call.mesh.empty else [call.mesh]
        meshes += [s.mesh for s in named if isinstance(s, NamedSharding)]
        meshes += _meshes_in(first)
        target, unused = Target(self._ws, meshes, self._max_bytes, call.transformed), [first]
        program, results, failures = rewrite(
            self._name,
            lambda: unused.pop() if unused else _read(call, closed, given)[0],
            target,
            tracers,
        )
        complaints = [
            f"jx.jit leaves the fusions of its pass {name} in {self._name} to XLA, because the "
            f"pass failed on jax {jax.__version__}:\n{trace}"
            for name, trace in failures.items()
        ]
        return results, lines(program), complaints


def _read(call: _Call, closed: Any, given: dict[int, Any]) -> tuple[Graph, list[Any]]:
    program, tracers, declared = Reader(transformed=call.transformed).program(closed)
    program.arguments = [s or given.get(id(x)) for s, x in zip(declared, tracers, strict=True)]
    for value, sharding in zip(program.inputs, program.arguments, strict=True):
        if isinstance(sharding, NamedSharding) and is_ordinary(value):
            value.sharding = from_spec(sharding.spec, sharding.mesh, len(value.shape))
    return program, tracers


def _meshes_in(program: Graph) -> Iterator[Any]:
    for _, node in program.walk():
        if isinstance(node.op, ShardMap):
            yield node.op.mesh
        elif (sharding := constraint_of(node)) and isinstance(sharding.mesh, Mesh):
            yield sharding.mesh


def _describe(args: Any, kwargs: Any) -> _Call:
    leaves = jax.tree.leaves((args, kwargs))
    return _Call(tuple(map(_sharding, leaves)), compat.context_mesh(), not trace_state_clean())


def _sharding(x: Any) -> Any:
    if isinstance(x, jax.core.Tracer):
        x = x.to_concrete_value()
    if isinstance(x, jax.Array):
        return x.sharding if x.committed else None
    return x.sharding if isinstance(x, jax.ShapeDtypeStruct) else None


def _nothing_found(name: str, ws: Workspace) -> str:
    return (
        f"jx.jit found nothing to rewrite in {name}, over the axes of {ws}. "
        "Are the weights sharded over them, and passed as arguments?"
    )


def _failed(name: str, error: Exception) -> str:
    return f"jx.jit leaves all of {name} to XLA: it failed on {_this_jax(error)}"


def _this_jax(error: Exception) -> str:
    return f"jax {jax.__version__}, with {type(error).__name__}: {error}"
