"""Recording the packets between a real client and a real daemon, and replaying the client's.

A conversation is a list of steps, one for each packet, with these keys:

    on        the connection: a number, in the order of first use, or "requests" for ZeroMQ
    from      "client" or "daemon"
    tag       the message's name
    bytes     the packet, in hexadecimal
    token     the token that came before it on "requests"
    fields    its fields by name, as the release's own decoder read them
    file      the descriptor that the client sent with it
    inputs    the content of a submit's inputs
    status    what the status table showed of a request when it was cancelled
    shared    what an answer gave through shared memory
"""

import contextlib
import fcntl
import json
import math
import os
import select
import socket
import struct
import threading
import time
from unittest import mock

import msgpack
import msgspec
import numpy as np
import zmq

from tests.compatibility.facts import keys_of
from tests.support.raw import memfd
from tests.support.waiting import PATIENCE_S, until

# The positions of fields in a submit and in an outcome, then offsets in a burst's control block.
_REQUEST, _TIME, _SLOT, _INPUTS, _OUTPUTS, _PROFILE_RUNS, _BURST = 1, 4, 7, 8, 9, 10, 11
_RESULTS = 5
_OUTCOME_LENGTH, _CLOSING, _OUTCOME = 28, 40, 64
_TOKEN_BYTES = 16
# Two runs differ in their times, and two releases may word an error differently.
_VARYING = {"queue_ms", "run_ms", "paused_ms", "message"}


def write(path, steps):
    path.write_text("".join(f"{json.dumps(step)}\n" for step in steps))


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def fields_of(value):
    """A decoded message as JSON. Each record in it becomes a map by field name."""
    if isinstance(value, msgspec.Struct):
        return {name: fields_of(inner) for name, inner in msgspec.structs.asdict(value).items()}
    if isinstance(value, tuple | list):
        return [fields_of(inner) for inner in value]
    return value.hex() if isinstance(value, bytes) else msgspec.to_builtins(value)


def differences(recorded, today, path, varying=()):
    """Say where today's value departs from recorded ``fields``.

    Today's records are lists or maps, and are compared by position. They may have more fields, and
    other names for the old ones, but an old name may not turn up in another place.
    """
    if isinstance(recorded, dict) and isinstance(today, dict | list):
        names = list(today) if isinstance(today, dict) else []
        values = list(today.values()) if isinstance(today, dict) else today
        for position, (name, old) in enumerate(recorded.items()):
            if position >= len(values):
                yield f"{path}.{name} is gone"
            elif name in names and names.index(name) != position:
                yield f"{path}.{name} has moved from position {position} to {names.index(name)}"
            elif name not in varying or type(old) is not type(values[position]):
                yield from differences(old, values[position], f"{path}.{name}", varying)
    elif isinstance(recorded, list) and isinstance(today, list) and len(recorded) == len(today):
        for index, pair in enumerate(zip(recorded, today, strict=True)):
            yield from differences(*pair, f"{path}[{index}]", varying)
    elif recorded != today:
        yield f"{path} was {recorded!r}, and is {today!r}"


