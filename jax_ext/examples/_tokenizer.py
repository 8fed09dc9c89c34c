"""A model folder's tokenizer, put together as Transformers' `AutoTokenizer` does."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax_ext.examples._files import Settings, unreadable

TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
]
_AS_SAVED = ["TokenizersBackend", "PreTrainedTokenizer"]
_NAMED = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_CLEAN_UP_AFTER_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
_FLAGS = ["single_word", "lstrip", "rstrip", "normalized", "special"]


class Tokenizer:
    """It neither pads nor truncates, and adds no special token to a text."""

    def __init__(self, folder: Path) -> None:
        import tokenizers

        self._path = folder / "tokenizer.json"
        saved = Settings.read(self._path)
        config = Settings.read(folder / "tokenizer_config.json", optional=True)
        config.allow_only("fix_mistral_regex", [False])
        is_bpe = saved.section("model").values.get("type", "BPE") == "BPE"
        if not is_bpe or config.values.get(_CLEAN_UP_AFTER_BPE):
            config.allow_only("clean_up_tokenization_spaces", [False])
        stages, default_tokens = _stages_of_class(saved, config)
        config.values = default_tokens | config.values
        added = list(_added_tokens(saved, config))
        splits = {"encode_special_tokens": config.get("split_special_tokens", bool, False)}

        text = json.dumps(saved.values | stages | {"padding": None, "truncation": None})
        try:
            library: Any = tokenizers.Tokenizer.from_str(text)
            for token in added:
                flags = {flag: bool(token[flag]) for flag in _FLAGS if flag in token}
                library.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
            if hasattr(library, "compile"):  # tokenizers 1. Transformers holds its users to 0.2x.
                library = library.compile()
            else:
                library.encode_special_tokens = splits.popitem()[1]
        except Exception as error:  # tokenizers 0.2x raises no narrower type.
            raise unreadable(self._path, error) from None
        self._library, self._options = library, splits

    def encode(self, text: str) -> list[int]:
        try:
            return list(self._library.encode(text, add_special_tokens=False, **self._options).ids)
        except Exception as error:
            raise ValueError(f"{self._path} cannot encode {text!r}: {error}") from None

    def decode(self, ids: list[int]) -> str:
        return str(self._library.decode(ids, skip_special_tokens=False))


def _stages_of_class(saved: Settings, config: Settings) -> tuple[dict[str, Any], dict[str, str]]:
    """The stages that `tokenizer_class` puts in place of the saved ones, and its special tokens."""
    model_config = Settings.read(saved.path.with_name("config.json"))
    holder = config if config.values.get("tokenizer_class") else model_config
    name = holder.get("tokenizer_class", str, _AS_SAVED[0]).removesuffix("Fast")
    if name in _AS_SAVED or model_config.values.get("model_type") == "mistral":
        return {}, {}
    if name not in ("LlamaTokenizer", "GPT2Tokenizer"):
        supported = "LlamaTokenizer, GPT2Tokenizer and PreTrainedTokenizerFast"
        raise holder.refusal("tokenizer_class", f"and this example supports only {supported}")
    stages = json.dumps([saved.values.get("pre_tokenizer"), saved.values.get("decoder")])
    if name == "LlamaTokenizer" and '"ByteLevel"' in stages:
        return {}, {}

    model = saved.section("model")
    if "merges" not in model.values:
        raise holder.refusal("tokenizer_class", f"but {saved.path.name} does not hold a BPE model")
    bpe = {"type": "BPE", "vocab": model.get("vocab", dict), "merges": model.get("merges", list)}
    if name == "GPT2Tokenizer":
        prefix = config.get("add_prefix_space", bool, False)
        byte_level = {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True}
        return (
            {"model": bpe, "normalizer": None, "pre_tokenizer": byte_level, "decoder": byte_level},
            dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
        )

    prefix = config.get("add_prefix_space", bool, True)
    scheme = "never" if not prefix else "always" if config.get("legacy", bool, False) else "first"
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(prefix), "stop": 0},
    ]
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return {
        # tokenizers 1 refuses a fallback to byte tokens that the vocabulary lacks.
        "model": bpe | {"fuse_unk": True, "byte_fallback": "<0x00>" in bpe["vocab"]},
        "normalizer": None,
        "pre_tokenizer": metaspace,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def _added_tokens(saved: Settings, config: Settings) -> Iterator[dict[str, Any]]:
    """The tokens that the other files add or redefine. A new token gets the next id."""
    own = [_token(saved, "added_tokens", token) for token in saved.get("added_tokens", list, [])]
    in_tokenizer = {token.get("id", 0): token for token in own}
    if "added_tokens_decoder" in config.values:
        special = _special_tokens(config)
        listed = config.section("added_tokens_decoder", {})
        if bad := [key for key in listed.values if not key.isdecimal()]:
            raise listed.refusal(bad[0], "but each key must be a token id")
        by_id = {int(key): _token(listed, key, value) for key, value in listed.values.items()}
    else:  # Older releases of Transformers kept the tokens in two files of their own.
        older = Settings.read(saved.path.with_name("special_tokens_map.json"), optional=True)
        special = _special_tokens(config, older)
        ids = Settings.read(saved.path.with_name("added_tokens.json"), optional=True)
        if bad := [text for text, value in ids.values.items() if type(value) is not int]:
            raise ids.refusal(bad[0], "which must be a token id")
        by_id = {
            value: {"content": text, "special": text in special, "normalized": text not in special}
            for text, value in ids.values.items()
        } | in_tokenizer
    known = {token["content"] for token in [*by_id.values(), *in_tokenizer.values()]}
    for _, token in sorted(by_id.items()):
        yield token | {"special": True} if token["content"] in special else token
    yield from (token | {"special": True} for text, token in special.items() if text not in known)


def _special_tokens(*files: Settings) -> dict[str, dict[str, Any]]:
    """By their text. A later file's key replaces an earlier file's."""
    holders = {key: file for file in files for key in file.values}
    others = [key for key in holders if key.endswith("_token") and key not in _NAMED]
    lists = [key for key in ("extra_special_tokens", "additional_special_tokens") if key in holders]
    tokens = []
    for key in [*filter(holders.__contains__, _NAMED), *others, *lists]:
        value = holders[key].values[key]
        if key in lists and isinstance(value, list | dict):
            values = list(value.values()) if isinstance(value, dict) else value
        else:
            values = [] if value is None or isinstance(value, bool) else [value]
        tokens += [_token(holders[key], key, each) for each in values]
    return {token["content"]: token for token in tokens}


def _token(file: Settings, key: str, value: Any) -> dict[str, Any]:
    token = {"content": value} if isinstance(value, str) else value
    if not isinstance(token, dict) or not isinstance(token.get("content"), str):
        raise file.refusal(key, "which must be a token's text, or an object with its content")
    return token
