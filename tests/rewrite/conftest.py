import jax
import pytest

import jax_ext as jx
from jax_ext._rewrite import pipeline
from jax_ext._rewrite.edits import chain
from jax_ext._rewrite.ir.verify import verify
from jax_ext._rewrite.passes import unroll_scans


@pytest.fixture(autouse=True)
def matmuls_in_float32():
    """A GPU would otherwise round a matmul's operands to ten bits."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(autouse=True)
def verified_after_each_pass(monkeypatch):
    monkeypatch.setattr(pipeline, "checks", [verify])


@pytest.fixture(autouse=True)
def nothing_left_behind():
    yield
    jx.uninstall()
    for ws in jx.workspaces():
        ws.close()


@pytest.fixture
def however_small(monkeypatch):
    monkeypatch.setattr(chain, "why_not_faster", lambda *_, **__: None)


@pytest.fixture
def not_unrolled(monkeypatch):
    monkeypatch.setattr(unroll_scans, "_MAX_UNROLL", 1)
