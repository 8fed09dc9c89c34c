"""What one would write in plain JAX: the baselines of the benchmarks."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def rms_norm(h: Array, weight: Array, eps: float = 1e-6) -> Array:
    fp32 = h.astype(jnp.float32)
    return (fp32 * lax.rsqrt(jnp.mean(fp32 * fp32, -1, keepdims=True) + eps) * weight).astype(
        h.dtype
    )


def sample(logits: Array, key: Array, temperature: float, top_k: int, top_p: float) -> Array:
    """One token for each row of whole logits. It does only the work that these settings need."""
    if temperature == 0:
        return logits.argmax(axis=-1)
    logits = logits / temperature
    if top_k:
        values, ids = lax.top_k(logits, top_k)
    elif top_p < 1:
        values, ids = lax.sort_key_val(-logits, lax.broadcasted_iota(jnp.int32, logits.shape, 1))
        values = -values
    else:
        return jax.random.categorical(key, logits)
    probabilities = jax.nn.softmax(values)
    kept = probabilities.cumsum(axis=-1) - probabilities < top_p
    place = jax.random.categorical(key, jnp.where(kept, values, -jnp.inf))
    return jnp.take_along_axis(ids, place[:, None], axis=1)[:, 0]
