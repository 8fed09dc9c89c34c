"""What the logits tests share: the exact answers in float64 NumPy, and inputs of each kind."""

import numpy as np

KINDS = ["flat", "peaked", "tied", "equal", "rising", "masked"]


def logits_of(kind, rows, vocab, seed=0):
    rng = np.random.default_rng(seed)
    normal = rng.standard_normal((rows, vocab), np.float32)
    match kind:
        case "flat":
            return normal
        case "peaked":
            return 4 * normal - 30
        case "tied":
            return np.round(normal)
        case "equal":
            return np.full_like(normal, 3)
        case "rising":
            return np.sort(normal)
        case "masked":
            allowed = rng.random(normal.shape) < 0.01
            allowed[np.arange(rows), rng.integers(vocab, size=rows)] = True
            return np.where(allowed, normal, -np.inf).astype(np.float32)


def mixed_logits(rows, vocab, seed=0):
    """Row i is of kind i, over and over."""
    return np.stack([logits_of(KINDS[i % len(KINDS)], 1, vocab, seed + i)[0] for i in range(rows)])


VOCAB = 5003
NAMES = "temperature", "top_k", "top_p", "min_p"
# No p times a k is whole: among equal logits, rounding would then decide where the nucleus ends.
SETTINGS = [
    (0, 0, 1, 0),
    (1, 0, 1, 0),
    (0.7, 0, 1, 0),
    (1, 0, 0.9013, 0),
    (2, 0, 0.0507, 0),
    (1, 0, 0, 0),
    (1, 1, 1, 0),
    (0.8, 50, 0.9013, 0),
    (1, 300, 1, 0.1),
    (1.5, 1024, 0.7013, 0),
    (1, 1025, 1, 0),
    (1.2, 3000, 0.8013, 0),
    (1, 2000, 0.9013, 0.01),
    (1, 0, 0.5013, 0.05),
    (0.5, 0, 1, 1),
    (1, 40, 0.6013, 0.3),
    (1e-20, 0, 0.9013, 0),
    (1e20, 2**31 - 1, 0.3013, 0),
]


def batch(vocab=VOCAB, dtype=np.float32, seed=0):
    """Each kind of logits under each row of `SETTINGS`."""
    columns = zip(*(row for row in SETTINGS for _ in KINDS), strict=True)
    types = np.float32, np.int32, np.float32, np.float32
    settings = {name: t(column) for name, t, column in zip(NAMES, types, columns, strict=True)}
    rows = len(SETTINGS) * len(KINDS)
    keys = np.random.default_rng(seed).integers(2**32, size=(rows, 2), dtype=np.uint32)
    return mixed_logits(rows, vocab, seed).astype(dtype), keys, settings


def best_first(logits):
    return np.argsort(-np.asarray(logits, np.float64), axis=-1, kind="stable")


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


ORDERS = {
    "min_p_first": ["min_p", "top_k", "top_p"],
    "min_p_last": ["top_k", "top_p", "min_p"],
    "joint": ["top_p", "top_k", "min_p"],  # Only top-p cares what has gone before it.
}


def log_distribution(row, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, order="min_p_first"):
    """The log-probability of each token, with the filters applied one after the other."""
    ids = best_first(row)[: 1 if temperature == 0 else None]
    scaled = (np.float64(row[ids]) - row[ids[0]]) / (temperature or 1)
    for step in ORDERS[order]:
        weights = np.exp(scaled)
        if step == "min_p":
            scaled = scaled[weights >= min_p]
        elif step == "top_k" and top_k > 0:
            scaled = scaled[:top_k]
        elif step == "top_p" and top_p < 1:
            scaled = scaled[: max(1, np.sum(np.cumsum(weights) - weights < top_p * weights.sum()))]
    result = np.full(len(row), -np.inf)
    result[ids[: len(scaled)]] = log_softmax(scaled)
    return result


def distribution(row, **settings):
    return np.exp(log_distribution(row, **settings))


def assert_fits(draws, probabilities):
    """A chi-square test at about one in 30,000. Rare outcomes are pooled, in order of rarity."""
    draws = np.asarray(draws)
    assert draws.min() >= 0
    assert np.all(probabilities[draws] > 0), "drew an outcome that cannot happen"
    order = np.argsort(probabilities, kind="stable")
    expected = probabilities[order] * len(draws)
    _, pools = np.unique((np.cumsum(expected) - expected) // 20, return_inverse=True)
    seen = np.bincount(pools, np.bincount(draws, minlength=len(order))[order])
    expected = np.bincount(pools, expected)
    freedom = len(expected) - 1
    # Wilson and Hilferty: the cube root of chi-square is close to normal.
    root = (np.sum((seen - expected) ** 2 / expected) / freedom) ** (1 / 3)
    assert (root - 1 + 2 / (9 * freedom)) / np.sqrt(2 / (9 * freedom)) < 4
