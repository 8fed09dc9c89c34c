"""The Gumbel noise of `sample`: a function of a row's key and a token's global id alone.

Ids come in chunks of 16. The least of 16 exponentials is itself an exponential of rate 16, falls
on any of them, and leaves the other 15 fresh exponentials above it. Drawing it first gives
independent noise whose maximum over a chunk is known from one random word.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

CHUNK = 16
VERIFY_STREAM = 0x76657269
Words = tuple[Array, Array, Array, Array]


def _multiply(a: Array, factor: int) -> tuple[Array, Array]:
    """The high and low words of a 64-bit product, without needing 64-bit integers."""
    a_high, a_low = a >> 16, a & 0xFFFF
    high, low = np.uint32(factor >> 16), np.uint32(factor & 0xFFFF)
    middle = a_high * low + (a_low * low >> 16)
    carry = a_low * high + (middle & 0xFFFF)
    return a_high * high + (middle >> 16) + (carry >> 16), a * np.uint32(factor)


def philox(counter: Words, key: tuple[Array, Array]) -> Words:
    """Philox4x32-10 on uint32 arrays that broadcast together."""

    def one_round(state: list[Array], _: None) -> tuple[list[Array], None]:
        c0, c1, c2, c3, k0, k1 = state
        high0, low0 = _multiply(c0, 0xD2511F53)
        high1, low1 = _multiply(c2, 0xCD9E8D57)
        bumped = [k0 + np.uint32(0x9E3779B9), k1 + np.uint32(0xBB67AE85)]
        return [high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0, *bumped], None

    # Adding a zero made of all inputs gives the carry one shape and one set of varying axes.
    zero = (counter[0] | counter[1] | counter[2] | counter[3] | key[0] | key[1]) & 0
    (c0, c1, c2, c3, _, _), _ = lax.scan(one_round, [w + zero for w in (*counter, *key)], length=10)
    return c0, c1, c2, c3


def _padded(words: Array) -> Array:
    return jnp.pad(words, [(0, 0)] * (words.ndim - 1) + [(0, 4 - words.shape[-1])])


def for_verify(words: Array) -> Array:
    """Key words whose noise is independent of the noise that `sample` gets from `words`."""
    return _padded(words) ^ np.array([0, 0, 0, VERIFY_STREAM], np.uint32)


def _stream(words: Array, level: int, count: int) -> Array:
    """`count` random words a row."""
    k0, k1, k2, k3 = jnp.split(_padded(words), 4, axis=-1)
    index = jnp.arange(-(-count // 4), dtype=jnp.uint32)
    blocks = jnp.stack(philox((index, jnp.uint32(level), k2, k3), (k0, k1)), axis=-1)
    return lax.collapse(blocks, -2)[..., :count]


def _uniform(word: Array) -> Array:
    uniform = ((word >> 4).astype(jnp.float32) + 0.5) * 2.0**-28
    return jnp.minimum(uniform, 1 - 2.0**-24)


def _exponential(word: Array) -> Array:
    return -jnp.log1p(-_uniform(word))


def coin(words: Array) -> Array:
    """A uniform for each key, independent of its noise, for `verify` to accept a draft by."""
    return _uniform(_stream(words, 2, 1))[..., 0]


def gumbel(words: Array, vocab: int) -> Array:
    """float32 `[..., vocab]` from the key words `[..., 1 to 4]`."""
    chunk = jnp.repeat(_stream(words, 0, -(-vocab // CHUNK)), CHUNK, axis=-1)[..., :vocab]
    least = chunk % CHUNK == jnp.arange(vocab, dtype=jnp.uint32) % CHUNK
    excess = jnp.where(least, 0, _exponential(_stream(words, 1, vocab)))
    return -jnp.log(_exponential(chunk) / CHUNK + excess)
