"""Mixtures of experts in small integers, whose sums are exact in any order."""

import numpy as np
from all_reduce_model import BF16, F32
from matmul_model import Call

import jax_ext as jx


def sparse_experts(draw, experts, k, n, dtype=BF16):
    return np.stack([draw.sparse(k, n, dtype) for _ in range(experts)])


def choose(draw, rows, experts, per_row):
    """Different experts for each row, the same on every rank."""
    return draw.common.random.random((rows, experts)).argsort(1)[:, :per_row].astype(np.int32)


def experts_call(draw, ids, held, *, hidden=136, neurons=80, dtype=BF16, **options):
    """`options` take the place of the stage's own arguments."""
    shapes = {"gate": (hidden, neurons), "up": (hidden, neurons), "down": (neurons, hidden)}
    weights = {
        role: sparse_experts(draw, held, *shape, dtype)
        for role, shape in shapes.items()
        if role not in options
    }
    gates = draw.common.random.choice([0.25, 0.5, 1, 2], ids.shape).astype(F32)
    stage = jx.Experts(**{"ids": ids, "gates": gates, "activation": "relu"} | weights | options)
    x, residual = (draw.common.integers(*ids.shape[:-1], hidden, dtype=dtype) for _ in range(2))
    return Call(x, [stage], residual)
