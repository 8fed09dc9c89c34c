"""What the example loads, and how it says so."""

import json
import tomllib

import pytest
from helpers import TESTS
from packaging.requirements import Requirement

from jax_ext.examples import _checkpoint, _options

WORDS = {"?": 0, "hello": 1, "world": 2}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "vocab": WORDS, "unk_token": "?"},
}


def test_a_tokenizer_loads_with_the_installed_release(tiny_model):
    folder = tiny_model()
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    checkpoint = _checkpoint.load(str(folder))
    assert checkpoint.encode("world hello there") == [2, 1, 0]
    assert checkpoint.decode([1, 2]) == "hello world"


def test_the_extra_allows_the_tokenizers_that_transformers_needs():
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
    wanted = {r.name: r for r in map(Requirement, project["optional-dependencies"]["example"])}
    assert all(version in wanted["tokenizers"].specifier for version in ("0.23.2", "1.0.1"))


def test_the_help_and_the_refusal_name_the_model_types(tiny_model, capsys):
    with pytest.raises(ValueError, match=r"model_type='qwen2'.* \['llama', 'mistral'\]"):
        _checkpoint.load(str(tiny_model(model_type="qwen2")))
    with pytest.raises(SystemExit):
        _options.parse(["--help"])
    assert "model_type is llama or mistral" in " ".join(capsys.readouterr().out.split())