class _Memory:
    """The files that a client has shared with the daemon, and the requests that use them."""

    def __init__(self, stack):
        self._stack = stack
        self._files, self._submits = {}, {}

    def note(self, message, fd):
        """Keep what a client's message shares."""
        if message[0] in ("hello", "attach"):
            kept = os.dup(fd)
            self._stack.callback(os.close, kept)
            self._files.setdefault("status table" if message[0] == "hello" else message[1], kept)
        elif message[0] == "submit":
            self._submits[message[_REQUEST]] = message

    def status(self, request):
        return self._read("status table", self._submits[request][_SLOT], 1)[0]

    def read_inputs(self, submit):
        return [
            self._read(segment, offset, _size(dtype, shape)).hex()
            for segment, offset, dtype, shape in submit[_INPUTS]
        ]

    def write_inputs(self, submit, contents):
        for (segment, offset, *_), content in zip(submit[_INPUTS], contents, strict=True):
            os.pwrite(self._files[segment], bytes.fromhex(content), offset)

    def run_burst_once(self, submit):
        """Wait for the worker to listen, ask it for one run, and close the burst."""
        ring, done, control = (self._files[segment] for segment in submit[_BURST][:3])
        for closing in (b"\0", b"\1"):
            assert select.select([done], [], [], PATIENCE_S)[0], "the burst's worker is silent"
            os.eventfd_read(done)
            os.pwrite(control, closing, _CLOSING)
            os.eventfd_write(ring, 1)

    def shared_by(self, answer, fd):
        """What an answer gives outside its packet, as facts. Of a report, only the keys count."""
        if answer[0] == "informed":
            return keys_of(msgpack.unpackb(_content(fd)), "answer")
        if answer[0] != "outcome":
            return {}
        submit, facts = self._submits[answer[_REQUEST]], {}
        if submit[_PROFILE_RUNS]:
            (profile,) = self._outputs(submit, answer, fd)
            return keys_of(msgpack.unpackb(profile), "profile")
        if submit[_BURST]:
            control = submit[_BURST][2]
            (length,) = struct.unpack("<I", self._read(control, _OUTCOME_LENGTH, 4))
            answer = msgpack.unpackb(self._read(control, _OUTCOME, length))
            facts["runs"] = self._read(control, 0, 8).hex()
        outputs = enumerate(self._outputs(submit, answer, fd))
        return facts | {f"output {index}": content.hex() for index, content in outputs}

    def _outputs(self, submit, outcome, spill):
        for index, (dtype, shape, spill_offset, *_) in enumerate(outcome[_RESULTS]):
            if spill_offset is None:
                yield self._read(*submit[_OUTPUTS][index][:2], _size(dtype, shape))
            else:
                yield os.pread(spill, _size(dtype, shape), spill_offset)

    def _read(self, segment, offset, size):
        return os.pread(self._files[segment], size, offset)


def _size(dtype, shape):
    return np.dtype(dtype).itemsize * math.prod(shape)


def _content(fd):
    return os.pread(fd, os.fstat(fd).st_size, 0)


def _describe_file(fd):
    if "eventfd" in os.readlink(f"/proc/self/fd/{fd}"):
        return "eventfd"
    content, seals = _content(fd), fcntl.fcntl(fd, fcntl.F_GET_SEALS)
    return {"size": len(content), "seals": seals, "start": content.rstrip(b"\0").hex()}


def _make_file(description):
    if description == "eventfd":
        return open(os.eventfd(0), "rb", buffering=0)
    content = bytes.fromhex(description["start"]).ljust(description["size"], b"\0")
    return memfd(content, description["seals"])


def _decode_as_released(packet):
    """Decode with the importable Trilane's class for that tag, wherever it keeps the class."""
    tag, kinds = msgpack.unpackb(packet)[0], msgspec.Struct.__subclasses__()
    for kind in kinds:
        if kind.__module__.startswith("trilane") and kind.__struct_config__.tag == tag:
            return msgspec.msgpack.decode(packet, type=kind)
        kinds += kind.__subclasses__()
    raise LookupError(f"no message has the tag {tag!r}")


@contextlib.contextmanager
def recording():
    """Give a list that gets a step for each packet that this process sends or receives."""
    steps, numbers, lock = [], {}, threading.Lock()

    def note(sock, sender, packet, control=()):
        fd = struct.unpack("i", control[0][2])[0] if control else None
        with lock:
            if isinstance(sock, zmq.Socket):
                step = {"on": "requests", "token": packet[:_TOKEN_BYTES].hex()}
                packet = packet[_TOKEN_BYTES:]
            else:
                step = {"on": numbers.setdefault(sock, len(numbers))}
            steps.append(step | _step(memory, sender, packet, fd))

    def sending(send):
        def tapped(sock, data, *rest, **options):
            if sock.type in (socket.SOCK_SEQPACKET, zmq.PUSH):
                packet, control = (data[0], rest[0]) if isinstance(data, list) else (data, ())
                note(sock, "client", bytes(packet), control)
            return send(sock, data, *rest, **options)

        return tapped

    def receive(sock, *arguments, recvmsg=socket.socket.recvmsg):
        packet, control, *_ = received = recvmsg(sock, *arguments)
        if packet:
            note(sock, "daemon", packet, control)
        return received

    with contextlib.ExitStack() as stack:
        memory = _Memory(stack)
        for kind, name in (socket.socket, "send"), (socket.socket, "sendmsg"), (zmq.Socket, "send"):
            stack.enter_context(mock.patch.object(kind, name, sending(getattr(kind, name))))
        stack.enter_context(mock.patch.object(socket.socket, "recvmsg", receive))
        yield steps


