"""Meshes of every kind, the same calls on one device, and a check that XLA exchanges nothing."""

import contextlib
import math
import re
import warnings

import jax
import numpy as np
import pytest
from helpers import devices_of, mesh_of, on_split_gpu
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jax_ext as jx

KINDS = {"A": AxisType.Auto, "E": AxisType.Explicit}


@contextlib.contextmanager
def with_mesh(mesh):
    with contextlib.ExitStack() as stack:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            stack.enter_context(mesh)
        yield


CONTEXTS = {"set": jax.set_mesh, "with": with_mesh, "none": contextlib.nullcontext}


def grid(kinds, shape=None, names=("dp", "tp")):
    """`kinds` has A or E for each axis. By default it is 2 by 2, or 1 by 2 on fewer devices."""
    shape = shape or (2 if jax.device_count() >= 4 else 1, 2)
    devices = np.reshape(devices_of(math.prod(shape)), shape)
    return Mesh(devices, names, tuple(KINDS[kind] for kind in kinds))


def workspace(mesh, axes="tp", **options):
    return jx.Workspace(mesh, axes, nbytes=1, timeout=20, **options)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def collectives(text):
    kinds = (
        "all-reduce|all-gather|all-to-all|collective-permute|collective-broadcast|reduce-scatter"
    )
    return re.findall(rf"\b({kinds})(?:-start)?\(", text)


def without_collectives(f, *args, **options):
    """`jit(f)(*args)`, and its HLO, in which only our calls go between devices."""
    compiled = jax.jit(f, **options).lower(*args).compile()
    text = compiled.as_text()
    assert collectives(text) == []
    assert 'custom_call_target="jax_ext_' in text
    return compiled(*args), text


def partly_manual(f, *args):
    """`jit(f)(*args)`. Before 0.11, JAX gathers along an Explicit axis that a shard_map leaves."""
    if jax.__version_info__ < (0, 11) and jax.typeof(args[0]).sharding.spec[0]:
        if on_split_gpu():
            pytest.skip("this jax needs XLA's collectives here")
        return jax.jit(f)(*args)
    return without_collectives(f, *args)[0]


def on_one_device(f, *args):
    """`f(ws, *args)`, per rank in a group of one."""
    mesh = mesh_of(1)
    with workspace(mesh) as ws:
        mapped = jax.shard_map(lambda *a: f(ws, *a), mesh=mesh, in_specs=P(), out_specs=P())
        return jax.device_get(jax.jit(mapped)(*args))


def assert_close(got, want):
    """Integers are equal, and floats differ by the order of a float32 sum."""

    def check(got, want):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        tolerance = 1e-5 if got.dtype == np.float32 else 0
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)

    jax.tree.map(check, jax.device_get(got), jax.device_get(want))


def logits_ops(ws, logits, temperature, targets, vocab_size=None):
    """Every op, on `[requests, beams, V]`. The other two arrays have an entry a row."""
    size = {"vocab_size": vocab_size}
    keys = jax.vmap(jax.vmap(jax.random.key))(targets)
    return {
        "merge_logits": jx.merge_logits(logits, ws, **size),
        "top_k": jx.top_k(logits, 1, ws, **size),
        "log_probs": jx.log_probs(logits, targets, ws, **size),
        "one key": jx.sample(logits, jax.random.key(3), ws, top_p=0.9, num_logprobs=1, **size),
        "a key a row": jx.sample(logits, keys, ws, temperature=temperature, **size),
        "greedy": jx.sample(logits, np.uint32([0, 1]), ws, temperature=0, **size),
        "beam_step": jx.beam_step(logits, temperature, ws, **size),
    }


def logits_arguments(requests, vocab, seed=0):
    random = np.random.default_rng(seed)
    return (
        normal(requests, 2, vocab, seed=seed),
        random.uniform(0.5, 2, (requests, 2)).astype(np.float32),
        random.integers(-1, vocab, (requests, 2), np.int32),
    )
