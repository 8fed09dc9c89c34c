"""A Llama-family model's config.json and generation_config.json, as Transformers reads them."""

import dataclasses
from pathlib import Path
from typing import Any

from jax_ext.examples._files import Settings

MODEL_TYPES = ["llama", "mistral"]
CONFIG_FILES = ["config.json", "generation_config.json"]

# For each key, the values under which the model is the one of _model.py.
_ARCHITECTURE: dict[str, list[Any]] = {
    "model_type": MODEL_TYPES,
    "hidden_act": ["silu", "swish"],
    "attention_bias": [False],
    "mlp_bias": [False],
    "is_causal": [True],
    "partial_rotary_factor": [1],
    "quantization_config": [],
    "layer_types": [],
}

# The generation settings that change the text and have no option here, with their neutral values.
_ALWAYS: dict[str, list[Any]] = {
    "repetition_penalty": [1],
    "encoder_repetition_penalty": [1],
    "no_repeat_ngram_size": [0],
    "encoder_no_repeat_ngram_size": [0],
    "min_length": [0, 1],
    "min_new_tokens": [0],
    "bad_words_ids": [[]],
    "suppress_tokens": [[]],
    "begin_suppress_tokens": [[]],
    "sequence_bias": [[], {}],
    "stop_strings": [[]],
    "forced_bos_token_id": [],
    "forced_eos_token_id": [],
    "exponential_decay_length_penalty": [],
    "guidance_scale": [1],
    "watermarking_config": [],
    "token_healing": [False],
    "max_time": [],
    "num_return_sequences": [1],
    "penalty_alpha": [0],
    "dola_layers": [],
    "constraints": [],
    "force_words_ids": [],
}
_WHEN_SAMPLING: dict[str, list[Any]] = {
    "min_p": [0],
    "top_h": [],
    "typical_p": [1],
    "epsilon_cutoff": [0],
    "eta_cutoff": [0],
}
_WITH_BEAMS: dict[str, list[Any]] = {
    "length_penalty": [0, 1],  # Old releases of Transformers wrote their default of 1.
    "early_stopping": [False],
    "num_beam_groups": [1],
    "diversity_penalty": [0],
}
# The command line sets these, as the arguments of Transformers' `generate` would.
_REPLACED = ["do_sample", "temperature", "top_k", "top_p", "max_new_tokens", "max_length"]


@dataclasses.dataclass(frozen=True)
class Config:
    """The defaults are those of the default model."""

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
    # The key that limits how far back a token attends, and that limit.
    window: tuple[str, int] | None = None


def read_config(folder: Path) -> Config:
    file = Settings.read(folder / "config.json")
    mistral = file.get("model_type", str) == "mistral"
    for key, allowed in _ARCHITECTURE.items():
        file.allow_only(key, allowed)
    if mistral:  # Its defaults apply to a key that is absent, and not to one that is null.
        file.values = {"num_key_value_heads": 8, "sliding_window": 4096} | file.values

    hidden, heads = file.get("hidden_size", int), file.get("num_attention_heads", int)
    kv_heads = file.get("num_key_value_heads", int, heads)
    if heads % kv_heads:
        raise file.refusal("num_key_value_heads", f"which does not divide the {heads} heads")
    head_dim = file.get("head_dim", int, hidden // heads)
    if head_dim % 2 or not head_dim:
        key = "head_dim" if file.values.get("head_dim") else "hidden_size"
        raise file.refusal(key, f"but rotary embeddings need an even head size, not {head_dim}")
    keys = ["sliding_window", "attention_chunk_size"]
    windows = [(key, limit) for key in keys if (limit := file.get(key, int, None))]
    rope_theta, llama3_rope = _rope(file)
    return Config(
        layers=file.get("num_hidden_layers", int),
        hidden=hidden,
        intermediate=file.get("intermediate_size", int),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=file.get("vocab_size", int),
        eps=file.get("rms_norm_eps", float, 1e-6),
        rope_theta=rope_theta,
        llama3_rope=llama3_rope,
        tied_embeddings=file.get("tie_word_embeddings", bool, False),
        eos_ids=_eos_ids(_generation_settings(folder)),
        window=min(windows, key=lambda window: window[1], default=None),
    )


def _rope(file: Settings) -> tuple[float, dict[str, float] | None]:
    rope = file.section(
        "rope_scaling" if file.values.get("rope_scaling") else "rope_parameters", {}
    )
    type_key = "rope_type" if "rope_type" in rope.values else "type"
    rope.allow_only(type_key, ["default", "llama3"])
    rope.allow_only("partial_rotary_factor", [1])
    holder = rope if "rope_theta" in rope.values else file
    if not (theta := holder.get("rope_theta", float, 1e4)):
        raise holder.refusal("rope_theta", "which must be above 0")
    if rope.values.get(type_key) != "llama3":
        return theta, None
    factors = {
        key: rope.get(key, float) for key in ("factor", "low_freq_factor", "high_freq_factor")
    }
    if factors["high_freq_factor"] < factors["low_freq_factor"]:
        raise rope.refusal("high_freq_factor", "which is under low_freq_factor")
    key = "original_max_position_embeddings"
    context = file.get(key, int, None) or rope.get(key, int, None)
    return theta, factors | {key: context or file.get("max_position_embeddings", int)}


def _generation_settings(folder: Path) -> Settings:
    """config.json counts only in a folder with no generation_config.json."""
    path = folder / "generation_config.json"
    return Settings.read(path if path.exists() else folder / "config.json")


def _eos_ids(file: Settings) -> tuple[int, ...]:
    value = file.values.get("eos_token_id")
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(token) is int and abs(token) < 2**31 for token in ids):
        raise file.refusal("eos_token_id", "which must be a token id or a list of token ids")
    return tuple(ids)


def check_generation(folder: Path, *, sampling: bool, beams: bool) -> str | None:
    """Refuses the generation settings that the example lacks.

    Returns a line for the user if the command line replaces some of the folder's settings.
    """
    file = _generation_settings(folder)
    neutral = _ALWAYS | (_WHEN_SAMPLING if sampling else {}) | (_WITH_BEAMS if beams else {})
    for key, allowed in neutral.items():
        file.allow_only(key, allowed)
    if not beams and file.get("num_beams", int, 1) > 1:
        raise file.refusal("num_beams", "so pass --beams. A width of 1 is greedy")
    replaced = [f"{key}={file.values[key]}" for key in _REPLACED if file.values.get(key)]
    if not replaced:
        return None
    return f"the command line's settings replace {', '.join(replaced)} of {file.path}"
