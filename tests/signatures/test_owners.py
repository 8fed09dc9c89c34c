"""What cannot ask the native module, such as `_spec` and the stub, agrees with it."""

import ast
from pathlib import Path

import pytest

import jax_ext as jx
from jax_ext import _native
from jax_ext._spec.all_reduce_arguments import FORMATS
from jax_ext._spec.logits_arguments import LONGEST_LIST


@pytest.mark.parametrize("platform", _native.backends)
def test_each_back_end_implements_every_declared_op(platform):
    assert "all_reduce" in _native.signatures
    assert sorted(_native.backends[platform].ops) == sorted(_native.signatures)


def test_every_status_is_public_with_its_released_number():
    assert {status.name: status.value for status in jx.Status} == _native.STATUSES
    released = "OK NOT_READY TIMEOUT EVICTED FULL TOO_LARGE DUPLICATE BAD_INDEX BROKEN"
    assert [jx.Status[name] for name in released.split()] == list(range(9))


def test_the_argument_checks_allow_what_the_kernels_can_do():
    assert LONGEST_LIST == _native.Logits.LONGEST_LIST
    assert list(FORMATS) == _native.signatures["all_reduce_norm_quant"].settings["format"]


def public(names):
    return {name for name in names if not name.startswith("_")}


def declared(node):
    targets = [getattr(x, "target", None) or getattr(x, "targets", [x])[0] for x in node.body]
    return public(getattr(x, "id", None) or getattr(x, "name", "_") for x in targets)


def test_the_stub_has_the_names_that_the_module_has():
    stub = ast.parse(Path(jx.__file__).with_name("_native.pyi").read_text())
    unbuilt = set() if "cuda" in _native.backends else {"Machine", "machine"}
    assert declared(stub) - unbuilt == public(vars(_native))
    for node in stub.body:
        if isinstance(node, ast.ClassDef) and node.name not in unbuilt:
            built = getattr(_native, node.name)
            assert declared(node) == public(getattr(built, "__members__", vars(built))), node.name
