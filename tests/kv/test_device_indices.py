"""`link.send` and `link.recv` skip their checks for device arrays like those of an earlier call."""

import jax
import numpy as np
import pytest
from helpers import devices_of, put
from kv.rig import checked

from jax_ext import Status


def on(side, value, dtype=np.int32):
    return put(np.array(value, dtype), side.mesh, jax.P())


def test_indices_are_checked_again_when_their_type_or_place_changes():
    devices_of(4)
    with checked(capacity=4) as rig:
        source, target = rig.source, rig.target
        for request in range(3):  # From the second on, the calls skip the checks.
            sent = rig.link.send(source.cache, on(source, [request]), request=on(source, request))
            assert sent == rig.twin.send(source.twin, [request], request, None) == Status.OK
            target.cache, got = rig.link.recv(
                target.cache, on(target, [5]), request=on(target, request)
            )
            assert got == rig.twin.recv(target.twin, [5], request) == Status.OK
            rig.check()
        one = on(source, 1)
        for pages in on(source, [2**32 - 1], np.uint32), on(target, [99]):
            assert [rig.link.send(source.cache, pages, request=one) for _ in range(2)] == [
                Status.BAD_INDEX
            ] * 2
        with pytest.raises(TypeError, match="pages has dtype float32"):
            rig.link.send(source.cache, on(source, [1], np.float32), request=one)
        with pytest.raises(ValueError, match=r"cache\[0\]"):
            rig.link.send(target.cache, on(source, [1]), request=one)
