"""All that `jx.jit` knows of JAX's private and unstable parts.

That is jit's C++ dispatch, the parameters of calls and control flow, and Shardy's passes. Private
names are looked up when they are used, so a jax that lacks one costs the rewrite and no more.
"""

import contextlib
import functools
import importlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.experimental.layout import Format
from jax.interpreters import mlir
from jax.sharding import NamedSharding

_CALLS = ("jit", "closed_call", "core_call")
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_BODIES = {
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "remat2": ("jaxpr",),
    "shard_map": ("jaxpr",),
}
_LIBRARIES = re.compile(r"/(jax/_src|flax|equinox|haiku|einops)/")
_PIPELINE = "builtin.module(sdy-propagation-pipeline)"
_TAG = "jax_ext.tag"
_A_JIT: Any = jax.jit(lambda: None)


@functools.cache
def _private(module: str) -> Any:
    return importlib.import_module(f"jax._src.{module}")


def fast_dispatch(fun: Any, plain: Any, choose: Callable[..., Any]) -> Any:
    """Runs the jit that `choose` gives for the arguments, and asks once for each signature.

    This is jit's own C++ cache, whose signature has the arguments' shardings. `plain` is a jit of
    `fun` with the same static arguments.
    """
    native, info = _private("lib")._jax, plain._jit_info
    if not callable(plain._cache_miss):
        raise TypeError("jit has no _cache_miss")
    dispatch: Any = native.pjit(
        plain.__name__,
        fun,
        lambda *args, **kwargs: choose(*args, **kwargs)._cache_miss(*args, **kwargs),
        info.static_argnums,
        info.static_argnames,
        (),
        _private("tree_util").dispatch_registry,
        _private("interpreters.pxla").cc_shard_arg,
        native.PjitFunctionCache(),
    )
    dispatch._fun = fun  # With which `jax.debug_nans` looks for the op that gave a NaN.
    return dispatch


def options_of(jitted: Any) -> tuple[Any, dict[str, Any]] | None:
    """The function and the options of a `jax.jit`, or None for anything else."""
    if type(jitted) is not type(_A_JIT):
        return None
    info = jitted._jit_info

    def placed(side: str) -> Any:
        shardings, layouts = (getattr(info, f"{side}_{x}_leaves") for x in ("shardings", "layouts"))
        leaves = [
            sharding
            if layout is None
            else Format(layout, sharding if isinstance(sharding, jax.sharding.Sharding) else None)
            for sharding, layout in zip(shardings, layouts, strict=True)
        ]
        return getattr(info, f"{side}_shardings_treedef").unflatten(leaves)

    names = ["static_argnums", "static_argnames", "donate_argnums", "donate_argnames"]
    names += ["keep_unused", "device", "backend", "inline"]
    options = {name: getattr(info, name) for name in names}
    options["compiler_options"] = dict(info.compiler_options_kvs)
    options = {name: value for name, value in options.items() if value}
    if not (info.device or info.backend):
        options |= {"in_shardings": placed("in"), "out_shardings": placed("out")}
    return jitted._fun, options


def is_for_elsewhere(options: dict[str, Any]) -> bool:
    """Whether these options of `Traced.lower` are for an export, or name another platform."""
    platforms = {"gpu" if p == "cuda" else p for p in options.get("lowering_platforms") or ()}
    is_export = getattr(options.get("_private_parameters"), "for_export", False)
    return is_export or not platforms <= {jax.default_backend()}


def outside_traces() -> Any:
    """A context in which JAX runs ops at once, though a jit is tracing the caller."""
    return _private("core").eval_context()


def devices_of(sharding: Any) -> tuple[Any, ...]:
    """In their order. It is empty for None, and for a sharding over an abstract mesh."""
    is_abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    return () if sharding is None or is_abstract else tuple(sharding._device_assignment)


def names_a_mesh(traced: Any) -> bool:
    """Whether anything inside the program has a sharding of its own."""
    found = _private("dispatch").get_intermediate_shardings(opened(traced.jaxpr)[0])
    return any(getattr(sharding, "num_devices", 1) > 1 for sharding, _ in found)


