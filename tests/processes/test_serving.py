"""The code in docs/serving.md runs, through all that the page says it outlives."""

import re
import time
import uuid
from collections import defaultdict

import jax
import numpy as np
from helpers import ROOT
from jax.sharding import PartitionSpec as P
from kv.two_jobs import until
from processes.jobs import jobs_at_once, state

import jax_ext as jx

PAGE = (ROOT / "docs/serving.md").read_text()
SOURCE = "\n".join(re.findall(r"^```python\n(.*?)^```", PAGE, re.M | re.S))
REQUESTS = [
    (i, [7 * i + j for j in range(2 + i)], i, [0, 5][i % 2], [0, 80, 150][i % 3]) for i in range(8)
]


def load():
    jax.config.update("jax_default_matmul_precision", "highest")
    state.guide = {}
    exec(SOURCE.replace("timeout=300", "timeout=2"), state.guide)


def fail_the_workspace():
    guide = state.guide

    @jax.shard_map(mesh=guide["mesh"], in_specs=P(), out_specs=P(), check_vma=False)
    def without_rank_0(x):
        skips = jax.lax.axis_index("tp") == 0
        return jax.lax.cond(skips, lambda x: x, lambda x: jx.all_reduce(x, guide["ws"]), x)

    jax.block_until_ready(jax.jit(without_rank_0)(np.ones(8, np.float32)))
    assert guide["ws"]._group.members.failures()


def prefill(address, first, last, stays):
    def requests():
        for request in REQUESTS[first:last]:
            if request[0] == 6:
                fail_the_workspace()
            yield request
        time.sleep(600 * stays)

    state.guide["prefill_job"](address, requests())


def start_decode(address, cancelled):
    state.cancelled, state.tokens = set(cancelled), defaultdict(list)
    state.steps = state.guide["decode_job"](address, state.cancelled)


def decode_until(lengths):
    def step():
        for request, tokens in next(state.steps).items():
            state.tokens[request] += tokens
        return all(len(state.tokens[request]) >= n for request, n in lengths.items())

    until(step, 100)
    return dict(state.tokens)


def cancel(request):
    state.cancelled.add(request)


def each_alone():
    """Every token from a whole new pass over the text, with no cache kept and no link."""
    guide = state.guide

    def next_token(cache, weights, text, settings):
        tables = np.tile(np.arange(4), (16, 1))
        logits = guide["model"](weights, cache, text, np.arange(16), tables)[1]
        return guide["sample"](logits[settings[0] - 1][None], settings[None])[0]

    step, cache, texts = jx.jit(next_token, guide["ws"]), guide["empty_cache"](), {}
    for request, prompt, *settings in REQUESTS:
        text = list(prompt)
        while len(text) < 16:
            given = np.int32(text + [0] * (16 - len(text))), np.int32([len(text), *settings])
            text.append(int(step(cache, guide["weights"], *given)))
        texts[request] = text[len(prompt) :]
    return texts


def test_each_request_gets_the_tokens_that_it_gets_alone():
    """Request 3 is cancelled before it is sent, and request 1 in the middle of its text."""
    address = uuid.uuid4().hex
    with jobs_at_once([2], [2], [2]) as (decode, doomed, restarted):
        for loading in [job.start(load) for job in (decode, doomed, restarted)]:
            loading()
        with doomed:
            decode.run(start_decode, address, [3])
            doomed.start(prefill, address, 0, 5, True)
            decode.run(decode_until, {1: 3})
            decode.run(cancel, 1)
            decode.run(decode_until, {4: 2})
        decode.run(fail_the_workspace)
        with restarted:
            sending = restarted.start(prefill, address, 5, 8, False)
            (got,) = decode.run(decode_until, {i: 14 - i for i in (0, 2, 4, 5, 6, 7)})
            sending()
        (want,) = decode.run(each_alone)
    assert 3 not in got and 3 <= len(got[1]) < len(want[1])
    del want[3], want[1][len(got[1]) :]
    assert got == want
    assert len({token for text in want.values() for token in text}) > 20
