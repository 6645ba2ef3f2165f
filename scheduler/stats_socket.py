"""Answering on the stats socket, without holding requests up."""

from __future__ import annotations

import time
from collections.abc import Callable

import msgspec
import zmq

from trilane.scheduler.inbox import Inbox
from trilane.scheduler.loop import Loop

_REST_PER_WORK = 30
_MAX_ASKERS = 1024
_MAX_FRAMES = 4  # the sender, a REQ's correlation id, the empty delimiter, and the question
_WRONG_QUESTION = msgspec.msgpack.encode({"error": "send the single frame b'stats'"})


class StatsSocket:
    """However eager its readers, it takes a thirtieth of the broker's time at most.

    Those who ask during a rest share the next report, which is therefore never older than their
    question.
    """

    def __init__(self, loop: Loop, sock: zmq.Socket[bytes], report: Callable[[], object]) -> None:
        self._loop = loop
        self._socket = sock
        self._report = report
        self._frames: list[bytes] = []
        self._askers: list[list[bytes]] = []
        self._rested_at = 0.0
        self._inbox = Inbox(loop, sock, self._on_frame)

    def _on_frame(self, frame: bytes) -> None:
        if len(self._frames) <= _MAX_FRAMES:
            self._frames.append(frame)
        if self._socket.get(zmq.RCVMORE):
            return
        frames, self._frames = self._frames, []
        if len(frames) <= _MAX_FRAMES and len(self._askers) < _MAX_ASKERS:
            if not self._askers:
                self._loop.call_later(self._rested_at - time.monotonic(), self._answer)
            self._askers.append(frames)

    def _answer(self) -> None:
        cpu_before = time.thread_time()
        askers, self._askers = self._askers, []
        report = msgspec.msgpack.encode(self._report())
        for *envelope, question in askers:
            answer = report if question == b"stats" else _WRONG_QUESTION
            self._socket.send_multipart([*envelope, answer], zmq.DONTWAIT)
        self._rested_at = time.monotonic() + _REST_PER_WORK * (time.thread_time() - cpu_before)
        self._inbox.read()
