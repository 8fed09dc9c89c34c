import jax
import pytest


@pytest.fixture(autouse=True)
def products_in_float32():
    """A GPU would otherwise round a product's operands to ten bits."""
    with jax.default_matmul_precision("highest"):
        yield
