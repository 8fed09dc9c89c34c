"""How a link over NIXL ends."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from kv.hosts import Hosts
from kv.rig import ONE_CONNECTION
from kv.two_jobs import until

import jax_ext as jx
from jax_ext import Status
from jax_ext._kv.network import proxy
from jax_ext._kv.network.agent import Agent
from jax_ext._kv.network.source import SourceProxy
from jax_ext._setup.members import others_than
from jax_ext._setup.waits import is_waiting

pytestmark = pytest.mark.nixl
OK = Status.OK


def test_a_source_that_closes_delivers_every_send_that_gave_ok(writes_end, monkeypatch):
    """The writes end only once the source's proxy has seen the close."""
    finish = SourceProxy._finish
    monkeypatch.setattr(SourceProxy, "_finish", lambda self: (writes_end.set(), finish(self)))
    with Hosts(capacity=3) as hosts:
        assert hosts.send(1) == OK
        hosts.settle(0, 1)
        writes_end.clear()
        assert [hosts.send(2), hosts.send(3), hosts.send(4)] == [OK, OK, Status.FULL]
        hosts.sender.close()
        assert [hosts.recv(request) for request in (4, 3, 2, 1)] == [Status.BROKEN, OK, OK, OK]
        with pytest.raises(jx.CollectiveError, match="source has closed"):
            hosts.receiver.check()


def test_a_source_that_cannot_deliver_in_time_names_the_requests(writes_end, monkeypatch):
    monkeypatch.setattr(proxy, "PATIENCE_SECONDS", 0.05)
    with Hosts(capacity=3, timeout=1.5) as hosts:
        assert hosts.send(1) == OK
        hosts.settle(0, 1)
        writes_end.clear()
        assert [hosts.send(5), hosts.send(6)] == [OK, OK]
        with pytest.raises(jx.CollectiveError, match=r"without delivering the requests \[5, 6\]"):
            hosts.sender.close()
        assert [hosts.recv(5), hosts.recv(1)] == [Status.BROKEN, OK]


@pytest.mark.parametrize("closer", ["sender", "receiver"])
def test_memory_is_not_deregistered_under_a_write(closer, writes_end, monkeypatch):
    in_flight, close = [], Agent.close
    with Hosts(capacity=1) as hosts, ThreadPoolExecutor() as pool:
        writer = hosts.sender._state.nixl.proxy._agent
        monkeypatch.setattr(
            Agent, "close", lambda agent: (in_flight.append(len(writer._transfers)), close(agent))
        )
        writes_end.clear()
        assert hosts.send(1) == OK
        until(lambda: writer._transfers)
        link = getattr(hosts, closer)
        if closer == "sender":
            link._state.abort()  # As Ctrl-C does.
        closing = pool.submit(link.close)
        time.sleep(0.3)
        writes_end.set()
        closing.result()
    assert in_flight == [0, 0]


def test_a_target_that_closes_breaks_the_sends():
    with Hosts(capacity=100) as hosts:
        hosts.receiver.close()
        until(lambda: hosts.send(1) == Status.BROKEN)
        hosts.sender.cancel(1)
        with pytest.raises(jx.CollectiveError, match="target has closed"):
            hosts.sender.check()


@pytest.mark.skipif(ONE_CONNECTION, reason="the send would queue behind the receive")
def test_a_link_that_ends_does_not_hold_up_a_receive_on_another(monkeypatch):
    """NIXL's end may wait for every kernel, with the GIL held, so it has to come afterwards."""
    ended, close = [], Agent.close
    monkeypatch.setattr(Agent, "close", lambda agent: (close(agent), ended.append(agent)))
    with Hosts(capacity=1, timeout=10) as steady, Hosts(capacity=1) as ending:
        for hosts in steady, ending:
            assert hosts.send(1) == hosts.recv(1) == OK
        with ThreadPoolExecutor() as pool:
            receiving = pool.submit(steady.recv, 2)
            until(lambda: is_waiting(others_than(())))
            ending.sender.close()
            time.sleep(0.3)  # For the target to hear of it.
            ended_early = len(ended)
            assert steady.send(2) == receiving.result() == OK
        assert ended_early == 0
        until(lambda: len(ended) == 2)
