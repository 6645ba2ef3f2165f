"""Clause 9, and clients that break the protocol: they harm nobody but themselves."""

import fcntl
import re
import socket
import struct

import msgpack
import numpy as np
import pytest
import zmq
from hypothesis import given, settings

from tests.support import models, raw
from tests.support.daemon import at_rest
from tests.support.damage import MESSAGES, damaged_fields
from tests.support.models import X
from tests.support.raw import FAILED, FINISHED, INPUTS, OUTPUTS, REJECTED, RawClient, memfd
from tests.support.waiting import until
from trilane import RequestStatus


@pytest.fixture
def stranger(daemon):
    with RawClient(daemon.address) as client:
        yield client


@pytest.fixture
def bystander(add):
    """Another app, which must notice nothing."""
    yield
    assert add.run(X)[0].tolist() == [1, 2, 3, 4]


def dropped_with(client):
    kind, (code, message) = client.receive()
    assert kind == "farewell" and client.receive() is None
    return f"{code}: {message}"


def test_a_client_written_from_the_docs_needs_no_round_trip_before_its_first_request(stranger):
    stranger.hello()
    segment = stranger.attach(1, X.tobytes() + bytes(112))
    stranger.load(7, models.add())
    stranger.order(stranger.submission(1, 7, INPUTS, OUTPUTS))
    welcome, *rest = (stranger.receive() for _ in range(3))
    loaded, outcome = sorted(rest)
    assert welcome[:3] == ["welcome", 1, 1]
    spec = [[4], "float32", None, None]
    assert loaded == ["loaded", 7, "core", [["x", *spec]], [["y", *spec]]]
    assert outcome[:6] == ["outcome", 1, FINISHED, None, False, [["float32", [4], None]]]
    assert struct.unpack_from("4f", segment, 64) == (1, 2, 3, 4)


def test_a_request_that_comes_after_its_models_refusal_gets_the_cause(stranger):
    stranger.hello()
    stranger.attach(1, bytes(128))
    stranger.load(1, b"<html>")
    assert [stranger.receive()[0] for _ in range(2)] == ["welcome", "notloaded"]
    status, (code, message) = stranger.ask(1, 1, INPUTS, OUTPUTS)
    assert (status, code) == (FAILED, "invalid_model") and "HTML" in message


def test_orders_on_a_line_are_answered_there_even_if_it_joins_before_the_hello_is_read(daemon):
    for _ in range(30):
        with (
            RawClient(daemon.address) as client,
            socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line,
        ):
            client.hello()
            line.connect(f"{daemon.address}/lifeline")
            line.send(msgpack.packb(["join", client.token, 1]))
            line.send(msgpack.packb(["submit", 5, 1, 1, 0.0, None, 1, None, [], []]))
            assert msgpack.unpackb(line.recv(1000))[:3] == ["outcome", 5, REJECTED]


def test_a_mismatch_of_versions_is_named(stranger):
    stranger.hello(version=99)
    assert "not_supported: the client speaks protocol version 99 and the daemon 1" in dropped_with(
        stranger
    )


def test_fields_of_a_later_release_are_ignored(stranger):
    stranger.set_up(models.add())
    known = 0, None, [], False  # no profile, no burst, no state, no generator
    stranger.order([*stranger.submission(1, 1, INPUTS, OUTPUTS), *known, "new", {"newer": 1}])
    assert stranger.receive()[:3] == ["outcome", 1, FINISHED]


def test_naming_anothers_things_is_like_naming_nothing(daemon, client, add, work, stranger):
    secret = client.buffer(4, np.float32)
    secret.array[:] = 42
    assert add.run(secret)[0][0] == 43
    running = daemon.start_endless(work)
    stranger.hello()
    mine = stranger.attach(1000, bytes(128))
    stranger.load(1000, models.add(0))
    assert [stranger.receive()[0] for _ in range(2)] == ["welcome", "loaded"]

    def words(model, source, target):
        inputs, outputs = [[source, 0, "float32", [4]]], [[target, 0, 16, True]]
        status, (code, message) = stranger.ask(1, model, inputs, outputs, priority=raw.HIGH)
        assert (status, code) == (REJECTED, "invalid_argument")
        return message.rstrip("0123456789.")

    theirs = range(8)  # every id that the other client, or the daemon on its behalf, has used
    assert {words(i, 1000, 1000) for i in [*theirs, 999]} == {"this client has no model "}
    assert {words(1000, i, 1000) for i in [*theirs, 999]} == {"this client has no segment "}
    assert {words(1000, 1000, i) for i in [*theirs, 999]} == {"this client has no segment "}
    for i in [*theirs, running.id, *(model["id"] for model in daemon.stats()["models"])]:
        stranger.order(["cancel", i])
        stranger.send(["unload", i])
        stranger.send(["detach", i])
    words(999, 1000, 1000)  # answered after all of those

    assert running.status is RequestStatus.RUNNING and not any(mine[:])
    assert secret.array.tolist() == [42] * 4 and add.run(secret, priority="high")[0][0] == 43


