"""The example's tokenizer against Transformers' `AutoTokenizer`.

tokenized.json holds what Transformers 5.27.1 makes of each folder. To record it again, run this
file with a Python that has Transformers and pytest.
"""

import json
import tempfile
from pathlib import Path

import pytest

RECORD = Path(__file__).with_name("tokenized.json")
TEXTS = ["a b ab", " a  12", "<s>a</s> b<x>a <y> é", "A<|endoftext|>b"]
FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)


def token(content, **flags):
    return {"content": content, **FLAGS, "special": True, **flags}


def bpe(pieces, merges, **options):
    vocab = {piece: i for i, piece in enumerate(pieces)}
    return {"type": "BPE", "vocab": vocab, "merges": merges, **options}


PIECES = ["<unk>", "<s>", "</s>", *"▁abA12<>xys/", "▁a", "▁b", "▁ab"]
PIECES += [f"<0x{byte:02X}>" for byte in range(256)]
SPACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
LLAMA = {
    "version": "1.0",
    "added_tokens": [{"id": i, **token(piece)} for i, piece in enumerate(PIECES[:3])],
    "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, SPACE]},
    "decoder": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
    "model": bpe(PIECES, ["▁ a", "▁ b", "▁a b"], unk_token="<unk>", byte_fallback=True),
}
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
DIGITS = {"type": "Digits", "individual_digits": True}
GPT2 = {
    "version": "1.0",
    "added_tokens": [],
    "normalizer": {"type": "Lowercase"},
    "pre_tokenizer": {"type": "Sequence", "pretokenizers": [DIGITS, BYTES]},
    "decoder": BYTES,
    "model": bpe([*"ĠabA12<>xys/Ã©", "Ġa", "12"], ["Ġ a", "1 2"]),
}
TRUNCATION = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
PADDING = {"strategy": {"Fixed": 30}, "direction": "Left", "pad_to_multiple_of": None}
PADDING |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}


def folder(saved, model_type="llama", files=(), **config):
    return {
        "config.json": {"model_type": model_type},
        "tokenizer.json": saved,
        "tokenizer_config.json": config,
        **dict(files),
    }


FOLDERS = {
    "as saved": folder(LLAMA),
    "truncation": folder(LLAMA | {"truncation": TRUNCATION}, model_max_length=2),
    "padding": folder(LLAMA | {"padding": PADDING}),
    "llama": folder(LLAMA, tokenizer_class="LlamaTokenizer"),
    "legacy": folder(LLAMA, tokenizer_class="LlamaTokenizerFast", legacy=True),
    "no prefix": folder(LLAMA, tokenizer_class="LlamaTokenizer", add_prefix_space=False),
    "mistral": folder(LLAMA, "mistral", tokenizer_class="LlamaTokenizer", add_prefix_space=False),
    "llama class of bytes": folder(GPT2, tokenizer_class="LlamaTokenizer"),
    "gpt2": folder(GPT2, tokenizer_class="GPT2Tokenizer"),
    "gpt2 with prefix": folder(GPT2, tokenizer_class="GPT2Tokenizer", add_prefix_space=True),
    "split": folder(LLAMA, split_special_tokens=True),
    "clean up": folder(LLAMA, clean_up_tokenization_spaces=True, add_bos_token=True),
    "named": folder(LLAMA, pad_token="<y>", additional_special_tokens=["<x>"]),
    "of the model": folder(LLAMA, image_token="<y>", mask_token="<x>"),
    "listed": folder(
        LLAMA,
        added_tokens_decoder={"275": token("<x>"), "274": token("<y>", lstrip=True)},
        files={"added_tokens.json": {"ab": 274}},
    ),
    "redefined": folder(LLAMA, added_tokens_decoder={"2": token("</s>", rstrip=True)}),
    "older files": folder(
        LLAMA,
        pad_token="ab",
        files={
            "added_tokens.json": {"<y>": 274},
            "special_tokens_map.json": {"pad_token": {"content": "<x>", **FLAGS}},
        },
    ),
}


def write(path, files):
    for name, content in files.items():
        (path / name).write_text(json.dumps(content))
    return path


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_tokenizes_as_in_transformers(name, tmp_path):
    from jax_ext.examples._tokenizer import Tokenizer

    tokenizer = Tokenizer(write(tmp_path, FOLDERS[name]))
    encoded = [tokenizer.encode(text) for text in TEXTS]
    got = [[ids, tokenizer.decode(ids)] for ids in encoded]
    assert got == json.loads(RECORD.read_text(encoding="utf-8"))[name]


def recorded(files):
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as path:
        tokenizer = AutoTokenizer.from_pretrained(write(Path(path), files))
    encoded = [tokenizer(text, add_special_tokens=False).input_ids for text in TEXTS]
    return [[ids, tokenizer.decode(ids)] for ids in encoded]


if __name__ == "__main__":
    lines = [f" {json.dumps(name)}: {json.dumps(recorded(x))}" for name, x in FOLDERS.items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
