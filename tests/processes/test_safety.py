"""What a listener of this test's own does with callers that are not its kind."""

import json
import os
import socket
import struct
import threading
import uuid

import pytest
from helpers import run_script
from processes import pages

import jax_ext as jx
from jax_ext._setup.processes import Message, message, sockets
from jax_ext._setup.processes.message import ChannelClosed, Deadline

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@pytest.fixture
def address():
    return f"test-{uuid.uuid4().hex}"


@pytest.fixture
def listener(address):
    with jx.KVListener(address, target=pages.layout_of([0]), capacity=1, timeout=30) as made:
        yield made


def framed(data):
    return struct.pack("<I", len(data)) + data


def assert_still_works(listener, address):
    accepted = []
    thread = threading.Thread(target=lambda: accepted.append(listener.accept()))
    thread.start()
    with jx.connect_kv(address, source=pages.layout_of([0]), timeout=30) as link:
        thread.join()
        assert link.stats() == accepted[0].stats()
    accepted[0].close()


@pytest.mark.parametrize(
    "noise",
    [
        b"",
        b"GET / HTTP/1.1\r\n\r\n",
        framed(b"\x80\x04N."),  # A pickle.
        framed(b"[" * 100_000),
        framed(b'{"body": 3}'),
        framed(b'{"body": {"version": 1}}')[:-1],
    ],
    ids=["silence", "text", "pickle", "nesting", "no introduction", "cut short"],
)
def test_noise_is_dropped_within_the_deadline(listener, address, noise):
    with socket.socket(socket.AF_UNIX) as caller:
        caller.connect(sockets._address(f"at/{address}"))
        caller.sendall(noise)
        with pytest.raises(TimeoutError):
            listener.accept(0.05)
    assert_still_works(listener, address)


def test_a_message_over_the_limit_is_neither_sent_nor_read():
    ours, theirs = socket.socketpair()
    channel = sockets.SocketChannel(ours)
    with pytest.raises(ValueError, match="the limit is 1048576"):
        channel.send(Message("x" * message.MAX_BYTES), Deadline(10))
    theirs.sendall(struct.pack("<I", message.MAX_BYTES + 1))
    with pytest.raises(ChannelClosed, match="the limit is 1048576"):
        channel.receive(Deadline(10))
    channel.close()
    theirs.close()


def test_the_largest_messages_can_cross():
    channels = [sockets.SocketChannel(end) for end in socket.socketpair()]
    body = "x" * (message.MAX_BYTES - 20)
    for channel in channels:
        channel.send(Message(body), Deadline(30))
    assert [channel.receive(Deadline(30)).body == body for channel in channels] == [True, True]
    for channel in channels:
        channel.close()


@needs_root
def test_another_user_is_told_nothing(listener, address):
    script = """
        import os, socket, sys
        name, greeting, user = map(bytes.fromhex, sys.argv[1:])
        os.setuid(int(user))
        with socket.socket(socket.AF_UNIX) as caller:
            caller.connect(name)
            try:
                caller.sendall(greeting)
                print(len(caller.recv(1)))
            except ConnectionError:
                print(0)
    """
    name = sockets._address(f"at/{address}").encode()
    greeting = framed(json.dumps({"body": {"version": 1}}).encode())

    def bytes_told(user):
        told, parts = [], (name, greeting, b"%d" % user)
        caller = threading.Thread(
            target=lambda: told.append(run_script(script, *map(bytes.hex, parts)).stdout)
        )
        caller.start()
        while caller.is_alive():
            with pytest.raises(TimeoutError):
                listener.accept(0.1)
        return int(told[0])

    assert (bytes_told(os.geteuid()), bytes_told(NOBODY)) == (1, 0)
    assert_still_works(listener, address)


@needs_root
def test_a_job_does_not_connect_to_another_user(address):
    script = f"""
        import os, socket, sys
        os.setuid({NOBODY})
        with socket.socket(socket.AF_UNIX) as door:
            door.bind(bytes.fromhex(sys.argv[1]))
            door.listen()
            print(len(door.accept()[0].recv(1)))
    """
    told, name = [], sockets._address(f"at/{address}").encode().hex()
    other = threading.Thread(target=lambda: told.append(run_script(script, name).stdout))
    other.start()
    with pytest.raises(PermissionError, match=f"belongs to user {NOBODY}"):
        jx.connect_kv(address, source=pages.layout_of([0]), timeout=60)
    other.join()
    assert int(told[0]) == 0
