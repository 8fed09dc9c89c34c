"""KV transfer beside a contiguous copy of the same bytes.

python -m benchmarks.kv.transfer [bandwidth] [copy_pages] [scaling] [entries] [eviction]
    [--json FOLDER]

The cache is Llama-3-70B's: 80 layers of K and V, 8 heads of 128, pages of 16 tokens, bfloat16.
Bandwidth and scaling need 4 devices, and keep the two sides apart if there are 8. The link takes
8 GB on each device that holds it, and the largest pools 54 GB in all. "cache to cache %" sets a
send and its receive together against the quicker side's one copy.
"""

import argparse

import jax.numpy as jnp
import numpy as np

import jax_ext as jx
from benchmarks.kv.caches import Cache, times_of
from benchmarks.kv.suites import run_suites

HEADS_INSIDE = "page head token dim"
CASES = {
    "4 to 4": ({"ranks": 4}, {"ranks": 4}),
    "2 to 4": ({"ranks": 2}, {"ranks": 4}),
    "4 to 1": ({"ranks": 4}, {"ranks": 1}),
    "4 to 4, to head token dim": ({"ranks": 4}, {"ranks": 4, "dims": HEADS_INSIDE}),
    "4 to 4, to head page": ({"ranks": 4}, {"ranks": 4, "dims": "head page token dim"}),
    "4 to 4, to head dim token": ({"ranks": 4}, {"ranks": 4, "dims": "page head dim token"}),
    "4 to 4, to pages of 64": ({"ranks": 4}, {"ranks": 4, "page_size": 64}),
    "4 to 4, to pages of 4": ({"ranks": 4}, {"ranks": 4, "page_size": 4}),
}
REQUESTS, ENTRY_CALLS = 24, 144


def pair(options, source, target, **both):
    both = {"layers": options.layers, "pool_tokens": 2 * options.tokens} | both
    return Cache(**source, **both), Cache(**target, **both, last=True)


def one_way_times(source, target, tokens, mode="put", padding=1):
    """Microseconds for a send and for a receive, each timed alone, and the wrong elements."""
    pages = [side.shuffled_pages(tokens, padding) for side in (source, target)]
    owners = (target if mode == "put" else source).mesh.size
    requests = REQUESTS * owners // 4 if tokens > 1024 else 384
    capacity = requests * tokens // source.page_size
    with jx.KVLink(source.layout, target.layout, capacity=capacity, mode=mode, timeout=5) as link:
        send = source, lambda arrays, i: jx.send_kv(arrays, pages[0], link, request=i)
        recv = target, lambda arrays, i: jx.recv_kv(arrays, pages[1], link, request=i)
        times = times_of([send, recv], requests)
    return *times, target.differences(pages[1], source, pages[0])


def bandwidth(options):
    for name in options.cases:
        source, target = pair(options, *CASES[name])
        copies = [side.contiguous_copy_time(options.tokens) for side in (source, target)]
        for mode in options.modes:
            send, recv, wrong = one_way_times(source, target, options.tokens, mode)
            yield {
                "case": name,
                "mode": mode,
                "send us": send,
                "source copy us": copies[0],
                "send %": 100 * copies[0] / send,
                "recv us": recv,
                "target copy us": copies[1],
                "recv %": 100 * copies[1] / recv,
                "cache to cache %": 100 * min(copies) / (send + recv),
                "wrong": wrong,
            }


def copy_pages(options):
    for stacked in False, True:
        cache = Cache(1, options.layers, 2 * options.tokens, stacked=stacked)
        sources, targets = cache.shuffled_pages(2 * options.tokens).reshape(2, -1)

        def ours(arrays, i, cache=cache, sources=sources, targets=targets):
            return jx.copy_pages(arrays, sources, targets, dims=cache.dims)

        def plain(arrays, i, cache=cache, sources=sources, targets=targets):
            return cache.scatter(arrays, targets, cache.gather(arrays, sources)), jnp.int32(0)

        copy = cache.contiguous_copy_time(options.tokens)
        for name, body in ("copy_pages", ours), ("gather and scatter", plain):
            (each,) = times_of([(cache, body)], REQUESTS)
            yield {
                "cache": "stacked" if stacked else "list",
                "method": name,
                "us": each,
                "copy us": copy,
                "%": 100 * copy / each,
                "wrong": cache.differences(targets, cache, sources),
            }


def scaling(options):
    """Time must follow the listed pages alone."""
    for pool_tokens in 2 * options.tokens, 20 * options.tokens:
        source, target = pair(options, *CASES["4 to 4"], pool_tokens=pool_tokens)
        for tokens, padding in (options.tokens, 1), (16, 1), (16, 2560):
            send, recv, wrong = one_way_times(source, target, tokens, padding=padding)
            yield {
                "pool pages": pool_tokens // 16,
                "list": tokens // 16 * padding,
                "listed": tokens // 16,
                "send us": send,
                "recv us": recv,
                "scratch bytes": max(source.scratch_bytes, target.scratch_bytes),
                "wrong": wrong,
            }


def entries(options):
    """Calls of one-page requests. With few layers the calls cost more than the bytes."""
    for layers in options.entry_layers:
        sides = pair(options, *CASES["4 to 4"], layers=layers, pool_tokens=1024)
        for count in options.entries:
            send, recv, wrong = entry_times(*sides, count, ENTRY_CALLS)
            yield {
                "layers": layers,
                "requests": count,
                "send us": send,
                "recv us": recv,
                "wrong": wrong,
            }


def entry_times(source, target, count, calls):
    pages = [side.shuffled_pages(count * side.page_size) for side in (source, target)]
    with jx.KVLink(source.layout, target.layout, capacity=calls * count, timeout=5) as link:

        def step(op, listed):
            ids = np.arange(count, dtype=np.int32)
            return lambda arrays, i: op(arrays, listed[:, None], link, request=i * count + ids)

        steps = (source, step(jx.send_kv, pages[0])), (target, step(jx.recv_kv, pages[1]))
        times = times_of(steps, calls, (count,))
    return *times, target.differences(pages[1], source, pages[0])


def eviction(options):
    """Sends of one page into a full link, so that each evicts one request."""
    source, target = pair(options, {"ranks": 1}, {"ranks": 1})
    pages = source.shuffled_pages(source.page_size)
    with jx.KVLink(source.layout, target.layout, capacity=64, mode="get", timeout=5) as link:
        send = source, lambda arrays, i: jx.send_kv(arrays, pages, link, request=i)
        yield {"send us": times_of([send], 384)[0], "evictions": link.stats().evictions}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--modes", nargs="+", choices=["put", "get"], default=["put", "get"])
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--entries", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--entry-layers", type=int, nargs="+", default=[2, 8, 32, 80])
    parser.add_argument("--tokens", type=int, default=4096)
    run_suites(parser, bandwidth, copy_pages, scaling, entries, eviction)


if __name__ == "__main__":
    main()
