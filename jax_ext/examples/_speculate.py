"""Speculative decoding by prompt lookup: the drafts are copied from the text so far.

Each position draws with the key that it has in `_decode`, so the tokens are the same. A rejected
draft leaves keys and values in the cache, which the next step overwrites before it reads them.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ext as jx
from jax_ext.examples._decode import (
    Completion,
    Sampling,
    State,
    decode_table,
    keys_at,
    progress,
    until_stop,
)
from jax_ext.examples._engine import Engine, pages_for
from jax_ext.examples._prefill import Prompts, receive

LONGEST_MATCH = 3


def look_up(text: Sequence[int], length: int) -> list[int]:
    """What followed the text's last few tokens when they last occurred, if they ever did."""
    tokens = np.asarray(text)
    for size in range(min(LONGEST_MATCH, len(tokens) - 1), 0, -1):
        earlier = np.lib.stride_tricks.sliding_window_view(tokens[:-1], size)
        if len(starts := np.flatnonzero((earlier == tokens[-size:]).all(axis=1))):
            # A match near the end is taken for a loop, and goes round again.
            return [int(token) for token in np.resize(tokens[starts[-1] + size :], length)]
    return []


def step(engine: Engine, weights: Any, cache: Any, state: State) -> Any:
    """`state.tokens` is [rows, K + 1]: each row's last token, its drafts, and then -1."""
    tokens, first, table, sampling = state
    positions = first[:, None] + jnp.arange(tokens.shape[1])
    logits, cache = engine.forward(weights, cache, tokens, positions, table, True)
    ws, vocab_size = engine.workspace, engine.config.vocab_size
    kept = jx.verify(
        logits,
        tokens[:, 1:],
        jax.vmap(keys_at, (None, 1), 1)(sampling, positions),
        ws,
        vocab_size=vocab_size,
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
    )
    return cache, state, (*kept, jx.log_probs(logits, kept.tokens, ws, vocab_size=vocab_size))


def speculate(
    most: int,
    engine: Engine,
    prompts: Prompts,
    link: jx.KVLink,
    steps: int,
    sampling: Sampling,
    stops: Sequence[int],
) -> list[Completion]:
    """`_decode.decode`, with at most `most` drafts for each row at each step."""
    # Positions past a row's last token write to no page of its own.
    table = np.pad(decode_table(prompts, steps), [(0, 0), (0, pages_for(most))], constant_values=-1)
    for request, prompt in enumerate(prompts):
        receive(engine, link, request, prompt, table[request])
    done = [Completion([], []) for _ in prompts]

    def left(row: int) -> int:
        return 0 if set(done[row].ids[-1:]) & set(stops) else steps - len(done[row].ids)

    def next_state() -> State:
        texts = [[*prompt, *each.ids] for prompt, each in zip(prompts, done, strict=True)]
        tokens = np.full((len(texts), most + 1), -1, np.int32)
        for row, text in enumerate(texts):
            fed = [text[-1], *look_up(text, np.clip(left(row) - 1, 0, most))]
            tokens[row, : len(fed)] = fed
        return State(tokens, np.array([len(text) - 1 for text in texts], np.int32), table, sampling)

    program = engine.compile(functools.partial(step, engine), engine.replicate(next_state()))
    drafted = accepted = 0
    for _ in progress(steps, len(prompts), lambda: sum(len(each.ids) for each in done)):
        state = next_state()
        _, (tokens, counts, logprobs) = engine.run(program, engine.replicate(state))
        if (counts == 0).any():
            raise RuntimeError("the model's logits hold a NaN")
        drafted += (state.tokens[:, 1:] >= 0).sum()
        accepted += (counts - 1).sum()
        for row in filter(left, range(len(prompts))):
            new = until_stop(tokens[row, : counts[row]], logprobs[row], stops)
            done[row] = Completion(done[row].ids + new.ids, done[row].logprobs + new.logprobs)
        if not any(map(left, range(len(prompts)))):
            break
    rate = accepted / max(drafted, 1)
    print(f"accepted {accepted} of {drafted} drafted tokens: {rate:.0%}", file=sys.stderr)
    return done
