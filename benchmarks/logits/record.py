"""Records a real model's logits as it writes at temperature 1, for benchmarks/logits/sample.py.

python -m benchmarks.logits.record recorded.npy
"""

import argparse

import jax
import numpy as np

import jax_ext as jx
from jax_ext.examples import _checkpoint
from jax_ext.examples._engine import Engine, page_table

ROWS, STEPS = 32, 24


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("path")
    parser.add_argument("--model", default=_checkpoint.DEFAULT_MODEL)
    options = parser.parse_args()

    checkpoint, table = _checkpoint.load(options.model), page_table([STEPS] * ROWS)
    engine = Engine(checkpoint, jax.devices()[:1], "float32", int(table.max()))
    ws, vocab = engine.workspace, engine.config.vocab_size

    def step(weights, cache, state):
        tokens, positions = state
        logits, cache = engine.forward(weights, cache, tokens, positions, table)
        tokens = jx.sample(logits, jax.random.key(positions[0, 0]), ws, vocab_size=vocab).token
        return (
            cache,
            (tokens[:, None], positions + 1),
            jx.merge_logits(logits, ws, vocab_size=vocab),
        )

    start = np.zeros((ROWS, 1), np.int32)
    state = engine.replicate((start + checkpoint.encode("The")[-1], start))
    program = engine.compile(step, state)
    for _ in range(STEPS):
        state, logits = engine.run(program, state)
    np.save(options.path, logits)


if __name__ == "__main__":
    main()
