"""The all-reduce family."""

from jax_ext._all_reduce.norm import all_reduce_norm, all_reduce_norm_quant, moe_all_reduce_norm
from jax_ext._all_reduce.scatter import reduce_scatter
from jax_ext._all_reduce.sum import all_reduce

__all__ = [
    "all_reduce",
    "all_reduce_norm",
    "all_reduce_norm_quant",
    "moe_all_reduce_norm",
    "reduce_scatter",
]
