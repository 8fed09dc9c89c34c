"""The one exception of jax_ext's own."""


class CollectiveError(RuntimeError):
    """A rank was late, died or disagreed, in a call or in set-up, or the workspace is closed."""

    __module__ = "jax_ext"
