"""Matmuls of few rows, fused with the all-reduces between them."""

from jax_ext._matmul.ops import matmul_all_reduce, matmul_all_reduce_norm, matmul_chain

__all__ = ["matmul_all_reduce", "matmul_all_reduce_norm", "matmul_chain"]
