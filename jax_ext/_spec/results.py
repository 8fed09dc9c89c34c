"""What the ops and a link's methods return. All are pytrees."""

from typing import NamedTuple

from jax import Array


class Normed(NamedTuple):
    """The normalised rows, and the sum that they were made from: the next residual."""

    normed: Array
    residual: Array


class Quantised(NamedTuple):
    """Quantised values and their scales. `normed` is `None` unless `keep_normed` asks for it."""

    values: Array
    scales: Array
    residual: Array
    normed: Array | None


class TopK(NamedTuple):
    """The best logits of each row, best first, and the row's `logsumexp`."""

    values: Array
    ids: Array
    logsumexp: Array


class Sample(NamedTuple):
    """A token a row. The two lists are `None` unless `num_logprobs` asks for them."""

    token: Array
    logprob: Array
    top_ids: Array | None
    top_logprobs: Array | None


class Verified(NamedTuple):
    """Each request's accepted drafts, then one new token, then -1, and how many are not -1."""

    tokens: Array
    count: Array  # type: ignore[assignment]  # It hides the tuple's method.


class BeamStep(NamedTuple):
    """The best continuations of each request, best first."""

    scores: Array
    parents: Array
    tokens: Array


class Beams(NamedTuple):
    """Each final beam's own tokens, and the logits that they were chosen from."""

    tokens: Array
    logits: Array | None


class Fork(NamedTuple):
    """The page tables after a step, and the lists to give to `copy_pages`."""

    tables: Array
    source_pages: Array
    target_pages: Array


class Merged(NamedTuple):
    """The history, and an int32 `Status`."""

    history: Array
    status: Array


class Stats(NamedTuple):
    """What a link holds now, and what it has done so far. Pages are the source's."""

    requests: int
    pages_in_use: int
    host_pages_in_use: int
    bytes_sent: int
    bytes_received: int
    overflows: int
    """Requests that went to the host tier."""
    evictions: int
    refusals: int
    """Requests whose send was not OK."""
