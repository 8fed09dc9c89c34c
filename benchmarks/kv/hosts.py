"""One request over NIXL between two processes on loopback, beside bare NIXL with the same bytes.

python -m benchmarks.kv.hosts [--mib N] [--json FILE]

Each process has one device, and they play two hosts. The link is timed from the call of `send`
until the other process's waiting `recv` has filled its cache, and again without those two copies:
from the end of the send until the request is whole. Bare NIXL moves one contiguous buffer, by each
of its operations and with each size of TCP segment. Times are medians.
"""

import argparse
import multiprocessing
import os
import secrets
import time
from pathlib import Path

os.environ.update(
    UCX_NET_DEVICES="lo", XLA_PYTHON_CLIENT_PREALLOCATE="false", NIXL_LOG_LEVEL="WARN"
)

import jax
import numpy as np

import jax_ext as jx
from benchmarks.harness import report
from benchmarks.kv.caches import Cache

LAYERS, TOKEN_BYTES = 16, 16 * 2 * 8 * 128 * 2
SEGMENTS = "1M", "4M", "16M"  # UCX's default, 8K, is far slower.


class Process:
    """Both run the same methods, and the source's return the times."""

    def __init__(self, is_source, pipe, options):
        os.environ["JAX_EXT_HOST"] = f"host {is_source}"
        self.on_gpu = jax.default_backend() == "gpu"
        os.environ["UCX_TLS"] = "tcp,self" + ",cuda_copy" * self.on_gpu
        self.is_source, self.pipe, self.nbytes = is_source, pipe, options.mib << 20
        self.repeats, self.segments = options.repeats, options.segments

    def swap(self, value=None):
        self.pipe.send(value)
        if not self.pipe.poll(120):
            raise TimeoutError("the other process does not answer")
        return self.pipe.recv()

    def median(self, once):
        return float(np.median([once() for _ in range(1 + self.repeats)][1:]))

    def rows(self):
        yield from self.link()
        for segment in self.segments:
            yield from self.bare(segment)

    def link(self):
        tokens = self.nbytes // TOKEN_BYTES
        cache = Cache(1, LAYERS, tokens, stacked=True, last=not self.is_source)
        pages, key = cache.shuffled_pages(tokens), secrets.token_bytes(32)
        if self.is_source:
            address, key = self.swap()
            link = jx.connect_kv(address, authkey=key, source=cache.layout, timeout=60)
        else:
            options = {"target": cache.layout, "capacity": len(pages), "timeout": 60}
            with jx.KVListener(("127.0.0.1", 0), authkey=key, **options) as listener:
                self.swap((listener.address, key))
                link = listener.accept()

        def send(whole):
            self.swap()
            start = time.monotonic()
            assert int(link.send(cache.arrays, pages, request=1)) == jx.Status.OK
            start = start if whole else time.monotonic()
            return self.swap() - start

        def receive(whole):
            before = link.stats().bytes_sent
            self.swap()
            while not whole and link.stats().bytes_sent == before:
                time.sleep(0.0005)
            landed = time.monotonic()
            cache.arrays, status = link.recv(cache.arrays, pages, request=1)
            assert int(status) == jx.Status.OK
            self.swap(time.monotonic() if whole else landed)
            return 0

        with link:
            assert link.transport == "nixl"
            once = send if self.is_source else receive
            yield "link, cache to cache", self.median(lambda: once(True))
            yield "link, buffer to buffer", self.median(lambda: once(False))
            checksum = int(cache._tokens(pages)[::7].sum())
            assert self.swap(checksum) == checksum

    def bare(self, segment):
        import nixl

        agent = nixl.nixl_agent(secrets.token_hex(8), nixl.nixl_agent_config(backends=[]))
        tuning = f"TCP_TX_SEG_SIZE={segment},TCP_RX_SEG_SIZE={segment}"
        agent.create_backend("UCX", {"engine_config": tuning})
        array = jax.numpy.ones(self.nbytes, np.uint8).block_until_ready()
        region = array.unsafe_buffer_pointer(), self.nbytes, 0
        kind = "VRAM" if self.on_gpu else "DRAM"
        agent.register_memory([(*region, "")], kind)
        metadata, theirs = self.swap((agent.get_agent_metadata(), region))
        if self.is_source:
            peer = agent.add_remote_agent(metadata)
            lists = [agent.get_xfer_descs([each], kind) for each in (region, theirs)]
            for operation in "WRITE", "READ":
                handle = agent.initialize_xfer(operation, *lists, peer)

                def once(handle=handle):
                    start, state = time.monotonic(), agent.transfer(handle)
                    while state == "PROC" and time.monotonic() < start + 60:
                        state = agent.check_xfer_state(handle)
                    assert state == "DONE"
                    return time.monotonic() - start

                yield f"bare {operation}, segments of {segment}", self.median(once)
                handle.release()
        self.swap()


def target(pipe, options):
    list(Process(False, pipe, options).rows())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--segments", nargs="+", default=SEGMENTS)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    other = context.Process(target=target, args=(theirs, options), daemon=True)
    other.start()
    theirs.close()
    times = {}
    for name, seconds in Process(True, ours, options).rows():
        times[name] = seconds
        print(f"{name}: {seconds * 1e3:.1f} ms", flush=True)
    other.join(60)
    best = min(seconds for name, seconds in times.items() if name.startswith("bare"))
    rows = [
        {"method": name, "ms": t * 1e3, "GB/s": options.mib * 2**20 / t / 1e9, "%": 100 * best / t}
        for name, t in times.items()
    ]
    report(f"KV: {options.mib} MiB between two processes on loopback", rows, options.json)


if __name__ == "__main__":
    main()
