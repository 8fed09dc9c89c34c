"""A Llama-family model on the host: its settings, tensors and tokenizer."""

import dataclasses
import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_TYPES = ["llama", "mistral"]


@dataclasses.dataclass(frozen=True)
class Config:
    """The defaults are those of `DEFAULT_MODEL`."""

    layers: int = 30
    hidden: int = 576
    intermediate: int = 1536
    heads: int = 9
    kv_heads: int = 3
    head_dim: int = 64
    vocab_size: int = 49152
    eps: float = 1e-5
    rope_theta: float = 1e5
    llama3_rope: dict[str, float] | None = None
    tied_embeddings: bool = True
    eos_ids: tuple[int, ...] = (2,)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    config: Config
    # The tensor of a Hugging Face name, which has the given shape.
    tensor: Callable[[str, tuple[int, ...]], NDArray[Any]]
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]


def read_config(folder: Path) -> Config:
    raw = json.loads((folder / "config.json").read_text())
    rope = raw.get("rope_parameters") or raw.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    checks: list[tuple[str, Any, list[Any]]] = [
        ("model_type", raw.get("model_type"), MODEL_TYPES),
        ("hidden_act", raw.get("hidden_act", "silu"), ["silu"]),
        ("rope_type", rope_type, ["default", "llama3"]),
        ("attention_bias", raw.get("attention_bias", False), [False]),
        ("mlp_bias", raw.get("mlp_bias", False), [False]),
        ("sliding_window", raw.get("sliding_window"), [None]),
        ("quantization_config", raw.get("quantization_config"), [None]),
    ]
    for name, value, known in checks:
        if value not in known:
            raise ValueError(f"the model has {name}={value!r}, and this example runs only {known}")
    heads, eos = raw["num_attention_heads"], raw.get("eos_token_id")
    return Config(
        layers=raw["num_hidden_layers"],
        hidden=raw["hidden_size"],
        intermediate=raw["intermediate_size"],
        heads=heads,
        kv_heads=raw.get("num_key_value_heads") or heads,
        head_dim=raw.get("head_dim") or raw["hidden_size"] // heads,
        vocab_size=raw["vocab_size"],
        eps=raw["rms_norm_eps"],
        rope_theta=rope.get("rope_theta", raw.get("rope_theta", 1e4)),
        llama3_rope=rope if rope_type == "llama3" else None,
        tied_embeddings=raw.get("tie_word_embeddings", False),
        eos_ids=(eos,) if isinstance(eos, int) else tuple(eos or ()),
    )


def fetch(model: str, files: list[str]) -> Path:
    """`model` if it is a folder, else those of its files from the Hugging Face hub."""
    if Path(model).is_dir():
        return Path(model)
    if model.startswith((".", "/")):
        raise ValueError(f"--model is {model}, but there is no such folder")
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=files))


def load(model: str) -> Checkpoint:
    from safetensors import safe_open
    from tokenizers import Tokenizer

    config = read_config(fetch(model, ["config.json"]))  # It may refuse the model.
    folder = fetch(model, ["tokenizer.json", "model*.safetensors"])
    tokenizer: Any = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # tokenizers 1. transformers holds its users to 0.2x.
        tokenizer = tokenizer.compile()
    files: list[Any] = [safe_open(path, "numpy") for path in folder.glob("model*.safetensors")]
    holders = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def tensor(name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if name not in holders:
            raise ValueError(f"no model*.safetensors file in {folder} holds {name}")
        found: NDArray[Any] = holders[name].get_tensor(name)
        if found.shape != shape:
            raise ValueError(f"{name} has shape {found.shape}, but config.json implies {shape}")
        return found

    return Checkpoint(
        config,
        tensor,
        encode=lambda text: list(tokenizer.encode(text, add_special_tokens=False).ids),
        decode=lambda ids: tokenizer.decode(ids, skip_special_tokens=False),
    )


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
