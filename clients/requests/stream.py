"""The two frames of a stream, without the waiting: one in the daemon, and one behind it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Unpack

from trilane.clients.models.registration import Registration
from trilane.clients.requests.job import Job
from trilane.clients.requests.prepared import PreparedRequest
from trilane.runtime.constraints import DropMode, Overrides, RequestStatus, parse_member
from trilane.runtime.errors import DroppedError, InvalidArgumentError
from trilane.runtime.protocol.client import Outcome


class Frame(NamedTuple):
    """A job whose inputs are in shared memory already, and how to send it."""

    job: Job
    prepared: PreparedRequest
    send: Callable[[], None]


class FrameQueue:
    """One caller at a time may ``check``, ``make_room`` and ``take``."""

    def __init__(
        self, model: Registration, mode: DropMode | str, **constraints: Unpack[Overrides]
    ) -> None:
        model.check_open()
        self.mode = parse_member(DropMode, "mode", mode)
        self._model = model
        self._constraints = model.defaults.override(**constraints)
        self._lock = threading.RLock()
        self._sent: Job | None = None
        self._waiting: Frame | None = None
        self._closed = False

    def check(self, inputs: Sequence[Any]) -> PreparedRequest:
        if self._closed:
            raise InvalidArgumentError("the stream is closed.")
        return PreparedRequest(self._model, inputs, None, self._constraints)

    def make_room(self) -> Job | None:
        """Before ``take``. In WAIT mode it may give a job to wait for before trying again."""
        with self._lock:
            self._advance()
            if self._waiting and self.mode is DropMode.WAIT:
                return self._sent
            if self._waiting is None or self.mode is DropMode.DROP_NEW:
                return None
            loser, self._waiting = self._waiting, None
        _drop(loser.job, loser.prepared)
        return None

    def take(self, job: Job, prepared: PreparedRequest) -> None:
        """Copy the frame's inputs and give it its place, unless there is none."""
        if self._waiting:
            _drop(job, prepared)
        elif send := job._stage(prepared):
            frame = Frame(job, prepared, send)
            with self._lock:
                self._waiting, job._withdraw = frame, partial(self._withdraw, frame)
                self._advance()

    def close(self) -> list[Job]:
        """Give the jobs that are still open."""
        with self._lock:
            self._closed = True
            return [job for job in (self._sent, self._waiting and self._waiting.job) if job]

    def _advance(self, _: Job | None = None) -> None:
        with self._lock:
            if (frame := self._waiting) and (self._sent is None or self._sent.done()):
                self._sent, self._waiting = frame.job, None
                frame.send()
                frame.job._withdraw = None
                frame.job._on_done(self._advance)

    def _withdraw(self, frame: Frame) -> None:
        with self._lock:
            if self._waiting is not frame:
                return
            self._waiting = None
        frame.job._settle(frame.prepared, Outcome(frame.job.id, RequestStatus.CANCELLED), None)


def _drop(job: Job, prepared: PreparedRequest) -> None:
    error = DroppedError(
        f"the stream dropped frame {job.id}, since {prepared.model.name!r} was behind."
    )
    job._settle(prepared, prepared.refusal(error), None)
