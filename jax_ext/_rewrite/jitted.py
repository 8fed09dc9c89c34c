"""What `jx.jit` returns: one jit of the rewritten function for each placement of its arguments."""

import contextlib
import functools
import sys
import types
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
from jax import jit as jax_jit  # `install()` replaces `jax.jit`.

from jax_ext import _compat_jaxpr as compat
from jax_ext._compat import trace_state_clean
from jax_ext._rewrite import stages
from jax_ext._rewrite.call import Call, Settings, failed, name_of, this_jax
from jax_ext._runtime import first_failure

if TYPE_CHECKING:
    from jax_ext._rewrite.report import Report
    from jax_ext._rewrite.specialised import Specialised
    from jax_ext._setup.workspace import Workspace

Function = Callable[..., Any]

MAX_BYTES = 32 << 20

printed: set[str] | None = None
"""The reports that have gone to standard error. None unless they are to, as under `--explain`."""


class _Programs(NamedTuple):
    settings: Settings
    fun: Callable[[], Any]
    jits: "dict[Call, Specialised]"
    used: "list[Workspace]"


_shared: dict[int, list[_Programs]] = {}


def _programs_of(fun: Function, settings: Settings) -> _Programs:
    """As under `jax.jit`, wrapping one function again does not compile it again."""
    if settings.ws is None:
        with contextlib.suppress(TypeError):  # It has no weak references.
            reference = weakref.ref(fun)
            if id(fun) not in _shared:
                weakref.finalize(fun, _shared.pop, id(fun), None).atexit = False
            known = _shared.setdefault(id(fun), [])
            known[:] = [each for each in known if not any(ws._closed for ws in each.used)]
            if not any(each.settings == settings for each in known):
                known.append(_Programs(settings, reference, {}, []))
            return next(each for each in known if each.settings == settings)
    return _Programs(settings, lambda: fun, {}, [])