def test_equal_ids_of_two_clients_stay_apart_in_one_worker(daemon):
    with RawClient(daemon.address) as first, RawClient(daemon.address) as second:
        clients = {first: 1, second: 100}
        memory = {
            c: c.set_up(models.add(n), (X * n).tobytes() + bytes(112)) for c, n in clients.items()
        }
        for client in [*clients] * 2:
            assert client.ask(1, 1, INPUTS, OUTPUTS)[0] == FINISHED
        for client, n in clients.items():
            assert struct.unpack_from("4f", memory[client], 64) == tuple(X * n + n)


def test_a_token_cannot_be_taken_over_and_a_wrong_one_is_not_heard(daemon, stranger):
    stranger.set_up(models.add())
    with RawClient(daemon.address) as twin, RawClient(daemon.address) as guesser:
        twin.token = stranger.token
        twin.hello()
        assert "in use" in dropped_with(twin)
        guesser.order(stranger.submission(9, 1, INPUTS, OUTPUTS))
        guesser.send(["join", guesser.token, 1])
        assert "does not know this client" in dropped_with(guesser)
    assert stranger.ask(1, 1, INPUTS, OUTPUTS)[0] == FINISHED


@pytest.mark.parametrize(
    ("inputs", "outputs", "complaint"),
    [
        ([[1, 120, "float32", [4]]], OUTPUTS, "outside its segment"),
        ([[1, 2**62, "float32", [4]]], OUTPUTS, "outside its segment"),
        ([[1, 1, "float32", [4]]], OUTPUTS, "aligned"),
        ([[1, 0, "object", [4]]], OUTPUTS, "float32, got 'object'"),
        ([[1, 0, "float32", [2**40, 2**40]]], OUTPUTS, "needs shape"),
        (INPUTS, [[1, 124, 2**40, True]], "outside its segment"),
        (INPUTS * 2, OUTPUTS, "the request has 2 and 1"),
        ([], [], "the request has 0 and 0"),
    ],
)
def test_tensors_that_are_not_where_they_claim_fail_their_request(
    stranger, bystander, inputs, outputs, complaint
):
    stranger.set_up(models.add())
    status, (code, message) = stranger.ask(1, 1, inputs, outputs)
    assert (status, code) == (FAILED, "invalid_data") and complaint in message
    assert stranger.ask(2, 1, INPUTS, OUTPUTS)[0] == FINISHED


@pytest.mark.parametrize("route", ["send", "order"])
@pytest.mark.parametrize(
    "packet",
    [
        msgpack.packb(["attach", 1000])[:-1],
        msgpack.packb(["cancel", "one"]),
        msgpack.packb(["detach", -1]),
        msgpack.packb(["reboot"]),
        msgpack.packb({"submit": 1}),
        b"\x91" * 100_000,
        b"\xdd\xff\xff\xff\xff",
    ],
    ids=["truncated", "mistyped", "negative", "unknown", "map", "nested", "bottomless"],
)
def test_a_malformed_message_drops_its_sender(daemon, stranger, bystander, route, packet):
    stranger.hello()
    assert stranger.receive()[0] == "welcome"
    getattr(stranger, route)(packet)
    assert "invalid_argument: malformed message" in dropped_with(stranger)
    assert any(app["status"] == "error" for app in daemon.stats()["apps"])


def test_damaged_fields_get_an_answer_or_drop_their_sender_and_the_daemon_carries_on(
    daemon, bystander
):
    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(damaged_fields([m for m in MESSAGES if m[0] in ("load", "submit")]))
    def send(message):
        with RawClient(daemon.address) as client:
            client.set_up(models.add())
            if message[0] == "submit":
                client.order(message)
            else:
                with memfd(models.add(), raw.FIXED | fcntl.F_SEAL_WRITE) as file:
                    client.send(message, file)
            assert client.receive()[0] in ("outcome", "notloaded", "loaded", "farewell")

    send()
    assert "backend" not in daemon.log and "killed" not in daemon.log


