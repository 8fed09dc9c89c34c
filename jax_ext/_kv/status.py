"""What became of a call."""

from enum import IntEnum

from jax_ext._runtime import STATUSES


class Status(IntEnum):
    """The meaning of a call's int32 status, which is the same on every rank of its side.

    With any but `OK` and `BROKEN`, nothing was written, evicted or consumed, and the link goes on
    working.
    """

    __module__ = "jax_ext"

    OK = STATUSES["OK"]
    NOT_READY = STATUSES["NOT_READY"]
    """The request has not been sent yet, or is already received or released, or is idle."""
    TIMEOUT = STATUSES["TIMEOUT"]
    """The request did not come within the link's timeout."""
    EVICTED = STATUSES["EVICTED"]
    """A later send took the request's room. It has to be sent again."""
    FULL = STATUSES["FULL"]
    """There is no room for the request now."""
    TOO_LARGE = STATUSES["TOO_LARGE"]
    """No tier could hold the request, even if it were empty."""
    DUPLICATE = STATUSES["DUPLICATE"]
    """A request with this id is still in the link."""
    BAD_INDEX = STATUSES["BAD_INDEX"]
    """An index out of range, a target listed twice, or a page of which nothing was sent."""
    BROKEN = STATUSES["BROKEN"]
    """A rank is missing or disagrees, or the link is closed."""
    CANCELLED = STATUSES["CANCELLED"]
    """The request was cancelled before this send, which took no room."""
