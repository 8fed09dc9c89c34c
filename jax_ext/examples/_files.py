"""The files of a Hugging Face model folder. Every refusal names its file and setting."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_REQUIRED: Any = object()
_KINDS = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}


def fetch(model: str, files: list[str]) -> Path:
    """`model` if it is a folder, else those of its files from the Hugging Face hub."""
    if Path(model).is_dir():
        return Path(model)
    if model.startswith((".", "/")):
        raise ValueError(f"--model is {model}, but there is no such folder")
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=files))


def unreadable(path: Path, error: Exception) -> ValueError:
    if not path.is_file():
        return ValueError(f"{path} is missing")
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            return ValueError(f"{path} is only a Git LFS pointer: run `git lfs pull`")
    return ValueError(f"{path} is damaged or cut short: {error}")


class Settings:
    """A JSON object in a file. A null counts as a missing key, except for a float."""

    def __init__(self, path: Path, values: dict[str, Any], prefix: str = "") -> None:
        self.path, self.values, self._prefix = path, values, prefix

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "Settings":
        if optional and not path.exists():
            return cls(path, {})
        try:
            values = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise unreadable(path, error) from None
        if not isinstance(values, dict):
            raise ValueError(f"{path} must hold a JSON object")
        return cls(path, values)

    def refusal(self, key: str, reason: str) -> ValueError:
        value = json.dumps(self.values.get(key))
        shown = value if len(value) < 80 else f"{value[:76]} ..."
        return ValueError(f"{self.path} has {self._prefix}{key}={shown}, {reason}")

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """The kind `int` is a whole number above 0, and `float` is any finite number from 0."""
        value: Any = self.values.get(key)
        if value is None and not (kind is float and key in self.values):
            if default is _REQUIRED:
                raise ValueError(f"{self.path} lacks {self._prefix}{key}")
            return default
        if kind is int:
            if type(value) is not int or value < 1:
                raise self.refusal(key, "which must be an integer above 0")
        elif kind is float:
            if type(value) not in (int, float) or not 0 <= value < float("inf"):
                raise self.refusal(key, "which must be a finite number, and not negative")
        elif not isinstance(value, kind):
            raise self.refusal(key, f"which must be {_KINDS[kind]}")
        return value

    def section(self, key: str, default: Any = _REQUIRED) -> "Settings":
        return Settings(self.path, self.get(key, dict, default), f"{self._prefix}{key}.")

    def allow_only(self, key: str, allowed: Sequence[Any]) -> None:
        """Refuses a key that is set to anything else."""
        if self.values.get(key) not in (None, *allowed):
            choices = " or ".join(map(json.dumps, allowed or [None]))
            raise self.refusal(key, f"and this example supports only {choices}")
