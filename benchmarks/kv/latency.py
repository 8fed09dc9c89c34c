"""One request from cache to cache, beside gather, `device_put` and scatter.

python -m benchmarks.kv.latency [--ranks N] [--pages N ...] [--host-lists] [--json FILE]

The cache is that of transfer.py, and each side has devices of its own. A method is timed from
the first call on the host until the target's cache is ready. Page lists and ids are on the devices,
unless `--host-lists` has every call bring them from the host.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ext as jx
from benchmarks.harness import report
from benchmarks.kv.caches import Cache
from benchmarks.kv.compare import turn

TRIPS = 256
CACHES = "list", "stacked"


def median_times(methods, target, rounds):
    """Microseconds for each. They take turns in a shuffled order, since one can slow the next."""

    def once(method):
        start = time.perf_counter()
        method()
        target.arrays[0].block_until_ready()
        return (time.perf_counter() - start) * 1e6

    random, samples = np.random.default_rng(0), {name: [] for name in methods}
    for method in [*methods.values()] * 2:
        once(method)
    with turn():
        for _ in range(rounds):
            for name in random.permutation(list(methods)):
                samples[name].append(once(methods[name]))
    return {name: float(np.median(times)) for name, times in samples.items()}


def in_steps(source, target, link, sent, wanted):
    """Each side runs a step in any case, and does its half of the transfer inside it."""
    packed = P(None, *source.spec)

    def steps(first, second, carried=None):
        first = source.program(first, P(), gives=carried)
        second = target.program(second, P(), carried or P())

        def run():
            source.arrays, values = first(source.arrays, sent)
            values = jax.device_put(values, NamedSharding(target.mesh, carried)) if carried else ()
            target.arrays, _ = second(target.arrays, wanted, values)

        return run

    def idle(arrays, pages, *_):
        return arrays, pages[0] + 1

    return {
        "bare steps us": steps(idle, idle),
        "send_kv, recv_kv us": steps(
            lambda arrays, pages: jx.send_kv(arrays, pages, link, request=0),
            lambda arrays, pages, _: jx.recv_kv(arrays, pages, link, request=0),
        ),
        "plain in steps us": steps(
            lambda arrays, pages: (arrays, jnp.stack(source.gather(arrays, pages))),
            lambda arrays, pages, values: (target.scatter(arrays, pages, values), None),
            packed,
        ),
    }


def on_their_own(source, target, link, sent, wanted):
    """Plain JAX moves an array for each leaf, or packs them into one first."""

    def plain(pack, spec):
        specs = {"in_specs": (source.spec, P()), "out_specs": spec}
        gather = jax.jit(
            jax.shard_map(lambda *args: pack(source.gather(*args)), mesh=source.mesh, **specs)
        )
        scatter = target.program(lambda *args: (target.scatter(*args), None), P(), spec)

        def run():
            values = jax.device_put(gather(source.arrays, sent), NamedSharding(target.mesh, spec))
            target.arrays, _ = scatter(target.arrays, wanted, values)

        return run

    on_host = isinstance(sent, np.ndarray)
    requests = [0 if on_host else side.replicated(np.int32(0)) for side in (source, target)]

    def ours():
        link.send(source.arrays, sent, request=requests[0])
        target.arrays, _ = link.recv(target.arrays, wanted, request=requests[1])

    return {
        "link.send, link.recv us": ours,
        "plain us": plain(list, source.spec),
        "plain, packed us": plain(jnp.stack, P(None, *source.spec)),
    }


def back_and_forth(source, target, link, back, sent, wanted):
    """`TRIPS` transfers, each waiting for the last, with the host out of the loop."""

    def player(cache, pages, *calls):
        def play(arrays, pages, request):
            def step(_, carry):
                arrays, failed = carry
                unless_failed = jnp.where(failed, -1, request)
                for op, over in calls:
                    arrays, status = op(arrays, pages, over, request=unless_failed)
                    failed |= status
                return arrays, failed

            return jax.lax.fori_loop(0, TRIPS // 2, step, (arrays, jnp.int32(0)), unroll=8)

        program = cache.program(play, P(), P())

        def run(request):
            cache.arrays, failed = program(cache.arrays, pages, np.int32(request))
            return failed

        for _ in range(3):  # A negative id waits for nothing, and loads the program.
            run(-1).block_until_ready()
        return run

    players = [
        player(source, sent, (jx.send_kv, link), (jx.recv_kv, back)),
        player(target, wanted, (jx.recv_kv, link), (jx.send_kv, back)),
    ]

    def run():
        with ThreadPoolExecutor() as pool:
            assert not any(pool.map(lambda play: int(play(0)), players))

    return {"trips": run}


def rows_of(stacked, options):
    shape = options.ranks, options.layers, 16 * max(options.pages)
    source, target = Cache(*shape, stacked=stacked), Cache(*shape, stacked=stacked, last=True)
    link = jx.KVLink(source.layout, target.layout, capacity=max(options.pages), timeout=10)
    with link, jx.KVLink(target.layout, source.layout, capacity=1, timeout=10) as back:
        for count in options.pages:
            pages = [side.shuffled_pages(16 * count) for side in (source, target)]
            lists = source.replicated(pages[0]), target.replicated(pages[1])
            lists = pages if options.host_lists else lists
            methods = in_steps(source, target, link, *lists)
            methods |= on_their_own(source, target, link, *lists)
            methods["send_kv, recv_kv us"]()
            row = {"cache": "stacked" if stacked else "list", "pages": count}
            row["wrong"] = target.differences(pages[1], source, pages[0])
            row |= median_times(methods, target, options.rounds)
            if count == 1 and (jax.default_backend() == "gpu" or options.ranks == 1):
                trips = back_and_forth(source, target, link, back, *lists)
                row["one way in a loop us"] = median_times(trips, target, 7)["trips"] / TRIPS
            yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=jax.device_count() // 2)
    parser.add_argument("--pages", type=int, nargs="+", default=[1, 16, 256])
    parser.add_argument("--caches", nargs="+", choices=CACHES, default=CACHES)
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--host-lists", action="store_true")
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--json", metavar="FILE")
    options = parser.parse_args()
    rows = [row for kind in options.caches for row in rows_of(kind == "stacked", options)]
    report(f"KV latency, {options.ranks} to {options.ranks} ranks", rows, options.json)


if __name__ == "__main__":
    main()
