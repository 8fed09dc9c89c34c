"""The samplers that sample.py times. Each maps (logits, key words, mode) to tokens."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ext as jx
from benchmarks.harness import load_peer, plain


class Mode(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0


MODES = {
    "greedy": Mode(temperature=0.0),
    "temperature": Mode(temperature=0.8),
    "top-k top-p": Mode(0.8, top_k=50, top_p=0.9),
    "top-p": Mode(0.8, top_p=0.9),
    # Only a Python number counts as a constant, so these two take the kernels for any setting.
    "traced greedy": Mode(temperature=np.float32(0)),
    "traced top-p": Mode(0.8, top_k=np.int32(0), top_p=0.9),
    "large k": Mode(0.8, top_k=5000, top_p=0.9),
}


def ours(ws, logits, keys, mode):
    return jx.sample(logits, keys, ws, **mode._asdict()).token


def sampled_logprob(ws, logits, keys, mode):
    """The barrier keeps the log-probability in use."""
    drawn = jx.sample(logits, keys, ws, logprobs="sampled", **mode._asdict())
    return lax.optimization_barrier((drawn.token, drawn.logprob))[0]


def traced(ws, logits, keys, mode):
    """As a server calls it: every setting is an array with a value a row, and log-probabilities."""
    settings = {
        name: np.full(len(logits), x) for name, x in (mode._asdict() | {"min_p": 0.0}).items()
    }
    drawn = jx.sample(logits, keys, ws, **settings)
    return lax.optimization_barrier((drawn.token, drawn.logprob))[0]


def by_hand(ws, logits, keys, mode):
    """What one would write by hand, knowing the mode. It computes no log-probability."""
    if ws.size > 1:
        logits = jx.merge_logits(logits, ws)
    return plain.sample(logits, jax.random.wrap_key_data(keys[0]), *mode)


@functools.cache
def register_flashinfer():
    library = load_peer("flashinfer_sampling")
    if error := library.allocate():
        raise RuntimeError(f"flashinfer_sampling could not allocate: CUDA error {error}")
    for name in "joint", "top_k_first", "verify":
        handler = jax.ffi.pycapsule(getattr(library, name))
        jax.ffi.register_ffi_target(f"flashinfer_{name}", handler, platform="CUDA")


def flashinfer(order, ws, logits, keys, mode):
    """With no filter, its sampler takes no temperature, and is spared the division."""
    register_flashinfer()
    rows, vocab = logits.shape
    width = mode.top_k if order == "top_k_first" else vocab
    results = [
        jax.ShapeDtypeStruct((rows,), jnp.int32),
        jax.ShapeDtypeStruct((rows,), bool),
        jax.ShapeDtypeStruct((rows, width), jnp.float32),
        jax.ShapeDtypeStruct((rows, max(1, mode.top_k)), jnp.int32),
    ]
    return jax.ffi.ffi_call(f"flashinfer_{order}", results)(
        logits,
        keys,
        temperature=np.float32(mode.temperature),
        top_k=np.int32(mode.top_k),
        top_p=np.float32(mode.top_p),
    )[0]


def read_once(ws, logits, keys, mode):
    """The floor: XLA's quickest pass over every logit."""
    return lax.bitcast_convert_type(logits.max(axis=-1), jnp.int32)


CONTENDERS = {
    "jax_ext": ours,
    "traced": traced,
    "sampled_logprob": sampled_logprob,
    "flashinfer": functools.partial(flashinfer, "joint"),
    "flashinfer_top_k_first": functools.partial(flashinfer, "top_k_first"),
    "plain": by_hand,
    "read": read_once,
}
# Past this k, FlashInfer's "top_k_first" leaves the path that is built here.
MOST_TOP_K_FIRST = 256


def supports(name, mode, ranks):
    if name == "flashinfer_top_k_first" and not 0 < mode.top_k <= MOST_TOP_K_FIRST:
        return False
    if name.startswith("flashinfer"):
        return ranks == 1 and jax.default_backend() == "gpu" and mode.temperature > 0
    return name != "read" or mode.temperature == 0