def _step(memory, sender, packet, fd):
    message = msgpack.unpackb(packet)
    step = {"from": sender, "tag": message[0], "fields": fields_of(_decode_as_released(packet))}
    if sender == "daemon":
        step["shared"] = memory.shared_by(message, fd)
    else:
        memory.note(message, fd)
        if fd is not None:
            step["file"] = _describe_file(fd)
        if message[0] == "submit":
            step["inputs"] = memory.read_inputs(message)
        if message[0] == "cancel":
            step["status"] = memory.status(message[_REQUEST])
    return step | {"bytes": packet.hex()}


def replay(steps, address):
    """Send a daemon the client's recorded packets, and say where its answers differ."""
    with contextlib.ExitStack() as stack:
        memory, context = _Memory(stack), zmq.Context()
        stack.callback(context.destroy, linger=0)
        connections = {"requests": context.socket(zmq.PUSH)}
        connections["requests"].connect(f"ipc://{address}/requests")
        for number, step in enumerate(steps, 1):
            if step["on"] not in connections:
                sock = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                sock.settimeout(PATIENCE_S)
                sock.connect(f"{address}/lifeline")
                connections[step["on"]] = sock
            if step["from"] == "client":
                _send(connections[step["on"]], step, memory)
            else:
                yield from _compare(connections[step["on"]], step, memory, f"line {number}")


def _send(sock, step, memory):
    packet = bytes.fromhex(step["bytes"])
    message = msgpack.unpackb(packet)
    with _make_file(step["file"]) if "file" in step else contextlib.nullcontext() as file:
        memory.note(message, file and file.fileno())
        if message[0] == "submit":
            memory.write_inputs(message, step["inputs"])
            message[_TIME] = time.monotonic()
            packet = msgpack.packb(message)
        if message[0] == "cancel":
            until(lambda: memory.status(message[_REQUEST]) == step["status"], "the status shows")
        if "token" in step:
            sock.send(bytes.fromhex(step["token"]) + packet)
        else:
            with contextlib.suppress(ConnectionError):  # The next answer says why it hung up.
                socket.send_fds(sock, [packet], [file.fileno()] if file else [])
    if message[0] == "submit" and message[_BURST]:
        memory.run_burst_once(message)


def _compare(sock, step, memory, where):
    try:
        packet, fds, *_ = socket.recv_fds(sock, 2**17, 1)
    except ConnectionResetError:  # This is reported once, ahead of the daemon's last packets.
        packet, fds, *_ = socket.recv_fds(sock, 2**17, 1)
    assert packet, f"{where}: the daemon hung up instead of sending {step['tag']}"
    answer = msgpack.unpackb(packet)
    assert answer[0] == step["tag"], f"{where}: expected {step['tag']}, got {answer}"
    shared = memory.shared_by(answer, fds[0] if fds else None)
    for fd in fds:
        os.close(fd)
    # A profile is one output, whose length depends on its figures.
    varying = _VARYING | ({"shape"} if "profile.steps" in shared else set())
    yield from differences(step["fields"], answer[1:], f"{where}: {step['tag']}", varying)
    for name, value in step["shared"].items():
        if shared.get(name) != value:
            yield f"{where}: {name} was {value or 'there'}, and is {shared.get(name, 'gone')}"