class Jitted:
    """What `jx.jit` returns. It is called, lowered and traced as a `jax.jit` is."""

    def __init__(self, fun: Function, settings: Settings) -> None:
        stages.refuse_concurrent_graphs(settings.options.get("compiler_options"))
        self._plain: Any = jax_jit(fun, **settings.options)
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._settings = fun, settings
        self._start()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for ws in self._used:  # A healthy step pays for one native call, and no Python frame.
            if ws._closed or (ws._group and first_failure(ws._group.key)):
                self._after_failure(ws)
        return self._dispatch(*args, **kwargs)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        """Libraries read the attributes that `jax.jit` copies from a function, and its own."""
        if name == "_plain":
            raise AttributeError(name)
        return getattr(self._dispatch if name == "_cache_size" else self._plain, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self._fun, self._settings)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        lowered: jax.stages.Lowered = self.trace(*args, **kwargs).lower()
        return lowered

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        traced: jax.stages.Traced = self._traced(args, kwargs)[1]
        return traced

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._plain.eval_shape(*args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """What each site became or why it was left, XLA's own collectives, and totals.

        It compiles the program, and does not run it.
        """
        try:
            call = Call.of(args, kwargs)
        except Exception as error:
            return self._give_up(error)
        fresh = self._specialised(call, [])
        compiled = fresh.jit.lower(*args, **kwargs).compile()
        return fresh.report.text(compiled.as_text() or "") if fresh.report else ""

    def clear_cache(self) -> None:
        self._programs.jits.clear()
        self._plain.clear_cache()
        self._start()

    def _after_failure(self, ws: "Workspace") -> None:
        if ws._closed and self._settings.ws is None:  # One that `jx.jit` made is made again.
            self._start()
        else:
            ws.check()

    def _start(self) -> None:
        self._programs = _programs_of(self._fun, self._settings)
        self._used = self._programs.used
        try:
            self._dispatch = compat.fast_dispatch(self._fun, self._plain, self._choose)
        except Exception as error:
            warnings.warn(f"jx.jit dispatches in Python on {this_jax(error)}", stacklevel=4)
            self._dispatch = lambda *args, **kwargs: self._choose(*args, **kwargs)(*args, **kwargs)

    def _choose(self, /, *args: Any, **kwargs: Any) -> Any:
        """The jit that is to run a call that JAX's C++ cache has not seen."""
        try:
            is_outermost = trace_state_clean() or not compat.is_staging()
        except Exception as error:
            self._give_up(error)
            return self._plain
        if not is_outermost:
            if self._settings.ws:
                warnings.warn(
                    f"jx.jit of {name_of(self._fun)} is inside another jit or a loop, where it "
                    "cannot see its arguments' shardings, so all is left to XLA. Make it the "
                    "outermost jit.",
                    stacklevel=4,
                )
            return self._plain
        chosen, traced = self._traced(args, kwargs)
        if printed is not None and isinstance(traced, stages.Traced) and trace_state_clean():
            traced.lower().compile()
        _check(self._used)  # The trace may have added a workspace that has failed.
        return chosen

    def _traced(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        try:
            call = Call.of(args, kwargs)
        except Exception as error:
            self._give_up(error)
            return self._plain, self._plain.trace(*args, **kwargs)
        if self._settings.ws is None and not self._has_devices(call):
            traced = self._plain.trace(*args, **kwargs)
            if not compat.names_a_mesh(traced):
                return self._plain, traced
        if self._settings.ws is None and any(ws._closed for ws in self._used):
            self._start()
        _, _, jits, used = self._programs
        chosen = jits[call] = jits.get(call) or self._specialised(call, used)
        traced = chosen.jit.trace(*args, **kwargs)
        report, chosen.report = chosen.report, None
        hooks = stages.Hooks(functools.partial(_check, used), functools.partial(_print, report))
        plain = None if self._settings.ws else functools.partial(self._plain.trace, *args, **kwargs)
        return chosen.jit, stages.traced(traced, hooks, plain)

    def _specialised(self, call: Call, used: "list[Workspace]") -> "Specialised":
        # The passes are imported here, so that a program on one device does not wait for them.
        from jax_ext._rewrite.specialised import Specialised

        return Specialised(self._programs.fun, self._settings, call, used)

    def _has_devices(self, call: Call) -> bool:
        """Whether the arguments, the options or the context put the program on several devices."""
        declared = [self._settings.options.get(f"{side}_shardings") for side in ("in", "out")]
        shardings = [getattr(s, "sharding", s) for s in jax.tree.leaves(declared)]
        counts = (getattr(s, "num_devices", 1) for s in [*call.shardings, *shardings])
        return call.mesh.size > 1 or any(count > 1 for count in counts)

    def _give_up(self, error: Exception) -> str:
        """Warns, and returns what it said."""
        complaint = failed(name_of(self._fun), error)
        warnings.warn(complaint, stacklevel=1)
        return complaint


class Bound(Jitted):
    """For a bound method or a partial of a `jax.jit`, whose options count the bound arguments."""

    def __init__(self, fun: Function, settings: Settings, args: Any, kwargs: Any) -> None:
        super().__init__(fun, settings)
        self._args, self._kwargs = args, kwargs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*self._args, *args, **self._kwargs | kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Bound, (self._fun, self._settings, self._args, self._kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        return super().trace(*self._args, *args, **self._kwargs | kwargs)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return super().eval_shape(*self._args, *args, **self._kwargs | kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        return super().explain(*self._args, *args, **self._kwargs | kwargs)


def _check(used: "list[Workspace]") -> None:
    for ws in used:
        ws.check()


def _print(report: "Report | None", compiled: jax.stages.Compiled) -> None:
    if printed is not None and report and report.sites:
        text = f"jx.jit of {report.name}:\n{report.text(compiled.as_text() or '')}\n"
        if text not in printed:
            printed.add(text)
            print(text, file=sys.stderr, flush=True)
