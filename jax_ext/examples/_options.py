"""The command line of `python -m jax_ext.examples.generate`."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from jax_ext.examples._checkpoint import DEFAULT_MODEL
from jax_ext.examples._config import MODEL_TYPES

DEFAULT_DEGREE = 2
DEFAULT_PROMPTS = ["The days of the week, in order, are Monday,", "The capital of France is"]


def bounded(kind: type, low: float, high: float = 2**31 - 1) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not from {low} to {high}")
        return value

    parse.__name__ = kind.__name__
    return parse


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m jax_ext.examples.generate",
        description="Prefills on some devices, sends the KV pages to others, and decodes there.",
    )
    add, count, degree = parser.add_argument, bounded(int, 1), bounded(int, 1, 16)
    text = f"one whose model_type is {' or '.join(MODEL_TYPES)} (default: %(default)s)"
    add("--model", default=DEFAULT_MODEL, metavar="NAME_OR_DIR", help=text)
    add("--random-weights", action="store_true", help="the model's architecture, with no download")
    add("--prompt", action="append", metavar="TEXT", help="raw text; repeat it for a batch")
    for side in "prefill", "decode":
        text = f"devices that {side} (default: {DEFAULT_DEGREE}, if there are that many)"
        add(f"--{side}-tp", type=degree, metavar="N", help=text)
    add("--max-new-tokens", type=count, default=32, metavar="N", help="default: %(default)s")
    add("--ignore-eos", action="store_true", help="do not stop at the end-of-text token")
    add("--dtype", choices=["float32", "bfloat16"], default="float32")
    add("--temperature", type=bounded(float, 0), default=0.0, help="default: 0, which is greedy")
    add("--top-k", type=bounded(int, 0), default=0, help="default: 0, which is off")
    add("--top-p", type=bounded(float, 0, 1), default=1.0, help="default: 1, which is off")
    add("--seed", type=bounded(int, 0), default=0)
    text = "search with this many beams: one width for all prompts, or one for each"
    add("--beams", type=count, nargs="+", metavar="N", help=text)
    text = "guess up to K tokens a step from the text so far; the tokens stay the same"
    add("--speculate", type=bounded(int, 0, 64), default=0, metavar="K", help=text)
    add("--json", action="store_true", help="print the results as JSON, and nothing else")

    add = parser.add_argument_group("as a prefill job and a decode job").add_argument
    add("--role", choices=["prefill", "decode"], help="run this side only")
    text = "a name on this host, or the HOST:PORT that decode listens at (default: %(default)s)"
    add("--address", default="generate", help=text)
    text = "the secret that both jobs need with HOST:PORT (default: $JAX_EXT_AUTHKEY)"
    add("--authkey-file", metavar="FILE", help=text)
    add = parser.add_argument_group("as one of a job's processes").add_argument
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    add("--processes", type=count, metavar="N")
    add("--process-id", type=bounded(int, 0), metavar="I", help="from 0 to N - 1")

    options = parser.parse_args(arguments)
    if [options.coordinator, options.processes, options.process_id].count(None) in (1, 2):
        parser.error("--coordinator, --processes and --process-id go together")
    options.prompt = options.prompt or DEFAULT_PROMPTS
    if not options.temperature and (options.top_k or options.top_p < 1):
        parser.error("--top-k and --top-p need a --temperature above 0")
    if options.beams:
        if options.temperature:
            parser.error("--beams does not sample: leave out --temperature")
        if options.speculate:
            parser.error("--beams does not speculate: leave out --speculate")
        if len(options.beams) == 1:
            options.beams *= len(options.prompt)
        if len(options.beams) != len(options.prompt):
            parser.error(
                f"--beams has {len(options.beams)} widths for {len(options.prompt)} prompts"
            )
    return options
