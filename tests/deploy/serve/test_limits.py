"""Clients that stall, on a server of the test's own."""

import json
import select
import socket
from contextlib import ExitStack

import pytest
from servers import ROW, options_for, served

from acclimate.deploy.serve import app as limits

HEAD = b"POST /invocations HTTP/1.1\r\nHost: here\r\nContent-Type: application/json\r\n"


@pytest.fixture(scope="module")
def client(clinic):
    with served(options_for(clinic.folder)) as own:
        yield own


def started(client, content):
    connection = socket.create_connection(("127.0.0.1", client.port), timeout=30)
    connection.sendall(content)
    return connection


def upload(length, sent):
    return HEAD + b"Content-Length: %d\r\n\r\n" % length + b" " * sent


@pytest.mark.parametrize(
    ("content", "answer"),
    [
        (b"", b""),
        (HEAD, b""),
        (upload(9, 1), b"HTTP/1.1 408"),
        (upload(99_999, 90_000), b"HTTP/1.1 408"),
    ],
    ids=["nothing", "headers", "small body", "large body"],
)
def test_a_stalled_request_is_ended(content, answer, client, monkeypatch):
    monkeypatch.setattr(limits, "PATIENCE_SECONDS", 0.1)
    with started(client, content) as connection:
        assert connection.recv(12) == answer


@pytest.mark.parametrize("content", [HEAD + b"Note: ", upload(99_999, 0)], ids=["headers", "body"])
def test_a_trickle_is_ended(content, client, monkeypatch):
    monkeypatch.setattr(limits, "PATIENCE_SECONDS", 0.1)
    with started(client, content) as connection:
        for _ in range(1000):
            if select.select([connection], [], [], 0.02)[0]:
                return
            connection.send(b"a")
    pytest.fail("The server is still waiting.")


def test_endless_headers_are_refused(client):
    with started(client, HEAD + b"Note: " + b"a" * limits.SMALL_BYTES) as connection:
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_large_bodies_share_a_fixed_room_and_small_ones_pass(client, monkeypatch):
    monkeypatch.setattr(limits, "SECONDS_TO_WAIT", 0.05)
    with ExitStack() as stack:
        count = limits.LARGEST_BODIES_AT_ONCE + 1
        held = [stack.enter_context(started(client, upload(500_000, 70_000))) for _ in range(count)]
        (refused,), _, _ = select.select(held, [], [], 30)
        assert refused.recv(12) == b"HTTP/1.1 503"
        assert client.post({"inputs": ROW})[0] == 200

        monkeypatch.setattr(limits, "SECONDS_TO_WAIT", 30)
        body = json.dumps({"inputs": ROW}).encode().ljust(70_000)
        waiting = started(client, upload(len(body), 0) + body)
    with waiting:  # The others have gone, and left it their room.
        assert waiting.recv(12) == b"HTTP/1.1 200"