def is_staging() -> bool:
    """Whether a jit, or control flow, is tracing the caller."""
    return bool(_private("core").unsafe_am_i_under_a_jit())


def context_mesh() -> Any:
    """The mesh of `jax.set_mesh` or of `with mesh:`. It is empty outside both."""
    meshes = _private("mesh")
    mesh = meshes.get_concrete_mesh()
    return meshes.thread_resources.env.physical_mesh if mesh.empty else mesh


def is_mesh_set() -> bool:
    return not _private("mesh").get_concrete_mesh().empty


def has_effects(eqn: Any) -> bool:
    """Beside the one that only records that a collective names an axis."""
    return not all(isinstance(e, _private("core").NamedAxisEffect) for e in eqn.effects)


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr that may be closed, and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def inlined(eqn: Any, *, transformed: bool) -> Any:
    """The jaxpr that may stand in place of a call, or None.

    If the program is yet to be `transformed`, what matters to its derivative must stay.
    """
    name = eqn.primitive.name
    if name in _CALLS or (name in _CUSTOM_DERIVATIVES and not transformed):
        return eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
    if name == "remat2" and not transformed and not eqn.params["differentiated"]:
        return eqn.params["jaxpr"]
    return None


def declared_shardings(eqn: Any) -> tuple[list[Any], list[Any]]:
    """A call's `in_shardings` and `out_shardings`, with None for each that was not given."""

    def named(key: str, count: int) -> list[Any]:
        given = eqn.params.get(key, [None] * count)
        return [s if isinstance(s, NamedSharding) else None for s in given]

    return named("in_shardings", len(eqn.invars)), named("out_shardings", len(eqn.outvars))


def donated(eqn: Any) -> list[Any]:
    flags = eqn.params.get("donated_invars", ())
    return [atom for atom, flag in zip(eqn.invars, flags, strict=False) if flag]


def bodies(eqn: Any) -> list[Any]:
    if eqn.primitive.name == "cond":
        return list(eqn.params["branches"])
    return [eqn.params[key] for key in _BODIES.get(eqn.primitive.name, ())]


def structure(eqn: Any) -> dict[str, Any]:
    """The parameters of a scan, a while loop or a shard_map, under names that every jax shares."""
    name, params = eqn.primitive.name, eqn.params
    if name == "scan":
        body = opened(params["jaxpr"])[0]

        def unstacked(outer: Any, inner: Any) -> int:
            ranks = [[getattr(v.aval, "ndim", 0) for v in side] for side in (outer, inner)]
            return sum(a == b for a, b in zip(*ranks, strict=True))

        carries = unstacked(eqn.outvars, body.outvars)
        counts = {"consts": unstacked(eqn.invars, body.invars) - carries, "carries": carries}
        return counts | {key: params[key] for key in ("length", "reverse", "unroll")}
    if name == "while":
        return {"cond_consts": params["cond_nconsts"], "consts": params["body_nconsts"]}
    kept = {key: params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
    return kept | {"axis_names": params["newly_manual_axes"]}


def bind(eqn: Any, args: Sequence[Any], new_bodies: Sequence[Callable[..., Any]] = ()) -> list[Any]:
    """Binds an equation again. `new_bodies` have the types of its own."""
    params = eqn.params
    if new_bodies:
        traced = []
        for old, new in zip(bodies(eqn), new_bodies, strict=True):
            # The jit keeps the constants, which not all control flow can hold.
            closed = jax.make_jaxpr(jax.jit(new))(*(v.aval for v in opened(old)[0].invars))
            traced.append(closed if isinstance(old, type(closed)) else closed.jaxpr)
        keys = _BODIES.get(eqn.primitive.name)
        params = params | (
            dict(zip(keys, traced, strict=True)) if keys else {"branches": tuple(traced)}
        )
    out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(params))
    return list(out) if eqn.primitive.multiple_results else [out]


def weakly_typed(x: Any) -> Any:
    return jax.lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


