"""Fingerprints of calls, and the message that names them when a group fails."""

import contextlib
import hashlib
from collections.abc import Sequence

from jax.errors import JaxRuntimeError

from jax_ext._compat import coordinator
from jax_ext._runtime import SITE_BITS, Failure
from jax_ext._spec.errors import CollectiveError

_descriptions: dict[int, str] = {}


def fingerprint(description: str) -> int:
    """What ranks compare to know that they are in the same call.

    It has 48 bits and is never zero. The low ones are left for the number of a call site.
    """
    digest = hashlib.blake2b(description.encode(), digest_size=6).digest()
    call = _without_site(int.from_bytes(digest)) | 1 << SITE_BITS
    if call not in _descriptions and coordinator():
        # A process that disagrees with this one may never have compiled this call.
        coordinator().key_value_set(_key(call), description[:4096], allow_overwrite=True)
    _descriptions[call] = description
    return call


def _without_site(call: int) -> int:
    return call >> SITE_BITS << SITE_BITS


def _key(call: int) -> str:
    return f"jax_ext/calls/{call}"


def _describe(call: int) -> str:
    call = _without_site(call)
    if call not in _descriptions and coordinator():
        with contextlib.suppress(JaxRuntimeError):
            return str(coordinator().key_value_try_get(_key(call)))
    return _descriptions.get(call, "a call that this process has not compiled")


# What a rank announces in place of its next call.
RESET, CLOSE = fingerprint("reset()"), fingerprint("close(), or exited")


def explain(
    failure: Failure, ranks: Sequence[str], timeout: float, *, closed: bool = False
) -> CollectiveError:
    rank, peer, call = ranks[failure.rank], ranks[failure.peer], _describe(failure.call)
    remedy = "Every run raises until reset()."
    if failure.lost or _without_site(failure.peer_call) == CLOSE:
        remedy = "Every run raises from now on: close the workspace."
    if closed:
        remedy = "The results of that run, and of any later one, are not valid."
    if failure.lost and failure.rank == failure.peer:
        cause = f"{call} failed: {rank} was interrupted"
    elif failure.lost:
        cause = f"{call} failed: {rank} waited for {peer}, whose process has died"
    elif failure.mismatch:
        alike = _without_site(failure.call) == _without_site(failure.peer_call)
        elsewhere = " at another place in the program, or in another run" if alike else ""
        cause = (
            f"the ranks disagree: {rank} called {call}, "
            f"but {peer} called {_describe(failure.peer_call)}{elsewhere}"
        )
    else:
        cause = f"{call} timed out: {rank} waited {timeout:g} s for {peer}"
    return CollectiveError(f"{cause}. {remedy}")
