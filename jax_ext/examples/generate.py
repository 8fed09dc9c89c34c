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
from jax_ext.examples._decode import Completion, Sampling, decode, decode_table
from jax_ext.examples._engine import Engine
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
    if not options.random_weights:
        return _checkpoint.load(options.model)
    if options.model == _checkpoint.DEFAULT_MODEL:
        return _checkpoint.random(_checkpoint.Config())
    folder = _checkpoint.fetch(options.model, ["config.json"])
    return _checkpoint.random(_checkpoint.read_config(folder))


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
    prompts = [checkpoint.encode(prompt) for prompt in options.prompt]
    if not all(prompts):
        raise ValueError("a --prompt is empty: the model needs at least one token to continue")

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
            results = describe(options, checkpoint, completions)
    link.close()
    for engine in engines.values():
        engine.workspace.close()
    return results


def describe(
    options: argparse.Namespace, checkpoint: Checkpoint, completions: list[list[Completion]]
) -> list[dict[str, Any]]:
    results = []
    for prompt, found in zip(options.prompt, completions, strict=True):
        beams = [
            {"generated_ids": ids, "logprobs": logprobs, "text": checkpoint.decode(ids)}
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
