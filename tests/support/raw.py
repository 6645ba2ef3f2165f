"""A client written from docs/protocol.md alone, with none of Trilane's code."""

import fcntl
import mmap
import os
import socket
import time

import msgpack
import zmq

from tests.support.waiting import PATIENCE_S

LOW, MID, HIGH = range(3)
FINISHED, TIMED_OUT, CANCELLED, FAILED, REJECTED = range(3, 8)
FIXED = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW


def memfd(content, seals=FIXED):
    file = open(os.memfd_create("raw", os.MFD_ALLOW_SEALING), "r+b", buffering=0)  # noqa: SIM115
    file.write(content)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
    return file


class RawClient:
    def __init__(self, address):
        self.token = os.urandom(16)
        self.lifeline = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.lifeline.settimeout(PATIENCE_S)
        self.lifeline.connect(f"{address}/lifeline")
        self.context = zmq.Context()
        self.orders = self.context.socket(zmq.PUSH)
        self.orders.connect(f"ipc://{address}/requests")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.lifeline.close()
        self.context.destroy(linger=0)

    def send(self, message, file=None):
        packet = message if isinstance(message, bytes) else msgpack.packb(message)
        socket.send_fds(self.lifeline, [packet], [file.fileno()] if file else [])

    def order(self, message):
        packet = message if isinstance(message, bytes) else msgpack.packb(message)
        self.orders.send(self.token + packet)

    def receive(self):
        """The next message, or None once the broker has hung up."""
        try:
            packet = self.lifeline.recv(2**17)
        except ConnectionResetError:
            return self.receive()
        return msgpack.unpackb(packet) if packet else None

    def hello(self, version=1, name="raw", capabilities=()):
        with memfd(bytes(65536)) as board:
            self.send(["hello", version, self.token, name, *filter(None, [capabilities])], board)

    def attach(self, segment, content):
        with memfd(content) as file:
            self.send(["attach", segment], file)
            return mmap.mmap(file.fileno(), 0)

    def load(self, model, source):
        with memfd(source, FIXED | fcntl.F_SEAL_WRITE) as file:
            self.send(["load", model, "raw", "core", [], len(source), []], file)

    def submission(self, request, model, inputs, outputs, priority=MID):
        now = time.monotonic()
        return ["submit", request, model, priority, now, None, 0, None, inputs, outputs]

    def ask(self, *arguments, **options):
        """Submit, and give the outcome's status and failure."""
        self.order(self.submission(*arguments, **options))
        kind, request, status, failure, *_ = self.receive()
        assert (kind, request) == ("outcome", arguments[0])
        return status, failure

    def set_up(self, source, content=bytes(128)):
        """Become a client with model 1 and segment 1, and give the segment."""
        self.hello()
        segment = self.attach(1, content)
        self.load(1, source)
        assert [self.receive()[0] for _ in range(2)] == ["welcome", "loaded"]
        return segment


# The tensors of a request to `models.add()`: its input at 0 in segment 1, and its output at 64.
INPUTS, OUTPUTS = [[1, 0, "float32", [4]]], [[1, 64, 16, True]]
