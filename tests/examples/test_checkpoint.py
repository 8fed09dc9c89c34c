"""What the example loads from a model's folder, and how it refuses the rest."""

import json
import tomllib

import numpy as np
import pytest
from helpers import TESTS
from packaging.requirements import Requirement
from safetensors.numpy import save

from jax_ext.examples import _options, generate
from jax_ext.examples._decode import Completion

CONFIG = {"model_type": "llama", "vocab_size": 4, "hidden_size": 32, "intermediate_size": 8}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 16, "eos_token_id": 1}
SPACES = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}
WORDS = {"▁?": 0, "▁hello": 1, "▁world": 2, "▁beyond": 4}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": SPACES,
    "decoder": SPACES,
    "model": {"type": "WordLevel", "vocab": WORDS, "unk_token": "▁?"},
}
EMBEDDING, HEAD, SHAPE = "model.embed_tokens.weight", "lm_head.weight", (4, 32)
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


def weights(embedding=None, head=None, dtype=np.float32):
    fills = {EMBEDDING: embedding, HEAD: head}
    return save({name: np.full(SHAPE, x, dtype) for name, x in fills.items() if x is not None})


def config(**changes):
    return {"config.json": CONFIG | changes}


def generation(**settings):
    return {"generation_config.json": settings}


def index(*names):
    return {SINGLE: None, INDEX: {"weight_map": dict(zip([EMBEDDING, HEAD], names, strict=False))}}


@pytest.fixture
def load(tmp_path):
    """Loads a good folder with these files added or replaced. None takes a file away."""

    def run(files, *arguments):
        good = {"config.json": CONFIG, "tokenizer.json": TOKENIZER, SINGLE: weights(1, 2)}
        for name, content in (good | files).items():
            if content is not None:
                data = content if isinstance(content, bytes) else json.dumps(content).encode()
                (tmp_path / name).write_bytes(data)
        options = _options.parse([f"--model={tmp_path}", "--prompt=hello", *arguments])
        checkpoint = generate.load(options)
        generate.encode(options, checkpoint)
        checkpoint.tensor(EMBEDDING, SHAPE)
        return checkpoint

    return run


def test_the_first_new_word_keeps_its_space(load):
    options = _options.parse(["--prompt=hello"])
    [result] = generate.describe(options, load({}), [[1]], [[Completion([2, 1], [0.0, 0.0])]])
    assert result["text"] == " world hello"


@pytest.mark.parametrize(
    ("files", "value"),
    [
        ({"model_old.safetensors": weights(3), "model-0.safetensors": weights(4)}, 1),
        (
            index("model-1.safetensors")
            | {"model-1.safetensors": weights(3), "model-2.safetensors": weights(4)},
            3,
        ),
        (
            index("model-2.safetensors")
            | {"model-1.safetensors": weights(3), "model-2.safetensors": weights(4)},
            4,
        ),
        (index("any.safetensors") | {"any.safetensors": weights(3), SINGLE: weights(5)}, 5),
    ],
)
def test_the_single_file_counts_or_else_the_index(load, files, value):
    assert (load(files).tensor(EMBEDDING, SHAPE) == value).all()


@pytest.mark.parametrize(
    ("stored", "tied", "embedding"),
    [((1, None), True, 1), ((1, 1), True, 1), ((None, 2), True, 2), ((1, 2), False, 1)],
)
def test_embeddings_are_tied_unless_the_file_has_another_head(load, stored, tied, embedding):
    checkpoint = load(config(tie_word_embeddings=True) | {SINGLE: weights(*stored)})
    assert checkpoint.config.tied_embeddings == tied
    assert (checkpoint.tensor(EMBEDDING, SHAPE) == embedding).all()


@pytest.mark.parametrize(
    ("files", "field", "value"),
    [
        ({}, "eos_ids", (1,)),
        (generation(eos_token_id=[2, 3]), "eos_ids", (2, 3)),
        (generation(eos_token_id=0), "eos_ids", (0,)),
        (generation(), "eos_ids", ()),
        (config(repetition_penalty=2) | generation(min_p=0.1, repetition_penalty=1.0), "layers", 1),
        ({"config.json": json.dumps(CONFIG).encode("utf-8-sig")}, "layers", 1),
        ({}, "eps", 1e-6),
        (config(model_type="mistral"), "kv_heads", 8),
        (config(model_type="mistral", sliding_window=None), "window", None),
        (config(sliding_window=32), "window", ("sliding_window", 32)),
        (config(rope_theta=5, rope_parameters={"rope_theta": 7}), "rope_theta", 7),
        (
            config(
                rope_parameters={"rope_theta": 7}, rope_scaling=LLAMA3, max_position_embeddings=9
            ),
            "llama3_rope",
            {
                "factor": 8,
                "low_freq_factor": 1,
                "high_freq_factor": 4,
                "original_max_position_embeddings": 9,
            },
        ),
    ],
)
def test_settings_are_read_as_in_transformers(load, files, field, value):
    assert getattr(load(files).config, field) == value


