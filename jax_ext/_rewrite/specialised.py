"""The `jax.jit` of a function's rewritten program, for one placement of its arguments."""

import contextlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax import jit as jax_jit  # `install()` replaces `jax.jit`.
from jax.experimental.layout import Format
from jax.sharding import NamedSharding

from jax_ext._primitive.workspace import require_open
from jax_ext._rewrite.call import Call, Settings, failed, name_of
from jax_ext._rewrite.ir.graph import Graph
from jax_ext._rewrite.ir.read import Reader
from jax_ext._rewrite.ir.sharding import from_spec, is_ordinary
from jax_ext._rewrite.pipeline import rewrite
from jax_ext._rewrite.report import Report
from jax_ext._rewrite.targets import context_of, find_targets, targets_of
from jax_ext._setup.workspace import Workspace

_TRACING_OPTIONS = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")


class Specialised:
    """`fun` gives the function, which this must not keep alive.

    Each trace of `jit` sets `report`, and adds the workspaces that its program uses to `used`.
    """

    def __init__(
        self, fun: Callable[[], Any], settings: Settings, call: Call, used: list[Workspace]
    ) -> None:
        self._fun, self._settings, self._call, self._used = fun, settings, call, used
        self._name = name_of(fun())
        self.report: Report | None = None

        def rewritten(*args: Any, **kwargs: Any) -> Any:
            return self._trace(args, kwargs)

        rewritten.__name__ = rewritten.__qualname__ = self._name
        with contextlib.suppress(TypeError, ValueError):  # Not every callable has one.
            rewritten.__signature__ = inspect.signature(fun())  # type: ignore[attr-defined]
        self.jit: Any = jax_jit(rewritten, **settings.options)

    def _trace(self, args: Any, kwargs: Any) -> Any:
        ws, _, options = self._settings
        if ws is not None:
            require_open("jit", ws)
            self._use(ws)
        inner, trees = jax_jit(self._fun(), **_inner_options(options)), list[Any]()

        def flat() -> list[Any]:
            leaves, tree = jax.tree.flatten(inner(*args, **kwargs))
            trees.append(tree)
            return leaves

        closed = jax.make_jaxpr(flat)()
        try:
            leaves = map(id, jax.tree.leaves((args, kwargs)))
            shardings = dict(zip(leaves, self._call.shardings, strict=True))
            results, report = self._rewrite(closed, shardings)
        except Exception as error:
            results, report = None, Report(complaints=[failed(self._name, error)])
        if ws and report.is_empty:
            report.complaints.append(
                f"jx.jit found nothing to rewrite in {self._name}, over the axes of {ws}. "
                "Are the weights sharded over them, and passed as arguments?"
            )
        self.report, report.name = report, self._name
        if report.complaints:
            warnings.warn("\n".join(report.complaints), stacklevel=1)
        return inner(*args, **kwargs) if results is None else trees[0].unflatten(results)

    def _rewrite(self, closed: Any, given: dict[int, Any]) -> tuple[Any, Report]:
        """The results, or None if the program stays as it is."""
        (ws, max_bytes, options), call = self._settings, self._call
        first, tracers = _read(call, closed, given)
        formats = any(isinstance(s, Format) for s in jax.tree.leaves(options.get("out_shardings")))
        context = context_of(first, call.mesh, max_bytes, call.transformed, formats)
        targets, unused = targets_of(ws, context) if ws else find_targets(context, first), [first]
        program, results, failures = rewrite(
            self._name,
            lambda: unused.pop() if unused else _read(call, closed, given)[0],
            targets,
            tracers,
        )
        for target in targets:
            if target.has_workspace and results is not None:
                self._use(getattr(target.ws, "_original", target.ws))
        # Notes of a program that is not rewritten because passes failed would mislead.
        report = Report() if failures and results is None else Report.of(program)
        report.complaints += [
            f"jx.jit leaves the fusions of its pass {name} in {self._name} to XLA, because the "
            f"pass failed on jax {jax.__version__}:\n{trace}"
            for name, trace in failures.items()
        ]
        return results, report

    def _use(self, ws: Workspace) -> None:
        if ws not in self._used:
            self._used.append(ws)


def _inner_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those that the rewrite reads from the traced program. Layouts are the outer jit's alone."""
    shardings = {
        name: jax.tree.map(lambda s: s.sharding if isinstance(s, Format) else s, options[name])
        for name in ("in_shardings", "out_shardings")
        if name in options
    }
    return shardings | {name: options[name] for name in _TRACING_OPTIONS if name in options}


def _read(call: Call, closed: Any, given: dict[int, Any]) -> tuple[Graph, list[Any]]:
    program, tracers, declared = Reader(transformed=call.transformed).program(closed)
    program.arguments = [s or given.get(id(x)) for s, x in zip(declared, tracers, strict=True)]
    for value, sharding in zip(program.inputs, program.arguments, strict=True):
        if isinstance(sharding, NamedSharding) and is_ordinary(value):
            value.sharding = from_spec(sharding.spec, sharding.mesh, len(value.shape))
    return program, tracers
