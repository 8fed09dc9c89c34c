import threading

import pytest

from jax_ext._kv.network.agent import Agent


@pytest.fixture
def writes_end(monkeypatch):
    """While this event is clear, no write of NIXL's is seen to end."""
    event, has_ended = threading.Event(), Agent.has_ended
    monkeypatch.setattr(Agent, "has_ended", lambda *given: event.is_set() and has_ended(*given))
    event.set()
    yield event
    event.set()