@contextlib.contextmanager
def context_of(eqn: Any, names: Any) -> Iterator[None]:
    """The mesh, the settings and the source that an equation was traced with."""
    source_info_util = _private("source_info_util")
    stack = source_info_util.current_name_stack() + names
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=stack),
        eqn.ctx.manager,
    ):
        yield


@contextlib.contextmanager
def inside_shard_map(mesh: Any, check_vma: bool) -> Iterator[None]:
    """A context like the inside of a shard_map, in which collectives can name its axes."""
    with (
        _private("config")._check_vma(check_vma),
        _private("core").extend_axis_env_nd(list(mesh.shape.items())),
    ):
        yield


def mesh_of(eqn: Any) -> Any:
    with eqn.ctx.manager:
        return jax.sharding.get_abstract_mesh()


def is_library_code(jaxpr: Any) -> bool:
    """Such a function is traced once for all its callers, so its own lines say nothing."""
    return bool(_LIBRARIES.search(jaxpr.debug_info.func_src_info or ""))


def frames(eqn: Any) -> list[tuple[str, str, int]]:
    """The file, function and line of each call outside JAX, from the innermost."""
    found = _private("source_info_util").user_frames(eqn.source_info.traceback)
    return [(frame.file_name, frame.function_name, frame.start_line) for frame in found]


@functools.cache
def _tag_primitive() -> Any:
    def lower(ctx: Any, x: Any, *, number: int) -> list[Any]:
        op = importlib.import_module("jaxlib.mlir.dialects.stablehlo").NegOp(x)
        op.attributes[_TAG] = mlir.ir.StringAttr.get(str(number))
        return [op.result]

    primitive = _private("core").Primitive("jax_ext_tag")  # `jax.extend` is slow to import.
    primitive.def_abstract_eval(lambda x, *, number: x)
    mlir.register_lowering(primitive, lower, cacheable=False)
    return primitive


def tag(x: Any, number: int) -> Any:
    """Marks a value for `propagated`. It is an elementwise op, in a program that never runs."""
    return _tag_primitive().bind(x, number=number)


@functools.cache
def _invariant_primitive() -> Any:
    def retyped(x: Any, *, axes: frozenset[Any]) -> Any:
        kind = x.manual_axis_type
        return x.update(manual_axis_type=kind.update(varying=kind.varying - axes))

    primitive = _private("core").Primitive("typed_invariant")
    primitive.def_abstract_eval(retyped)
    mlir.register_lowering(primitive, lambda ctx, x, *, axes: [x])
    return primitive


def typed_invariant(x: Any, axes: Sequence[Any]) -> Any:
    """`x`, typed as the same along these manual axes. It runs nothing, and has no derivative."""
    if gone := jax.typeof(x).manual_axis_type.varying & frozenset(axes):
        return _invariant_primitive().bind(x, axes=frozenset(gone))
    return x


def propagated(lowered: jax.stages.Lowered) -> dict[int, tuple[tuple[str, ...], ...]]:
    """The axes that Shardy gives each dimension of each tag. Part of an axis has a `:` in it."""
    if not jax.config.values.get("jax_use_shardy_partitioner", True):
        raise NotImplementedError("the Shardy partitioner is switched off")
    module, found = lowered.compiler_ir(), {}
    assert module is not None

    def visit(op: Any) -> Any:
        if op.name == "stablehlo.negate" and _TAG in op.attributes:
            dims: list[str] = [""] * op.results[0].type.rank
            if dims and "sdy.sharding" in op.attributes:
                text = str(op.attributes["sdy.sharding"])
                dims = re.findall(r"{(.*?)}", re.findall(r", \[({.*?}(?:p\d+)?)\]", text)[0])
            axes = (re.findall(r'"(.*?)"(:?)', dim) for dim in dims)
            found[int(op.attributes[_TAG].value)] = tuple(tuple(map("".join, a)) for a in axes)
        return mlir.ir.WalkResult.ADVANCE

    with module.context:
        passes = importlib.import_module("jaxlib.mlir.passmanager").PassManager.parse(_PIPELINE)
        passes.enable_verifier(False)  # JAX has verified the module, and it is never compiled.
        passes.run(module.operation)
        module.operation.walk(visit)
    return found
