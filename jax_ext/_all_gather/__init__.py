"""The all-gather. The scattered all-reduces are built on it."""

from jax_ext._all_gather.gather import all_gather, gather_rows

__all__ = ["all_gather", "gather_rows"]
