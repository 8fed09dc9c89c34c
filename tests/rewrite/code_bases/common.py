"""What the drivers share. None of them imports jax_ext."""

import sys
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

LAYERS, HEADS, KV_HEADS = 2, 8, 4


class Sizes(NamedTuple):
    dtype: str
    hidden: int
    mlp: int
    head: int
    vocab: int


SIZES = {
    "float32": Sizes("float32", 128, 384, 32, 1024),
    "bfloat16": Sizes("bfloat16", 1024, 4096, 128, 8192),
}


def drive(cases):
    """Runs each function of `Sizes` in each dtype on the command line, and prints its tokens."""
    for dtype in sys.argv[1:]:
        for name, function in cases.items():
            print(f"\ncase {name} in {dtype}", flush=True)
            print(f"\ntokens {np.asarray(function(SIZES[dtype])).tolist()}", flush=True)


def random_weights(shapes, mesh, rules, dtype):
    """`rules` has the spec of each array whose path contains the key. Others are replicated."""
    random = np.random.default_rng(0)

    def make(path, shape):
        name = jax.tree_util.keystr(path)
        spec = next((spec for key, spec in rules.items() if key in name), P())
        values = random.standard_normal(shape.shape, np.float32) * (0.1 if shape.ndim > 1 else 0.5)
        return jax.device_put(values.astype(dtype), NamedSharding(mesh, spec))

    return jax.tree.map_with_path(make, shapes)


class Characters:
    """A tokenizer."""

    def encode(self, text, add_bos=False):
        return [2] * add_bos + [200 + ord(character) for character in text]

    def decode(self, ids):
        return " ".join(map(str, np.asarray(ids)))


PROMPTS = ["one", "two", "three", "four"]
