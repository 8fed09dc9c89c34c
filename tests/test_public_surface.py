"""What an editor or a type checker sees of the package."""

import inspect
import typing

import pytest

import jax_ext as jx


def functions():
    for module in jx, jx.reference:
        for name in module.__all__:
            member = getattr(module, name)
            if inspect.isfunction(member):
                yield member
            elif inspect.isclass(member) and not issubclass(member, tuple | int):
                methods = inspect.getmembers(member, inspect.isfunction)
                yield from (f for name, f in methods if name == "__init__" or name[0] != "_")


@pytest.mark.parametrize(
    "function", list(functions()), ids=lambda f: f"{f.__module__}.{f.__qualname__}"
)
def test_keywords_have_names_and_results_have_public_types(function):
    kinds = {parameter.kind for parameter in inspect.signature(function).parameters.values()}
    # jx.jit only passes keywords on, to jax.jit and to the caller's function.
    assert inspect.Parameter.VAR_KEYWORD not in kinds or "._rewrite." in function.__module__
    result = typing.get_type_hints(function)["return"]
    if getattr(result, "__module__", "").startswith("jax_ext"):
        assert getattr(jx, result.__name__) is result
        assert result.__name__ in jx.__all__


@pytest.mark.parametrize("name", jx.reference.__all__)
def test_the_reference_takes_what_the_kernels_take(name):
    ours, reference = (inspect.signature(getattr(m, name)).parameters for m in (jx, jx.reference))
    want = [(key.replace("axis_name", "ws"), p.kind, p.default) for key, p in reference.items()]
    assert [(key, p.kind, p.default) for key, p in ours.items()] == want
