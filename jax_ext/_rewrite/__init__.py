"""`jx.jit`: a small compiler that gives a program's collectives to our ops. See `pipeline.py`."""

from jax_ext._rewrite.jit import Jitted, jit

__all__ = ["Jitted", "jit"]
