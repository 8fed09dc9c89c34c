"""`jx.jit`: finds a program's exchanges, and has our ops do them. `passes.py` is the outline."""

from jax_ext._rewrite.jit import Jitted, jit

__all__ = ["Jitted", "jit"]
