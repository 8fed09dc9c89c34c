"""Decoding a batch, one sampled token a row at each step."""

import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

import jax_ext as jx
from jax_ext.examples._engine import Engine, Table, page_table
from jax_ext.examples._prefill import Prompts, receive


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0


class Completion(NamedTuple):
    ids: list[int]
    logprobs: list[float]


class State(NamedTuple):
    tokens: Any  # [rows]: what each row feeds next
    positions: Any  # [rows]: where in its sequence that token stands
    table: Any  # [rows, pages]
    sampling: Sampling


def decode_table(prompts: Prompts, steps: int) -> Table:
    return page_table([len(prompt) + steps for prompt in prompts])


def first_state(prompts: Prompts, table: Table, sampling: Sampling) -> State:
    tokens = np.array([prompt[-1] for prompt in prompts], np.int32)
    positions = np.array([len(prompt) - 1 for prompt in prompts], np.int32)
    return State(tokens, positions, table, sampling)


def keys_at(sampling: Sampling, positions: jax.Array) -> jax.Array:
    """For each row, the key of the token that follows this position."""
    keys = jax.random.split(jax.random.key(sampling.seed), len(positions))
    return jax.vmap(jax.random.fold_in)(keys, positions)


def step(engine: Engine, weights: Any, cache: Any, state: State) -> Any:
    tokens, positions, table, sampling = state
    logits, cache = engine.forward(weights, cache, tokens[:, None], positions[:, None], table)
    drawn = jx.sample(
        logits,
        keys_at(sampling, positions),
        engine.workspace,
        vocab_size=engine.config.vocab_size,
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
    )
    state = state._replace(tokens=drawn.token, positions=positions + 1)
    return cache, state, (drawn.token, drawn.logprob)


def progress(steps: int, rows: int, tokens: Callable[[], int] | None = None) -> Iterator[int]:
    """Counts steps under a progress bar, and reports the rate when the caller's loop ends.

    `tokens()` is how many there are by then, unless each step gives each row one.
    """
    start, done = time.perf_counter(), 0
    try:
        for done in tqdm(range(1, steps + 1), "decode", unit="step", leave=False, disable=None):
            yield done
    finally:
        rate = (tokens() if tokens else rows * done) / (time.perf_counter() - start)
        print(f"decoded {done} steps of {rows} rows: {rate:.1f} tokens a second", file=sys.stderr)


def until_stop(ids: Sequence[int], logprobs: Sequence[float], stops: Sequence[int]) -> Completion:
    """The tokens up to and including the first stop."""
    length = next((i + 1 for i, token in enumerate(ids) if token in stops), len(ids))
    return Completion([int(token) for token in ids[:length]], [float(p) for p in logprobs[:length]])


def decode(
    engine: Engine,
    prompts: Prompts,
    link: jx.KVLink,
    steps: int,
    sampling: Sampling,
    stops: Sequence[int],
) -> list[Completion]:
    """Receives the prompts' pages, and continues each until a stop token or for `steps` tokens."""
    table = decode_table(prompts, steps)
    for request, prompt in enumerate(prompts):
        receive(engine, link, request, prompt, table[request])

    state = engine.replicate(first_state(prompts, table, sampling))
    program = engine.compile(functools.partial(step, engine), state)
    outputs, stopped = [], np.zeros(len(prompts), bool)
    for _ in progress(steps, len(prompts)):
        state, (tokens, logprobs) = engine.run(program, state)
        if (tokens < 0).any():
            raise RuntimeError("the model's logits hold a NaN")
        outputs.append((tokens, logprobs))
        stopped |= np.isin(tokens, stops)
        if stopped.all():
            break
    ids, logprobs = (np.stack(part, axis=1) for part in zip(*outputs, strict=True))
    return [until_stop(*row, stops) for row in zip(ids, logprobs, strict=True)]
