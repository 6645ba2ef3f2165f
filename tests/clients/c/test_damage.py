"""A stand-in daemon replays a real one's answers to the C client, with one of them damaged."""

import contextlib
import fcntl
import os
import random
import select
import socket
import tempfile
from typing import NamedTuple

import msgpack
import pytest

from tests.support.c_programs import finish
from tests.support.scripts import next_line
from tests.support.waiting import PATIENCE_S

ASKING = {"hello", "load", "submit"}
WELCOME, NOT_LOADED, LOADED, FINISHED, SPILLED, FAILED = range(6)
MALFORMED = "sent a malformed message"
VALUES = [
    *(0, 1, 3, 7, -1, 33, 2**20, 2**31, 2**48, 2**62, 2**63 - 1, 2**64 - 1, -(2**63)),
    *(None, True, 1e308, "", "int8", "%n%s\0\x1b", "é" * 5000, b"bytes", {"a": [1]}),
    *([], [None], [2**32, 2**32], [1] * 33, [[]] * 2000, msgpack.ExtType(1, b"four")),
]


class Answer(NamedTuple):
    packet: bytes
    fds: tuple[int, ...] = ()


def new_socket():
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class StandIn:
    """Listens at an address of its own, for the case ``talks``."""

    def __init__(self, start, stack):
        self.address = stack.enter_context(tempfile.TemporaryDirectory(prefix="tl-", dir="/tmp"))
        self._listener = stack.enter_context(new_socket())
        self._listener.bind(f"{self.address}/lifeline")
        self._listener.listen()
        self.process = start(self, "talks")

    def talk(self, respond):
        """Give the talk's last line. ``respond`` gets each connection and packet of the client."""
        print(file=self.process.stdin, flush=True)
        with contextlib.ExitStack() as stack:
            watched = [self.process.stdout, self._listener]
            while True:
                ready = select.select(watched, [], [], PATIENCE_S)[0]
                assert ready, "the client hangs"
                if ready == watched[:1]:
                    return next_line(self.process)
                sock = next(sock for sock in watched[1:] if sock in ready)
                if sock is self._listener:
                    watched.append(stack.enter_context(sock.accept()[0]))
                    continue
                with contextlib.suppress(ConnectionError):
                    packet, fds, _, _ = socket.recv_fds(sock, 2**17, 1)
                    for fd in fds:
                        stack.callback(os.close, fd)
                    respond(sock, packet, fds) if packet else watched.remove(sock)

    def replay(self, answers):
        left = list(answers)

        def respond(sock, packet, _):
            if msgpack.unpackb(packet, unicode_errors="replace")[0] in ASKING:
                answer = left.pop(0)
                socket.send_fds(sock, [answer.packet], answer.fds)

        return self.talk(respond)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def stand_in(start, stack):
    yield (stand_in := StandIn(start, stack))
    finish(stand_in.process)


@pytest.fixture
def answers(daemon, stand_in, stack):
    """What the real daemon answers, when the stand-in passes the talk on to it."""
    recorded, upstream = [], {}

    def relay(sock, packet, fds):
        if sock not in upstream:
            upstream[sock] = stack.enter_context(new_socket())
            upstream[sock].connect(f"{daemon.address}/lifeline")
        socket.send_fds(upstream[sock], [packet], fds)
        if msgpack.unpackb(packet)[0] in ASKING:
            packet, fds, _, _ = socket.recv_fds(upstream[sock], 2**17, 1)
            for fd in fds:
                stack.callback(os.close, fd)
            recorded.append(Answer(packet, tuple(fds)))
            socket.send_fds(sock, [packet], fds)

    ending = stand_in.talk(relay)
    assert ending.startswith("invalid_data") and stand_in.replay(recorded) == ending
    assert [len(answer.fds) for answer in recorded] == [0, 0, 0, 0, 1, 0]
    return recorded


@pytest.fixture
def replay(stand_in, answers):
    """Gives the talk's last line, when one answer has another packet or other descriptors."""

    def replay(index, **changes):
        changed = answers[index]._replace(**changes)
        return stand_in.replay([*answers[:index], changed, *answers[index + 1 :]])

    return replay


