"""What a link costs the job that schedules with it.

python -m benchmarks.kv.scheduler [pending] [eviction] [open_link] [--json FOLDER]

`open_link` needs NIXL. It times a decode step before and after a link over NIXL is opened in the
same process, since UCX changes the CUDA context's flags and the proxy threads poll.
"""

import argparse
import os
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_ext as jx
from benchmarks.kv.suites import run_suites
from jax_ext._setup.processes import jobs


def small_cache(pages):
    cache = jnp.ones((pages, 2, 1, 8))
    return cache, jx.KVLayout(cache, jax.devices()[:1], "tp")


def median_microseconds(call, repeats):
    def once():
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e6

    return float(np.median([once() for _ in range(repeats)]))


def pending(options):
    """256 requests of 16 pages each are waiting."""
    cache, layout = small_cache(16)
    pages, ids = np.tile(np.arange(16), (256, 1)), np.arange(256)
    for words in 8, 256:
        with jx.KVLink(layout, layout, capacity=4096, metadata_size=words) as link:
            metadata = np.ones((256, words), np.int32)
            link.send(cache, pages, request=ids, metadata=metadata).block_until_ready()
            assert len(link.pending()) == 256
            yield {"metadata words": words, "us": median_microseconds(link.pending, 201)}


def eviction(options):
    """One call of so many one-page requests, into a full link of four times as many pages."""
    for count in 400, 4000:
        (cache, layout), turns = small_cache(count), iter(range(100))
        pages = jnp.arange(count)[:, None]
        with jx.KVLink(layout, layout, capacity=4 * count, mode="get") as link:

            def send(link=link, cache=cache, pages=pages, turns=turns):
                ids = np.arange(len(pages)) + next(turns) * len(pages)
                assert not np.asarray(link.send(cache, pages, request=ids)).any()

            median_microseconds(send, 5)
            yield {"requests": count, "us": median_microseconds(send, 11)}


def open_link(options):
    """Each step takes its tokens from the host, and the host reads the next ones."""
    weights = jnp.full((options.hidden,) * 2, 1 / options.hidden, jnp.bfloat16)

    @jax.jit
    def step(weights, tokens):
        x = weights[tokens]
        for _ in range(options.matmuls):
            x = jnp.tanh(x @ weights)
        return x.argmax(-1)

    def row(state):
        time_of_step = median_microseconds(lambda: np.asarray(step(weights, np.arange(8))), 301)
        start = time.process_time()
        time.sleep(0.3)
        idle = 100 * (time.process_time() - start) / 0.3
        return {"link": state, "step us": time_of_step, "idle, % of a core": idle}

    yield row("none")
    os.environ.setdefault("UCX_TLS", "tcp,self" + ",cuda_copy" * (jax.default_backend() == "gpu"))
    (cache, layout), key = small_cache(1), secrets.token_bytes(32)
    listener = jx.KVListener(("127.0.0.1", 0), authkey=key, target=layout, capacity=1, timeout=20)
    # Both ends are in this process, and are kept from finding that out.
    with listener, mock.patch.object(jobs, "dial", return_value=None), ThreadPoolExecutor() as pool:
        calling = pool.submit(jx.connect_kv, listener.address, authkey=key, source=layout)
        with listener.accept() as target, calling.result() as source:
            assert source.transport == "nixl"
            assert source.send(cache, [0], request=0) == target.recv(cache, [0], request=0)[1] == 0
            yield row("both ends open")
    yield row("closed")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--matmuls", type=int, default=64)
    run_suites(parser, pending, eviction, open_link)


if __name__ == "__main__":
    main()
