"""Answering on the stats socket, without holding requests up."""

from __future__ import annotations

import re
import time
from collections.abc import Callable

import msgspec
import zmq

from trilane.scheduler.io.loop import Loop
from trilane.scheduler.io.zmq_reader import ZmqReader

_REST_PER_WORK = 30
_MAX_READERS = 1024
_MAX_FRAMES = 4  # These are the sender, a REQ's correlation id, a delimiter and the question.
_QUESTIONS_AT_ONCE = 4
_TRACE = re.compile(rb"trace( \d{1,18})?")


class StatsServer:
    """Answers the readers of the stats socket, in at most a thirtieth of the broker's time.

    After each answer it rests. Those who ask during a rest share the next report, which is
    therefore never older than their question.
    """

    def __init__(
        self,
        loop: Loop,
        sock: zmq.Socket[bytes],
        report: Callable[[], object],
        trace: Callable[[int | None], object],
    ) -> None:
        self._loop = loop
        self._socket = sock
        self._report, self._trace = report, trace
        self._frames: list[bytes] = []
        self._readers: list[list[bytes]] = []
        self._rested_at = 0.0
        self._zmq_reader = ZmqReader(loop, sock, self._on_frame)

    def _on_frame(self, frame: bytes) -> None:
        if len(self._frames) <= _MAX_FRAMES:
            self._frames.append(frame)
        if self._socket.get(zmq.RCVMORE):
            return
        frames, self._frames = self._frames, []
        if len(frames) <= _MAX_FRAMES and len(self._readers) < _MAX_READERS:
            if not self._readers:
                self._loop.call_later(self._rested_at - time.monotonic(), self._answer)
            self._readers.append(frames)

    def _answer(self) -> None:
        cpu_before = time.thread_time()
        readers, self._readers = self._readers, []
        questions = list(dict.fromkeys(question for *_, question in readers))
        answers = {
            q: msgspec.msgpack.encode(self._reply(q)) for q in questions[:_QUESTIONS_AT_ONCE]
        }
        for frames in readers:
            if frames[-1] in answers:
                self._socket.send_multipart([*frames[:-1], answers[frames[-1]]], zmq.DONTWAIT)
            else:
                self._readers.append(frames)
        self._rested_at = time.monotonic() + _REST_PER_WORK * (time.thread_time() - cpu_before)
        if self._readers:
            self._loop.call_later(self._rested_at - time.monotonic(), self._answer)
        self._zmq_reader.read()

    def _reply(self, question: bytes) -> object:
        if question == b"stats":
            return self._report()
        if trace := _TRACE.fullmatch(question):
            return self._trace(int(trace[1]) if trace[1] else None)
        return {"error": "send the single frame b'stats', b'trace', or b'trace' and a number"}
