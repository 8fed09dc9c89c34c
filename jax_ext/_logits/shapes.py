"""The shapes of the logits ops' results, and of the scratch memory for their tile statistics."""

from typing import Any

from jax_ext._primitive.call import Named
from jax_ext._runtime import Logits


def per_row(logits: Any, *tail: int) -> tuple[int, ...]:
    return (*logits.shape[:-1], *tail)


def scratch(logits: Any, *parts: str) -> Named:
    shapes = Logits.stats_shapes(logits.shape[-1])
    return {part: per_row(logits, *shapes[part]) for part in parts}