def test_the_user_is_told_of_the_settings_that_the_command_line_replaces(load, capsys):
    load(generation(do_sample=True, temperature=0.6))
    assert "replace do_sample=True, temperature=0.6 of " in capsys.readouterr().err


REFUSALS = [
    ({"config.json": None}, r"config.json is missing"),
    ({"config.json": b'{"model_type": "llama",}'}, r"config.json is damaged.* line 1 column 2"),
    ({"config.json": []}, r"config.json must hold a JSON object"),
    (config(num_hidden_layers=2.0), r"config.json has num_hidden_layers=2.0, .* an integer"),
    (config(hidden_size=None), r"config.json lacks hidden_size"),
    (config(rms_norm_eps="1e-5"), r'config.json has rms_norm_eps="1e-5"'),
    (config(tie_word_embeddings="false"), r'config.json has tie_word_embeddings="false"'),
    (config(num_key_value_heads=3), r"config.json has num_key_value_heads=3"),
    (config(rope_theta=None), r"config.json has rope_theta=null"),
    (config(head_dim=3), r"config.json has head_dim=3"),
    (config(model_type="qwen2"), r'config.json has model_type="qwen2".* "llama" or "mistral"'),
    (config(rope_scaling={"type": "linear"}), r'config.json has rope_scaling.type="linear"'),
    (config(rope_scaling={"type": "llama3"}), r"config.json lacks rope_scaling.factor"),
    (config(partial_rotary_factor=0.5), r"config.json has partial_rotary_factor=0.5"),
    (config(sliding_window=31), r"config.json .* sliding_window=31"),
    (config(model_type="mistral"), r"config.json .* sliding_window=4096", "--max-new-tokens=4097"),
    (config(transformers_weights="a.safetensors"), r"config.json has transformers_weights"),
    (config(no_repeat_ngram_size=2), r"/config.json has no_repeat_ngram_size=2"),
    (generation(eos_token_id="</s>"), r'generation_config.json has eos_token_id="</s>"'),
    (generation(repetition_penalty=1.1), r"generation_config.json has repetition_penalty=1.1"),
    (generation(suppress_tokens=[1]), r"generation_config.json has suppress_tokens=\[1\]"),
    (generation(num_beams=4), r"generation_config.json has num_beams=4, so pass --beams"),
    (generation(min_p=0.1), r"generation_config.json has min_p=0.1", "--temperature=1"),
    (generation(length_penalty=2), r"generation_config.json has length_penalty=2", "--beams=2"),
    ({"generation_config.json": b""}, r"generation_config.json is damaged"),
    ({"tokenizer.json": None}, r"tokenizer.json is missing"),
    ({"tokenizer.json": POINTER}, r"tokenizer.json is only a Git LFS pointer"),
    ({"tokenizer.json": TOKENIZER | {"decoder": {"type": "?"}}}, r"tokenizer.json is damaged"),
    (
        {"tokenizer_config.json": {"tokenizer_class": "T5Tokenizer"}},
        r"_config.json has tokenizer_c",
    ),
    (
        {"tokenizer_config.json": {"clean_up_tokenization_spaces": True}},
        r"_config.json has clean_up",
    ),
    ({"tokenizer_config.json": {"pad_token": 3}}, r"tokenizer_config.json has pad_token=3"),
    ({}, r"'beyond' the id 4, but .*config.json has vocab_size=4", "--prompt=beyond"),
    ({"adapter_config.json": {}}, r"adapter_config.json describes an adapter"),
    ({SINGLE: None}, r"has neither model.safetensors nor model.safetensors.index.json"),
    ({SINGLE: POINTER}, r"model.safetensors is only a Git LFS pointer"),
    ({SINGLE: weights(1, 2)[:-1]}, r"model.safetensors is damaged or cut short"),
    ({SINGLE: weights(head=2)}, r"model.safetensors lack model.embed_tokens.weight"),
    ({SINGLE: weights(1, dtype=np.int8)}, r"model.safetensors holds .* as I8"),
    (index("a.safetensors"), r"a.safetensors is missing"),
    (index("a", "b") | {"a": weights(1), "b": weights(1, 2)}, r"/a and .*/b both hold model.embed"),
    ({SINGLE: None, INDEX: {}}, r"index.json lacks weight_map"),
]


@pytest.mark.parametrize("case", REFUSALS, ids=lambda case: case[1])
def test_a_refusal_names_the_file_and_the_setting(load, case):
    files, message, *arguments = case
    with pytest.raises(ValueError, match=message):
        load(files, *arguments)


def test_the_extra_allows_the_tokenizers_that_transformers_needs():
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
    wanted = {r.name: r for r in map(Requirement, project["optional-dependencies"]["example"])}
    assert all(version in wanted["tokenizers"].specifier for version in ("0.23.2", "1.0.1"))


def test_the_help_names_the_model_types(capsys):
    with pytest.raises(SystemExit):
        _options.parse(["--help"])
    assert "model_type is llama or mistral" in " ".join(capsys.readouterr().out.split())
