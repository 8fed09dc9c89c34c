"""JAX's ahead-of-time stages, with the checks that a call of a `jx.jit` makes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from jax_ext import _compat_jaxpr as compat


class Hooks(NamedTuple):
    before_run: Callable[[], None]
    after_compile: Callable[[jax.stages.Compiled], None]


def refuse_concurrent_graphs(compiler_options: Mapping[str, Any] | None) -> None:
    name = "xla_gpu_command_buffer_scheduling_mode"
    mode = (compiler_options or {}).get(name, "")
    # XLA also takes a mode's number, which does not say whether it is a concurrent one.
    if not isinstance(mode, str) or mode.upper().startswith("CONCURRENT"):
        raise ValueError(
            f"jit: compiler_options has {name}={mode}, which may let each rank run independent "
            "calls in its own order. Remove it."
        )


def hooked(stage: Any, kind: type, hooks: Hooks) -> Any:
    """The stage itself, as a `kind`. Only JAX can construct one."""
    stage.__class__, stage._hooks = kind, hooks
    return stage


def traced(stage: Any, hooks: Hooks, trace_plain: Callable[[], Any] | None) -> Any:
    """`trace_plain` gives the program as it was, if the user has named no workspace."""
    stage._trace_plain = trace_plain
    return hooked(stage, Traced, hooks)


class Traced(jax.stages.Traced):
    _hooks: Hooks
    _trace_plain: Callable[[], Any] | None

    def lower(self, **options: Any) -> Any:
        # A program for `jax.export`, or for another platform, cannot use this process's workspaces.
        if self._trace_plain and compat.is_for_elsewhere(options):
            return self._trace_plain().lower(**options)
        return hooked(super().lower(**options), Lowered, self._hooks)


class Lowered(jax.stages.Lowered):
    _hooks: Hooks

    def compile(self, compiler_options: Any = None, **options: Any) -> Any:
        refuse_concurrent_graphs(compiler_options)
        compiled = super().compile(compiler_options, **options)
        self._hooks.after_compile(compiled)
        return hooked(compiled, Compiled, self._hooks)


class Compiled(jax.stages.Compiled):
    _hooks: Hooks

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._hooks.before_run()
        return super().__call__(*args, **kwargs)  # type: ignore[no-untyped-call]
