"""The manual's code runs, its links lead somewhere, and its API reference is the API."""

import ast
import inspect
import re

import pytest
from helpers import ROOT, devices_of, run_script

import jax_ext as jx

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def python_in(page, *, without=None):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    return "\n".join(block for block in blocks if not (without and without in block))


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/errors.md",
        "docs/jit.md",
        "docs/quickstart.md",
        "docs/kv.md",
        "docs/matmul.md",
        "docs/experts.md",
        "docs/global_arrays.md",
        pytest.param("docs/porting.md", marks=pytest.mark.xla_collectives),
    ],
)
def test_the_code_runs(page):
    devices_of(2)
    source = python_in(page, without="flax")
    assert "assert" in source
    run_script(source, deadline=300)


@pytest.mark.xla_collectives
def test_the_flax_example_runs():
    devices_of(2)
    # Flax uses private parts of jax, so it can lag behind the newest release.
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    source = python_in("docs/porting.md")
    assert "nnx.Module" in source
    run_script(source, deadline=300)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_reference_names_every_export():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in jx.__all__ if not re.search(rf"\bjx\.{name}\b", text)] == []


def test_the_reference_gives_the_true_signatures():
    found = re.findall(r"^jx\.([\w.]+)(\(.*?\))(?: ->|$)", python_in("docs/api.md"), re.M | re.S)
    assert len(found) > 10
    for name, written in found:
        function = jx
        for part in name.split("."):
            function = getattr(function, part)
        parameters = inspect.signature(function).parameters.values()
        bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
        true, written = (f"def f{text}: ..." for text in (inspect.Signature(bare), written))
        assert ast.unparse(ast.parse(written)) == ast.unparse(ast.parse(true)), name


def test_the_setting_that_cannot_be_refused_is_a_sharp_edge():
    edges = (ROOT / "docs/errors.md").read_text().split("## Sharp edges")[1].split("\n- ")
    assert any("scheduling_mode" in edge and "compiler_options" in edge for edge in edges)


def test_the_advice_after_a_timeout_is_to_cancel():
    """After a `release`, a late send would take room that nothing frees."""
    (row,) = re.findall(r"^\| `TIMEOUT` .*", (ROOT / "docs/kv.md").read_text(), re.M)
    assert re.findall("cancel|release", row) == ["cancel"]