def test_an_oversized_message_drops_its_sender(serve):
    daemon = serve(max_message_kb=1)
    with RawClient(daemon.address) as client:
        client.set_up(models.add())
        client.order(["cancel", 1, bytes(2000)])
        client.send(["detach", 1, bytes(2000)])
        assert "over the limit of 1,024 bytes (max_message_kb)" in dropped_with(client)
    assert daemon.connect().load(models.add(), device="core").run(X)[0][0] == 1


def test_memory_that_could_shrink_or_change_is_refused(stranger, bystander, tmp_path):
    stranger.hello()
    assert stranger.receive()[0] == "welcome"
    with memfd(models.add()) as writable:
        stranger.send(["load", 1, "m", "core", [], 10, []], writable)
    kind, _, (_, message), _ = stranger.receive()
    assert kind == "notloaded" and "WRITE" in message
    with memfd(bytes(64), fcntl.F_SEAL_GROW) as shrinkable:
        stranger.send(["attach", 1], shrinkable)
    assert "SHRINK" in dropped_with(stranger)


def test_a_segment_may_be_attached_again_but_only_as_the_same_memory(stranger):
    stranger.set_up(models.add())
    with memfd(bytes(128)) as file:
        for _ in range(2):
            stranger.send(["attach", 2], file)
    stranger.load(2, models.add())
    assert stranger.receive()[0] == "loaded"
    stranger.attach(2, bytes(128))
    assert "attached already" in dropped_with(stranger)


def test_the_broker_enforces_the_memory_limit_itself(serve):
    with RawClient(serve(max_client_memory_mb=1).address) as client:
        client.hello()
        client.receive()
        client.attach(1, bytes(2**20 + 1))
        assert "max_client_memory_mb" in dropped_with(client)


def test_a_client_that_reads_slowly_loses_no_answer_and_delays_nobody(daemon, stranger, add):
    stranger.set_up(models.add())
    before = daemon.stats()["totals"]["submitted"]
    for request in range(3000):
        stranger.order(stranger.submission(request, 1, INPUTS, OUTPUTS))
    until(lambda: daemon.stats()["totals"]["submitted"] == before + 3000)
    assert add.run(X)[0][0] == 1
    assert sorted(stranger.receive()[1] for _ in range(3000)) == list(range(3000))


def test_junk_and_silence_on_every_socket_leave_nothing_behind(serve):
    daemon = serve()
    before = at_rest(daemon)
    with RawClient(daemon.address) as silent, RawClient(daemon.address) as rude:
        rude.send(b"GET / HTTP/1.1\r\n\r\n")
        assert "malformed" in dropped_with(rude)
        rude.orders.send_multipart([b"", b"x" * 20] * 2000)
        with silent.context.socket(zmq.DEALER) as dealer:
            dealer.connect(f"ipc://{daemon.address}/stats")
            dealer.send_multipart([b"stats"] * 5000)
            for _ in range(200):
                dealer.send_multipart([b"", b"stats"])
            assert msgpack.unpackb(dealer.recv_multipart()[1])["pid"] == daemon.process.pid
            with daemon.connect() as client:
                assert client.load(models.add(), device="core").run(X)[0][0] == 1
    until(lambda: at_rest(daemon) == before)


@pytest.mark.parametrize(
    ("route", "message", "hint"),
    [
        ("send", ["submit", 1, 1, 1, 0.0, None, 0, None, INPUTS, OUTPUTS], "'requests'.*'join'"),
        ("send", ["cancel", 1], "'requests'.*'join'"),
        ("send", ["join", bytes(16), 1], "first message on a new connection"),
        ("order", ["detach", 1], "on the lifeline"),
    ],
)
def test_a_message_by_the_wrong_route_is_told_the_right_one(stranger, route, message, hint):
    stranger.set_up(models.add())
    getattr(stranger, route)(message)
    assert re.search(f"'{message[0]}' came by the wrong route.*{hint}", dropped_with(stranger))


def test_a_request_in_place_of_a_greeting_is_told_its_route(stranger):
    stranger.send(stranger.submission(1, 1, INPUTS, OUTPUTS))
    assert "'submit' came by the wrong route" in dropped_with(stranger)
