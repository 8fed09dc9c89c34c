"""Prefills a language model on some devices, sends its KV pages to others, and decodes there."""

import argparse
import functools
import json
import sys
from collections.abc import Sequence
from typing import Any

import jax

import jax_ext as jx
from jax_ext.examples import _checkpoint
from jax_ext.examples._checkpoint import Checkpoint
from jax_ext.examples._config import CONFIG_FILES, Config, check_generation, read_config
from jax_ext.examples._decode import Completion, Sampling, decode, decode_table
from jax_ext.examples._engine import Engine
from jax_ext.examples._files import fetch
from jax_ext.examples._options import parse
from jax_ext.examples._placement import choose_devices, link_sides, start_jax
from jax_ext.examples._prefill import Prompts, prefill, prompt_table
from jax_ext.examples._search import beam_tables, search
from jax_ext.examples._speculate import speculate


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def names(devices: Sequence[Any]) -> str:
    return ", ".join(map(str, devices))


def load(options: argparse.Namespace) -> Checkpoint:
    if options.random_weights and options.model == _checkpoint.DEFAULT_MODEL:
        return _checkpoint.random(Config())
    folder = fetch(options.model, CONFIG_FILES)
    if note := check_generation(
        folder, sampling=options.temperature > 0, beams=bool(options.beams)
    ):
        say(note)
    if options.random_weights:
        return _checkpoint.random(read_config(folder))
    return _checkpoint.load(options.model)


def encode(options: argparse.Namespace, checkpoint: Checkpoint) -> list[list[int]]:
    prompts = [checkpoint.encode(prompt) for prompt in options.prompt]
    if not all(prompts):
        raise ValueError("a --prompt is empty: the model needs at least one token to continue")
    longest = max(map(len, prompts)) + options.max_new_tokens - 1  # The last token is not fed.
    if (window := checkpoint.config.window) and longest > window[1]:
        raise ValueError(
            f"config.json of {options.model} implies {window[0]}={window[1]}, and this example has "
            f"only full attention. A prompt and --max-new-tokens come to {longest}: shorten them"
        )
    return prompts


def by_width(options: argparse.Namespace, prompts: Prompts) -> dict[int, dict[int, Sequence[int]]]:
    """For each beam width, its prompts by request. Each width is a batch, and they run in turn."""
    batches: dict[int, dict[int, Sequence[int]]] = {}
    for request, width in enumerate(options.beams):
        batches.setdefault(width, {})[request] = prompts[request]
    return batches


def last_decode_page(options: argparse.Namespace, prompts: Prompts) -> int:
    if not options.beams:
        return int(decode_table(prompts, options.max_new_tokens).max())
    return max(
        int(beam_tables(list(batch.values()), width, options.max_new_tokens).max())
        for width, batch in by_width(options, prompts).items()
    )


def complete(
    options: argparse.Namespace, engine: Engine, prompts: Prompts, link: jx.KVLink
) -> list[list[Completion]]:
    """The decode side's work: for each prompt, its one completion or its beams."""
    steps, stops = options.max_new_tokens, () if options.ignore_eos else engine.config.eos_ids
    if not options.beams:
        sampling = Sampling(options.temperature, options.top_k, options.top_p, options.seed)
        run = functools.partial(speculate, options.speculate) if options.speculate else decode
        return [[one] for one in run(engine, prompts, link, steps, sampling, stops)]
    found: dict[int, list[Completion]] = {}
    for width, batch in by_width(options, prompts).items():
        found.update(zip(batch, search(engine, batch, link, steps, width, stops), strict=True))
    return [found[request] for request in range(len(prompts))]


def generate(options: argparse.Namespace) -> list[dict[str, Any]]:
    """What `--json` prints. It is empty in all but the decode side's first process."""
    devices = choose_devices(options)
    say(f"loading {options.model}{' with random weights' * options.random_weights}")
    checkpoint = load(options)
    prompts = encode(options, checkpoint)

    pages = {"prefill": int(prompt_table(prompts).max())}
    pages["decode"] = last_decode_page(options, prompts)
    engines = {s: Engine(checkpoint, devices[s], options.dtype, pages[s]) for s in devices}
    link = link_sides(options, {s: engines[s].layout for s in engines}, pages["prefill"])
    here = {side: engine for side, engine in engines.items() if engine.mesh.local_devices}
    results = []
    if "prefill" in here:
        say(f"prefilling {sum(map(len, prompts))} tokens on {names(devices['prefill'])}")
        prefill(here["prefill"], prompts, link)
        say(f"sent {pages['prefill']} pages")
    if "decode" in here:
        say(f"decoding on {names(devices['decode'])}")
        completions = complete(options, here["decode"], prompts, link)
        if devices["decode"][0].process_index == jax.process_index():
            results = describe(options, checkpoint, prompts, completions)
    link.close()
    for engine in engines.values():
        engine.workspace.close()
    return results


def describe(
    options: argparse.Namespace,
    checkpoint: Checkpoint,
    prompts: list[list[int]],
    completions: list[list[Completion]],
) -> list[dict[str, Any]]:
    results = []
    for prompt, tokens, found in zip(options.prompt, prompts, completions, strict=True):
        beams = [
            {
                "generated_ids": ids,
                "logprobs": logprobs,
                "text": checkpoint.continuation(tokens, ids),
            }
            for ids, logprobs in found
        ]
        results.append({"prompt": prompt, **beams[0]} | ({"beams": beams} if options.beams else {}))
    return results


def show(options: argparse.Namespace, results: list[dict[str, Any]]) -> None:
    if options.json:
        print(json.dumps(results))
        return
    for result in results:
        for beam in result.get("beams", [result]):
            score = f"[{sum(beam['logprobs']):.2f}] " if options.beams else ""
            print(f"\n{score}{result['prompt']}{beam['text']}")


def main() -> None:
    options = parse()
    try:
        start_jax(options)
        if results := generate(options):
            show(options, results)
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}. Install jax_ext's `example` extra, or use --random-weights.")
    except (OSError, ValueError, jx.CollectiveError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