def test_every_truncation_is_noticed(answers, replay):
    for index, (packet, _) in enumerate(answers):
        for size in range(1, len(packet)):
            ending = replay(index, packet=packet[:size])
            assert ending.startswith("unavailable") and MALFORMED in ending, (index, size)
        assert MALFORMED in replay(index, packet=packet + b"\0")
        assert MALFORMED in replay(index, packet=packet.ljust(140_000, b"\0"))
        assert MALFORMED in replay(index, packet=b"\x91" * 100_000)
        assert "has gone" in replay(index, packet=b"")


def test_mutated_bytes_do_no_harm(answers, replay):
    rng, codes = random.Random(0), set()
    for _ in range(600):
        index = rng.randrange(len(answers))
        packet = bytearray(answers[index].packet)
        for _ in range(rng.randint(1, 3)):
            start, size = rng.randrange(len(packet)), rng.randint(1, 3)
            packet[start : start + rng.choice([size, size, 0])] = rng.randbytes(size)
        codes.add(replay(index, packet=bytes(packet)).partition(":")[0])
    assert {"unavailable", "invalid_data"} < codes


def variants(value):
    """Yield copies in which one part is something else, or one list is shorter."""
    yield from VALUES
    if isinstance(value, list):
        for at, part in enumerate(value):
            yield value[:at]
            yield from ([*value[:at], other, *value[at + 1 :]] for other in variants(part))


@pytest.mark.parametrize("index", range(6))
def test_wrong_values_do_no_harm(index, answers, replay):
    messages = variants(msgpack.unpackb(answers[index].packet))
    endings = {replay(index, packet=msgpack.packb(message)) for message in messages}
    assert any(MALFORMED in ending for ending in endings)
    assert all(ending.isprintable() for ending in endings if ending.isascii())


def test_appended_fields_are_ignored(answers, stand_in):
    later = [
        {"key": [b"x" * 300, -1.5]},
        msgpack.ExtType(1, b"abc"),
        msgpack.ExtType(1, b"ab"),
        -200,
    ]
    messages = [msgpack.unpackb(answer.packet) for answer in answers]
    records = [
        *messages[LOADED][3],
        *messages[LOADED][4],
        *messages[SPILLED][5],
        messages[FAILED][3],
    ]
    for record in messages + records:
        record += later
    packets = (msgpack.packb(message, use_single_float=True) for message in messages)
    longer = [answer._replace(packet=p) for answer, p in zip(answers, packets, strict=True)]
    assert stand_in.replay(longer) == stand_in.replay(answers)


def test_an_answer_out_of_turn_is_noticed(answers, replay):
    for index in range(len(answers)):
        for other in answers[:index] + answers[index + 1 :]:
            assert MALFORMED in replay(index, **other._asdict())
        farewell = msgpack.packb(["farewell", ["a later code", "for a reason"]])
        assert replay(index, packet=farewell).endswith("hung up: for a reason")


def memfd(stack, size, seals):
    stack.callback(os.close, fd := os.memfd_create("stray", os.MFD_ALLOW_SEALING))
    os.ftruncate(fd, size)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
    return fd


def test_stray_descriptors_are_closed(answers, replay, stack):
    ending, stray = replay(0), memfd(stack, 1, 0)
    for index, answer in enumerate(answers):
        for count in (1, 2, 200):
            assert replay(index, fds=(*answer.fds, *[stray] * count)) == ending


def test_a_spill_that_could_fault_is_refused(replay, stack):
    fixed, pipe = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW, os.pipe()
    for end in pipe:
        stack.callback(os.close, end)
    bad = [memfd(stack, *how) for how in ((2**20, 0), (0, fixed), (16_000 - 1, fixed))]
    for fds in [(), *((fd,) for fd in (*bad, pipe[0]))]:
        assert MALFORMED in replay(SPILLED, fds=fds)


def test_the_daemon_cannot_ask_for_a_file_outside_the_models_folder(answers, replay, tmp_path):
    (secret := tmp_path / "secret").touch()
    message = msgpack.unpackb(answers[NOT_LOADED].packet)
    for name in (str(secret), f"{'../' * 20}{secret}", "factor.bin\0"):
        assert "outside its folder" in replay(
            NOT_LOADED, packet=msgpack.packb([*message[:3], [name]])
        )
