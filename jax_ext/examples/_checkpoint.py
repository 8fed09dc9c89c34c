"""A Llama-family model on the host: its settings, tensors and tokenizer."""

import dataclasses
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_ext.examples._config import CONFIG_FILES, Config, read_config
from jax_ext.examples._files import Settings, fetch, unreadable
from jax_ext.examples._tokenizer import TOKENIZER_FILES, Tokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SINGLE, _INDEX, _ADAPTER = (
    "model.safetensors",
    "model.safetensors.index.json",
    "adapter_config.json",
)
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_FLOATS = ["F64", "F32", "F16", "BF16"]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    config: Config
    # The tensor of a Hugging Face name, which has the given shape.
    tensor: Callable[[str, tuple[int, ...]], NDArray[Any]]
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]

    def continuation(self, prompt: list[int], ids: list[int]) -> str:
        """The text that `ids` add. Decoded alone, they could lose their first space."""
        return self.decode(prompt + ids)[len(self.decode(prompt)) :]


class _Tensors:
    """The safetensors files that Transformers would load, and no others."""

    def __init__(self, model: str) -> None:
        from safetensors import SafetensorError, safe_open

        folder = fetch(model, [_SINGLE, _INDEX, _ADAPTER])
        if (folder / _ADAPTER).exists():
            raise ValueError(f"{folder / _ADAPTER} describes an adapter: merge it into the weights")
        Settings.read(folder / "config.json").allow_only("transformers_weights", [])
        if (folder / _SINGLE).exists():
            self._source, names = folder / _SINGLE, [_SINGLE]
        elif (folder / _INDEX).exists():
            self._source = folder / _INDEX
            weight_map = Settings.read(self._source).section("weight_map")
            names = sorted({weight_map.get(name, str) for name in weight_map.values})
            folder = fetch(model, names)
        else:
            raise ValueError(f"{folder} has neither {_SINGLE} nor {_INDEX}")

        # For each tensor, its file and its name there.
        self.holders: dict[str, tuple[Path, Any, str]] = {}
        for path in (folder / name for name in names):
            try:
                file: Any = safe_open(path, "numpy")
            except (OSError, SafetensorError) as error:
                raise unreadable(path, error) from None
            for name in file.keys():  # noqa: SIM118
                if name in self.holders:
                    raise ValueError(f"{self.holders[name][0]} and {path} both hold {name}")
                self.holders[name] = path, file, name

    def __call__(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if name not in self.holders:
            raise ValueError(f"the weights of {self._source} lack {name}")
        path, file, name = self.holders[name]
        if (dtype := file.get_slice(name).get_dtype()) not in _FLOATS:
            raise ValueError(f"{path} holds {name} as {dtype}, and this example reads {_FLOATS}")
        found: NDArray[Any] = file.get_tensor(name)
        if found.shape != shape:
            raise ValueError(
                f"{path} holds {name} with shape {found.shape}, but config.json implies {shape}"
            )
        return found


def load(model: str) -> Checkpoint:
    config = read_config(fetch(model, CONFIG_FILES))  # It may refuse before a large download.
    folder = fetch(model, TOKENIZER_FILES)
    tokenizer, tensors = Tokenizer(folder), _Tensors(model)
    if config.tied_embeddings and _HEAD in tensors.holders:
        # Transformers ties the two only if the file lacks one of them, or they are equal.
        tensors.holders.setdefault(_EMBEDDING, tensors.holders[_HEAD])
        shape = config.vocab_size, config.hidden
        tied = np.array_equal(tensors(_EMBEDDING, shape), tensors(_HEAD, shape))
        config = dataclasses.replace(config, tied_embeddings=tied)

    def encode(text: str) -> list[int]:
        ids = tokenizer.encode(text)
        if ids and max(ids) >= config.vocab_size:
            raise ValueError(
                f"the tokenizer gives {tokenizer.decode([max(ids)])!r} the id {max(ids)}, but "
                f"{folder / 'config.json'} has vocab_size={config.vocab_size}"
            )
        return ids

    return Checkpoint(config, tensors, encode, tokenizer.decode)


def random(config: Config) -> Checkpoint:
    """Seeded random tensors. A prompt's tokens are its bytes, and ids are shown as numbers."""

    def tensor(name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        noise = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32) - 0.5
        return 1 + noise if len(shape) == 1 else noise * np.float32(12 / shape[1]) ** 0.5

    return Checkpoint(
        config,
        tensor,
        encode=lambda text: [byte % config.vocab_size for byte in text.encode()],
        decode=lambda ids: "".join(f" {token}" for token in ids),
    )
