"""`jx.jit`: a small compiler that gives a program's collectives to our ops. See `pipeline.py`."""

from jax_ext._rewrite import marked  # noqa: F401  A stored program needs its op registered.
from jax_ext._rewrite.install import install, uninstall
from jax_ext._rewrite.jit import jit
from jax_ext._rewrite.jitted import Jitted
from jax_ext._rewrite.workspaces import workspaces

__all__ = ["Jitted", "install", "jit", "uninstall", "workspaces"]
