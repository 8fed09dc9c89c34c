"""Top-p and top-k as models spell them. Each maps (logits, p, k) to the filtered logits."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import log_softmax, softmax

NEVER = -jnp.inf


def take(x, indices):
    return jnp.take_along_axis(x, indices, -1)


def row_numbers(x):
    return jnp.arange(len(x))[:, None]


def positions(x):
    return jnp.arange(x.shape[-1])


SORTS = {
    "descending": lambda x: jnp.sort(x, descending=True),
    "reversed": lambda x: jnp.sort(x)[..., ::-1],
    "negated": lambda x: -jnp.sort(-x),
    "top_k": lambda x: lax.top_k(x, x.shape[-1])[0],
}
ARGSORTS = {
    "descending": lambda x: jnp.argsort(x, descending=True),
    "reversed": lambda x: jnp.argsort(x)[..., ::-1],
    "negated": lambda x: jnp.argsort(-x),
    "top_k": lambda x: lax.top_k(x, x.shape[-1])[1],
}
SOFTMAXES = {
    "softmax": softmax,
    "exp of log": lambda x: jnp.exp(log_softmax(x)),
    "by hand": lambda x: jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True),
}


def _shifted(drop):
    return jnp.concatenate([jnp.zeros_like(drop[:, :1]), drop[:, :-1]], -1)


def _ahead(probs):
    return jnp.pad(probs.cumsum(-1)[:, :-1], [(0, 0), (1, 0)])


# From sorted probabilities to the sorted mask of the tokens that stay.
KEEPS = {
    "less own": lambda probs, p: probs.cumsum(-1) - probs < p,
    "not over": lambda probs, p: ~(probs.cumsum(-1) - probs > p),
    "shifted": lambda probs, p: ~_shifted(probs.cumsum(-1) > p),
    "rolled": lambda probs, p: jnp.roll(probs.cumsum(-1) < p, 1, -1).at[:, 0].set(True),
    "assigned": lambda probs, p: (
        ~(drop := probs.cumsum(-1) > p).at[:, 1:].set(drop[:, :-1]).at[:, 0].set(False)
    ),
    "padded": lambda probs, p: p > _ahead(probs),
    "first forced": lambda probs, p: (probs.cumsum(-1) <= p).at[:, 0].set(True),
    "counted": lambda probs, p: positions(probs) <= (probs.cumsum(-1) < p).sum(-1, keepdims=True),
}
# From sorted rows and their probabilities to the last value that stays.
CUTOFFS = {
    "counted": lambda x, probs, p: take(x, (probs.cumsum(-1) < p).sum(-1, keepdims=True)),
    "indexed": lambda x, probs, p: x[jnp.arange(len(x)), (probs.cumsum(-1) <= p).sum(-1)][:, None],
    "last kept": lambda x, probs, p: take(x, (_ahead(probs) < p).sum(-1, keepdims=True) - 1),
    "argmax": lambda x, probs, p: take(x, (probs.cumsum(-1) >= p).argmax(-1)[:, None]),
    "minimum": lambda x, probs, p: jnp.where(_ahead(probs) < p, x, jnp.inf).min(-1, keepdims=True),
}
UNSORTS = {
    "argsort": lambda x, order: take(x, jnp.argsort(order)),
    "scatter": lambda x, order: jnp.zeros_like(x).at[row_numbers(x), order].set(x),
    "put": lambda x, order: jnp.put_along_axis(x, order, x, -1, inplace=False),
    "vmap": jax.vmap(lambda x, order: x.at[order].set(x)),
    "key_val": lambda x, order: lax.sort_key_val(order, x)[1],
}


def by_threshold(sort="descending", probs="softmax", cutoff="counted"):
    """The defaults are gemma's."""

    def filtered(x, p, k):
        ordered = SORTS[sort](x)
        least = CUTOFFS[cutoff](ordered, SOFTMAXES[probs](ordered), p)
        return jnp.where(x < least, jnp.finfo(x.dtype).min, x)

    return filtered


def by_inverse(argsort="negated", probs="softmax", keep="less own", unsort="argsort", masks=True):
    def filtered(x, p, k):
        order = ARGSORTS[argsort](x)
        ordered = take(x, order)
        kept = KEEPS[keep](SOFTMAXES[probs](ordered), p)
        if masks:
            return jnp.where(UNSORTS[unsort](kept, order), x, NEVER)
        return UNSORTS[unsort](jnp.where(kept, ordered, NEVER), order)

    return filtered


def of_probabilities(x, p, k):
    probs = softmax(x)
    ordered = jnp.sort(probs, descending=True)
    return jnp.where(probs >= CUTOFFS["counted"](ordered, ordered, p), x, NEVER)


def as_vllm(x, p, k):
    """Top-k and then top-p, in ascending order."""
    order = jnp.argsort(x)
    ordered = take(x, order)
    ordered = jnp.where(ordered < take(ordered, x.shape[-1] - k), NEVER, ordered)
    drop = (softmax(ordered).cumsum(-1) <= 1 - p).at[:, -1].set(False)
    return UNSORTS["scatter"](jnp.where(drop, NEVER, ordered), order)


def by_place_then_mass(x, p, k):
    order = jnp.argsort(-x)
    ordered = jnp.where(positions(x) < k, take(x, order), NEVER)
    kept = KEEPS["less own"](softmax(ordered), p)
    return UNSORTS["argsort"](jnp.where(kept, ordered, NEVER), order)


def by_rank(x, p, k):
    return jnp.where(jnp.argsort(jnp.argsort(-x)) < k, x, NEVER)


def by_two_sorts(x, p, k):
    return by_threshold()(jnp.where(x < jnp.sort(x)[:, -5:-4], NEVER, x), p, k)


def by_kth(x, p, k):
    return jnp.where(x < take(SORTS["negated"](x), k - 1), NEVER, x)


OTHERS = [of_probabilities, as_vllm, by_place_then_mass, by_rank, by_two_sorts, by_kth]
