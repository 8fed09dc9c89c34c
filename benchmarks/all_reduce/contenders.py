"""The implementations that benchmarks/all_reduce/norm.py compares."""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import jax_ext as jx
from benchmarks.harness import load_peer, plain, psum_limit
from jax_ext._primitive.shots import link_bytes

MIB = 1 << 20
# FlashInfer's one-shot keeps three copies of W messages. Well below this size its two-shot wins.
ONE_SHOT_MAX_BYTES = 256 * MIB


class Shape(NamedTuple):
    ranks: int
    tokens: int
    hidden: int

    @property
    def nbytes(self):
        return 2 * self.tokens * self.hidden


class Contender(NamedTuple):
    # (x, residual, weight) -> a dict with "sum", or with "residual" and "normed" or "fp8".
    call: Callable
    # Shape -> the bytes that cross the link for one rank, or None where we cannot know.
    link_bytes: Callable = lambda shape: None


def one_shot_bytes(shape):
    return (shape.ranks - 1) * shape.nbytes


def two_shot_bytes(shape):
    return 2 * (shape.ranks - 1) * shape.nbytes // shape.ranks


def supports(name, shape):
    """Whether the contender of this name takes this shape."""
    if name.startswith("psum"):
        return shape.nbytes <= psum_limit()
    if not name.startswith(("flashinfer", "spike")):
        return True
    if shape.ranks not in (2, 4, 8) or shape.hidden % 256 or shape.hidden > 8192:
        return False
    return {
        "spike": shape.tokens <= 16,
        "flashinfer_one_shot": shape.ranks * shape.nbytes <= ONE_SHOT_MAX_BYTES,
        "flashinfer_two_shot": shape.tokens > shape.ranks,
    }[name]


@functools.cache
def register_peer(name, *sizes):
    library = load_peer(name)
    if error := library.allocate(*sizes):
        raise RuntimeError(f"{name} could not allocate: CUDA error {error}")
    library.first_run_id.restype = library.first_run_info.restype = ctypes.c_void_p
    capsule = jax.ffi.pycapsule
    state = {
        "type_id": capsule(library.first_run_id()),
        "type_info": capsule(library.first_run_info()),
    }
    jax.ffi.register_ffi_type(f"{name}_first_run", state, platform="CUDA")
    stages = {"instantiate": capsule(library.Instantiate), "execute": capsule(library.Execute)}
    jax.ffi.register_ffi_target(name, stages, platform="CUDA")
    return name


def peer(target, ranks, shots):
    def call(x, residual, weight):
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        attributes = {"ranks": np.int64(ranks), "shots": np.int64(shots)}
        normed, residual = jax.ffi.ffi_call(target, (like, like))(x, residual, weight, **attributes)
        return {"normed": normed, "residual": residual}

    return Contender(call, one_shot_bytes if shots == 1 else two_shot_bytes)


def flashinfer(shots, ws, shapes):
    largest = math.ceil(max(shape.nbytes for shape in shapes) / MIB)
    sizes = min(largest, ONE_SHOT_MAX_BYTES // ws.size // MIB), largest
    return peer(register_peer("flashinfer_all_reduce", ws.size, *sizes), ws.size, shots)


def spike(ws, shapes):
    return peer(register_peer("spike", ws.size), ws.size, shots=1)


def planned_bytes(ws):
    return lambda shape: link_bytes(ws._group, shape.nbytes)


def ours(ws, shapes):
    def call(x, residual, weight):
        return jx.all_reduce_norm(x, weight, ws, residual=residual)._asdict()

    return Contender(call, planned_bytes(ws))


def ours_fp8(ws, shapes):
    def call(x, residual, weight):
        out = jx.all_reduce_norm_quant(x, weight, ws, format="fp8", residual=residual)
        return {"fp8": (out.values, out.scales), "residual": out.residual}

    return Contender(call, planned_bytes(ws))


def ours_sum(ws, shapes):
    return Contender(lambda x, residual, weight: {"sum": jx.all_reduce(x, ws)}, planned_bytes(ws))


def psum(ws, shapes):
    def call(x, residual, weight):
        residual = jax.lax.psum(x, "tp") + residual
        return {"normed": plain.rms_norm(residual, weight), "residual": residual}

    return Contender(call)


def psum_sum(ws, shapes):
    return Contender(lambda x, residual, weight: {"sum": jax.lax.psum(x, "tp")})


# name -> (workspace, all shapes) -> Contender. FlashInfer runs last: it waits with no deadline.
CONTENDERS = {
    "jax_ext": ours,
    "jax_ext_fp8": ours_fp8,
    "jax_ext_sum": ours_sum,
    "psum": psum,
    "psum_sum": psum_sum,
    "spike": spike,
    "flashinfer_one_shot": functools.partial(flashinfer, 1),
    "flashinfer_two_shot": functools.partial(flashinfer, 2),
}
