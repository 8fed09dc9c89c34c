"""JAX's strict modes are about the caller's code, so ours runs under the defaults."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def default_modes() -> Iterator[None]:
    """Decorates an op or a rule. It may then broadcast, promote and use constants eagerly."""
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard_host_to_device("allow"),
    ):
        yield
