"""FlashInfer's `cake_sampling`, a top-k and top-p sampler for Hopper, on the logits of `sample.py`.

    pip install torch flashinfer-python==0.7.8.post1  # It builds its kernels with nvcc.
    python benchmarks/logits/cake.py

It runs under PyTorch, because FlashInfer chooses the kernel in Python. As in `sample.py`, the calls
follow each other in a CUDA graph. The sampler takes probabilities, so "from_logits" includes
FlashInfer's softmax. "strays" counts the tokens outside the top k.
"""

import functools
import statistics

import numpy as np
import torch
from flashinfer.cake_sampling import cake_sampling_route, top_k_top_p_sampling_from_probs
from flashinfer.sampling import softmax

VOCAB, TEMPERATURE, TOP_K, TOP_P = 128_256, 0.8, 50, 0.9
CALLS, REPLAYS = 16, 40


def microseconds(call):
    call(0)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for seed in range(CALLS):
            call(seed)

    def sample():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(REPLAYS):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / (CALLS * REPLAYS)

    sample()
    return statistics.median(sample() for _ in range(5))


def from_probs(probs, seed):
    return top_k_top_p_sampling_from_probs(probs, TOP_K, TOP_P, philox_seed=seed, philox_offset=0)


def from_logits(logits, seed):
    return from_probs(softmax(logits, TEMPERATURE, enable_pdl=True), seed)


def main():
    flat = np.random.default_rng(0).standard_normal((256, VOCAB), np.float32)
    print(f"cake_sampling on {torch.cuda.get_device_name()}, microseconds")
    print("logits rows from_probs from_logits strays")
    for kind, scale in ("flat", 1), ("peaked", 5):
        for rows in 1, 32, 256:
            logits = torch.from_numpy(scale * flat[:rows]).cuda()
            probs = torch.softmax(logits / TEMPERATURE, -1)
            if (route := cake_sampling_route(probs, TOP_K)) != "pipeline":
                raise SystemExit(f"cake_sampling would not run its own kernels: {route}")
            drawn = logits.gather(1, from_logits(logits, 0).long()[:, None])
            strays = int(((logits > drawn).sum(1) >= TOP_K).sum())
            calls = functools.partial(from_probs, probs), functools.partial(from_logits, logits)
            print(kind, rows, *(f"{microseconds(call):.1f}" for call in calls), strays, flush=True)


if __name__ == "__main__":
    main()
