"""Set-up over TCP tells nothing to a job without the key, and waits for no stray caller."""

import contextlib
import os
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from kv.two_jobs import until
from processes import pages

import jax_ext as jx
from jax_ext._setup.processes import tcp
from jax_ext._setup.processes.message import MAX_BYTES, Deadline

KEY, HELLO_BYTES = b"a secret", len(tcp._BANNER) + 32


@pytest.fixture
def listener():
    layout = pages.layout_of([0])
    with jx.KVListener(("127.0.0.1", 0), authkey=KEY, target=layout, capacity=1) as listener:
        yield listener


def connect(address, authkey=KEY, timeout=30):
    return jx.connect_kv(address, authkey=authkey, source=pages.layout_of([0]), timeout=timeout)


def assert_links(listener):
    with ThreadPoolExecutor() as pool:
        calling = pool.submit(connect, listener.address)
        with listener.accept(30) as link, calling.result():
            assert link.transport == "peer"


def all_until_closed(connection):
    with connection.makefile("rb") as stream:
        return stream.read()


def test_a_job_with_another_key_is_refused_even_if_nobody_accepts(listener):
    with pytest.raises(jx.CollectiveError, match="has another authkey"):
        connect(listener.address, b"a guess")
    with pytest.raises(TimeoutError):
        listener.accept(0)
    assert_links(listener)


def test_a_wrong_proof_gets_a_challenge_and_zeros(listener):
    answers = []
    for _ in range(2):
        with socket.create_connection(listener.address, 30) as caller:
            caller.sendall(bytes(64))
            answers.append(all_until_closed(caller))
    assert [answer[HELLO_BYTES:] for answer in answers] == [bytes(32)] * 2
    assert answers[0] != answers[1]


def test_a_listener_without_the_key_gets_a_challenge_and_a_proof():
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        calling = pool.submit(connect, server.getsockname())
        with server.accept()[0] as connection:
            connection.sendall(tcp._BANNER + bytes(32))
            connection.sendall(connection.recv(64, socket.MSG_WAITALL)[32:])  # The caller's own.
            assert all_until_closed(connection) == b""
        with pytest.raises(jx.CollectiveError, match="has another authkey"):
            calling.result()

        calling = pool.submit(connect, server.getsockname())
        with server.accept()[0] as connection:
            connection.sendall(b"220 another service is here\r\n")
            with pytest.raises(jx.CollectiveError, match="is not a KVListener"):
                calling.result()

        with pytest.raises(TimeoutError, match="no job accepted at"):
            connect(server.getsockname(), timeout=0.2)


def test_silent_callers_hold_up_nobody(listener, monkeypatch):
    monkeypatch.setattr(tcp, "GREETING_SECONDS", 600)
    monkeypatch.setattr(tcp, "_MOST_UNPROVED", 3)
    with contextlib.ExitStack() as stack:
        silent = [
            stack.enter_context(socket.create_connection(listener.address, 30)) for _ in range(4)
        ]
        assert_links(listener)
        assert len(all_until_closed(silent[0])) <= HELLO_BYTES  # It gave its place to a later one.


def test_a_silent_caller_is_dropped_in_time(listener, monkeypatch):
    monkeypatch.setattr(tcp, "GREETING_SECONDS", 0.1)
    with socket.create_connection(listener.address, 30) as caller:
        assert len(all_until_closed(caller)) == HELLO_BYTES


def test_a_message_past_the_limit_is_not_read(listener):
    with socket.create_connection(listener.address, 30) as caller:
        tcp._test_listener(caller, KEY, Deadline(30), listener.address)
        caller.sendall(struct.pack("<I", MAX_BYTES + 1))
        start = time.monotonic()
        assert b"goodbye" in all_until_closed(caller)
        assert time.monotonic() - start < tcp.GREETING_SECONDS - 1
    assert_links(listener)


@pytest.mark.parametrize(
    ("seconds", "milliseconds"), [(0.1, 10_000), (60, 60_000), (1e9, 2**31 - 1)]
)
def test_the_kernel_is_asked_to_probe_a_silent_host(listener, seconds, milliseconds):
    """Loopback loses no packets, so this is as far as a test gets."""
    with contextlib.closing(tcp.dial_tcp(listener.address, KEY, None, Deadline(30))) as channel:
        channel.give_up_after(seconds)
        option = channel._socket.getsockopt
        assert option(socket.SOL_SOCKET, socket.SO_KEEPALIVE) == 1
        assert option(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == milliseconds


def test_callers_that_give_up_before_accept_leave_no_descriptor(listener):
    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    before = descriptors()
    for _ in range(20):
        tcp.dial_tcp(listener.address, KEY, "a greeting", Deadline(30)).close()
    until(lambda: descriptors() <= before)
    assert_links(listener)


def test_the_resolver_chooses_the_family(monkeypatch):
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(socket.create_server(("::1", 0), family=socket.AF_INET6))
        except OSError:
            pytest.skip("needs IPv6 on loopback")
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **k: resolve("::1", *rest, **k))
    options = {"authkey": KEY, "target": pages.layout_of([0]), "capacity": 1}
    with jx.KVListener(("localhost", 0), **options) as listener:
        assert_links(listener)


@pytest.mark.parametrize("large", ["source", "target"])
def test_both_jobs_are_told_of_a_layout_past_the_limit(large):
    leaf = jax.ShapeDtypeStruct(pages.SHAPE, "int32")
    layouts = {"source": pages.layout_of([0]), "target": pages.layout_of([0])}
    layouts[large] = jx.KVLayout([leaf] * 16_000, jax.devices()[:1], "tp")
    listener = jx.KVListener(("127.0.0.1", 0), authkey=KEY, target=layouts["target"], capacity=1)
    with listener, ThreadPoolExecutor() as pool:
        given = {"authkey": KEY, "source": layouts["source"], "timeout": 10}
        calling = pool.submit(jx.connect_kv, listener.address, **given)
        for attempt in lambda: listener.accept(10), calling.result:
            with pytest.raises(
                ValueError, match=f"bytes to describe, and the limit is {MAX_BYTES}"
            ):
                attempt()


def test_the_port_is_held_until_close(listener):
    options = {"authkey": KEY, "target": pages.layout_of([0]), "capacity": 1}
    assert listener.address[0] == "127.0.0.1" and listener.address[1] > 0
    assert "secret" not in repr(listener) + repr(vars(listener))
    with pytest.raises(OSError, match="Address already in use"):
        jx.KVListener(listener.address, **options)
    listener.close()
    jx.KVListener(listener.address, **options).close()


@pytest.mark.parametrize(
    ("address", "authkey", "message"),
    [
        (("127.0.0.1", 1), None, "needs an authkey"),
        (("127.0.0.1", 1), b"", "needs an authkey"),
        (("127.0.0.1", 1), "text", "authkey is a str. Pass bytes"),
        (("127.0.0.1", 2**16), KEY, "a port from 0 to 65535"),
        (("127.0.0.1", "1"), KEY, r"or \(host, port\)"),
        ("a-name", KEY, "takes no authkey"),
    ],
)
def test_mistakes_are_named(address, authkey, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jx.KVListener(address, authkey=authkey, target=pages.layout_of([0]), capacity=1)
