"""The line of the user's program that a report gives for a stack of calls."""

import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

_OURS = str(Path(__file__).parent.parent)
_INSTALLED = re.compile(r"/(site|dist)-packages/|/lib/python3[.\d]*/|^<frozen ")
_FRAMEWORKS = re.compile(r"/(jax|flax|equinox|haiku|einops|keras|jaxtyping|qwix|aqt|kauldron)/")
# Functions through which every layer of a model goes, so that their lines say nothing.
_WRAPPERS = re.compile(r"einsum|dense|linear|dot_general|matmul|shard|constrain|wrap", re.I)


class Frame(NamedTuple):
    file: str
    function: str
    line: int


def line_in(stack: Sequence[Frame]) -> str:
    """The innermost line of the user's own code in the step, or else of the model's library.

    `stack` starts with the innermost call.
    """
    step = list(itertools.takewhile(lambda f: not f.file.startswith(f"{_OURS}/_rewrite/"), stack))
    frames = [f for f in step or stack if not f.file.startswith(f"{_OURS}/_")]
    own = [f for f in frames if not _INSTALLED.search(f.file)]
    model = [f for f in frames if not _FRAMEWORKS.search(f.file) and "-packages/" in f.file]
    layers = [f for f in model if not _WRAPPERS.search(f.function)]
    return next((f"{f.file}:{f.line}" for f in [*own, *layers, *model, *frames]), "<unknown>")


def stacks_of(hlo: str) -> Callable[[int], list[Frame]]:
    """From a `stack_frame_id` of a compiled program's text to its stack."""

    def table(title: str, row: str) -> dict[str, list[str]]:
        rows = hlo.partition(f"\n{title}\n")[2].partition("\n\n")[0]
        return {number: fields for number, *fields in re.findall(rf"(?m)^(\d+) {row}", rows)}

    files, functions = (table(title, r'"(.*)"') for title in ("FileNames", "FunctionNames"))
    places = table("FileLocations", r"{file_name_id=(\d+) function_name_id=(\d+) line=(\d+)")
    frames = table("StackFrames", r"{file_location_id=(\d+) parent_frame_id=(\d+)")

    def stack(number: int) -> list[Frame]:
        found = []
        while str(number) in frames:
            place, parent = frames[str(number)]
            file, function, line = places[place]
            found.append(Frame(files[file][0], functions[function][0], int(line)))
            number = min(int(parent), number) - 1  # XLA prints one more than the parent's number.
        return found

    return stack
